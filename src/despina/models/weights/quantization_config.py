"""A checkpoint's quantization_config, reduced to what its tensors do not tell by themselves."""

from typing import Any, Literal

import msgspec

from despina.protocol.settings import Quantization, WeightKind
from despina.system.spelling import quoted

_FP4_LAYOUTS = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_LAYOUTS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", *_FP4_LAYOUTS


class QuantizationConfig(msgspec.Struct, frozen=True):
    method: Literal["awq", "gptq", "gptq_v2", "other"]
    kind: WeightKind  # If the layers differ, the narrowest.
    # These two serve for estimates of size, and to give random weights the same form.
    group: int | None = None  # Inputs for each scale of fp8 or fp4, unless that is all of them.
    experts_only: bool = False


_MODELOPT = {
    "FP8": QuantizationConfig("other", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantizationConfig("other", "fp8"),
    "FP8_PB_WO": QuantizationConfig("other", "fp8", 128),
    "NVFP4": QuantizationConfig("other", "fp4", 16),
    "W4A16_NVFP4": QuantizationConfig("other", "fp4", 16),
}


def read_quantization_config(given: Any) -> QuantizationConfig:
    """Raises `ValueError`, with what despina cannot do."""
    try:
        return _read({key: _lowered(value) for key, value in given.items() if value is not None})
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it is not in the form that its library writes") from None


def _read(given: dict[str, Any]) -> QuantizationConfig:
    method = given.get("quant_method")
    if method in ("fp8", "fbgemm_fp8"):
        _check_groups(*(block := given.get("weight_block_size", ())))
        return QuantizationConfig("other", "fp8", *block[1:2])
    if method == "mxfp4":
        return QuantizationConfig("other", "fp4", 32, experts_only=True)
    if "quant_algo" in given or f"{method}".startswith("modelopt"):
        return _of_modelopt(given)
    if method == "compressed-tensors":
        return _of_compressed_tensors(given)
    if method not in ("awq", "gptq"):
        raise ValueError(
            f"quant_method is {quoted(method)}, and despina has awq, gptq, fp8, mxfp4, modelopt "
            "and compressed-tensors"
        )
    _check_groups(given.get("group_size"))
    if method == "awq":
        if given.get("version", given.get("format", "gemm")) != "gemm" or given.get("bits", 4) != 4:
            raise ValueError("despina has AWQ's gemm version only, at 4 bits")
        return QuantizationConfig("awq", "int4")
    layout = given.get("checkpoint_format", given.get("format", "gptq"))
    if layout not in ("gptq", "gptq_v2") or given.get("is_marlin_format"):
        raise ValueError("despina has the checkpoint formats gptq and gptq_v2 only")
    return QuantizationConfig(layout, _integer_kind(given["bits"]))


def _of_modelopt(given: dict[str, Any]) -> QuantizationConfig:
    layers = (
        given["quantized_layers"].values() if given["quant_algo"] == "mixed_precision" else [given]
    )
    algorithms = sorted({each["quant_algo"].upper() for each in layers})
    if unknown := [each for each in algorithms if each not in _MODELOPT]:
        raise ValueError(
            f"its quant_algo is {quoted(unknown[0])}; despina has {', '.join(_MODELOPT)}"
        )
    return _narrowest([_MODELOPT[each] for each in algorithms])


def _of_compressed_tensors(given: dict[str, Any]) -> QuantizationConfig:
    sparse = (given.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or given.get("transform_config"):
        raise ValueError("despina has neither sparse layouts nor transforms")
    forms = []
    for group in given["config_groups"].values():
        weights, layout = group["weights"], group.get("format") or given["format"]
        is_float, bits = weights.get("type") == "float", weights["num_bits"]
        if layout not in _LAYOUTS or (is_float and bits != (4 if layout in _FP4_LAYOUTS else 8)):
            raise ValueError(f"its format is {quoted(layout)}; despina has {', '.join(_LAYOUTS)}")
        _check_groups(weights.get("group_size"), *weights.get("block_structure") or ())
        kind: WeightKind = ("fp4" if bits == 4 else "fp8") if is_float else _integer_kind(bits)
        size = weights.get("group_size") or (weights.get("block_structure") or [None])[-1]
        forms.append(QuantizationConfig("other", kind, size if is_float else None))
    return _narrowest(forms)


def _narrowest(forms: list[QuantizationConfig]) -> QuantizationConfig:
    """So that no model which fits is refused for its estimated size."""
    return min(forms, key=lambda each: each.kind.endswith("8"))


def _integer_kind(bits: object) -> Quantization:
    if bits not in (4, 8):
        raise ValueError(f"its weights have {quoted(bits)} bits, and despina has 4 and 8")
    return "int4" if bits == 4 else "int8"


def _check_groups(*sizes: Any) -> None:
    for size in sizes:
        if size not in (None, -1) and (size < 1 or size & (size - 1)):
            raise ValueError(f"its groups of {size} are not a power of two")


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
