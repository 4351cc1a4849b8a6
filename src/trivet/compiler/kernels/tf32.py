"""TF32, a float with ten bits of fraction. A matrix unit reads a float as one by ignoring its other 13 bits.

Three products give the accuracy of fp32: `a * b` is nearly `low(a) * high(b) + high(a) * low(b) + high(a) * high(b)`.
The unit truncates its sums too, which would shrink a long one. So it is given only a few products to add at a time,
the small ones first, and ordinary additions promote its partial sums to the accumulators.
"""

import math

from trivet.compiler.ir import F32, I32, Expr, bitcast, clamp, select

_ULP = 1 << 13
_LARGEST = float.fromhex("0x1.ffcp127")

PRODUCTS = (1, 0), (0, 1), (0, 0)
"""Which of the parts that `split` gives are multiplied, in order."""


def rounded(x: Expr) -> Expr:
    """A float that the unit reads as the nearest TF32 to `x`."""
    return select(abs(x) < math.inf, bitcast(bitcast(x, I32) + _ULP // 2, F32), x)


def split(x: Expr) -> tuple[Expr, Expr]:
    """Its high and low parts.

    Both have its sign, so products that overflow never cancel. An infinity goes to the low part, where it meets only
    the other operand's high part: times a low part of zero, it would make a NaN.

    The low part is enlarged by under a unit in its last place, which changes none that is a TF32 already. The others
    round up more often than down, and on average that makes up for the missing product of two low parts. The very
    largest floats are not enlarged, lest they overflow.
    """
    finite = clamp(x, -_LARGEST, _LARGEST)
    high = bitcast(bitcast(finite, I32) & -_ULP, F32)
    return high, (x - high) + (finite - high) * 2**-11
