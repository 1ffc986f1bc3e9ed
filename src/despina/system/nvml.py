"""GPU readings from NVML, which uses no GPU memory."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import pynvml

# By Triton's name for it: its meaning, and how to read it.
READINGS: dict[str, tuple[str, Callable[[Any], float]]] = {
    "nv_gpu_utilization": (
        "Share of the time in which a kernel ran",
        lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    ),
    "nv_gpu_memory_total_bytes": ("Memory", lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total),
    "nv_gpu_memory_used_bytes": ("In use", lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used),
    "nv_gpu_power_usage": ("Watts", lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
    "nv_gpu_power_limit": ("Watts", lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000),
    "nv_energy_consumption": (
        "Joules since the driver was loaded",
        lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    ),
}


def read_all() -> dict[str, dict[str, float]]:
    """By metric, and then by UUID. What a GPU does not report is left out."""
    found: dict[str, dict[str, float]] = {}
    for uuid, gpu in _handles().items():
        for name, (_, read) in READINGS.items():
            with suppress(pynvml.NVMLError):
                value = read(gpu)
                found.setdefault(name, {})[uuid] = value
    return found


def free_bytes(pci_bus_id: bytes) -> int | None:
    with suppress(pynvml.NVMLError):
        if _handles():
            gpu = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
            return int(pynvml.nvmlDeviceGetMemoryInfo(gpu).free)
    return None


@cache
def _handles() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {pynvml.nvmlDeviceGetUUID(each): each for each in handles}
    except pynvml.NVMLError:
        return {}
