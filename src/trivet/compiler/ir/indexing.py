"""Conversions between coordinates and flat positions."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

from trivet.compiler.ir.expr import TRUE, ZERO, Expr, Var

Shape = tuple[int, ...]
Index = tuple[Expr, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def coordinates(shape: Sequence[int]) -> tuple[Var, ...]:
    """A variable for each axis."""
    return tuple(Var(f"axis{axis}", size, depth=axis) for axis, size in enumerate(shape))


def flatten(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major position of `index`."""
    position: Expr = ZERO
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return position


def unflatten(position: Expr, shape: Sequence[int]) -> Index:
    """The coordinates of a row-major position. The caller must guard against a position past the end."""
    index: list[Expr] = []
    for axis, size in enumerate(shape):
        digit = position // math.prod(shape[axis + 1 :])
        outermost = math.prod(shape[:axis]) == 1
        index.append(ZERO if size == 1 else digit if outermost else digit % size)
    return tuple(index)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, TRUE)


def inside(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """Whether `index` lies within `shape`."""
    return all_of((i >= 0) & (i < size) for i, size in zip(index, shape, strict=True))
