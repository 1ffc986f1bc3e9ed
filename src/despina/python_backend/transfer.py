"""Moving host tensors between processes: small ones in the message, large ones as memory files.

A file's descriptor travels ahead of its message, on a socket of its own. Receivers map it
copy-on-write, so the server passes it on to other models without a copy, and none sees another's
changes. It has no name, so nothing is left behind when a process is killed.

A mapping holds descriptors, so a process keeps only so many. Past that, it reads a file's bytes.
"""

import math
import mmap
import os
import resource
import socket
from contextlib import suppress
from itertools import count
from typing import IO, ClassVar
from weakref import WeakSet

import numpy as np

from despina.errors import Overloaded
from despina.protocol.tensors import DATATYPES, DTYPES, Array, split_strings, to_buffer, to_bytes
from despina.python_backend.wire import DeviceHandle, WireTensor

LARGE_BYTES = 2**17
HUGE_BYTES = 2**23  # Copying so much would hold up an event loop.


class _Mapping(mmap.mmap):
    alive: ClassVar[WeakSet["_Mapping"]] = WeakSet()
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
        data = to_bytes(array) if array.nbytes < LARGE_BYTES else to_buffer(array)
        serial = self._send_file(array, data) if len(data) >= LARGE_BYTES else None
        return WireTensor(name, datatype, array.shape, data if serial is None else serial)  # type: ignore[arg-type]

    def unpack(self, tensor: WireTensor) -> Array:
        data = self._receive_file(tensor.data) if isinstance(tensor.data, int) else tensor.data
        assert not isinstance(data, DeviceHandle)
        if tensor.datatype == "BYTES":
            strings = split_strings(tensor.name, math.prod(tensor.shape), memoryview(data))  # type: ignore[arg-type]
            return np.array(strings, object).reshape(tensor.shape)
        return np.ndarray(tensor.shape, DTYPES[tensor.datatype], data)

    def close(self) -> None:
        self._files.close()

    def _send_file(self, array: Array, data: bytes | memoryview) -> int | None:
        """None if it cannot be sent now, as when the peer lags or descriptors have run out."""
        serial = next(self._serials)
        label = [serial.to_bytes(8)]
        try:
            if (descriptor := _descriptor_of(array)) is not None:
                socket.send_fds(self._files, label, [descriptor])
            else:
                with _file_with(data) as file:
                    socket.send_fds(self._files, label, [file.fileno()])
        except OSError:
            return None
        return serial

    def _receive_file(self, serial: int) -> _Mapping | Array:
        while True:
            label, descriptors, _, _ = socket.recv_fds(self._files, 8, 1)
            if int.from_bytes(label) == serial:
                break
            for each in descriptors:
                os.close(each)  # Its message was never sent, or never unpacked.
        if not descriptors:
            raise Overloaded("A tensor was lost, as too many files are open. Try again later.")
        with os.fdopen(descriptors[0], "rb") as file:
            return _load(file, forwards=self._forwards)


def is_slow_to_send(array: object) -> bool:
    if not isinstance(array, np.ndarray) or array.nbytes < HUGE_BYTES:
        return False
    return array.dtype.kind != "O" and _descriptor_of(array) is None


def in_file(array: Array) -> Array:
    """The same numbers in a memory file, so that sending them copies nothing. For a thread."""
    with suppress(OSError), _file_with(to_buffer(array)) as file:
        return np.ndarray(array.shape, array.dtype, _load(file, forwards=True))
    return array


def _file_with(data: bytes | memoryview) -> IO[bytes]:
    file = os.fdopen(os.memfd_create("despina-tensor"), "w+b")
    file.write(data)
    file.flush()
    return file


def _load(file: IO[bytes], *, forwards: bool) -> _Mapping | Array:
    """Mappings, of two descriptors each, take at most half of the limit on open files."""
    size = os.fstat(file.fileno()).st_size
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 2**15)
    if len(_Mapping.alive) < limit // (4 if size >= HUGE_BYTES else 8):
        with suppress(OSError):
            access = mmap.ACCESS_READ if forwards else mmap.ACCESS_COPY
            mapping = _Mapping(file.fileno(), 0, access=access)
            mapping.descriptor = os.dup(file.fileno()) if forwards else None
            _Mapping.alive.add(mapping)
            return mapping
    data, done = np.empty(size, np.uint8), 0
    while done < size:  # By offset, since other processes share the file's position.
        done += os.preadv(file.fileno(), [data[done:].data], done)
    return data


def _descriptor_of(array: Array) -> int | None:
    """Of the memory file that holds exactly this array, if there is one."""
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, _Mapping) and array.flags.c_contiguous and len(base) == array.nbytes:
        return base.descriptor
    return None
