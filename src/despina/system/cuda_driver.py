"""The few direct calls to the CUDA driver API. Failures are `OSError`s."""

import ctypes
import os
from functools import cache
from pathlib import Path

_LAZY_PEER_ACCESS = 1
_DEVICE_FILES = Path("/dev")
_PINNED = _ON_DEVICE = 1
_READ_WRITE = 3


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _Location(ctypes.Structure):
    _fields_ = ("type", ctypes.c_int), ("id", ctypes.c_int)


class _AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location", _Location),
        ("win32_metadata", ctypes.c_void_p),
        ("flags", ctypes.c_ubyte * 8),
    )


class _AccessDesc(ctypes.Structure):
    _fields_ = ("location", _Location), ("flags", ctypes.c_int)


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


def page_bytes(gpu: int) -> int:
    """Addresses are reserved and mapped in multiples of this."""
    size = ctypes.c_size_t()
    _call("cuMemGetAllocationGranularity", ctypes.byref(size), ctypes.byref(_memory_of(gpu)), 0)
    return size.value


def reserve_addresses(size: int) -> int:
    address = ctypes.c_uint64()
    _call("cuMemAddressReserve", ctypes.byref(address), *map(ctypes.c_uint64, (size, 0, 0, 0)))
    return address.value


def free_addresses(address: int, size: int) -> None:
    _call("cuMemAddressFree", *map(ctypes.c_uint64, (address, size)))


def map_memory(address: int, size: int, gpu: int) -> None:
    """Put new memory behind reserved addresses. It lasts until they are unmapped."""
    handle, memory, zero = ctypes.c_uint64(), _memory_of(gpu), ctypes.c_uint64()
    span = ctypes.c_uint64(address), ctypes.c_uint64(size)
    _call("cuMemCreate", ctypes.byref(handle), span[1], ctypes.byref(memory), zero)
    try:
        _call("cuMemMap", *span, zero, handle, zero)
    finally:
        _call("cuMemRelease", handle)
    access = _AccessDesc(memory.location, _READ_WRITE)
    _call("cuMemSetAccess", *span, ctypes.byref(access), ctypes.c_size_t(1))


def unmap_memory(address: int, size: int) -> None:
    """It does not wait for the kernels that use the memory."""
    _call("cuMemUnmap", *map(ctypes.c_uint64, (address, size)))


def zero_memory(address: int, size: int) -> None:
    _call("cuMemsetD8_v2", ctypes.c_uint64(address), 0, ctypes.c_size_t(size))


def allocate_pinned(size: int) -> int:
    address = ctypes.c_uint64()
    _call("cuMemAllocHost_v2", ctypes.byref(address), ctypes.c_size_t(size))
    return address.value


def free_pinned(address: int) -> None:
    _call("cuMemFreeHost", ctypes.c_void_p(address))


def copy_pinned(target: int, source: int, size: int) -> None:
    """To pinned host memory, or from it."""
    _call("cuMemcpy", *map(ctypes.c_uint64, (target, source, size)))


def synchronize() -> None:
    _call("cuCtxSynchronize")


def _memory_of(gpu: int) -> _AllocationProp:
    return _AllocationProp(type=_PINNED, location=_Location(_ON_DEVICE, gpu))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {status}")
