"""What a user may decide about an engine. `None` leaves the choice to the engine."""

import re
from typing import Literal, get_args

import msgspec

from despina.errors import StartupError

DType = Literal["auto", "bfloat16", "float16", "float32"]
LoadFormat = Literal["auto", "safetensors", "dummy"]


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    dtype: DType = "auto"
    max_seq_len: int | None = None  # Prompt and output together.
    max_batch_size: int | None = None  # Sequences that run at once; the rest wait.
    max_num_tokens: int | None = None  # Tokens in one step. Longer prompts take several.
    kv_cache_tokens: int | None = None
    load_format: LoadFormat = "auto"
    # Unless `kv_cache_tokens` is given: a ceiling, and the share of a GPU's free memory to take.
    max_kv_cache_tokens: int | None = None
    gpu_memory_fraction: float = 0.9
    # Other engines that will start on this GPU, and the size of their weights.
    engines_to_come: int = 0
    bytes_to_come: int = 0
    reuse_prefixes: bool = True
    may_preempt: bool = True  # Or else a sequence starts only when all that it may need is free.

    def __post_init__(self) -> None:
        if not (
            isinstance(self.device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)
        ):
            raise StartupError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        for name, choices in (("dtype", get_args(DType)), ("load_format", get_args(LoadFormat))):
            if (value := getattr(self, name)) not in choices:
                raise StartupError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        least = {"max_seq_len": 2, "max_batch_size": 1, "max_num_tokens": 1, "kv_cache_tokens": 2}
        if not 0 < self.gpu_memory_fraction <= 1:
            raise StartupError("gpu_memory_fraction must be above 0 and at most 1.")
        for name, minimum in (least | {"max_kv_cache_tokens": 2}).items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < minimum):
                raise StartupError(
                    f"{name} must be a whole number of at least {minimum}, not {value!r}."
                )
