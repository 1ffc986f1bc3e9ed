"""Kernels for CPUs, compiled by Numba for the machine that they run on."""

from despina.kernels.cpu.backend import CpuBackend, unavailable_reason

__all__ = ["CpuBackend", "unavailable_reason"]
