"""What a user may decide about an engine. `None` leaves the choice to the engine."""

import re
from typing import Any, Literal, get_args

import msgspec

from despina.errors import StartupError
from despina.system.spelling import quoted

DType = Literal["auto", "bfloat16", "float16", "float32"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
Quantization = Literal["int4", "int8", "fp8"]
KvCacheDType = Literal["auto", "fp8"]
KvTransport = Literal["auto", "direct", "nixl", "tcp"]

MAX_RANKS = 4096


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    dtype: DType = "auto"
    max_seq_len: int | None = None  # Prompt and output together.
    max_batch_size: int | None = None  # Sequences that run at once; the rest wait.
    max_num_tokens: int | None = None  # Tokens in one step. Longer prompts take several.
    kv_cache_tokens: int | None = None
    load_format: LoadFormat = "auto"
    quantization: Quantization | None = None  # To round an ordinary checkpoint to, as it loads.
    kv_cache_dtype: KvCacheDType = "auto"
    # Unless `kv_cache_tokens` is given: a ceiling, and the share of a GPU's free memory to take.
    max_kv_cache_tokens: int | None = None
    gpu_memory_fraction: float = 0.9
    reuse_prefixes: bool = True
    may_preempt: bool = True  # Or else a sequence starts only when all that it may need is free.
    speculate: bool = False  # Guess tokens by looking up the latest ones in the sequence.
    lora_modules: tuple[str, ...] = ()  # Each is NAME=PATH, of a PEFT adapter.
    max_queue_size: int = 8192  # Sequences that may wait, beyond those that can run.
    watchdog_seconds: float = 120.0  # 0 is no limit.
    tp_size: int = 1  # Ranks that share the work of each step.
    kv_transport: KvTransport = "auto"
    # Each rank's place, which is worked out before any starts:
    gpu: int = 0  # Unless `device` names one.
    gpu_bytes: int | None = None  # Its share of a GPU that it does not have to itself.
    cpu_sharers: int = 1  # Ranks among which the cores are divided.

    @property
    def adapters(self) -> dict[str, str]:
        pairs = (map(str.strip, each.partition("=")[::2]) for each in self.lora_modules)
        return {name: path for name, path in pairs if name}

    def __post_init__(self) -> None:
        if not (
            isinstance(self.device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)
        ):
            raise StartupError(
                f"device must be auto, cpu, cuda or cuda:N, not {quoted(self.device)}."
            )
        kinds: dict[str, object] = {
            "dtype": DType,
            "load_format": LoadFormat,
            "kv_transport": KvTransport,
            "kv_cache_dtype": KvCacheDType,
        }
        if self.quantization is not None:
            kinds["quantization"] = Quantization
        for name, kind in kinds.items():
            if (value := getattr(self, name)) not in (choices := get_args(kind)):
                raise StartupError(
                    f"{name} must be one of {', '.join(choices)}, not {quoted(value)}."
                )
        least = {"max_seq_len": 2, "max_batch_size": 1, "max_num_tokens": 1, "kv_cache_tokens": 2}
        for name in ("reuse_prefixes", "speculate"):
            if type(getattr(self, name)) is not bool:
                raise StartupError(f"{name} must be true or false.")
        listed = self.lora_modules
        is_list = isinstance(listed, tuple | list) and all(isinstance(x, str) for x in listed)
        if not is_list or len(self.adapters) < len(listed) or not all(self.adapters.values()):
            raise StartupError("lora_modules must list NAME=PATH for each adapter, each name once.")
        if type(self.tp_size) is not int or not 1 <= self.tp_size <= MAX_RANKS:
            raise StartupError(
                f"tp_size must be from 1 to {MAX_RANKS}, not {quoted(self.tp_size)}."
            )
        if type(self.watchdog_seconds) not in (int, float) or not 0 <= self.watchdog_seconds < 1e6:
            raise StartupError("watchdog_seconds must be seconds, or 0 for no limit.")
        fraction = self.gpu_memory_fraction
        if type(fraction) not in (int, float) or not 0 < fraction <= 1:
            raise StartupError("gpu_memory_fraction must be above 0 and at most 1.")
        for name, minimum in (least | {"max_kv_cache_tokens": 2, "max_queue_size": 0}).items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < minimum):
                raise StartupError(
                    f"{name} must be a whole number of at least {minimum}, not {quoted(value)}."
                )


def fault_in(setting: str, value: Any, name: str) -> str | None:
    """What is wrong with that value for the setting, which the user knows as `name`."""
    try:
        EngineSettings(**{setting: value})
    except StartupError as error:
        return str(error).replace(setting, name, 1)
    return None
