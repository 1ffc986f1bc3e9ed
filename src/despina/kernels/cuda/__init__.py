"""Kernels for NVIDIA GPUs from Ampere on, in the Triton language."""

from despina.kernels.cuda.backend import CudaBackend
from despina.kernels.cuda.copies import copy_runs
from despina.kernels.cuda.launch import Card, Policy, compiling_ahead

__all__ = ["Card", "CudaBackend", "Policy", "compiling_ahead", "copy_runs"]
