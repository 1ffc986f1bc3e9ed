"""Moving host tensors between processes: small ones in the message, large ones as memory files.

A file's descriptor travels ahead of its message, on a socket of its own. Receivers map it
copy-on-write, so the server passes it on to other models without a copy, and none sees another's
changes. It has no name, so nothing is left behind when a process is killed.
"""

import math
import mmap
import os
import socket
from itertools import count

import numpy as np

from despina.protocol.tensors import DATATYPES, DTYPES, Array, split_strings, to_bytes
from despina.python_backend.wire import DeviceHandle, WireTensor

LARGE_BYTES = 2**17


class _Mapping(mmap.mmap):
    descriptor: int | None = None

    def __del__(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)


class Transfer:
    def __init__(self, files: socket.socket, *, forwards: bool) -> None:
        """With `forwards`, received tensors are read-only, and keep their files to send on."""
        self._files, self._forwards = files, forwards
        self._serials = count()
        files.setblocking(False)

    def pack(self, name: str, array: Array) -> WireTensor:
        datatype = DATATYPES[array.dtype]
        data: bytes | memoryview
        if array.nbytes < LARGE_BYTES or datatype == "BYTES":
            data = to_bytes(array)
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        serial = self._send_file(array, data) if len(data) >= LARGE_BYTES else None
        return WireTensor(name, datatype, array.shape, data if serial is None else serial)  # type: ignore[arg-type]

    def unpack(self, tensor: WireTensor) -> Array:
        data = self._receive_file(tensor.data) if isinstance(tensor.data, int) else tensor.data
        assert not isinstance(data, DeviceHandle)
        if tensor.datatype == "BYTES":
            strings = split_strings(tensor.name, math.prod(tensor.shape), memoryview(data))
            return np.array(strings, object).reshape(tensor.shape)
        return np.ndarray(tensor.shape, DTYPES[tensor.datatype], data)

    def close(self) -> None:
        self._files.close()

    def _send_file(self, array: Array, data: bytes | memoryview) -> int | None:
        """None if it cannot be sent now, as when the peer lags or descriptors have run out."""
        base, serial = array.base, next(self._serials)
        while isinstance(base, np.ndarray):
            base = base.base
        whole = isinstance(base, _Mapping) and array.flags.c_contiguous and len(base) == len(data)
        label = [serial.to_bytes(8)]
        try:
            if whole and isinstance(base, _Mapping) and base.descriptor is not None:
                socket.send_fds(self._files, label, [base.descriptor])
            else:
                with os.fdopen(os.memfd_create("despina-tensor"), "wb") as file:
                    file.write(data)
                    file.flush()
                    socket.send_fds(self._files, label, [file.fileno()])
        except OSError:
            return None
        return serial

    def _receive_file(self, serial: int) -> _Mapping:
        while True:
            label, (descriptor,), _, _ = socket.recv_fds(self._files, 8, 1)
            if int.from_bytes(label) == serial:
                break
            os.close(descriptor)  # Its message was never sent, or never unpacked.
        if self._forwards:
            mapping = _Mapping(descriptor, 0, access=mmap.ACCESS_READ)
            mapping.descriptor = descriptor
            return mapping
        try:
            return _Mapping(descriptor, 0, access=mmap.ACCESS_COPY)
        finally:
            os.close(descriptor)
