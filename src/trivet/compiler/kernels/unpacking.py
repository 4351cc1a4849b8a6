"""Turning packed codes into pairs of halves, as a matrix unit takes them, with no conversion instruction.

One `lop3` masks two codes into the fractions of two halves, whose exponent makes the last place worth one. A fused
multiply-add then removes that exponent and the zero point exactly. The method is FasterTransformer's and Marlin's.

CUDA has these primitives, and so has SPIR-V for fp16 on a device with cooperative matrices.
"""

from trivet.compiler.graph.ops.packed import CodeLayout, as_integer, dequantised
from trivet.compiler.ir import BF16, F16, F32, U32, Const, DType, Expr, apply, bitcast

_FRACTION_BITS = {F16: 10, BF16: 7}
_FMA = {F16: "fma_f16x2", BF16: "fma_bf16x2"}
_BOTH = 0x10001  # Times 16 bits, it gives a word with those in each half.


def unpack_pair(
    layout: CodeLayout, dtype: DType, word: Expr, field: int, zero: Expr, scale: Expr | None = None
) -> Expr:
    """A field's two codes, less the zero point and times any scale, as a word of two halves."""
    fraction, start = _FRACTION_BITS[dtype], field * layout.bits
    if layout.bits > fraction or not (scale is None or _is_exact(scale, dtype)):
        return _through_floats(layout, dtype, word >> start, zero, Const(1, F32) if scale is None else scale)
    place = start % 8 if fraction >= 8 else 0  # Where the fraction has room, fields share one shift.
    masks = ((1 << layout.bits) - 1 << place) * _BOTH, _splat(Const(2**fraction, F32), dtype)
    pair = apply("and_or", word >> start - place if start > place else word, *masks)

    def fma(x: Expr, factor: Expr | float, term: Expr) -> Expr:
        if factor == 1 and dtype is F16:  # It spares a register for the constant. bf16 has no addition before sm_90.
            return apply("add_f16x2", x, term)
        return apply(_FMA[dtype], x, _splat(factor if isinstance(factor, Expr) else Const(factor, F32), dtype), term)

    # Once scaled, the halves hold `2 ** (fraction - place) + code`. A whole zero point fits in that fraction too.
    offset, whole = _splat(Const(-(2 ** (fraction - place)), F32), dtype), as_integer(zero)
    pair = fma(pair, 2.0**-place, offset if whole is None else whole * (_BOTH << place) + offset)
    if whole is None:
        pair = fma(_splat(zero, dtype), -1, pair)
    return pair if scale is None else fma(pair, scale, _splat(Const(-0.0, F32), dtype))


def _through_floats(layout: CodeLayout, dtype: DType, word: Expr, zero: Expr, scale: Expr) -> Expr:
    """For codes or scales that the halves can't hold."""
    low, high = (dequantised(half & (1 << layout.bits) - 1, zero, scale) for half in (word, word >> 16))
    return _bits(low, dtype) | _bits(high, dtype) << 16


def _bits(x: Expr, dtype: DType) -> Expr:
    return bitcast(x.to(dtype), DType.U16).to(U32)


def _splat(x: Expr, dtype: DType) -> Expr:
    return _bits(x, dtype) * _BOTH if isinstance(x, Const) else apply("splat_low", _bits(x, dtype))


def _is_exact(x: Expr, dtype: DType) -> bool:
    """Whether a float is known to lose nothing as a half."""
    return x.to(dtype).to(F32) is x
