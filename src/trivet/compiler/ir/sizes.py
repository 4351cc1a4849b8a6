"""Sizes that may be known only at run time.

Python's operators work on any `Size`. But `==` asks whether two are equal *by construction*, and `<` gives an
expression, which has no truth value unless the bounds decide it. `range` and NumPy raise `NotStaticError`.
"""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import overload

import numpy as np

from trivet.compiler.ir import affine
from trivet.compiler.ir.dtypes import BOOL, INDEX, DType
from trivet.compiler.ir.expr import Const, Expr, NotStaticError, Size, Symbol
from trivet.compiler.ir.simplify import maximum, minimum
from trivet.compiler.ir.traverse import evaluate, walk

Point = tuple[tuple[Symbol, int], ...]
"""A value for each symbol."""

_MOST_TABULATED = 1 << 22


def as_expr(size: Size, dtype: DType = INDEX) -> Expr:
    return size.to(dtype) if isinstance(size, Expr) else Const(size, dtype)


def as_size(size: Size) -> Size:
    """The same, as an `int` if it has only one value."""
    return size if isinstance(size, Expr) and size.lo != size.hi else int(as_expr(size).lo)


def capacity(size: Size) -> int:
    return size.hi if isinstance(size, Expr) else size


def is_static(*sizes: Size) -> bool:
    return all(not isinstance(size, Expr) or size.lo == size.hi for size in sizes)


def static(size: Size) -> int:
    """The number, for code that can't do without it. In a lowering, that fixes the axes that an extent comes from."""
    return operator.index(as_size(size))


def product(sizes: Iterable[Size]) -> Size:
    return as_size(functools.reduce(operator.mul, sizes, 1))


def equal(a: Size, b: Size) -> Expr:
    """The condition that two sizes are equal."""
    return Const(a == b, BOOL) if isinstance(a, int) and isinstance(b, int) else as_expr(a).equals(b)


def smaller(a: Size, b: Size) -> Size:
    return as_size(minimum(as_expr(a), b))


def larger(a: Size, b: Size) -> Size:
    return as_size(maximum(as_expr(a), b))


def divides(divisor: int, size: Size) -> bool:
    """Whether it does so whatever the symbols are."""
    return affine.alignment(as_expr(size)) % divisor == 0


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: Size) -> Size: ...
def ceil_div(a: Size, b: Size) -> Size:
    return -(-a // b) if type(a) is type(b) is int else as_size((a + b - 1) // b)


@overload
def round_up(a: int, multiple: int) -> int: ...
@overload
def round_up(a: Size, multiple: int) -> Size: ...
def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def symbols_in(*sizes: Size) -> list[Symbol]:
    found = (node for node in walk(size for size in sizes if isinstance(size, Expr)) if isinstance(node, Symbol))
    return sorted(found, key=lambda symbol: symbol.number)


def measures_in(*sizes: Size) -> list[Symbol]:
    """The symbols that the data decides."""
    return [symbol for symbol in symbols_in(*sizes) if symbol.source != "axis"]


@functools.lru_cache(maxsize=1 << 12)
def value_at(size: Size, point: Point) -> int:
    return int(evaluate(size, {symbol: np.array(n) for symbol, n in point})) if isinstance(size, Expr) else size


def tabulate(extent: Expr) -> tuple[Mapping[Symbol, np.ndarray], np.ndarray]:
    """Every value of its symbols, as a sparse grid, and the extent's value at each."""
    symbols = symbols_in(extent)
    if math.prod(symbol.hi - symbol.lo + 1 for symbol in symbols) > _MOST_TABULATED:
        raise NotStaticError(extent)
    grid = dict(zip(symbols, np.ix_(*(np.arange(x.lo, x.hi + 1) for x in symbols)), strict=True))
    return grid, evaluate(extent, grid)
