"""The templates of sorting and scattering, in which each thread runs a short loop of its own.

They never index outside a buffer, even if keys that should be sorted are not.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import (
    I32,
    INDEX,
    TRUE,
    ZERO,
    Const,
    Expr,
    Shape,
    Size,
    as_expr,
    capacity,
    ceil_div,
    clamp,
    larger,
    mathlib,
    minimum,
    product,
    select,
    smaller,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.problem import LoadFunction, Problem, Schedule
from trivet.compiler.kernels.vectors import write
from trivet.targets import Target

_SEARCHES_AT_ONCE = 8  # Each probe waits for memory, so a thread keeps this many in flight.


@dataclass(frozen=True)
class PerThreadSchedule(Schedule):
    threads: int
    iterations: int  # Positions that a thread takes, one after another.


@dataclass(frozen=True)
class _PerThreadProblem(Problem[PerThreadSchedule]):
    """A thread runs `emit` for each position. There is only one schedule, since the data decides the time."""

    def space(self, target: Target) -> list[PerThreadSchedule]:
        threads, iterations = (1, min(512, *self.capacities)) if target.is_cpu else (min(128, target.max_threads), 1)
        return [PerThreadSchedule(threads, iterations)]

    def estimate(self, target: Target, s: PerThreadSchedule) -> float:
        return self.sizes[0]

    def build(self, target: Target, s: PerThreadSchedule) -> Kernel:
        (size,) = self.extents
        b = Builder(self.template, target, self.parameters, ceil_div(size, s.threads * s.iterations), s.threads)
        b.grid_dependency_wait()
        for iteration in b.serial(s.iterations):
            position = (b.group * s.iterations + iteration) * b.threads + b.thread
            with b.when(position < size):
                self.emit(b, b.let("position", position, size))
        return b.finish()

    @abstractmethod
    def emit(self, b: Builder, position: Expr) -> None: ...

    def write(self, b: Builder, *arguments: Expr) -> None:
        write(b, self.store(*arguments), b.var("elem", 1))


@dataclass(frozen=True)
class MergeProblem(_PerThreadProblem):
    """A multiway merge of sorted runs. An element's rank is the number that precede it in the runs of its merge.

    It does `store(row, the element's new column, label(row, column))`, for the rows of `key(row, column, letter)`.
    """

    template = "merge"

    op: ops.Merge
    key: LoadFunction
    label: LoadFunction

    @property
    def domain(self) -> Shape:
        return (product(self.label.shape),)

    def emit(self, b: Builder, position: Expr) -> None:
        op, width, stored_width = self.op, self.key.shape[1], self.store.parameters[1].size
        row, column = position // width, position % width
        merge, own = column // (op.run * op.ways), b.let("mine", self.key.predicated(row, column, ZERO))
        end = b.let("end", minimum((merge + 1) * op.run * op.ways, width), width + 1)

        def precedes(other: Expr) -> Expr:
            mine, theirs = self._deciding_letters(b, row, column, own, minimum(other, width - 1))
            tie_won = (other < column) & ~self.goes_before(mine, theirs)
            return (other < end) & (self.goes_before(theirs, mine) | tie_won)

        together, total = min(op.ways, _SEARCHES_AT_ONCE), b.private("total", I32, 1)[0]
        b.store(total, 0)
        for i in b.serial(ceil_div(smaller(op.ways, ceil_div(width, op.run)), together)):
            starts = [(merge * op.ways + i * together + way) * op.run for way in range(together)]
            b.store(total, sum(_bisect(b, starts, op.run, precedes), total))
        rank = let_index(b, "rank", total, op.kept + 1)
        place = merge * op.kept + rank
        with b.when((rank < op.kept) & (place < stored_width)):
            self.write(b, row, b.let("place", place, stored_width), self.label(row, column))

    def goes_before(self, a: Expr, b: Expr) -> Expr:
        return _is_less(b, a) if self.op.descending else _is_less(a, b)

    def _deciding_letters(self, b: Builder, row: Expr, column: Expr, own: Expr, other: Expr) -> tuple[Expr, Expr]:
        """The first letters in which the keys of two columns differ. `own` is the very first of `column`."""
        letters, first = self.key.shape[2], b.let("theirs", self.key.predicated(row, other, ZERO))
        if letters == 1:
            return own, first
        mine, theirs = (b.private(name, own.dtype, 1)[0] for name in ("mine", "theirs"))
        b.store(mine, own)
        b.store(theirs, first)
        for letter in b.serial(letters):
            with b.when(~_is_less(mine, theirs) & ~_is_less(theirs, mine)):
                b.store(mine, self.key(row, column, letter))
                b.store(theirs, self.key(row, other, letter))
        return b.let("mine", mine), b.let("theirs", theirs)


@dataclass(frozen=True)
class SearchSortedProblem(_PerThreadProblem):
    """`store(position, how many of the ascending key(position, ...) are less than limit(position))`."""

    template = "tally"

    key: LoadFunction
    limit: LoadFunction

    def emit(self, b: Builder, position: Expr) -> None:
        (count,) = _bisect(b, [ZERO], self.key.shape[1], lambda i: self.key(position, i) < self.limit(position))
        self.write(b, position, b.let("count", count))


@dataclass(frozen=True)
class InvertProblem(_PerThreadProblem):
    """`store(destination(position), position)`, for each destination that is in range."""

    template = "invert"

    destination: LoadFunction

    @property
    def domain(self) -> Shape:
        return self.destination.shape

    def emit(self, b: Builder, position: Expr) -> None:
        count, place = self.store.parameters[0].size, b.let("destination", self.destination(position))
        with b.when((place >= 0) & (place < as_expr(count, place.dtype))):
            self.write(b, let_index(b, "place", place, count), position.to(I32))


@dataclass(frozen=True)
class AccumulateProblem(_PerThreadProblem):
    """`store(position, first(position) and term(position, start...end) combined)`, in that order."""

    template = "accumulate"

    combiner: ops.Combiner
    first: LoadFunction
    start: LoadFunction
    end: LoadFunction
    term: LoadFunction

    def emit(self, b: Builder, position: Expr) -> None:
        length = self.term.shape[1]
        start, end = (let_index(b, "bound", bound(position), length + 1) for bound in (self.start, self.end))
        total = b.private("total", self.first.value.dtype, 1)[0]
        b.store(total, self.first(position))
        for i in b.serial(b.let("count", clamp(end - start, 0, length), length + 1)):
            b.store(total, ops.COMBINE[self.combiner](total, self.term(position, b.let("term", start + i, length))))
        self.write(b, position, b.let("total", total))


def let_index(b: Builder, name: str, value: Expr, size: Size) -> Expr:
    """An integer that came from memory as an index. It is held within `range(size)`."""
    return b.let(name, clamp(value, 0, as_expr(larger(size - 1, 0), value.dtype)).to(INDEX), size)


def _bisect(b: Builder, starts: Sequence[Expr], length: Size, holds: Callable[[Expr], Expr]) -> list[Expr]:
    """Binary searches in step: how many of `length` positions from each start satisfy `holds`. Those come first."""
    counts, bits = b.private("counts", I32, len(starts)), capacity(length).bit_length()
    for i in range(len(starts)):
        b.store(counts[i], 0)
    with b.when(as_expr(length) > 0):
        for step in b.serial(bits):
            stride = b.let("stride", Const(1 << bits >> 1, I32) >> step.to(I32))
            for i, start in enumerate(starts):
                probe = let_index(b, "probe", counts[i] + (stride - 1), length)
                b.store(counts[i], select(holds(start + probe), (probe + 1).to(I32), counts[i]))
    return [counts[i] for i in range(len(starts))]


def _is_less(a: Expr, b: Expr) -> Expr:
    """`a < b`, with NaN as the greatest number."""
    return ~(b <= a) & (~mathlib.is_nan(a) if a.dtype.is_float else TRUE)
