"""A checkpoint's config.json, read if possible without `transformers`, which is slow to import."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from despina.errors import StartupError
from despina.models.families import FAMILIES
from despina.models.families.base import Family, Unsupported
from despina.models.overrides import overridden
from despina.models.specs import ModelSpec
from despina.models.weights.quantization_config import read_quantization_config
from despina.system import trust
from despina.system.spelling import quoted

_GENERATING = "ForCausalLM", "ForConditionalGeneration"
_OWN_CODE = (
    "The checkpoint has its own class {}, but runs as a plain {} model, whose answers may differ. "
    "Its own code needs --trust-remote-code, with no quantisation, adapters or tensor parallelism."
)


def read_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, *, own_code: bool = False
) -> ModelSpec:
    """`own_code` prefers the checkpoint's class in `auto_map`, if it is trusted, to a family."""
    path = folder / "config.json"
    config = overridden(read_json(path), overrides)
    if "pretrained_config" in config or "build_config" in config or "mapping" in config:
        raise tensorrt_folder(folder)
    try:
        stored = config.get("quantization_config") or config.get("compression_config")
        stored = _modelopt_config(folder) or stored
        quantization = read_quantization_config(stored) if stored else None
    except ValueError as error:
        raise StartupError(
            f"{path} has a quantization_config that despina cannot load: {error}. Serve the 16-bit "
            "checkpoint that it was made from, with --quantization."
        ) from None
    try:
        family = _family_of(config)
        spec = replace(_described(path, family, config), quantization=quantization)
        if not (own_class := own_class_of(config)) or family.is_published_with_code:
            return spec
        if own_code and trust.trusts_remote_code() and not quantization:
            raise Unsupported(f"the checkpoint's own class {quoted(own_class)}")
        return replace(spec, warnings=(_OWN_CODE.format(quoted(own_class), spec.model_type),))
    except Unsupported as missing:
        reason = f"despina has no code for {missing}"
    from despina.models.transformers_backend.config import common_fields

    try:
        fields = common_fields(path, config)
    except StartupError as error:
        if f"{config.get('model_type')}" not in FAMILIES:
            raise
        raise StartupError(f"{reason}, and transformers cannot stand in: {error}") from None
    if quantization:
        raise StartupError(f"{reason}, and so cannot load {path}'s quantised weights. Use 16 bits.")
    stored_bytes = sum(each.stat().st_size for each in folder.glob("model*.safetensors"))
    stored_values = stored_bytes // (4 if fields["dtype"] in (None, "float32") else 2)
    return replace(_described(path, Family, fields), not_native=reason, stored_values=stored_values)


def _modelopt_config(folder: Path) -> dict[str, Any] | None:
    """ModelOpt writes a file of its own. It has no `quant_algo` if only the cache has scales."""
    path = folder / "hf_quant_config.json"
    given = read_json(path).get("quantization") if path.is_file() else None
    return given if isinstance(given, dict) and given.get("quant_algo") else None


def own_class_of(config: dict[str, Any]) -> str | None:
    classes = config.get("auto_map")
    return classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None


def _family_of(config: dict[str, Any]) -> type[Family]:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    generates = not architectures or any(each in f"{architectures}" for each in _GENERATING)
    if f"{model_type}" not in FAMILIES or not generates:
        raise Unsupported(model_type)
    return FAMILIES[f"{model_type}"]


def _described(path: Path, family: type[Family], config: dict[str, Any]) -> ModelSpec:
    try:
        return family.from_config(config).model()
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {error}. Correct it.") from None
    except ValueError as error:
        raise StartupError(f"{path} cannot be served: {error}.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, it detects a byte-order mark.
        content = json.loads(path.read_bytes(), object_hook=_with_infinity)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(
            f"{path} is not valid JSON: {error}. Correct it, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return content


def _with_infinity(fields: dict[str, Any]) -> Any:
    """JSON has none, so `transformers` 5 writes it as an object."""
    return math.inf if fields == {"__float__": "Infinity"} else fields


def tensorrt_folder(folder: Path) -> StartupError:
    return StartupError(
        f"{folder} was built for TensorRT-LLM. despina needs no engine: give it the Hugging Face "
        "checkpoint that this was built from, by folder or by hub name."
    )
