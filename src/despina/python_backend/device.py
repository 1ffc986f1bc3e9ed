"""Tensors that NumPy cannot hold: those on a GPU, and bf16. It is imported only when one appears.

Between processes, GPU memory goes by CUDA IPC, and the receiver copies it on the device.
"""

import ctypes
import os
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.utils.dlpack

from despina.python_backend.wire import DeviceHandle, WireTensor
from despina.tensors import DTYPES, Array

_TORCH_TYPES = {"BF16": torch.bfloat16} | {
    datatype: getattr(torch, dtype.name)
    for datatype, dtype in DTYPES.items()
    if datatype not in ("BF16", "BYTES")
}
_DATATYPES = {dtype: datatype for datatype, dtype in _TORCH_TYPES.items()}
_LAZY_PEER_ACCESS = 1

lent: dict[int, torch.Tensor] = {}  # By token, until the server releases them.
_tokens = count()


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def from_dlpack(capsule: Any) -> torch.Tensor:
    tensor = torch.utils.dlpack.from_dlpack(capsule)
    if tensor.dtype not in _DATATYPES:
        raise TypeError(f"{tensor.dtype} has no Triton datatype")
    return tensor


def datatype_of(tensor: torch.Tensor) -> str:
    return _DATATYPES[tensor.dtype]


def to_host(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.uint16).numpy().view(DTYPES["BF16"])
    return tensor.cpu().numpy()


def bfloat16_view(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)


def lend(name: str, tensor: torch.Tensor) -> WireTensor | None:
    """None if the memory cannot be shared, as with PyTorch's expandable segments."""
    with torch.cuda.device(tensor.device):
        torch.cuda.synchronize()  # It may have been written on any stream.
        copy = tensor.clone()  # The model is free to change its own at once.
        torch.cuda.current_stream().synchronize()
        base, handle, address = ctypes.c_uint64(), _IpcHandle(), ctypes.c_uint64(copy.data_ptr())
        try:
            _call("cuMemGetAddressRange_v2", ctypes.byref(base), None, address)
            _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        except OSError:
            return None
    lent[token := next(_tokens)] = copy
    place = DeviceHandle(
        os.getpid(), token, copy.device.index, bytes(handle), address.value - base.value
    )
    return WireTensor(name, datatype_of(copy), tuple(copy.shape), place)


def borrow(tensor: WireTensor, place: DeviceHandle) -> torch.Tensor:
    """A copy, on the same GPU."""
    with torch.cuda.device(place.device):
        copy = torch.empty(tensor.shape, dtype=_TORCH_TYPES[tensor.datatype], device="cuda")
        torch.cuda.synchronize()  # Its memory may still be in use by queued work.
        if place.owner_pid == os.getpid():
            copy.view(-1).copy_(lent[place.token].view(-1))
            torch.cuda.synchronize()
            return copy
        base, handle = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(place.allocation)
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, _LAZY_PEER_ACCESS)
        try:
            addresses = map(ctypes.c_uint64, (copy.data_ptr(), base.value + place.offset))
            _call("cuMemcpyDtoD_v2", *addresses, ctypes.c_size_t(copy.nbytes))
            torch.cuda.synchronize()
        finally:
            _call("cuIpcCloseMemHandle", base)
    return copy


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {status}")
