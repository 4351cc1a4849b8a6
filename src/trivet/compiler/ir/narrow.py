"""The conversions of the narrow types, as arithmetic on their bits. They agree with ml_dtypes, but for the sign
of the zero that a NaN becomes in a type that has none.

Once a printer has expanded them, a narrow value is only a byte to move. A dialect with an instruction for one of them
leaves that one out.
"""

from typing import NamedTuple

import numpy as np

from trivet.compiler.ir.dtypes import F32, I32, U32, DType
from trivet.compiler.ir.expr import Apply, Const, Expr
from trivet.compiler.ir.simplify import apply, bitcast, clamp, maximum, minimum, select

_FRACTION_BITS = 23
_SIGN, _INFINITY, _NAN = 0x80000000, 0x7F800000, 0x7FC00000


def code_of(value: float, dtype: DType) -> int:
    """The bits of a number in this type."""
    with np.errstate(all="ignore"):
        return int(np.array(value, dtype.arithmetic.numpy).astype(dtype.numpy).view(f"u{dtype.itemsize}"))


def saturate(x: Expr, dtype: DType) -> Expr:
    """A float rounded to a narrow one. Beyond that one's range, infinity included, it is the nearest finite value."""
    return clamp(x.to(F32), -dtype.largest, dtype.largest).to(dtype)


def saturated(cast: Expr) -> Expr | None:
    """The `x` of `saturate(x, dtype)`, if this is one."""
    match cast:
        case Apply("cast", (Apply("min", (Apply("max", (x, Const(least))), Const(most))),)):
            return x if -least == most == cast.dtype.largest else None
    return None


def expand(node: Expr) -> Expr:
    """A cast to or from a narrow type, spelt out. Any other node stays as it is."""
    match node:
        case Apply("cast", (x,)) if node.dtype.is_narrow:
            return bitcast(encode(x, node.dtype).to(DType.U8), node.dtype)
        case Apply("cast", (x,)) if x.dtype.is_narrow:
            return decode(bitcast(x, DType.U8).to(U32), x.dtype)
    return node


def encode(x: Expr, dtype: DType) -> Expr:
    """The bits of `x` in a narrow type, as a word. `x` has that type's arithmetic type."""
    if not dtype.is_float:
        return x.to(U32) & (1 << dtype.bits) - 1
    return _encode_exponent(x) if dtype is DType.E8M0 else _encode_float(x, dtype)


def decode(code: Expr, dtype: DType) -> Expr:
    """The value of the low bits of a word, in a narrow type's arithmetic type. The other bits may be anything."""
    code, (least, _) = code & (1 << dtype.bits) - 1, dtype.limits
    if not dtype.is_float:
        return (apply("xor", code, -least).to(I32) + least if least else code).to(dtype.arithmetic)
    return _decode_exponent(code) if dtype is DType.E8M0 else _decode_float(code, dtype)


class _Format(NamedTuple):
    fraction_bits: int
    least_exponent: int  # Of a normal number.
    sign: int  # These three are codes.
    largest: int
    overflow: int  # That of infinity if it has one, or else of NaN, or else of its largest number.
    has_negative_zero: bool  # If not, that code is its one NaN.

    @staticmethod
    def of(dtype: DType) -> "_Format":
        largest, overflow, negative_zero = (code_of(x, dtype) for x in (dtype.largest, np.inf, -0.0))
        return _Format(
            dtype.finfo.nmant, dtype.finfo.minexp, 1 << dtype.bits - 1, largest, overflow, negative_zero != 0
        )

    @property
    def dropped_bits(self) -> int:
        return _FRACTION_BITS - self.fraction_bits

    @property
    def rebias(self) -> int:
        """What a float's bits exceed a code by, once their fractions are aligned."""
        return code_of(2.0 ** (self.least_exponent - 1), F32)

    @property
    def step(self) -> float:
        """The distance between subnormal numbers."""
        return 2.0 ** (self.least_exponent - self.fraction_bits)


def _encode_float(x: Expr, dtype: DType) -> Expr:
    form, bits = _Format.of(dtype), bitcast(x, U32)
    magnitude, dropped = bits & _SIGN - 1, form.dropped_bits
    odd = magnitude >> dropped & 1
    normal = (magnitude - (form.rebias - (1 << dropped - 1) + 1) + odd) >> dropped  # To nearest, ties to even.
    shifter = form.step * 2**_FRACTION_BITS  # Adding it rounds to a multiple of the step.
    subnormal = bitcast(bitcast(magnitude, F32) + shifter, U32) - code_of(shifter, F32)
    code = select(magnitude < code_of(2.0**form.least_exponent, F32), subnormal, minimum(normal, form.overflow))
    if (nan := code_of(np.nan, dtype)) != form.overflow:
        code = select(magnitude > _INFINITY, nan, code)
    signed = code | bits >> 32 - dtype.bits & form.sign
    return signed if form.has_negative_zero else select(code.equals(0), 0, signed)


def _decode_float(code: Expr, dtype: DType) -> Expr:
    form = _Format.of(dtype)
    magnitude = code & form.sign - 1
    subnormal = bitcast(magnitude.to(I32).to(F32) * form.step, U32)
    bits = select(magnitude < 1 << form.fraction_bits, subnormal, (magnitude << form.dropped_bits) + form.rebias)
    if not form.has_negative_zero:
        bits = select(code.equals(form.sign), _NAN, bits)
    elif form.overflow != form.largest:
        bits = select(magnitude > form.largest, _NAN, bits)
        if form.overflow != code_of(np.nan, dtype):
            bits = select(magnitude.equals(form.overflow), _INFINITY, bits)
    return bitcast(bits | code << 32 - dtype.bits & _SIGN, F32)


# E8M0 is a float's exponent alone, so it has no sign and no zero. Its least value is a subnormal float.
_LEAST_POWER = 1 << _FRACTION_BITS - 1


def _encode_exponent(x: Expr) -> Expr:
    bits = bitcast(x, U32)
    nearest = select(bits <= _LEAST_POWER, 0, (bits + _LEAST_POWER) >> _FRACTION_BITS)  # Ties go up.
    return select(bits.equals(0) | (bits >= _INFINITY), 0xFF, nearest)


def _decode_exponent(code: Expr) -> Expr:
    return bitcast(select(code.equals(0xFF), _NAN, maximum(code << _FRACTION_BITS, _LEAST_POWER)), F32)
