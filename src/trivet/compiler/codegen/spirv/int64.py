"""64-bit integers as pairs of 32-bit words, for devices that have no such type. The results are exact."""

from __future__ import annotations

from typing import NamedTuple

from trivet.compiler.ir import BOOL, F32, F64, I32, U32, Const, DType, Expr, apply, select

_ZERO = Const(0, U32)


class Int64(NamedTuple):
    low: Expr
    high: Expr


def constant(value: int) -> Int64:
    return Int64(Const(value & 0xFFFFFFFF, U32), Const(value >> 32 & 0xFFFFFFFF, U32))


def _choose(condition: Expr, a: Int64, b: Int64) -> Int64:
    return Int64(select(condition, a.low, b.low), select(condition, a.high, b.high))


def _add(a: Int64, b: Int64) -> Int64:
    low = a.low + b.low
    return Int64(low, a.high + b.high + (low < a.low).to(U32))


def _subtract(a: Int64, b: Int64) -> Int64:
    return Int64(a.low - b.low, a.high - b.high - (a.low < b.low).to(U32))


def _multiply(a: Int64, b: Int64) -> Int64:
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (a.low, b.low))
    first = a1 * b0 + (a0 * b0 >> 16)
    second = a0 * b1 + (first & 0xFFFF)
    carry = a1 * b1 + (first >> 16) + (second >> 16)
    return Int64(a.low * b.low, carry + a.low * b.high + a.high * b.low)


def _less(a: Int64, b: Int64, *, signed: bool) -> Expr:
    top = I32 if signed else U32
    return select(a.high.equals(b.high), a.low < b.low, a.high.to(top) < b.high.to(top))


def _is_negative(x: Int64, *, signed: bool) -> Expr:
    return _less(x, constant(0), signed=signed)


def _negate_if(condition: Expr, x: Int64) -> Int64:
    return _choose(condition, _subtract(constant(0), x), x)


def _divide(a: Int64, b: Int64, *, signed: bool) -> tuple[Int64, Int64]:
    """The quotient and remainder, as C has them, by long division."""
    a_negative, b_negative = _is_negative(a, signed=signed), _is_negative(b, signed=signed)
    quotient, divisor, remainder = _negate_if(a_negative, a), _negate_if(b_negative, b), constant(0)
    for _ in range(64):  # The dividend's bits leave `quotient` at the top as the quotient's enter at the bottom.
        remainder = Int64(remainder.low << 1 | quotient.high >> 31, remainder.high << 1 | remainder.low >> 31)
        fits = ~_less(remainder, divisor, signed=False)
        remainder = _choose(fits, _subtract(remainder, divisor), remainder)
        quotient = Int64(quotient.low << 1 | fits.to(U32), quotient.high << 1 | quotient.low >> 31)
    return _negate_if(apply("xor", a_negative, b_negative), quotient), _negate_if(a_negative, remainder)


def _shift(a: Int64, bits: Expr, *, left: bool, signed: bool) -> Int64:
    """Shift by less than 64. Bits that cross between words move in two steps, since a shift by 32 is undefined."""
    within, far = bits & 31, bits > 31
    if left:
        low, crossing = a.low << within, a.low >> 1 >> (31 - within)
        return _choose(far, Int64(_ZERO, low), Int64(low, a.high << within | crossing))
    top = a.high.to(I32) if signed else a.high
    high, crossing = (top >> within.to(top.dtype)).to(U32), a.high << 1 << (31 - within)
    sign = (top >> 31).to(U32) if signed else _ZERO
    return _choose(far, Int64(high, sign), Int64(a.low >> within | crossing, high))


def primitive(op: str, operands: list[Int64], *, signed: bool) -> tuple[Expr, ...]:
    a, b = operands[0], operands[-1]
    match op:
        case "add" | "sub" | "mul":
            return {"add": _add, "sub": _subtract, "mul": _multiply}[op](a, b)
        case "div" | "rem":
            return _divide(a, b, signed=signed)[op == "rem"]
        case "shl" | "shr":
            return _shift(a, b.low, left=op == "shl", signed=signed)
        case "neg":
            return _subtract(constant(0), a)
        case "abs":
            return _negate_if(_is_negative(a, signed=signed), a)
        case "lt" | "le":
            return (_less(a, b, signed=signed) if op == "lt" else ~_less(b, a, signed=signed),)
        case "eq":
            return (a.low.equals(b.low) & a.high.equals(b.high),)
        case "max" | "min":
            return _choose(_less(a, b, signed=signed), *((b, a) if op == "max" else (a, b)))
        case "and" | "or" | "xor" | "not":
            return tuple(apply(op, *words) for words in zip(*operands, strict=True))
    raise NotImplementedError(op)


def extend(x: Expr) -> Int64:
    """A narrower integer, a truth value or a float as a 64-bit integer."""
    if x.dtype.is_float:
        high = apply("floor", abs(x) * 2.0**-32)
        return _negate_if(x < 0, Int64((abs(x) - high * 2.0**32).to(U32), high.to(U32)))
    return Int64(x.to(U32), (x.to(I32) >> 31).to(U32) if x.lo < 0 else _ZERO)


def to_float(x: Int64, dtype: DType, *, signed: bool) -> Expr:
    negative = _is_negative(x, signed=signed)
    low, high = _negate_if(negative, x)
    magnitude = high.to(F64) * 2.0**32 + low.to(F64) if dtype is F64 else _to_single(low, high)
    return select(negative, -magnitude, magnitude)


def _to_single(low: Expr, high: Expr) -> Expr:
    """Sum two parts that convert exactly, so that there is one rounding. Lower bits are kept as a sticky bit."""
    upper, lower = high << 8 | low >> 24, low & 0xFFFFFF
    small = upper.to(F32) * 2.0**24 + lower.to(F32)
    upper, lower = high >> 8, (high & 0xFF) << 16 | low >> 16 | (low & 0xFFFF).to(BOOL).to(U32)
    return select(high < 1 << 16, small, upper.to(F32) * 2.0**40 + lower.to(F32) * 2.0**16)
