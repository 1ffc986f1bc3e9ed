"""A checkpoint's config.json, read if possible without `transformers`, which is slow to import."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from despina.errors import StartupError
from despina.models.families import ENCODERS, FAMILIES
from despina.models.families.base import Family, Unsupported
from despina.models.families.whisper import read_whisper
from despina.models.files import read_json
from despina.models.overrides import overridden
from despina.models.pooling_config import is_classifier, is_for_pooling, read_pooling
from despina.models.specs import ModelSpec
from despina.models.specs.pooling import EncoderSpec
from despina.models.specs.vision import vision_of
from despina.models.weights.quantization_config import QuantizationConfig, read_quantization_config
from despina.protocol.settings import Runner
from despina.system import trust
from despina.system.spelling import quoted

_GENERATING = "ForCausalLM", "ForConditionalGeneration"
_OWN_CODE = (
    "The checkpoint has its own class {}, but runs as a plain {} model, whose answers may differ. "
    "Its own code needs --trust-remote-code, with no quantisation, adapters or tensor parallelism."
)


def read_config(
    folder: Path,
    overrides: Mapping[str, Any] | None = None,
    runner: Runner = "auto",
    *,
    own_code: bool = False,
) -> ModelSpec:
    """`own_code` prefers the checkpoint's class in `auto_map`, if it is trusted, to a family."""
    path = folder / "config.json"
    config = overridden(read_json(path), overrides)
    if "pretrained_config" in config or "build_config" in config or "mapping" in config:
        raise tensorrt_folder(folder)
    quantization = _quantization(path, config)
    if config.get("model_type") == "whisper":
        return replace(read_whisper(folder, config), quantization=quantization)
    if runner == "pooling" or (runner == "auto" and is_for_pooling(folder, config)):
        return _pooling_model(path, config, quantization)
    try:
        family = _family_of(config)
        spec = _with_vision(
            replace(described(path, family, config), quantization=quantization), config
        )
        if not (own_class := own_class_of(config)) or family.is_published_with_code:
            return spec
        if own_code and trust.trusts_remote_code() and not quantization:
            raise Unsupported(f"the checkpoint's own class {quoted(own_class)}")
        return replace(spec, warnings=(_OWN_CODE.format(quoted(own_class), spec.model_type),))
    except Unsupported as missing:
        reason = f"despina has no code for {missing}"
    return _through_transformers(path, config, reason, quantization)


def read_mtp(folder: Path, overrides: Mapping[str, Any] | None) -> ModelSpec:
    """The checkpoint's layer for multi-token prediction, as a model of its own."""
    path = folder / "config.json"
    config = overridden(read_json(path), overrides)
    try:
        mtp = _family_of(config).from_config(config).mtp()
    except Unsupported:
        raise StartupError(
            f"despina knows no MTP layer of {config.get('model_type')}. Try eagle3 or ngram."
        ) from None
    return replace(mtp, quantization=_quantization(path, config))


def _quantization(path: Path, config: dict[str, Any]) -> QuantizationConfig | None:
    try:
        stored = config.get("quantization_config") or config.get("compression_config")
        stored = _modelopt_config(path.parent) or stored
        return read_quantization_config(stored) if stored else None
    except ValueError as error:
        raise StartupError(
            f"{path} has a quantization_config that despina cannot load: {error}. Serve the 16-bit "
            "checkpoint that it was made from, with --quantization."
        ) from None


def _with_vision(spec: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    try:
        return replace(spec, vision=vision_of(config))
    except (ValueError, TypeError, ArithmeticError, msgspec.ValidationError) as error:
        return replace(
            spec, warnings=(f"It takes no images, since in its vision_config: {error}.",)
        )


def _pooling_model(
    path: Path, config: dict[str, Any], quantization: QuantizationConfig | None
) -> ModelSpec:
    model_type, is_scored = f"{config.get('model_type')}", is_classifier(config)
    is_causal = config.get("is_causal", True) and not config.get("use_bidirectional_attention")
    is_decoder = model_type in FAMILIES and is_causal
    pooling = read_pooling(path.parent, config, "lasttoken" if is_decoder else "mean")
    try:
        if config.get("auto_map"):
            raise Unsupported("the checkpoint's own class")
        if model_type in ENCODERS:
            spec = described(path, ENCODERS[model_type], config)
        elif is_decoder and pooling.mode == "lasttoken" and not is_scored:
            spec = described(path, FAMILIES[model_type], config)
        else:
            raise Unsupported(f"{model_type} with this pooling")
    except Unsupported as missing:
        reason = f"despina has no code for {missing}"
        spec = _through_transformers(path, config, reason, quantization, pools=True)
        spec = replace(spec, encoder=EncoderSpec(config.get("type_vocab_size") or 1))
    dense = spec.encoder.head if spec.encoder and is_scored else pooling.dense
    width = 1 if is_scored else dense[-1].outputs if dense else spec.hidden_size
    segments = spec.encoder.num_segments if spec.encoder else 1
    info = msgspec.structs.replace(pooling.info, width=width, num_segments=segments)
    return replace(
        spec, quantization=quantization, pooling=pooling._replace(dense=dense, info=info)
    )


def _through_transformers(
    path: Path,
    config: dict[str, Any],
    reason: str,
    quantization: QuantizationConfig | None,
    *,
    pools: bool = False,
) -> ModelSpec:
    from despina.models.transformers_backend.config import common_fields

    try:
        fields = common_fields(path, config, pools=pools)
    except StartupError as error:
        if f"{config.get('model_type')}" not in FAMILIES:
            raise
        raise StartupError(f"{reason}, and transformers cannot stand in: {error}") from None
    if quantization:
        raise StartupError(f"{reason}, and so cannot load {path}'s quantised weights. Use 16 bits.")
    stored_bytes = sum(each.stat().st_size for each in path.parent.glob("model*.safetensors"))
    stored_values = stored_bytes // (4 if fields["dtype"] in (None, "float32") else 2)
    return replace(described(path, Family, fields), not_native=reason, stored_values=stored_values)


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


def described(path: Path, family: type[Family], config: dict[str, Any]) -> ModelSpec:
    try:
        return family.from_config(config).model()
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {error}. Correct it.") from None
    except ValueError as error:
        raise StartupError(f"{path} cannot be served: {error}.") from None


def tensorrt_folder(folder: Path) -> StartupError:
    return StartupError(
        f"{folder} was built for TensorRT-LLM. despina needs no engine: give it the Hugging Face "
        "checkpoint that this was built from, by folder or by hub name."
    )
