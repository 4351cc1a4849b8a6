"""The algebra of indices: sums, and division and remainder by constants.

Views flatten and unflatten coordinates freely, and rely on these rules to cancel what they can. The rules also pull
a vector's lane out of a division, which is how an access is proved contiguous.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from trivet.compiler.ir.dtypes import BOOL, INDEX
from trivet.compiler.ir.expr import FALSE, TRUE, Apply, Const, Expr, Sum

Terms = dict[Expr, int]

_memoized = functools.lru_cache(maxsize=1 << 13)  # A kernel simplifies the same few indices many times.


def terms_of(x: Expr) -> tuple[Terms, int]:
    """`x` as a coefficient for each atom, and a constant."""
    if x.lo == x.hi:
        return {}, x.lo
    if isinstance(x, Sum):
        return dict(zip(x.args, x.coefficients, strict=True)), x.constant
    return {x: 1}, 0


def combine(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The sum of each part times its factor, plus `constant`."""
    terms: Terms = {}
    for part, factor in parts:
        inner, offset = terms_of(part)
        constant += offset * factor
        for atom, coefficient in inner.items():
            terms[atom] = terms.get(atom, 0) + coefficient * factor
    terms = {atom: terms[atom] for atom in sorted(terms, key=lambda atom: atom.order) if terms[atom]}
    if correction := _merge_div_mod(terms):
        return combine([*terms.items(), *correction], constant)
    if not terms:
        return Const(constant)
    if not constant and list(terms.values()) == [1]:
        return next(iter(terms))
    return Sum(tuple(terms), tuple(terms.values()), constant)


def _merge_div_mod(terms: Terms) -> list[tuple[Expr, int]]:
    """Terms that add up to zero, and that merge a remainder in `terms` with its quotient when they are added.

    x % c + c * (x // c) is x, and x % c + c * (x // c % d) is x % (c * d).
    """
    remainders = [atom for atom in terms if isinstance(atom, Apply) and atom.op == "mod"]
    for low in remainders if len(terms) > 1 else ():
        x, base, factor = low.args[0], low.args[1].lo, terms[low]
        if factor * base not in terms.values():
            continue
        quotient = floordiv(x, base)
        for size in (None, *(other.args[1].lo for other in remainders if other is not low)):
            high = quotient if size is None else mod(quotient, size)
            digits, _ = terms_of(high)
            if digits and all(terms.get(atom) == c * factor * base for atom, c in digits.items()):
                whole = x if size is None else mod(x, base * size)
                return [(whole, factor), (low, -factor), (high, -factor * base)]
    return []


@_memoized
def _split(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`x` as `divisor * whole + rest`, where the least value of `rest` is in `range(divisor)`."""
    terms, constant = terms_of(x)
    rest = combine(((atom, c) for atom, c in terms.items() if c % divisor), constant)
    carry = rest.lo // divisor
    whole = combine(((atom, c // divisor) for atom, c in terms.items() if c % divisor == 0), carry)
    return whole, combine([(rest, 1)], -carry * divisor)


def _factor(x: Expr, multiple: int) -> tuple[int, Expr, Expr] | None:
    """`x` as `g * high + low` with `low` in `range(g)`, for the largest g > 1 dividing `multiple` that allows it."""
    for g in sorted({math.gcd(c, multiple) for c in terms_of(x)[0].values()} - {1}, reverse=True):
        high, low = _split(x, g)
        if low.hi < g:
            return g, high, low
    return None


@_memoized
def floordiv(x: Expr, divisor: int) -> Expr:
    whole, rest = _split(x, divisor)
    return whole if rest.hi < divisor else combine([(whole, 1), (_divide_rest(rest, divisor), 1)])


def _divide_rest(x: Expr, divisor: int) -> Expr:
    if factored := _factor(x, divisor):
        g, high, _ = factored
        return floordiv(high, divisor // g)
    match x:
        case Apply("floordiv", (inner, first)):
            return floordiv(inner, first.lo * divisor)
        case Apply("mod", (inner, base)) if base.lo % divisor == 0:
            return mod(floordiv(inner, divisor), base.lo // divisor)
    return Apply("floordiv", (x, Const(divisor)), INDEX, (x.lo // divisor, x.hi // divisor))


@_memoized
def mod(x: Expr, divisor: int) -> Expr:
    _, x = _split(x, divisor)
    if x.hi < divisor:
        return x
    if factored := _factor(x, divisor):
        g, high, low = factored
        return combine([(mod(high, divisor // g), g), (low, 1)])
    match x:
        case Apply("mod", (inner, base)) if base.lo % divisor == 0:
            return mod(inner, divisor)
    return Apply("mod", (x, Const(divisor)), INDEX, (0, divisor - 1))


@_memoized
def is_negative(x: Expr) -> Expr:
    """`x < 0`, without the terms that are too small to change the sign."""
    if x.hi < 0 or x.lo >= 0:
        return TRUE if x.hi < 0 else FALSE
    if factored := _factor(x, 0):
        return is_negative(factored[1])
    terms, constant = terms_of(x)
    if all(c < 0 for c in terms.values()):
        return Apply("lt", (Const(constant), combine((atom, -c) for atom, c in terms.items())), BOOL)
    return Apply("lt", (combine(terms.items()), Const(-constant)), BOOL)


def alignment(x: Expr) -> int:
    """A number that always divides `x`; 0 if `x` is zero."""
    terms, constant = terms_of(x)
    return math.gcd(constant, *terms.values())
