"""Division, `log`, `pow`, `sin` and `cos` in fp32, with C's special cases, where a target's are missing or imprecise.

Nothing here needs fused multiply-add or a 64-bit type. A driver may reassociate floating-point arithmetic, so each
step that must be exact either is done in integers or has its result pass through them.
"""

import math

from trivet.compiler.ir.dtypes import F32, I32, U32
from trivet.compiler.ir.expr import Const, Expr
from trivet.compiler.ir.mathlib import polynomial, power_of_two
from trivet.compiler.ir.simplify import apply, bitcast, clamp, minimum, select

_INFINITY, _ONE, _ROOT_HALF, _LEAST_NORMAL = 0x7F800000, 0x3F800000, 0x3F3504F3, 0x00800000  # The bits of each.

# Taylor series in x^2, of (atanh(x) - x) / x^3 up to 0.172, and of sin(x) / x and cos(x) up to pi / 4.
_ATANH = [1 / n for n in range(3, 13, 2)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(6)]

# The binary digits of 1 / (2 pi), from 32 places before the point.
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def divide(a: Expr, b: Expr) -> Expr:
    """The target's quotient, corrected by its remainder. Otherwise one near a tie could be quantised the wrong way."""
    approximate = a / b
    (q, q_tail), (d, d_tail) = ((_truncate(x, 12), _opaque(x - _truncate(x, 12))) for x in (approximate, b))
    remainder = _opaque(_opaque(_opaque(a - q * d) - q * d_tail) - q_tail * d) - q_tail * d_tail
    correction = _opaque(remainder / b)
    in_range = (minimum(minimum(abs(a), abs(b)), abs(approximate)) > 2**-90) & (
        abs(correction) < abs(approximate) * 2**-20
    )
    return select(in_range, q + _opaque(q_tail + correction), approximate)


def log(x: Expr) -> Expr:
    """The natural logarithm, with a relative error under 3e-7."""
    exponent, mantissa = _decompose(x)
    s = (mantissa - 1) / (mantissa + 1)
    result = exponent * math.log(2) + 2 * (s + _atanh_excess(s))
    result = select(_magnitude(x) < _INFINITY, result, x)
    return select(_magnitude(x).equals(0), -math.inf, select(_is_negative(x), math.nan, result))


def power(a: Expr, b: Expr) -> Expr:
    """a^b, with a relative error under 3e-7 for |b| up to 16, and under 1e-6 beyond."""
    base = _magnitude(a)
    finite = (base > 0) & (base < _INFINITY)
    exponent, mantissa = _decompose(a)
    head, tail = _log2(mantissa)
    bounded = clamp(b, -1e30, 1e30)  # It acts as infinity does, but zero times it is not NaN.
    estimate = bounded * (exponent + head + tail)
    # b log2|a| needs more digits than fp32 has, so it stays a sum, of two exact products and a small one.
    b_head = _truncate(bounded, 11)
    rest = _opaque(bounded - b_head) * (exponent + head) + bounded * tail
    result = _exp2_of_sum(b_head * exponent, b_head * head, rest)
    limit = select((base > _ONE).equals(_is_negative(b)), Const(0, F32), math.inf)
    result = select(finite & (abs(estimate) < 160), result, limit)

    whole = apply("floor", b).equals(b)
    odd = whole & (apply("floor", b * 0.5) < b * 0.5)
    result = select(_is_negative(a) & odd, -result, result)
    undefined = (_is_negative(a) & finite & ~whole) | (base > _INFINITY) | (_magnitude(b) > _INFINITY)
    return select(_magnitude(b).equals(0) | bitcast(a, I32).equals(_ONE), 1, select(undefined, math.nan, result))


def sin(x: Expr) -> Expr:
    """The sine of any argument, with an absolute error under 2e-7."""
    result = _shifted_sine(x, 0)
    return select(_is_negative(x), -result, result)


def cos(x: Expr) -> Expr:
    """The cosine of any argument, with an absolute error under 2e-7."""
    return _shifted_sine(x, 1)


def _magnitude(x: Expr) -> Expr:
    """The bits of |x|. They order as the numbers do, with NaN last, even where subnormal numbers are flushed."""
    return bitcast(x, I32) & 0x7FFFFFFF


def _is_negative(x: Expr) -> Expr:
    """Whether the sign bit is set, as it is in -0."""
    return bitcast(x, I32) < 0


def _truncate(x: Expr, bits: int) -> Expr:
    """`x` cut to its first significant bits. The product of two numbers that have 24 bits in all is exact."""
    return bitcast(bitcast(x, I32) & -(1 << 24 - bits), F32)


def _opaque(difference: Expr) -> Expr:
    """A difference whose leading bits cancelled, passed through integers so that no optimiser can reassociate it."""
    return _truncate(difference, 23)


def _decompose(x: Expr) -> tuple[Expr, Expr]:
    """e and m such that |x| = m 2^e, and m lies between the square roots of 1/2 and 2."""
    bits = _magnitude(x)
    subnormal = bits < _LEAST_NORMAL
    offset = select(subnormal, bitcast(bits.to(F32), I32), bits) - _ROOT_HALF
    exponent = (offset >> 23) - select(subnormal, Const(149, I32), 0)
    return exponent.to(F32), bitcast((offset & 0x7FFFFF) + _ROOT_HALF, F32)


def _atanh_excess(s: Expr) -> Expr:
    """atanh(s) - s. It gives logarithms, as log(m) = 2 atanh((m - 1) / (m + 1))."""
    return s * (s * s) * polynomial(s * s, _ATANH)


def _log2(m: Expr) -> tuple[Expr, Expr]:
    """log2 of a mantissa to about 28 bits, as the sum of a head of 13 bits and a small tail."""
    f = _opaque(m - 1)
    s = f / (m + 1)
    s_head, m_head = _truncate(s, 8), _truncate(m, 12)
    s_tail = (_opaque(f - s_head * (m_head + 1)) - s_head * _opaque(m - m_head)) / (m + 1)
    scale, scale_head = 2 / math.log(2), 23 / 8
    return _truncate(s_head * scale_head, 13), s_head * (scale - scale_head) + scale * (s_tail + _atanh_excess(s))


def _exp2_of_sum(*terms: Expr) -> Expr:
    """2 to the power of a sum within ±160, whose whole and fractional parts are summed separately."""
    fraction: Expr = Const(0, F32)
    exponent: Expr = Const(0, I32)
    for term in terms:
        whole = apply("round", term)
        fraction += _opaque(term - whole)
        exponent += select(abs(whole) < 1000, whole, 0).to(I32)
    exponent = clamp(exponent, -200, 200)
    half = exponent >> 1  # Two steps reach the subnormal numbers and infinity.
    scaled = bitcast(apply("exp2", select(abs(fraction) < 2, fraction, 0)), I32) + half * (1 << 23)
    return bitcast(scaled, F32) * power_of_two(exponent - half)


def _reduce_angle(x: Expr) -> Expr:
    """Payne-Hanek range reduction: |x| modulo a turn, in units of 2^-32 turns, for |x| of 2^-9 or more.

    |x| is an integer times a power of two. That power only chooses which 64 digits of 1 / (2 pi) matter: earlier ones
    add whole turns, and later ones too little.
    """
    bits = bitcast(_magnitude(x), U32)
    integer = bits & 0x7FFFFF | 0x800000
    position = (bits >> 23) - 118
    word, shift = position >> 5, position & 31

    def digits(offset: int) -> Expr:
        found: Expr = Const(_TURNS_PER_RADIAN[offset], U32)
        for i in range(1, 5):
            found = select(word.equals(i), _TURNS_PER_RADIAN[offset + i], found)
        return found

    high, low = (digits(i) << shift | digits(i + 1) >> 1 >> (31 - shift) for i in (0, 1))
    return integer * high + (integer.to(F32) * low.to(F32) * 2**-32).to(U32)


def _shifted_sine(x: Expr, quarters: int) -> Expr:
    """The sine of |x| plus some quarter turns."""
    small = abs(x) < math.pi / 4
    phase = select(small, 0, _reduce_angle(x))
    quadrant = ((phase + (1 << 29)) >> 30) + quarters
    r = select(small, abs(x), bitcast(phase << 2, I32).to(F32) * (2 * math.pi / 2**34))
    result = select((quadrant & 1).equals(0), r * polynomial(r * r, _SIN), polynomial(r * r, _COS))
    return select(_magnitude(x) < _INFINITY, select((quadrant & 2).equals(0), result, -result), math.nan)
