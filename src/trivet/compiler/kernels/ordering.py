"""The templates of sorting and scattering, in which each thread runs a short loop of its own.

They stay within their buffers whatever those hold, sorted or not.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import I32, INDEX, TRUE, ZERO, Expr, ceil_div, clamp, mathlib, minimum, select
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.problem import Loader, Problem, Schedule
from trivet.compiler.kernels.vectors import write
from trivet.targets import Target


@dataclass(frozen=True)
class WalkSchedule(Schedule):
    threads: int
    turns: int


@dataclass(frozen=True)
class _Walk(Problem[WalkSchedule]):
    """A thread for each of `size` positions. There is one schedule: the data decides how long it takes."""

    size: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,)

    def space(self, target: Target) -> list[WalkSchedule]:
        return [
            WalkSchedule(1, min(512, self.size)) if target.is_cpu else WalkSchedule(min(128, target.max_threads), 1)
        ]

    def estimate(self, target: Target, schedule: WalkSchedule) -> float:
        return self.size

    def build(self, target: Target, schedule: WalkSchedule) -> Kernel:
        groups = ceil_div(self.size, schedule.threads * schedule.turns)
        b = Builder(self.template, target, self.parameters, groups, schedule.threads)
        b.grid_dependency_wait()
        for turn in b.serial(schedule.turns):
            position = (b.group * schedule.turns + turn) * b.threads + b.thread
            with b.when(position < self.size):
                self.emit(b, b.let("position", position, self.size))
        return b.finish()

    @abstractmethod
    def emit(self, b: Builder, position: Expr) -> None: ...

    def write(self, b: Builder, *arguments: Expr) -> None:
        write(b, self.store(*arguments), b.var("lane", 1))


@dataclass(frozen=True)
class Merge(_Walk):
    """Each element counts those before it in the runs that it merges with, which tells it where to go.

    `store(row, its new column, label(row, column))`, for the rows of `key(row, column)`.
    """

    template = "merge"

    op: ops.Merge
    key: Loader
    label: Loader

    def emit(self, b: Builder, position: Expr) -> None:
        op, width, narrowed = self.op, self.key.parameters[1].extent, self.store.parameters[1].extent
        row, column = position // width, position % width
        merger, mine = column // (op.run * op.ways), b.let("mine", self.key(row, column))

        def precedes(other: Expr) -> Expr:
            theirs = b.let("theirs", self.key(row, minimum(other, width - 1)))
            low, high = (mine, theirs) if op.descending else (theirs, mine)
            return (other < width) & (_is_less(low, high) | ((other < column) & ~_is_less(high, low)))

        total = b.private("total", I32, 1)[0]
        b.store(total, 0)
        for way in b.serial(op.ways):
            start = (merger * op.ways + way) * op.run
            b.store(total, total + _bisect(b, start, op.run, precedes).to(I32))
        rank = b.let("rank", clamp(total, 0, op.kept).to(INDEX), op.kept + 1)
        place = merger * op.kept + rank
        with b.when((rank < op.kept) & (place < narrowed)):
            self.write(b, row, b.let("place", place, narrowed), self.label(row, column))


@dataclass(frozen=True)
class SearchSorted(_Walk):
    """`store(position, how many of the ascending key(position, ...) are less than limit(position))`."""

    template = "tally"

    key: Loader
    limit: Loader

    def emit(self, b: Builder, position: Expr) -> None:
        length = self.key.parameters[1].extent
        self.write(
            b, position, _bisect(b, ZERO, length, lambda i: self.key(position, i) < self.limit(position)).to(I32)
        )


@dataclass(frozen=True)
class Accumulate(_Walk):
    """`store(position, first(position) and term(position, start...end) combined)`, in that order."""

    template = "accumulate"

    combiner: ops.Combiner
    first: Loader
    start: Loader
    end: Loader
    term: Loader

    def emit(self, b: Builder, position: Expr) -> None:
        length = self.term.parameters[1].extent
        start, end = (clamp(bound(position), 0, length).to(INDEX) for bound in (self.start, self.end))
        start = b.let("start", start, length + 1)
        total = b.private("total", self.first.value.dtype, 1)[0]
        b.store(total, self.first(position))
        for i in b.counted(b.let("count", clamp(end - start, 0, length), length + 1)):
            b.store(total, ops.COMBINE[self.combiner](total, self.term(position, b.let("term", start + i, length))))
        self.write(b, position, b.let("total", total))


def _bisect(b: Builder, start: Expr, length: int, holds: Callable[[Expr], Expr]) -> Expr:
    """For how many of the `length` places from `start` a condition holds, if those all come first."""
    count: Expr = ZERO
    for bit in reversed(range(length.bit_length())):
        probe = b.let("probe", minimum(count + (1 << bit) - 1, length - 1), length)
        count = b.let("count", select(holds(start + probe), probe + 1, count), length + 1)
    return count


def _is_less(a: Expr, b: Expr) -> Expr:
    """With NaN as the greatest number."""
    return ~(b <= a) & (~mathlib.is_nan(a) if a.dtype.is_float else TRUE)
