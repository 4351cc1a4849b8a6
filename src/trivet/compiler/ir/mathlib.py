"""Special functions, written once in the IR so that every target computes them alike and a CPU can vectorise them.

In fp32 the common ones use a polynomial, which is a weighted minimax fit over the range named beside it. The others,
and all in fp64, take as many terms of a power series as the type needs. A driver may reassociate floating-point
arithmetic, so none of those that a GPU runs relies on how an intermediate result rounds.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from trivet.compiler.ir.dtypes import F32, I32
from trivet.compiler.ir.expr import Const, Expr
from trivet.compiler.ir.simplify import apply, bitcast, clamp, maximum, minimum, select

LOG2_E = math.log2(math.e)

# 2^x on [-1/2, 1/2].
_EXP2 = (1, 0.693147203, 0.240226479, 0.0555033246, 0.00961843735, 0.0013398879, 0.000153533746)
# erf(x) / x in x^2, on [0, 1].
_ERF = (1.12837912, -0.376123262, 0.112801799, -0.0267113031, 0.00491754083, -0.000563137499)
# log2(erfc(x)) on [1, 4].
_LOG_ERFC = (-0.00173509163, -1.62104438, -0.928845456, -0.141764932, 0.0282460462, -0.00346507173, 0.000192110151)
# log2 of the normal distribution's upper tail, on [0, 6].
_LOG_TAIL = (-1, -1.15112769, -0.459001754, -0.0531053809, 0.00788582897, -0.000711074827, 2.65825545e-05)
# tanh(x) / x in x^2, on [0, 0.6].
_TANH = (1, -0.33333298, 0.13331924, -0.0537838195, 0.0207959314, -0.00589510694)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = Const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _series(x: Expr, coefficient: Callable[[int], float], radius: float) -> Expr:
    """A power series that starts with 1, to the precision of its type where |x| is at most `radius`."""
    negligible = 2.0 ** (-26 if x.dtype is F32 else -55)
    terms = itertools.takewhile(lambda n: abs(coefficient(n)) * radius**n > negligible, itertools.count())
    return polynomial(x, [coefficient(n) for n in terms])


def _odd_extension(x: Expr, magnitude: Expr) -> Expr:
    """An odd function of `x`, from its value at |x|."""
    return select(x < 0, -magnitude, select(x > 0, magnitude, x))


def is_nan(x: Expr) -> Expr:
    return ~x.equals(x)


def max_nan(a: Expr, b: Expr) -> Expr:
    """The larger operand, or NaN if either is one."""
    return select(is_nan(b), b, maximum(a, b)) if a.dtype.is_float else maximum(a, b)


def min_nan(a: Expr, b: Expr) -> Expr:
    """The smaller operand, or NaN if either is one."""
    return select(is_nan(b), b, minimum(a, b)) if a.dtype.is_float else minimum(a, b)


def fast_exp(x: Expr) -> Expr:
    """e^x with a relative error of about |x| units in the last place, which is enough in a sum that includes 1."""
    return apply("exp2", x * LOG2_E) if x.dtype is F32 else apply("exp", x)


def fast_reciprocal(x: Expr) -> Expr:
    return apply("rcp", x) if x.dtype is F32 else 1 / x


def sigmoid(x: Expr) -> Expr:
    return fast_reciprocal(1 + fast_exp(-x))


def tanh(x: Expr) -> Expr:
    far = 1 - 2 * fast_reciprocal(1 + fast_exp(2 * abs(x)))
    near = abs(x) < (0.6 if x.dtype is F32 else 0.002)  # Where `far` would cancel.
    series = _TANH if x.dtype is F32 else (1, -1 / 3, 2 / 15)
    return select(near, x * polynomial(x * x, series), select(x < 0, -far, far))


def erf(x: Expr) -> Expr:
    if x.dtype is not F32:
        a = minimum(abs(x), 6)
        growth = _series(a * a, lambda n: 2**n / math.prod(range(1, 2 * n + 2, 2)), 36)
        return _odd_extension(x, minimum(2 / math.sqrt(math.pi) * a * apply("exp", -a * a) * growth, 1))
    far = 1 - apply("exp2", polynomial(minimum(abs(x), 4), _LOG_ERFC))
    return select(abs(x) < 1, x * polynomial(x * x, _ERF), select(x < 0, -far, far))


def gelu(x: Expr) -> Expr:
    """x Phi(x), as max(x, 0) - |x| Phi(-|x|): one polynomial and one exponential, cheap enough for an epilogue."""
    if x.dtype is not F32:
        return x * (1 + erf(x * math.sqrt(0.5))) / 2
    distance = minimum(abs(x), 6)
    return maximum(x, 0) - distance * apply("exp2", polynomial(distance, _LOG_TAIL))


def gelu_tanh(x: Expr) -> Expr:
    return x * sigmoid(x * polynomial(x * x, [2 * math.sqrt(2 / math.pi) * c for c in (1, 0.044715)]))


def log1p(x: Expr) -> Expr:
    """log(1 + x), which near zero is 2 atanh(x / (2 + x))."""
    factor = 1 / (1 + x / 2)
    near = x * factor * _series(x * factor * (x * factor) / 4, lambda n: 1 / (2 * n + 1), 0.04)
    return select(abs(x) < 1 / 3, near, apply("log", 1 + x))


def expm1(x: Expr) -> Expr:
    return select(abs(x) < 0.5, x * _series(x, lambda n: 1 / math.factorial(n + 1), 0.5), apply("exp", x) - 1)


def _half_exp(x: Expr) -> Expr:
    """e^x / 2, also where e^x itself would overflow."""
    large = x > 64
    return apply("exp", select(large, x - 1, x)) * select(large, Const(math.e / 2, x.dtype), 0.5)


def sinh(x: Expr) -> Expr:
    near, half = x * _series(x * x, lambda n: 1 / math.factorial(2 * n + 1), 1), _half_exp(abs(x))
    return select(abs(x) < 1, near, _odd_extension(x, half - 0.25 / half))


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _log_2x_if_large(x: Expr, logarithm: Expr) -> Expr:
    """asinh and acosh both tend to log 2x, which needs no square that could overflow."""
    return select(x > 2**28, apply("log", x) + math.log(2), logarithm)


def asinh(x: Expr) -> Expr:
    return _odd_extension(x, _log_2x_if_large(abs(x), log1p(abs(x) + x * x / (1 + apply("sqrt", 1 + x * x)))))


def acosh(x: Expr) -> Expr:
    return select(x < 1, math.nan, _log_2x_if_large(x, log1p(x - 1 + apply("sqrt", (x - 1) * (x + 1)))))


def atanh(x: Expr) -> Expr:
    return _odd_extension(x, log1p(2 * abs(x) / (1 - abs(x))) / 2)


def _angle(rise: Expr, run: Expr) -> Expr:
    """The angle of a point in the first quadrant, measured from the nearest multiple of pi / 4."""
    slope = math.tan(math.pi / 8)
    flat, steep = rise < run * slope, run < rise * slope
    t = select(flat, rise, select(steep, -run, rise - run)) / select(flat, run, select(steep, rise, rise + run))
    nearest = select(flat, 0, select(steep, Const(math.pi / 2, t.dtype), math.pi / 4))
    return nearest + t * _series(t * t, lambda n: (-1) ** n / (2 * n + 1), slope**2)


def atan(x: Expr) -> Expr:
    return _odd_extension(x, _angle(abs(x), Const(1, x.dtype)))


def asin(x: Expr) -> Expr:
    return select(abs(x) > 1, math.nan, _odd_extension(x, _angle(abs(x), apply("sqrt", (1 - x) * (1 + x)))))


def acos(x: Expr) -> Expr:
    return select(abs(x) > 1, math.nan, 2 * _angle(apply("sqrt", 1 - x), apply("sqrt", 1 + x)))


def power_of_two(exponent: Expr) -> Expr:
    """2^exponent for an int32 in [-127, 128]; the ends give zero and infinity."""
    return bitcast((exponent + 127) << 23, F32)


def _round_to_nearest(x: Expr) -> tuple[Expr, Expr]:
    """The integer nearest a small fp32, as fp32 and as int32. Adding 1.5 * 2^23 leaves it in the low bits."""
    magic = Const(1.5 * 2**23, F32)
    return (x + magic) - magic, bitcast(x + magic, I32) - bitcast(magic, I32)


def portable_exp2(x: Expr) -> Expr:
    """The `exp2` primitive, for a target without one."""
    x = clamp(x, -127, 128)
    whole, exponent = _round_to_nearest(x)
    return polynomial(x - whole, _EXP2) * power_of_two(exponent)


def portable_exp(x: Expr) -> Expr:
    """The `exp` primitive, for a target without one. ln 2 is taken in two parts, so that the remainder is exact."""
    x = clamp(x, -104, 89)
    whole, exponent = _round_to_nearest(x * LOG2_E)
    coarse = 355 / 512
    remainder = x - whole * coarse - whole * (math.log(2) - coarse)
    half = select(x < 0, Const(-64, I32), 64)  # Two factors reach the subnormal numbers and the largest ones.
    return polynomial(remainder * LOG2_E, _EXP2) * power_of_two(exponent - half) * power_of_two(half)
