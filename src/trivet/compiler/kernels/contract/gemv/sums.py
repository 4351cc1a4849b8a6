"""Multiplying the weights in registers by the staged rows, with FMA or on a matrix unit."""

import functools
import math
import operator
from collections.abc import Sequence

from trivet.compiler.ir import (
    F32,
    ZERO,
    Const,
    Expr,
    Load,
    ceil_div,
    unflatten,
)
from trivet.compiler.ir.kernel import Mma
from trivet.compiler.kernels.combine import all_reduce
from trivet.compiler.kernels.contract.gemv.rows import Rows
from trivet.compiler.kernels.contract.gemv.tile import WorkgroupTile
from trivet.compiler.kernels.contract.gemv.weights import Position
from trivet.compiler.kernels.vectors import copy_vector
from trivet.targets import LaneLayout, MatrixUnit


class _Sums:
    """The weights that a lane holds, and what it has added up of their products.

    Of the tile's columns it has every so many, from its `first` on, and of each `lanes_k` vectors it has one.
    """

    def __init__(self, tile: WorkgroupTile, rows: Rows, first: Expr, lane_k: Expr) -> None:
        self._tile, self._rows, self._b, self._first, self._lane_k = tile, rows, tile.b, first, lane_k
        b, s, self._stream = tile.b, tile.s, tile.streams[0]
        self._apart = b.target.subgroup // s.lanes_k
        self._line = b.var("line", tile.tiling.lines // tile.halves)
        self._piece = b.var("piece", self._stream.per_vector // self._stream.per_piece)
        self._vector = tile.stage * s.lanes_k + lane_k
        self._held = []
        for half in range(tile.halves):
            column, valid = tile.weights_line(half, self._line * self._apart + first)
            at = Position(tile.matrix, column, tile.span * s.stages * s.lanes_k + self._vector, valid)
            self._held.append(tile.streams[half % len(tile.streams)].hold(b, at, self._piece, tile.stage, self._line))

    def load(self, which: dict[Expr, Expr]) -> None:
        """Load the weights of the current stage."""
        for registers in (each for held in self._held for each in held.registers):
            registers.load(which, within=(self._tile.stage,))

    def _inputs(self, rows: Sequence[Expr]) -> Load:
        """Load what the current piece meets in each of these rows. It gives the first of the registers."""
        b, count = self._b, self._stream.per_piece
        inputs, elem = b.private("inputs", self._tile.tiling.staged, len(rows) * count), b.var("elem", count)
        for n, row in enumerate(rows):
            copy_vector(b, inputs[n * count + elem], self._rows.at(row, self._vector, self._piece * count + elem), elem)
        return inputs[0]


class ScalarSums(_Sums):
    def __init__(self, tile: WorkgroupTile, rows: Rows) -> None:
        super().__init__(tile, rows, tile.b.lane // tile.s.lanes_k, tile.b.lane % tile.s.lanes_k)
        self._sums = tile.b.private("sum", F32, tile.tiling.lines * tile.s.block_m)
        tile.b.fill(self._sums, 0)

    def accumulate(self) -> None:
        b, block_m, count = self._b, self._tile.s.block_m, self._stream.per_piece
        for _ in b.unrolled(self._piece):
            inputs, row = self._inputs([Const(n) for n in range(block_m)]).buffer, b.var("row", block_m)
            for half, held in enumerate(self._held):
                total = self._sums[(half * self._line.capacity + self._line) * block_m + row]
                for _ in b.nest(self._line, row):
                    b.store(total, held.dot(total, [inputs[row * count + n] for n in range(count)]))

    def finish(self) -> None:
        b, tile, lanes_k = self._b, self._tile, self._tile.s.lanes_k
        shuffled = lanes_k * tile.s.subgroups // tile.tiling.slices
        k_slice = (b.subgroup * lanes_k + self._lane_k) // shuffled
        for i in b.unrolled(self._sums.size):
            line, row = unflatten(i, (tile.tiling.lines, tile.s.block_m))
            (total,) = all_reduce(b, operator.add, [self._sums[i]], shuffled)
            place = tile.partial_sum(k_slice, row, line * self._apart + self._first)
            b.store(Load(place.buffer, place.index, (self._lane_k % shuffled).equals(0)), total)


class UnitSums(_Sums):
    """The weights are the matrix unit's first operand, so it computes the tile's transpose.

    A sum is the same in any order of K. So the elements of a lane's fragments are just the next few that it holds.
    """

    def __init__(self, tile: WorkgroupTile, rows: Rows, unit: MatrixUnit) -> None:
        assert unit.layouts is not None
        self._unit, self._layouts, lane = unit, unit.layouts, tile.b.lane
        ((_, step, size),) = (digit for digit in unit.layouts.a.column if digit.source == "lane")
        super().__init__(tile, rows, unit.layouts.a.locate(lane, ZERO)[0], lane // step % size)
        self._fragments = tile.s.block_n // unit.m, ceil_div(tile.s.block_m, unit.n)
        self._sums = tile.b.private("sum", F32, math.prod(self._fragments) * unit.layouts.c.elements)
        tile.b.fill(self._sums, 0)

    def accumulate(self) -> None:
        b, unit, layouts, (across, down) = self._b, self._unit, self._layouts, self._fragments
        depth, lines, count = layouts.b.elements, unit.m // self._apart, self._stream.per_piece
        first_row, _ = layouts.b.locate(b.lane, ZERO)

        def index(half: int, n: Expr) -> Expr:
            line = half * self._line.capacity + self._line
            fragment = n // depth * across + line // lines
            return fragment * layouts.a.elements + _element(layouts.a, line % lines, n % depth)

        for _ in b.unrolled(self._piece):
            inputs = self._inputs([(j * unit.n + first_row) % self._tile.s.block_m for j in range(down)]).buffer
            weights = self._stream.fragments(b, inputs.dtype, self._tile.tiling.lines * count)
            for half, held in enumerate(self._held):
                for _ in b.unrolled(self._line):
                    held.to_fragment(weights, functools.partial(index, half))
            step, i, j = b.var("step", count // depth), b.var("i", across), b.var("j", down)
            for _ in b.nest(step, i, j):
                a = weights[(step * across + i) * (weights.size // (step.capacity * across))]
                b.emit(Mma(unit, self._sums[(i * down + j) * layouts.c.elements], a, inputs[j * count + step * depth]))

    def finish(self) -> None:
        b, unit = self._b, self._unit
        for n in b.unrolled(self._sums.size):
            i, j, element = unflatten(n, (*self._fragments, self._layouts.c.elements))
            column, row = self._layouts.c.locate(b.lane, element)
            place = self._tile.partial_sum(b.subgroup, row := j * unit.n + row, i * unit.m + column)
            b.store(Load(place.buffer, place.index, row < self._tile.s.block_m), self._sums[n])


def _element(layout: LaneLayout, row: Expr, k: Expr) -> Expr:
    """Which of a lane's elements lies in that one of the lane's own rows, and at that one of its own places along K."""
    digits = [[digit for digit in axis if digit.source == "element"] for axis in (layout.row, layout.column)]
    values = (unflatten(x, [digit.size for digit in axis]) for x, axis in zip((row, k), digits, strict=True))
    return sum(
        (x * d.step for axis, xs in zip(digits, values, strict=True) for d, x in zip(axis, xs, strict=True)), ZERO
    )
