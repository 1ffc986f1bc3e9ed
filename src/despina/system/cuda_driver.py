"""The few direct calls to the CUDA driver API. Failures are `OSError`s."""

import ctypes
import os
from functools import cache
from pathlib import Path

_LAZY_PEER_ACCESS = 1
_DEVICE_FILES = Path("/dev")


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def count_gpus() -> int:
    """Uses no GPU memory, and nor does `free_bytes`."""
    found = ctypes.c_int()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGetCount", ctypes.byref(found))
    except OSError:
        return 0
    return found.value


def has_gpu() -> bool:
    """Whether this process was given a GPU, usable or not."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def driver_fault() -> str | None:
    """What keeps the driver from starting, with the remedy."""
    try:
        _driver()
    except OSError:
        return (
            "libcuda.so.1 cannot be loaded. Add the driver's folder to LD_LIBRARY_PATH; on GKE it "
            "is /usr/local/nvidia/lib64"
        )
    try:
        _call("cuInit", 0)
    except OSError as error:
        return f"{error}. Check CUDA_VISIBLE_DEVICES, and that nvidia-smi works"
    return None


def free_bytes(gpu: int) -> int:
    """Where the driver does not tell, all of the GPU's memory."""
    bus, total = ctypes.create_string_buffer(32), ctypes.c_size_t()
    _call("cuDeviceTotalMem_v2", ctypes.byref(total), gpu)
    _call("cuDeviceGetPCIBusId", bus, len(bus), gpu)
    from despina.system import nvml

    free = nvml.free_bytes(bus.value)
    return total.value if free is None else min(free, total.value)


def export_memory(address: int) -> tuple[bytes, int]:
    """A CUDA IPC handle for the allocation, and the address's offset in it."""
    base, handle = ctypes.c_uint64(), _IpcHandle()
    _call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(address))
    _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return bytes(handle), address - base.value


def open_memory(handle: bytes) -> int:
    """Map a CUDA IPC handle. The memory outlives its owner, until it is closed here."""
    base, parsed = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), parsed, _LAZY_PEER_ACCESS)
    return base.value


def close_memory(base: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(base))


def copy_memory(target: int, source: int, size: int) -> None:
    _call("cuMemcpyDtoD_v2", *map(ctypes.c_uint64, (target, source, size)))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {status}")
