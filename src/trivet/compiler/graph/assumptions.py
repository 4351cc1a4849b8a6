"""What a graph assumes of its run-time axes.

Whether a condition on sizes holds is seldom provable, so it is decided by example. The graph is built for a set of
*points*, each with a value for every symbol. A condition that holds at all of them is assumed, and becomes a *guard*,
which the runtime checks for each new size. So a wrong guess can cost a compile, but never a result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TypeGuard

import numpy as np

from trivet.compiler.graph.tensor import Origin
from trivet.compiler.ir import Const, Expr, NotStaticError, Size, Symbol, evaluate, symbols_in
from trivet.compiler.ir.semantics import Array

_current: ContextVar[Assumptions] = ContextVar("assumptions")


class ShapeError(ValueError):
    """The operands of an op do not fit it."""


class FixAxesError(Exception):
    """A node can't be lowered until these symbols are numbers. That is a guess, unless it `asked` for their values."""

    def __init__(self, symbols: Sequence[Symbol], node: str, *, asked: bool) -> None:
        self.symbols, self.node, self.asked = symbols, node, asked


class Assumptions:
    def __init__(self, points: Array) -> None:
        self.points = points  # A row for each, the most typical first, and a column for each symbol's number.
        self.deferred = points[:0]  # Those that went the other way at a branch, and so need another graph.
        self.guards: dict[Expr, str] = {}  # Each with the node that it was assumed for.
        self.node = Origin("", "")  # The one that is being lowered.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def values(self, size: Expr, points: Array | None = None) -> Array:
        """The value of an extent, or of a condition on extents, at each point."""
        if not size.is_extent:
            raise NotStaticError(size)
        points = self.points if points is None else points
        columns = {symbol: points[:, symbol.number] for symbol in symbols_in(size)}
        return np.broadcast_to(evaluate(size, columns), len(points))

    def assume(self, condition: Expr, holds: Array) -> None:
        self.points = self.points if holds.all() else self.points[holds]
        self.guards.setdefault(condition, str(self.node))

    def require(self, condition: Expr, problem: str) -> None:
        if not (holds := self.values(condition)).any():
            raise ShapeError(problem)
        self.assume(condition, holds)

    def always(self, condition: Expr) -> bool:
        if everywhere := bool((holds := self.values(condition)).all()):
            self.assume(condition, holds)
        return everywhere

    def decide(self, condition: Expr) -> bool:
        holds = self.values(condition)
        agree = holds == holds[0]
        self.deferred = np.concatenate([self.deferred, self.points[~agree]])
        self.assume(condition if holds[0] else ~condition, agree)
        return bool(holds[0])


def current() -> Assumptions | None:
    return _current.get(None)


def require(condition: bool | Expr, problem: str) -> None:
    """Refuse the sizes for which the condition is false: the model has no result there."""
    if _is_open(condition):
        _current.get().require(condition, problem)
    elif not condition:
        raise ShapeError(problem)


def always(condition: bool | Expr) -> bool:
    """Whether the graph may assume the condition. If not, the caller must do what is right either way."""
    return _current.get().always(condition) if _is_open(condition) else bool(condition)


def decide(condition: bool | Expr) -> bool:
    """Branch on a condition as the most typical sizes do. Any that go the other way are left to another plan."""
    return _current.get().decide(condition) if _is_open(condition) else bool(condition)


def _is_open(condition: bool | Expr) -> TypeGuard[Expr]:
    return isinstance(condition, Expr) and not isinstance(condition, Const)


def lowering(node: Origin) -> None:
    """Say which node any guards are for, from now on."""
    if assumptions := current():
        assumptions.node = node


def typical(size: Size) -> int:
    """For a choice that only speed depends on."""
    return int(_current.get().values(size)[0]) if isinstance(size, Expr) else size
