"""A checkpoint's quantization_config, reduced to what its tensors do not tell by themselves."""

from typing import Any, Literal

import msgspec

from despina.protocol.settings import Quantization
from despina.system.spelling import quoted

_LAYOUTS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"


class QuantizationConfig(msgspec.Struct, frozen=True):
    method: Literal["awq", "gptq", "gptq_v2", "other"]
    kind: Quantization  # If the layers differ, the widest.


def read_quantization_config(given: Any) -> QuantizationConfig:
    """Raises `ValueError`, with what despina cannot do."""
    try:
        return _read({key: _lowered(value) for key, value in given.items() if value is not None})
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it is not in the form that its library writes") from None


def _read(given: dict[str, Any]) -> QuantizationConfig:
    method = given.get("quant_method")
    if method in ("fp8", "fbgemm_fp8"):
        _check_groups(*given.get("weight_block_size", ()))
        return QuantizationConfig("other", "fp8")
    if method == "compressed-tensors":
        return _of_compressed_tensors(given)
    if method not in ("awq", "gptq"):
        raise ValueError(
            f"quant_method is {quoted(method)}, and despina has awq, gptq, fp8 and "
            "compressed-tensors"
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


def _of_compressed_tensors(given: dict[str, Any]) -> QuantizationConfig:
    sparse = (given.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or given.get("transform_config"):
        raise ValueError("despina has neither sparse layouts nor transforms")
    kinds: list[Quantization] = []
    for group in given["config_groups"].values():
        weights, layout = group["weights"], group.get("format") or given["format"]
        if layout not in _LAYOUTS or (weights.get("type") == "float" and weights["num_bits"] != 8):
            raise ValueError(f"its format is {quoted(layout)}; despina has {', '.join(_LAYOUTS)}")
        _check_groups(weights.get("group_size"), *weights.get("block_structure") or ())
        kinds.append(
            "fp8" if weights.get("type") == "float" else _integer_kind(weights["num_bits"])
        )
    return QuantizationConfig("other", min(kinds, key="int4".__eq__))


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
