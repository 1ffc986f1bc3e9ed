"""Dequantising to 16-bit floats, two to a register, with bit operations: `cvt` is too slow.

- int4: a float's lowest eight bits count in even steps, so either nibble of that byte can stay
  where it is. The FMA that adds the offset also scales it up from the subnormal range.
- int8: its low seven bits go into a float whose last place is worth 1, and its sign picks what to
  subtract from that.
- fp8: its bits move to their places in the wider float, and a multiplication corrects the exponent.
- fp4: the same, and its scale includes that correction.
"""

from typing import Any

import torch
import triton
import triton.language as tl

# What an int4 code of 1 becomes: the smallest subnormal times the largest power of two.
INT4_UNIT = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9}
# What the bits of an fp4 code, in their places in the wider float, are too small by.
FP4_FACTOR = {torch.bfloat16: 2.0**126, torch.float16: 2.0**14}

_FP16_UNIT = tl.constexpr(INT4_UNIT[torch.float16])
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _assembly(kind: str, slab: int | None, dtype: Any, tables: int) -> str:
    """PTX whose operands are the results, the codes, and the first `tables` of: offsets, scales."""
    is_bf16 = dtype == tl.bfloat16
    fma = "fma.rn.bf16x2" if is_bf16 else "fma.rn.f16x2"
    base, one = (0x4300, 0x3F80) if is_bf16 else (0x6400, 0x3C00)
    # For each result, which two of the four bytes to take, each followed by its sign.
    picks = [0x9180, 0xB3A2] if slab is None else [0xB391 if slab else 0xA280]
    lines = [".reg .b32 t, u, codes, one, by, nothing", f"mov.b32 codes, ${len(picks)}"]
    lines += [f"mov.b32 one, {one * 0x10001}", "mov.b32 by, one", "mov.b32 nothing, 0x80008000"]
    for result, pick in enumerate(picks):
        if kind == "int4":
            byte, nibble = divmod(slab or 0, 2)
            factor = ((0x7F00, 0x7D00) if is_bf16 else (0x7800, 0x6800))[nibble]
            lines += [f"shr.u32 t, codes, {8 * byte}", f"and.b32 t, t, {0x000F000F << 4 * nibble}"]
            lines += [f"mov.b32 by, {factor * 0x10001}"]
        elif kind == "fp4":
            # One copy of the nibble has its sign in place, and another its magnitude.
            byte, nibble = divmod(slab or 0, 2)
            lines += [f"shr.u32 t, codes, {8 * byte}", f"and.b32 t, t, {0x000F000F << 4 * nibble}"]
            if is_bf16:
                lines += [f"mul.lo.u32 t, t, {0x1040 >> 4 * nibble}", "and.b32 t, t, 0x81C081C0"]
            else:
                lines += [f"shl.b32 u, t, {12 - 4 * nibble}", f"shl.b32 t, t, {9 - 4 * nibble}"]
                lines += ["lop3.b32 t, t, u, 0x8E008E00, 0xA8"]
            lines += [f"{fma} $0, t, ${3 - nibble}, nothing"]
            continue
        elif kind == "int8":
            lines += [f"shr.u32 t, codes, {8 * (slab or 0)}"]
            lines += [f"lop3.b32 u, t, 0x00800080, {(base | 0x8000) * 0x10001}, 0xEA"]
            lines += [f"lop3.b32 t, t, 0x007F007F, {base * 0x10001}, 0xEA", f"{fma} t, t, one, u"]
        else:
            shift, mask, factor = (4, 0x87F0, 0x7B80) if is_bf16 else (7, 0xBF80, 0x5C00)
            lines += [f"prmt.b32 t, codes, 0, {pick}"]
            lines += [f"shl.b32 t, t, {shift}", f"and.b32 t, t, {mask * 0x10001}"]
            lines += [f"mov.b32 by, {factor * 0x10001}"]
            lines += [] if tables else [f"{fma} t, t, by, nothing"]
        lines += [f"{fma} t, t, by, $2", f"{fma} t, t, $3, nothing"][:tables]
        lines += [f"mov.b32 ${result}, t"]
    return f"{{ {'; '.join(lines)}; }}"


@triton.jit
def dequantise(
    codes: tl.tensor,
    offsets: "tl.tensor | None",
    scales: "tl.tensor | None",
    KIND: tl.constexpr,
    SLAB: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """(value + offset) * scale, for a field of int16 codes. With no `SLAB`, they are fp8 bytes.

    int4 must have offsets. fp4 has none: in their place are the scales of its odd slabs.
    """
    TABLES: tl.constexpr = 0 if offsets is None else 1 if scales is None else 2
    if _INTERPRETED and KIND == "fp4":  # The interpreter has no inline PTX, and no bf16.
        nibbles = codes >> (4 * SLAB)
        values = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(DTYPE, bitcast=True)
        values *= offsets if SLAB % 2 else scales
    elif _INTERPRETED:
        if KIND == "int4":
            values = ((codes >> (4 * SLAB)) & 15).to(DTYPE) * _FP16_UNIT
        else:
            signed = (codes >> 8 if SLAB else codes).to(tl.int8)
            if KIND == "int8":
                values = signed.to(DTYPE)
            else:
                values = ((signed.to(tl.int16) << 7) & -0x4080).to(DTYPE, bitcast=True) * 256
        if TABLES > 0:
            values += offsets
        if TABLES > 1:
            values *= scales
    else:
        values = tl.inline_asm_elementwise(
            _assembly(KIND, SLAB, DTYPE, TABLES),
            "=r,=r,r"
            if SLAB is None
            else "=r,r,r,r"
            if TABLES > 1
            else "=r,r,r"
            if TABLES
            else "=r,r",
            [codes, offsets, scales] if TABLES > 1 else [codes, offsets] if TABLES else [codes],
            dtype=DTYPE.value,
            is_pure=True,
            pack=4 if SLAB is None else 2,
        )
    return values
