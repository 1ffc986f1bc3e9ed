"""Choosing the device, the precision and the kernels."""

import os

import torch

from despina.errors import StartupError
from despina.kernels.interface import Backend
from despina.kernels.reference import ReferenceBackend
from despina.models.specs import ModelSpec
from despina.protocol.settings import EngineSettings
from despina.system import cuda_driver

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_LEAST_CAPABILITY = (8, 0)


def take_device(settings: EngineSettings, warnings: list[str]) -> torch.device:
    device = _choose_device(settings, warnings)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if settings.kv_cache_dtype == "fp8" and torch.cuda.get_device_capability() < (8, 9):
            raise StartupError("--kv-cache-dtype fp8 needs Ada, Hopper or later. Leave it out.")
    elif settings.cpu_sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // settings.cpu_sharers, 1))
    return device


def _choose_device(settings: EngineSettings, warnings: list[str]) -> torch.device:
    automatic = settings.device == "auto"
    if settings.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available() and cuda_driver.has_gpu():
        problem = f"This machine has a GPU that cannot be used: {_why_unusable()}."
        if not automatic:
            raise StartupError(problem)
        warnings.append(f"{problem} THE MODEL RUNS ON THE CPU, many times slower.")
    if automatic and not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(settings.device.partition(":")[2] or settings.gpu)
    if index >= (count := torch.cuda.device_count()):
        found = f"finds {count} GPUs" if torch.version.cuda else "is built for CPUs only"
        raise StartupError(
            f"The device is cuda:{index}, but this PyTorch {found}. Check the installation, "
            "the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    device = torch.device("cuda", index)
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        problem = f"{torch.cuda.get_device_name(device)} is too old: despina needs Ampere or later."
        if not automatic:
            raise StartupError(f"{problem} Use another GPU, or --device cpu.")
        warnings.append(f"{problem} It runs on the CPU instead.")
        return torch.device("cpu")
    return device


def _why_unusable() -> str:
    if not torch.version.cuda:
        return "this PyTorch is built for CPUs only. Install a build for CUDA"
    return cuda_driver.driver_fault() or (
        f"this PyTorch needs a driver for CUDA {torch.version.cuda}. Update the driver, or install "
        "a PyTorch that is built for it"
    )


def choose_dtype(spec: ModelSpec, settings: EngineSettings, device: torch.device) -> torch.dtype:
    """Of the weights. By default it is the checkpoint's, but never fp32 on a GPU."""
    if settings.quantization == "stored" and not spec.quantization:
        raise StartupError(
            "--quantization names a stored format, but the checkpoint is not quantised. Leave it "
            "out, or give int4, int8 or fp8 to quantise the weights as they load."
        )
    if spec.quantization and settings.quantization not in (None, "stored", spec.quantization.kind):
        raise StartupError(
            f"The checkpoint is {spec.quantization.kind} already. Leave --quantization out."
        )
    if spec.not_native and settings.quantization:
        raise StartupError(
            f"{spec.not_native}, and so cannot quantise this model. Leave --quantization out."
        )
    if spec.not_native and device.type == "cpu" and settings.dtype == "auto":
        return torch.float32  # PyTorch's own GEMMs in 16 bits are slow on most CPUs.
    dtype = _DTYPES.get(spec.dtype if settings.dtype == "auto" else settings.dtype, torch.float32)
    if device.type == "cpu" or dtype != torch.float32:
        return dtype
    if settings.dtype == "float32":
        raise StartupError(
            "--dtype float32 works only on the CPU. Use bfloat16 or float16, or --device cpu."
        )
    return torch.bfloat16


def check_deterministic(spec: ModelSpec, settings: EngineSettings, device: torch.device) -> None:
    lacking = {
        "a model that runs through transformers": spec.not_native,
        "a model that pools, or takes speech": spec.pooling or spec.speech,
        "recurrent layers on a GPU": spec.is_recurrent and device.type == "cuda",
        "LoRA adapters": settings.lora_modules,
    }
    if what := next((what for what, applies in lacking.items() if applies), None):
        raise StartupError(f"--deterministic does not work with {what}. Leave it out.")


def cpu_backend(settings: EngineSettings, warnings: list[str]) -> Backend:
    try:
        from despina.kernels import cpu
    except ImportError as error:
        reason: str | None = f"Numba cannot be imported ({error})"
    else:
        reason = cpu.unavailable_reason()
        if settings.kv_cache_dtype == "fp8":
            reason = "the CPU's kernels have no --kv-cache-dtype fp8"
        if not reason:
            return cpu.CpuBackend()
    if settings.deterministic:
        raise StartupError(f"--deterministic needs the CPU's own kernels, but {reason}.")
    warnings.append(f"Running on plain PyTorch, which is several times slower, because {reason}.")
    return ReferenceBackend()


def describe(device: torch.device, ranks: int) -> str:
    threads = torch.get_num_threads()
    name = f"CPU ({threads} thread{'s' * (threads > 1)})"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    return name if ranks == 1 else f"{ranks} x {name}"
