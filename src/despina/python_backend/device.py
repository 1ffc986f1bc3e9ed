"""Tensors that NumPy cannot hold: those on a GPU, and bf16. It is imported only when one appears.

Between processes, GPU memory goes by CUDA IPC, and the receiver copies it on the device.
"""

import os
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.utils.dlpack

from despina.protocol.tensors import DTYPES, Array
from despina.python_backend.wire import DeviceHandle, WireTensor
from despina.system import cuda_driver

_TORCH_TYPES = {"BF16": torch.bfloat16} | {
    datatype: getattr(torch, dtype.name)
    for datatype, dtype in DTYPES.items()
    if datatype not in ("BF16", "BYTES")
}
_DATATYPES = {dtype: datatype for datatype, dtype in _TORCH_TYPES.items()}

exported: dict[int, torch.Tensor] = {}  # By token, until the server releases them.
_tokens = count()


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


def export_ipc(name: str, tensor: torch.Tensor) -> WireTensor | None:
    """None if the memory cannot be shared, as with PyTorch's expandable segments."""
    with torch.cuda.device(tensor.device):
        torch.cuda.synchronize()  # It may have been written on any stream.
        copy = tensor.clone()  # The model is free to change its own at once.
        torch.cuda.current_stream().synchronize()
        try:
            handle, offset = cuda_driver.export_memory(copy.data_ptr())
        except OSError:
            return None
    exported[token := next(_tokens)] = copy
    place = DeviceHandle(os.getpid(), token, copy.device.index, handle, offset)
    return WireTensor(name, datatype_of(copy), tuple(copy.shape), place)


def import_ipc(tensor: WireTensor, place: DeviceHandle) -> torch.Tensor:
    """Copy another process's tensor, on the same GPU."""
    with torch.cuda.device(place.device):
        copy = torch.empty(tensor.shape, dtype=_TORCH_TYPES[tensor.datatype], device="cuda")
        torch.cuda.synchronize()  # Its memory may still be in use by queued work.
        if place.owner_pid == os.getpid():
            copy.view(-1).copy_(exported[place.token].view(-1))
            torch.cuda.synchronize()
            return copy
        base = cuda_driver.open_memory(place.allocation)
        try:
            cuda_driver.copy_memory(copy.data_ptr(), base + place.offset, copy.nbytes)
            torch.cuda.synchronize()
        finally:
            cuda_driver.close_memory(base)
    return copy
