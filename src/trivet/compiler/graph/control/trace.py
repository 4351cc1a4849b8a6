"""The state of one lowering, where the data decides sizes, branches and loops.

A *measure* is a symbol whose value a kernel writes. It gets a column of the sample points, so conditions on it are
decided as those on axes are. But the host can't know beforehand whether they hold, so they become *checks*, which a
kernel makes as soon as it can.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from trivet.compiler.graph import assumptions
from trivet.compiler.graph.assumptions import Assumptions, ShapeError
from trivet.compiler.graph.tensor import Origin, Tensor, serials
from trivet.compiler.ir import TRUE, Apply, Expr, Size, Symbol, as_expr, capacity, measures_in, symbols_in
from trivet.compiler.ir.expr import Source
from trivet.compiler.ir.semantics import Array

DEFAULT_ROOM = 4096
"""The capacity of a measure that has no bound, unless its tensors would then be very large."""

_LEAST_POINTS, _STYLES = 1024, 8
_TYPICAL = 24


@dataclass(frozen=True)
class Measure:
    symbol: Symbol
    node: Origin
    most: Size | None  # Without a bound, its capacity is a guess, which is checked.
    like: Expr | None  # What it is at the sample points, if that is known.


@dataclass(frozen=True)
class Check:
    node: Origin
    problem: str = ""  # Why the model has no result if it fails. Without one, only this plan has none.


@dataclass(eq=False)
class Region:
    """The whole model, an arm of a branch, or the body of a loop."""

    path: Expr = TRUE  # It runs only where this holds.
    counters: tuple[Size, ...] = ()  # Of the loops around it.
    memo: ChainMap[Hashable, Any] = field(default_factory=ChainMap)  # What has been built in it, or around it.
    checks: dict[Expr, Check] = field(default_factory=dict)
    serial: int = field(default_factory=serials.__next__)  # All that is inside it was built later.

    def inner(self, condition: Expr, *counters: Size) -> Region:
        return Region(self.path & condition, (*self.counters, *counters), self.memo.new_child())


@dataclass(eq=False)
class Statement:
    """What defines a measure, or the results of a branch or a loop."""

    region: Region
    serial: int = field(default_factory=serials.__next__, kw_only=True)


class Trace(Assumptions):
    """`seen` has the measures of a run that another plan could not serve. `limits` has capacities, by node."""

    def __init__(
        self,
        points: Array,
        seen: Mapping[str, int] | None = None,
        limits: Mapping[str, int] | None = None,
        columns: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(points)
        self.columns = dict(columns or {})  # Of the points, by the measures' names. The column "" is each row's style.
        self.seen, self.limits = seen or {}, limits or {}
        self.room = DEFAULT_ROOM
        self.endless: set[Origin] = set()  # The loops whose counters take no memory, however far they go.
        self.fixed: dict[str, int] = {}  # The measures that a node needs as numbers, by name.
        self.restart()

    @classmethod
    def exact(cls) -> Self:
        """One for inputs that have no run-time axes."""
        return cls(np.zeros((1, 0), np.int64))

    def restart(self) -> None:
        """Forget what was lowered, but not what was learnt from it."""
        self.guards.clear()
        self.region = self.top = Region()
        self.measures: dict[Symbol, Measure] = {}
        self.definitions: dict[Symbol | Tensor, Statement] = {}
        self.counters: set[Symbol] = set()
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        around = self.region, self.node
        try:
            self.region = region
            yield
        finally:
            self.region, self.node = around

    def new_measure(
        self, source: Source, least: int | None, most: Size | None, like: Expr | None = None, room: int = 0
    ) -> Symbol:
        """With no `most`, its capacity is at least `room`. With no `least`, it may be as far below zero."""
        node = self.node.node
        name = f"{node}#{self._counts[node]}"
        self._counts[node] += 1
        hi = max(room, self.limits.get(node, self.room)) if most is None else capacity(most)
        if known := name in self.columns:
            number = self.columns[name]
        else:
            number = self._add_column(name)
        symbol = Symbol(number, name, -hi if least is None else least, hi, source)
        self.measures[symbol] = measure = Measure(symbol, self.node, most, like)
        self._draw(measure, known=known)
        return symbol

    def adopt(self, measure: Measure) -> None:
        """Give these points a column for a measure of another trace, which has the same axes."""
        while self.points.shape[1] <= measure.symbol.number:
            self._add_column(str(self.points.shape[1]))
        self._draw(measure, known=False, styles=2)

    def require(self, condition: Expr, problem: str) -> None:
        if self._is_for_host(condition):
            return super().require(condition, problem)
        self._solve(condition)
        reached, holds = self._reached(), self.values(condition)
        if not (measures_in(condition) or holds[reached].any()):
            raise ShapeError(problem)
        if 4 * holds[reached].sum() >= reached.sum():  # A few points would agree on much that is not true.
            self.points = self.points if holds.all() else self.points[holds | ~reached]
        self.region.checks.setdefault(~self.region.path | condition, Check(self.node, problem))
        return None

    def always(self, condition: Expr) -> bool:
        if self._is_for_host(condition):
            return super().always(condition)
        if ~self.region.path | condition in self.region.checks:
            return True
        if everywhere := bool(self.values(condition)[self._reached()].all()):
            self.check(condition)
        return everywhere

    def decide(self, condition: Expr) -> bool:
        if self._is_for_host(condition):
            return super().decide(condition)
        reached, holds = self._reached(), self.values(condition)
        taken = bool(holds[reached][0])
        others = reached & (holds != taken)
        self.deferred, self.points = np.concatenate([self.deferred, self.points[others]]), self.points[~others]
        self.check(condition if taken else ~condition)
        return taken

    def check(self, condition: Expr) -> None:
        """Assume the condition, wherever this region runs."""
        self.region.checks.setdefault(~self.region.path | condition, Check(self.node))

    def _is_for_host(self, condition: Expr) -> bool:
        return self.region.path is TRUE and not measures_in(condition)

    def _reached(self) -> Array:
        """The points at which this region runs or, if there are none, all of them."""
        reached = self.values(self.region.path).astype(bool)
        return reached if reached.any() else ~reached

    def _solve(self, condition: Expr) -> None:
        """Chance seldom makes two sizes equal, so where a measure must equal something, it is made to."""
        if isinstance(condition, Apply) and condition.op == "eq" and (measures := measures_in(condition)):
            latest, difference = measures[-1], condition.args[0] - condition.args[1]
            for solution in latest - difference, latest + difference:
                if latest not in symbols_in(solution):
                    values = self.values(solution)
                    possible = self._reached() & (latest.lo <= values) & (values <= latest.hi)
                    self.points[possible, latest.number] = values[possible]

    def _add_column(self, name: str) -> int:
        if not self.columns:
            self.columns[""] = self.points.shape[1]
            self.points, self.deferred = map(_with_styles, (self.points, self.deferred))
        number = self.columns[name] = int(self.points.shape[1])
        self.points, self.deferred = (np.pad(rows, ((0, 0), (0, 1))) for rows in (self.points, self.deferred))
        return number

    def _draw(self, measure: Measure, *, known: bool, styles: int = _STYLES) -> None:
        """A row draws all its measures in one style, since a detector that finds nothing finds it in every class."""
        symbol, rng = measure.symbol, np.random.default_rng(measure.symbol.number)
        for rows in self.points, self.deferred:
            most = self.values(as_expr(symbol.hi if measure.most is None else measure.most), rows).clip(symbol.lo)
            values = rows[:, symbol.number]
            if measure.like is not None:
                values = self.values(measure.like, rows)
            elif not known:
                anywhere = np.exp(rng.uniform(0, np.log(most.clip(0) + 2))).astype(np.int64) - 1
                uniform, small = rng.integers(symbol.lo, most + 1), rng.integers(-2, 5, len(rows))
                kinds: list[Any] = [anywhere.clip(2), uniform, 0, most, 1, small, rows[:, symbol.number - 1]]
                kinds.append(np.choose(rng.integers(len(kinds), size=len(rows)), kinds))
                values = np.choose(rows[:, self.columns[""]] % styles, kinds)
                values[:1] = self.seen.get(symbol.name, _TYPICAL)
            rows[:, symbol.number] = values.clip(symbol.lo, most)


def current_trace() -> Trace:
    trace = assumptions.current()
    assert isinstance(trace, Trace), "Lower the model with `lower_ranges`."
    return trace


def _with_styles(rows: Array) -> Array:
    rows = rows.repeat(-(-_LEAST_POINTS // max(len(rows), 1)), axis=0)
    return np.column_stack([rows, np.arange(len(rows)) % _STYLES])
