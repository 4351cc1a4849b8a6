"""Philox4x32-10, the counter-based generator of Salmon and others (2011).

It has no state: it encrypts a counter under a key. So any thread can compute any draw, as often as it is needed.
"""

from collections.abc import Sequence

from trivet.compiler.ir.dtypes import U32, DType
from trivet.compiler.ir.expr import Expr
from trivet.compiler.ir.simplify import apply

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four random words, from the four of a counter and the two of a key."""
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        (a_low, a_high), (c_low, c_high) = (
            _words(x.to(DType.U64) * m) for x, m in zip((a, c), _MULTIPLIERS, strict=True)
        )
        a, b, c, d = _xor(c_high, b, key[0]), c_low, _xor(a_high, d, key[1]), a_low
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def random_bits(key: Expr, counter_low: Expr, counter_high: Expr) -> Expr:
    """The first two of those words. The result and the operands each hold two words, in a uint64."""
    low, high, *_ = philox([*_words(counter_low), *_words(counter_high)], _words(key))
    return high.to(DType.U64) << 32 | low.to(DType.U64)


def _words(x: Expr) -> tuple[Expr, Expr]:
    return x.to(U32), (x >> 32).to(U32)


def _xor(a: Expr, b: Expr, c: Expr) -> Expr:
    return apply("xor", apply("xor", a, b), c)
