"""Reading LoRA adapters: PEFT's folders, and TensorRT-LLM's tensors."""

import hashlib
import logging
import math
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from despina.errors import InvalidRequest, StartupError
from despina.models.files import read_json
from despina.protocol.attachments import MAX_LORA_RANK, Adapter, FloatType, LoraPair
from despina.protocol.generation import EngineInfo
from despina.protocol.tensors import DTYPES, Array, as_floats

logger = logging.getLogger(__name__)

_NOT_NATIVE = "a model that runs through transformers takes no adapters"
_PEFT_NAME = re.compile(r"(?P<path>.*\.(?P<module>layers\.\d+\.[\w.]+))\.lora_[AB]\.weight")
_ROUTED = re.compile(r"\.(experts|block_sparse_moe|router|gate)\.")
_PEFT_TYPES = {"F32": DTYPES["FP32"], "F16": DTYPES["FP16"], "BF16": DTYPES["BF16"]}
# The values of init_lora_weights that leave the base model as it is. The others, such as PiSSA,
# subtract the adapter's starting point from it.
_PLAIN_INITS = {"true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"}
# Settings that are read here, that show in the stored tensors, or that matter only in training.
_PLAIN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "runtime_config", "r", "rank_pattern", "lora_alpha"),
    *("alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out", "bias", "target_modules"),
    *("target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "megatron_config"),
    *("megatron_core", "qalora_group_size", "init_lora_weights", "loftq_config", "eva_config"),
    *("corda_config", "astra_config", "lora_ga_config", "velora_config", "monteclora_config"),
}
# How PEFT names the settings that turn on a variant of LoRA, which computes something else.
_VARIANT = re.compile(r"use_.*|.*_config|lora_bias|alora_invocation_tokens|layer_replication")
# TensorRT-LLM's modules, by their numbers.
_MODULES = [[f"self_attn.{name}_proj" for name in names] for names in ("qkv", *"qkvo")]
_MODULES += [[f"mlp.{name}_proj"] for name in ("gate", "down", "up")]


def read_peft(folder: Path, info: EngineInfo) -> Adapter:
    """Raises `StartupError`."""
    config, path = read_json(folder / "adapter_config.json"), folder / "adapter_model.safetensors"
    try:
        stored: dict[str, Any] = dict(safetensors.deserialize(path.read_bytes()))
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"{path} cannot be read: {error}.") from None
    try:
        _check_plain_lora(config, folder)
        names = [name for name in sorted(stored) if not name.endswith(".lora_B.weight")]
        return _adapter([_peft_pair(name, stored, config, info) for name in names])
    except (ValueError, TypeError, LookupError, re.error) as error:
        raise StartupError(
            f"The adapter in {folder} cannot be served: {error}. Check that it is for this model, "
            "or merge it into the weights."
        ) from None


def from_tensors(weights: Array, config: Array, info: EngineInfo) -> Adapter:
    """A row of `config` is module, layer and rank, and that of `weights` has A and then B."""
    if not info.lora_shapes:
        raise InvalidRequest(f"is not supported: {_NOT_NATIVE}.", param="lora_weights")
    try:
        if weights.ndim != 2 or config.shape != (len(weights), 3):
            raise ValueError("each of its rows needs a row of 3 in lora_config")
        pairs = []
        for (number, layer, rank), row in zip(config.tolist(), as_floats(weights), strict=True):
            if number not in range(len(_MODULES)) or not 0 < rank <= MAX_LORA_RANK:
                raise ValueError(f"modules are 0 to 7, and ranks 1 to {MAX_LORA_RANK}")
            modules = [f"layers.{layer}.{each}" for each in _MODULES[number]]
            sizes = [_shape(modules[0], info)[0], *(_shape(each, info)[1] for each in modules)]
            if len(row) < (needed := rank * sum(sizes)):
                raise ValueError(f"module {number} at rank {rank} takes {needed} values")
            a, *bs, _ = np.split(row, rank * np.cumsum(sizes))
            pairs += [
                _pair(module, a.reshape(rank, -1), b.reshape(-1, rank), 1.0, info)
                for module, b in zip(modules, bs, strict=True)
            ]
        return _adapter(pairs)
    except ValueError as error:
        raise InvalidRequest(f"is not valid: {error}.", param="lora_weights") from None


def _check_plain_lora(config: dict[str, Any], folder: Path) -> None:
    if str(config.get("peft_type")).upper() != "LORA":
        raise ValueError("its peft_type is not LORA")
    if str(init := config.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        raise ValueError(f"its init_lora_weights is {init}, which may have changed the base model")
    others = [name for name, value in config.items() if value and name not in _PLAIN_SETTINGS]
    if variants := [name for name in others if _VARIANT.fullmatch(name)]:
        raise ValueError(f"it has {variants[0]}, which despina lacks")
    if others:
        logger.warning("The adapter in %s has unknown settings: %s.", folder, ", ".join(others))


def _peft_pair(
    name: str, stored: dict[str, Any], config: dict[str, Any], info: EngineInfo
) -> LoraPair:
    found, partner = _PEFT_NAME.fullmatch(name), name.replace(".lora_A.", ".lora_B.")
    if not info.lora_shapes:
        raise ValueError(_NOT_NATIVE)
    if _ROUTED.search(name):
        raise ValueError(f"it has {name}, and despina cannot adapt routed experts or their router")
    if not found or partner not in stored:
        raise ValueError(f"it has {name}, and {_adaptable(info)}")
    a, b = (
        as_floats(np.frombuffer(x["data"], _PEFT_TYPES[x["dtype"]]).reshape(x["shape"]))
        for x in (stored[name], stored[partner])
    )
    alphas = [
        alpha
        for pattern, alpha in (config.get("alpha_pattern") or {}).items()
        if re.fullmatch(rf"(.*\.)?({pattern})", found["path"].removeprefix("base_model.model."))
    ]
    alpha = float([*alphas, config.get("lora_alpha", 8)][0])
    scale = alpha / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
    return _pair(found["module"], a, b, scale, info)


def _shape(module: str, info: EngineInfo) -> tuple[int, int]:
    if module not in info.lora_shapes:
        raise ValueError(f"it adapts {module}, and {_adaptable(info)}")
    return info.lora_shapes[module]


def _adaptable(info: EngineInfo) -> str:
    names = ", ".join(dict.fromkeys(each.rpartition(".")[2] for each in info.lora_shapes))
    return f"only {names} can be adapted, in the model's {info.num_layers} layers"


def _pair(module: str, a: Array, b: Array, scale: float, info: EngineInfo) -> LoraPair:
    (inputs, outputs), rank = _shape(module, info), len(a)
    if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
        raise ValueError(f"its {module} is not for {inputs} inputs and {outputs} outputs")
    if not (np.isfinite(a).all() and np.isfinite(b).all() and math.isfinite(scale)):
        raise ValueError(f"its {module} has a value that is not finite")
    dtype: FloatType = "float16" if a.dtype == b.dtype == np.float16 else "float32"
    return LoraPair(module, rank, scale, dtype, *(x.astype(dtype).tobytes() for x in (a, b)))


def _adapter(pairs: list[LoraPair]) -> Adapter:
    if not pairs or len({each.module for each in pairs}) < len(pairs):
        raise ValueError("it must adapt some module, and none twice")
    digest = hashlib.sha256()
    for pair in pairs:
        digest.update(msgspec.msgpack.encode(pair))
    return Adapter(digest.digest(), max(each.rank for each in pairs), pairs)
