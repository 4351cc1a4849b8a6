"""The algebra of indices: sums, and products, quotients and remainders by constants and by extents.

Views flatten and unflatten coordinates freely, and rely on these rules to cancel what they can. The rules also pull
a vector's lane out of a division, which is how an access is proved contiguous.

An index is a sum of *atoms* with constant coefficients. A product with an extent is distributed over that sum, so a
stride that is known only at run time leaves the coefficients, and with them the alignment, as they were. Extents are
multiplied as they are, without expanding them, so that a product of sizes can be divided by each again.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable

from trivet.compiler.ir.dtypes import BOOL, INDEX
from trivet.compiler.ir.expr import FALSE, TRUE, Apply, Const, Expr, Size, Sum, Var

Terms = dict[Expr, int]

_memoized = functools.lru_cache(maxsize=1 << 15)  # A kernel simplifies the same few indices many times.


def terms_of(x: Expr) -> tuple[Terms, int]:
    """`x` as a coefficient for each atom, and a constant."""
    if x.lo == x.hi:
        return {}, x.lo
    if isinstance(x, Sum):
        return dict(zip(x.args, x.coefficients, strict=True)), x.constant
    return {x: 1}, 0


def combine(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The sum of each part times its factor, plus `constant`."""
    return _combine(tuple(parts), constant)


@_memoized
def _combine(parts: tuple[tuple[Expr, int], ...], constant: int) -> Expr:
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


def factors_of(x: Expr) -> tuple[int, list[Expr]]:
    """`x` as a constant times some factors, extents first."""
    terms, constant = terms_of(x)
    if not terms:
        return constant, []
    if constant or len(terms) > 1:
        content = alignment(x)
        return content, [combine(((atom, c // content) for atom, c in terms.items()), constant // content)]
    ((atom, coefficient),) = terms.items()
    factors = []
    while isinstance(atom, Apply) and atom.op == "mul":
        atom, last = atom.args
        factors.append(last)
    return coefficient, [atom, *reversed(factors)]


def _product(coefficient: int, factors: Iterable[Expr]) -> Expr:
    """The inverse of `factors_of`."""

    def times(a: Expr, b: Expr) -> Expr:
        corners = [p * q for p in (a.lo, a.hi) for q in (b.lo, b.hi)]
        return Apply("mul", (a, b), INDEX, (min(corners), max(corners)))

    ordered = sorted(factors, key=lambda factor: (not factor.is_extent, factor.order))
    return combine([(functools.reduce(times, ordered), coefficient)]) if ordered else Const(coefficient)


def _summands(x: Expr) -> list[tuple[int, list[Expr]]]:
    """The factors of each of its terms. Its extents and its constant count as one."""
    terms, constant = terms_of(x)
    extent = combine(((atom, c) for atom, c in terms.items() if atom.is_extent), constant)
    return [factors_of(extent), *((c, factors_of(atom)[1]) for atom, c in terms.items() if not atom.is_extent)]


@_memoized
def multiply(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Const) or isinstance(b, Const):
        return combine([(b, a.lo) if isinstance(a, Const) else (a, b.lo)])
    return combine((_product(c * d, [*p, *q]), 1) for c, p in _summands(a) for d, q in _summands(b) if c * d)


def strides_of(x: Expr) -> tuple[dict[Expr, Size], Size]:
    """`x` as a stride for each atom that is no extent, and an offset."""
    strides: dict[Expr, Size] = {}
    offset, *summands = _summands(x)
    for coefficient, factors in summands:
        atom = _product(1, (factor for factor in factors if not factor.is_extent))
        strides[atom] = strides.get(atom, 0) + _product(coefficient, (factor for factor in factors if factor.is_extent))
    return strides, _product(*offset) if offset[1] else offset[0]


def exact_quotient(x: Expr, divisor: Expr) -> Expr | None:
    """`x / divisor`, if the divisor is a factor of `x` or of each of its terms."""
    (c, have), (d, wanted), (terms, constant) = factors_of(x), factors_of(divisor), terms_of(x)
    if d and c % d == 0 and (not c or Counter(have) >= Counter(wanted)):
        return _product(c // d, (Counter(have) - Counter(wanted)).elements())
    if constant or len(terms) < 2:
        return None
    parts = [exact_quotient(combine([term]), divisor) for term in terms.items()]
    return None if None in parts else combine((part, 1) for part in parts if part is not None)


def _merge_div_mod(terms: Terms) -> list[tuple[Expr, int]]:
    """Terms that add up to zero, and that merge a remainder in `terms` with its quotient when they are added.

    x % c + c * (x // c) is x, and x % c + c * (x // c % d) is x % (c * d). Both may be multiplied by an extent.
    """
    remainders = {
        atom: (low, scale)
        for atom in (terms if len(terms) > 1 else ())
        if isinstance(atom, Apply) and atom.op in ("mod", "mul")
        for *scale, low in [factors_of(atom)[1]]
        if isinstance(low, Apply) and low.op == "mod" and not (scale and low.is_extent)
    }
    for atom, (low, scale) in remainders.items():
        x, base = low.args
        if terms[atom] * alignment(base) not in terms.values():
            continue
        unit, quotient = _product(terms[atom], scale), divide(x, base)
        moduli = (other.args[1] for other, _ in remainders.values() if other is not low)
        for size in (None, *(each for each in moduli if isinstance(each, Const) == isinstance(base, Const))):
            high = multiply(quotient if size is None else remainder(quotient, size), multiply(unit, base))
            digits = {digit: c for digit, c in terms_of(high)[0].items() if low.is_extent or not digit.is_extent}
            if digits and all(terms.get(digit) == c for digit, c in digits.items()):
                whole = x if size is None else remainder(x, multiply(base, size))
                return [(multiply(whole, unit), 1), (atom, -terms[atom]), (high, -1)]
    return []


@_memoized
def _split(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`x` as `divisor * whole + rest`, where the least value of `rest` is in `range(divisor)`.

    If rounding every coefficient puts all of `rest` there, as where a reshape skews a matrix, that is preferred.
    """
    terms, _ = terms_of(x)

    def split(quotients: Terms) -> tuple[Expr, Expr]:
        rest = combine([(x, 1), *((atom, -q * divisor) for atom, q in quotients.items())])
        carry = rest.lo // divisor
        return combine(quotients.items(), carry), combine([(rest, 1)], -carry * divisor)

    exact = {atom: c // divisor for atom, c in terms.items() if c % divisor == 0}
    nearest = {atom: q for atom, c in terms.items() if (q := (2 * c + divisor) // (2 * divisor))}
    plain = split(exact)
    if plain[1].hi >= divisor and nearest != exact and (skewed := split(nearest))[1].hi < divisor:
        return skewed
    return plain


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
        case Apply("floordiv", (inner, Const() as first)):
            return floordiv(inner, first.lo * divisor)
        case Sum(args=(Apply("floordiv", (inner, Const() as first)),), coefficients=(1,)) if x.is_extent:
            return floordiv(inner + x.constant * first.lo, first.lo * divisor)  # A size after several strides.
        case Apply("mod", (inner, Const() as base)) if base.lo % divisor == 0:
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
        case Apply("mod", (inner, Const() as base)) if base.lo % divisor == 0:
            return mod(inner, divisor)
    return Apply("mod", (x, Const(divisor)), INDEX, (0, divisor - 1))


def divide(x: Expr, divisor: Expr) -> Expr:
    return floordiv(x, max(divisor.lo, 1)) if divisor.lo == divisor.hi else _divmod_extent(x, divisor)[0]


def remainder(x: Expr, divisor: Expr) -> Expr:
    return mod(x, max(divisor.lo, 1)) if divisor.lo == divisor.hi else _divmod_extent(x, divisor)[1]


@_memoized
def _divmod_extent(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """The divisor's constant factor is divided out first, since that is what frees a vector's lane."""
    content, factors = factors_of(divisor)
    if units := [factor for factor in factors if factor.lo >= 0 and factor.hi == 1]:  # Nothing is divided by zero.
        divisor = _product(content, (factor for factor in factors if factor not in units))
        return divide(x, divisor), remainder(x, divisor)
    if content > 1:
        quotient, rest = _divmod_extent(floordiv(x, content), _product(1, factors))
        return quotient, combine([(rest, content), (mod(x, content), 1)])
    summands = (_product(*summand) for summand in _summands(x))
    multiples = {part: times for part in summands if (times := exact_quotient(part, divisor)) is not None}
    whole, rest = combine((times, 1) for times in multiples.values()), combine([(x, 1), *((m, -1) for m in multiples)])
    if rest.lo < 0:
        whole, rest = Const(0), x
    if _is_below(rest, divisor):
        return whole, rest
    most = max(rest.hi, 0)
    match rest:
        case Apply("floordiv", (inner, first)) if not isinstance(first, Const):
            quotient = divide(inner, multiply(first, divisor))
        case _:
            quotient = Apply("floordiv", (rest, divisor), INDEX, (0, most // max(divisor.lo, 1)))
    return combine([(whole, 1), (quotient, 1)]), Apply("mod", (rest, divisor), INDEX, (0, min(most, divisor.hi - 1)))


def _is_below(x: Expr, extent: Expr) -> bool:
    match x:
        case Var(size=size) | Apply("mod", (_, size)) if size is extent:
            return True
    return x.lo >= 0 and x.hi < max(extent.lo, 1)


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
