"""Merging the results of attention over disjoint ranges of keys, always in the order of the ranges."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trivet.compiler.ir import F32, ZERO, Buffer, DType, Expr, Load, Var, apply, ceil_div, clamp, maximum, select
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Barrier
from trivet.compiler.kernels.combine import last_to_arrive, pairwise
from trivet.compiler.kernels.vectors import copy_vector

STATISTICS = 2
"""A row's greatest score, and the sum of its probabilities relative to that."""


class Partial(NamedTuple):
    """Where a row's statistics lie, and a vector of its outputs, which are not yet divided by the sum."""

    statistics: Load
    outputs: Load


Parts = Callable[[Expr, Expr, Expr], Partial]
"""Where the result of each part lies, for a row and a column."""


class Merge:
    """For `rows` of `columns` outputs. A thread takes one *piece* at a time, which is a vector of one row."""

    def __init__(self, b: Builder, rows: int, columns: int, to_base_two: float) -> None:
        self._b, self._rows, self._columns, self._to_base_two = b, rows, columns, to_base_two
        self.elem = b.var("elem", 2 if rows * columns <= 2 * b.threads else 4)
        self.count = rows * columns // self.elem.capacity

    def locate(self, piece: Expr) -> tuple[Expr, Expr]:
        """Its row and its first column."""
        position = piece * self.elem.capacity
        return position // self._columns, position % self._columns

    def piece_at(self, row: Expr, column: Expr) -> Expr:
        return (row * self._columns + column) // self.elem.capacity

    def pieces(self, first: Expr = ZERO, count: int | None = None) -> Iterator[Expr]:
        """Open a loop over this thread's share of a range of pieces."""
        b, count = self._b, count or self.count
        for i in b.serial(ceil_div(count, b.threads)):
            number = i * b.threads + b.thread
            with b.when((number < count) & (first + number < self.count)):
                yield b.let("piece", first + number, self.count)

    def table(self, allocate: Callable[[int], Buffer], parts: int) -> Parts:
        statistics, outputs = (allocate(parts * self._rows * n) for n in (STATISTICS, self._columns))

        def at(part: Expr, row: Expr, column: Expr) -> Partial:
            line = part * self._rows + row
            return Partial(statistics[line * STATISTICS], outputs[line * self._columns + column])

        return at

    def copy(self, place: Partial, source: Partial) -> None:
        for to, origin, elem in zip(place, source, (self._b.var("elem", STATISTICS), self.elem), strict=True):
            copy_vector(self._b, _from(to, elem), _from(origin, elem), elem)

    def __call__(self, piece: Expr, at: Parts, parts: int, first: Expr = ZERO) -> Partial:
        """Merge so many parts of one piece, from the `first` on, into registers."""
        b, elem, width = self._b, self.elem, self.elem.capacity
        statistics, outputs = (b.private("parts", F32, parts * n) for n in (STATISTICS, width))
        for n in b.unrolled(parts):
            self.copy(Partial(statistics[n * STATISTICS], outputs[n * width]), at(first + n, *self.locate(piece)))
        if parts == 1:
            return Partial(statistics[0], outputs[0])
        tops, sums = ([statistics[n * STATISTICS + i] for n in range(parts)] for i in range(STATISTICS))
        top = b.let("top", pairwise(maximum, tops))
        shift = b.let("shift", select(top > -math.inf, top, 0))
        weights = [b.let("weight", apply("exp2", (x - shift) * self._to_base_two)) for x in tops]

        def weighted(terms: list[Expr] | list[Load]) -> Expr:
            return pairwise(operator.add, list(map(operator.mul, terms, weights)))

        merged = Partial(*(b.private("merged", F32, n)[0] for n in (STATISTICS, width)))
        b.store(merged.statistics, top)
        b.store(_from(merged.statistics, 1), weighted(sums))
        for _ in b.vector(elem):
            b.store(_from(merged.outputs, elem), weighted([outputs[n * width + elem] for n in range(parts)]))
        return merged

    def result(self, merged: Partial) -> tuple[Expr, Expr]:
        """The sum of the probabilities, and the output at `elem`."""
        return _from(merged.statistics, 1), _from(merged.outputs, self.elem)


class ThroughMemory:
    """Each of `parts` adjacent workgroups stores its part, and the last to arrive merges them."""

    def __init__(self, b: Builder, merge: Merge, parts: int) -> None:
        self._b, self._merge, self._parts = b, merge, parts
        self._at = merge.table(lambda size: b.scratch("workspace", F32, size), b.group.capacity)

    def send(self, piece: Expr, part: Partial) -> None:
        self._merge.copy(self._at(self._b.group, *self._merge.locate(piece)), part)

    def receive(self) -> Iterator[tuple[Expr, Partial]]:
        """Open a loop over the pieces that are this thread's to finish."""
        b, merge, first = self._b, self._merge, self._b.group // self._parts * self._parts
        with last_to_arrive(b, self._parts):
            for piece in merge.pieces():
                yield piece, merge(piece, self._at, self._parts, first)


class ThroughCluster:
    """Each workgroup of a cluster merges some of the pieces, and the others send those to its shared memory."""

    def __init__(self, b: Builder, merge: Merge, parts: int) -> None:
        self._b, self._merge, self._parts, self._rank = b, merge, parts, b.group % parts
        self._share, self._widths = ceil_div(merge.count, parts), (STATISTICS, merge.elem.capacity)
        self._buffers = [b.shared("received", F32, parts * self._share * n) for n in self._widths]
        self._mbarrier = b.shared("mbarrier", DType.U64, 1)[0]
        with b.when(b.thread.equals(0)):
            b.emit(w.MbarrierInit(self._mbarrier, 1))
            b.emit(w.MbarrierInitFence())
            pieces = clamp(merge.count - self._rank * self._share, 0, self._share)
            b.emit(w.MbarrierArrive(self._mbarrier, pieces * (parts * sum(self._widths) * F32.itemsize)))
        b.emit(Barrier("cluster"))

    def _at(self, sender: Expr, row: Expr, column: Expr) -> Partial:
        number = sender * self._share + self._merge.piece_at(row, column) % self._share
        return Partial(*(buffer[number * n] for buffer, n in zip(self._buffers, self._widths, strict=True)))

    def send(self, piece: Expr, part: Partial) -> None:
        for place, source, count in zip(
            self._at(self._rank, *self._merge.locate(piece)), part, self._widths, strict=True
        ):
            self._b.emit(w.StoreAsync(place, self._mbarrier, source, count, piece // self._share))

    def receive(self) -> Iterator[tuple[Expr, Partial]]:
        for piece in self._merge.pieces(self._rank * self._share, self._share):
            self._b.emit(w.MbarrierWait(self._mbarrier, ZERO, sent=True))
            yield piece, self._merge(piece, self._at, self._parts)


def _from(first: Load, offset: Var | int) -> Load:
    return Load(first.buffer, first.index + offset, first.guard)
