"""Reading the layouts of quantised checkpoints: AWQ, GPTQ, fp8, fp4 and compressed-tensors."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from despina.kernels.quantised import FP8, Quantised
from despina.models.weights.quantization_config import QuantizationConfig

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # For each of eight outputs, its place in their word.

Read = Callable[[str], Tensor | None]  # One of a module's tensors by its suffix, on the device.


def read_quantised(
    read: Read, quantization: QuantizationConfig, rows: int, columns: int
) -> Quantised | None:
    """None if the module was left as it was. Raises `ValueError` if its tensors do not fit."""

    def need(*suffixes: str) -> Tensor:
        for suffix in suffixes:
            if (tensor := read(suffix)) is not None:
                return tensor
        raise ValueError(f"it has no {suffixes[0]}")

    group_of: Tensor | None = None
    zeros: Tensor | None
    if (packed := read("qweight")) is not None:
        bits = 4 if quantization.kind == "int4" else 8
        scales, zeros = need("scales").T, need("qzeros")
        if quantization.method == "gptq":  # Its first format took one off each zero, with borrows.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        zeros = _unpacked(zeros, bits)
        if quantization.method == "awq":
            codes, zeros = (
                each.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
                for each in (_unpacked(packed, bits), zeros)
            )
        else:
            codes, zeros, group_of = _unpacked(packed.T, bits), zeros.T, read("g_idx")
    elif (packed := need("weight_packed", "weight_blocks", "weight")).dtype == torch.uint8:
        return _fp4(packed, _numbers(need("weight_scale", "weight_scales")), read, rows, columns)
    elif packed.dtype == torch.int32:
        bits = 4 if packed.shape[1] == -(-columns // 8) else 8
        codes, scales = _unpacked(packed, bits)[:, :columns], need("weight_scale")
        zeros, group_of = read("weight_zero_point"), read("weight_g_idx")
        if zeros is None:
            zeros = torch.full_like(scales, 2 ** (bits - 1))
        elif zeros.dtype == torch.int32:
            zeros = _unpacked(zeros.T, bits).T[:rows]
        else:
            zeros = zeros.float() + 2 ** (bits - 1)
    elif packed.dtype in (FP8, torch.int8):
        codes, bits, scales = packed, 0, _numbers(need("weight_scale", "weight_scale_inv"))
        zeros, group_of = read("weight_zero_point"), read("weight_g_idx")
    else:
        return None
    _check_shape(codes, rows, columns)
    scales, zeros = (
        _for_each_row(scales, rows),
        None if zeros is None else _for_each_row(zeros, rows),
    )
    if bits == 8 and zeros is not None:
        codes, zeros = (codes ^ 128).view(torch.int8), zeros - 128
    if bits != 4 and zeros is not None and not zeros.any():
        zeros = None
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError("its zeros and its scales differ in shape")
    group = _span(columns, scales.shape[1])
    if codes.dtype == FP8:
        return _in_group_order(
            Quantised("fp8", codes.view(torch.uint8), scales, None, group), group_of
        )
    weight = Quantised("int4" if bits == 4 else "int8", codes, scales, zeros, group)
    return _in_group_order(weight, group_of)


def _fp4(octets: Tensor, scales: Tensor, read: Read, rows: int, columns: int) -> Quantised:
    """mxfp4, or NVFP4, whose scales have a scale of their own."""
    _check_shape(codes := _nibbles(octets), rows, columns)
    if (factor := read("weight_scale_2")) is not None:  # ModelOpt's.
        scales = scales * factor
    if (divisor := read("weight_global_scale")) is not None:  # That of compressed-tensors.
        scales = scales / divisor
    scales = _for_each_row(scales, rows)
    return Quantised("fp4", codes, scales, None, _span(columns, scales.shape[1]))


def _check_shape(codes: Tensor, *shape: int) -> None:
    if codes.shape != shape:
        raise ValueError(f"it is {list(codes.shape)}, but config.json implies {list(shape)}")


def _numbers(scales: Tensor) -> Tensor:
    """Scales that are stored as bytes are biased exponents (ue8m0)."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, from the low bits up, as uint8."""
    if words.dtype != torch.int32 or words.dim() != 2:
        raise ValueError("it is not packed in a matrix of int32")
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else _nibbles(octets)


def _for_each_row(table: Tensor, rows: int) -> Tensor:
    """It may be for the whole matrix, for each row, or for blocks of rows."""
    table = table.float().reshape(len(table) if table.dim() else 1, -1)
    return table.repeat_interleave(_span(rows, len(table)), 0)[:rows]


def _span(size: int, count: int) -> int:
    span = size if count == 1 else 1 << (-(-size // count) - 1).bit_length()
    if -(-size // span) != count:
        raise ValueError(f"{count} scales do not divide {size} values into powers of two")
    return span


def _in_group_order(weight: Quantised, group_of: Tensor | None) -> Quantised:
    """GPTQ may have grouped the inputs by their importance, and not as they lie."""
    if group_of is None or (group_of < 0).all():
        return weight
    groups, order = group_of.sort(stable=True)
    regular = torch.arange(weight.shape[1], device=groups.device) // weight.group
    if not torch.equal(groups.long(), regular):
        raise ValueError("its g_idx makes groups of uneven sizes")
    if torch.equal(groups, group_of):
        return weight
    return replace(weight, codes=weight.codes[:, order], order=order)
