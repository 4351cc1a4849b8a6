"""The matrix-vector mainloop (GEMV), for so few rows that the time goes to reading the weights.

A workgroup has a few columns, and its subgroups share their K. In each *round* a lane multiplies the vectors of weights
that it holds, and at once loads the next round's in their place. So weights never pass through shared memory, many are
always in flight, and the first are loaded before the previous kernel ends.

A subgroup stages its own part of the rows, in the order that the weights come in. Subgroups meet only at the end, when
they add up their sums in a fixed order.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import (
    F32,
    ZERO,
    Const,
    Expr,
    Load,
    ceil_div,
    guarded,
    inside,
    masked,
    product,
    substitute,
    unflatten,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel, Mma, Store
from trivet.compiler.kernels.combine import all_reduce, pairwise
from trivet.compiler.kernels.contract.gemv_fusions import PARTNER
from trivet.compiler.kernels.contract.gemv_schedule import GemvSchedule, streams_of
from trivet.compiler.kernels.contract.gemv_weights import VECTOR_BYTES, Position
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.lookahead import Lookahead
from trivet.compiler.kernels.vectors import copy_vector, fetch, write
from trivet.targets import LaneLayout, MatrixUnit, Target

_MOST_UNROLLED_VECTORS = 8  # Of a row whose statistics are being taken.
_MOST_PREFETCHED_TURNS = 2  # Of the epilogue.


@dataclass(frozen=True)
class Gemv(GemvSchedule):
    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        tile = _Tile(self, problem, target)
        b, rounds = tile.b, tile.tiling.rounds
        rows, epilogue = _Rows(tile), _Epilogue(tile)
        sums = _UnitSums(tile, rows, tile.tiling.unit) if tile.tiling.unit else _ScalarSums(tile, rows)

        for _ in b.unrolled(tile.stage):
            sums.load({tile.round: ZERO})
        rows.prefetch(weights=True)
        epilogue.prefetch(weights_only=True)
        b.grid_dependency_wait()
        rows.prefetch(weights=False)
        epilogue.prefetch()
        rows.normalise()
        for _ in b.over(tile.round):
            rows.stage()
            for following in tile.next_round():
                rows.load(following)
            for _ in b.unrolled(tile.stage):
                sums.accumulate()
                for following in tile.next_round():
                    sums.load(following)
            if rounds > 1:
                b.barrier("subgroup")
        sums.finish()
        b.barrier()
        epilogue.write()
        return b.finish()


class _Tile:
    """A workgroup's part of the result, and the variables that the parts of its kernel share."""

    def __init__(self, s: Gemv, problem: ContractProblem, target: Target) -> None:
        self.s, self.problem, self.streams = s, problem, streams_of(problem, target)
        self.tiling = t = s.tiling(problem, target, self.streams[0])
        batch, m, n, _ = problem.extents
        grid = batch, ceil_div(n, s.block_n), ceil_div(m, s.block_m)
        self.b = b = Builder(problem.template, target, problem.parameters, product(grid), s.subgroups * target.subgroup)
        self.matrix, self._number, tile_m = unflatten(b.group, grid)
        self.top = tile_m * s.block_m
        self.round, self.stage = b.var("round", t.rounds), b.var("stage", s.stages)
        self.span = self.round * s.subgroups + b.subgroup
        self.halves = 2 if problem.fusions.distance else 1  # The first holds one column of each pair.
        self._sums = b.shared("sums", F32, t.slices * s.block_m * t.sums_pitch)

    def next_round(self) -> Iterator[dict[Expr, Expr]]:
        """Open a block for every round but the last."""
        if (rounds := self.tiling.rounds) > 1:
            with self.b.when(self.round + 1 < rounds):
                yield {self.round: self.b.let("next", self.round + 1, rounds)}

    def column(self, half: Expr, place: Expr) -> tuple[Expr, Expr]:
        """The column of the result at a place in one half of the tile, and whether there is one."""
        distance, n = self.problem.fusions.distance, self.problem.shape.n
        number = self._number * (self.s.block_n // self.halves) + place
        column = (number // distance * 2 + half) * distance + number % distance if distance else number
        return column, number < n // self.halves

    def weights_line(self, half: int, place: Expr) -> tuple[Expr, Expr]:
        """The same, as a line of that half's matrix of weights."""
        if len(self.streams) == 1:
            return self.column(Const(half), place)
        number = self._number * (self.s.block_n // self.halves) + place
        return number, number < self.problem.fusions.distance

    def partial_sum(self, k_slice: Expr, row: Expr, place: Expr) -> Load:
        return self._sums[(k_slice * self.s.block_m + row) * self.tiling.sums_pitch + place]


class _Rows:
    """The first operand, on its way through registers to shared memory. Each lane has a few vectors of a few rows."""

    def __init__(self, tile: _Tile) -> None:
        self._tile, self._b = tile, tile.b
        b, s, t, problem, lanes = tile.b, tile.s, tile.tiling, tile.problem, tile.b.target.subgroup
        width = max(2, min(VECTOR_BYTES // problem.dtype.itemsize, s.block_m * t.span // lanes))
        self._lanes_per_row = across = min(lanes, t.span // width)
        self._i = b.var("i", ceil_div(s.block_m, lanes // across))
        self._vector, self._elem = b.var("vector", t.span // width // across), b.var("elem", width)
        self._row = self._i * (lanes // across) + b.lane // across
        self._k_in_span = (self._vector * across + b.lane % across) * width + self._elem
        self._k, row = tile.span * t.span + self._k_in_span, tile.top + self._row
        self._in_line = self._k < problem.shape.k
        wanted = inside((self._row, row), (s.block_m, problem.domain[1])) & self._in_line
        self._source = masked(problem.lhs(tile.matrix, row, self._k), wanted)
        self._staged = b.shared("rows", t.staged, s.subgroups * s.block_m * t.row_pitch)

        self._normalised = b.var("normalised", dtype=F32)
        self._inputs = Lookahead(b, self._source, self._elem, self._i, self._vector)
        affine = problem.fusions.affine(self._k, self._normalised) if problem.fusions.affine else self._normalised
        self._affine = Lookahead(b, guarded(affine, self._in_line), self._elem, self._vector)
        self._value = self._inputs.value

    def at(self, row: Expr, vector: Expr, element: Expr) -> Load:
        """The input for an element of one of this round's vectors of weights."""
        s, t = self._tile.s, self._tile.tiling
        return self._staged[(self._b.subgroup * s.block_m + row) * t.row_pitch + vector * t.vector_pitch + element]

    def prefetch(self, *, weights: bool) -> None:
        (self._affine if weights else self._inputs).load({self._tile.round: ZERO})

    def load(self, which: dict[Expr, Expr]) -> None:
        self._inputs.load(which)
        self._affine.load(which)

    def normalise(self) -> None:
        """Every workgroup takes the rows' statistics for itself, which costs less than a launch."""
        if norm := self._tile.problem.fusions.norm:
            row = ops.Row([self._inputs.value], self._k, self._tile.problem.shape.k, self._reduce, ZERO)
            self._value = masked(substitute(self._affine.value, {self._normalised: norm.compute(row)}), self._in_line)

    def _reduce(self, combiner: ops.Combiner, value: Expr) -> Expr:
        b, tile, i, vector, elem = self._b, self._tile, self._i, self._vector, self._elem
        assert combiner == "sum"
        totals, rounds = b.private("statistics", F32, i.capacity), tile.tiling.rounds
        b.fill(totals, 0)
        # A single round's inputs are all in registers already.
        term = masked(substitute(value, {self._inputs.value: self._source}) if rounds > 1 else value, self._in_line)
        few = rounds * i.capacity * vector.capacity <= _MOST_UNROLLED_VECTORS
        for number in b.unrolled(rounds) if few else b.serial(rounds):
            (fetched,) = fetch(b, [substitute(term, {tile.round: number})], elem, i, vector)
            terms = [substitute(fetched, {elem: Const(n)}) for n in range(elem.capacity)]
            for _ in b.nest(i, vector):
                b.store(totals[i], totals[i] + pairwise(operator.add, terms))
        parts = [totals[n] for n in range(totals.size)]
        sums = all_reduce(b, operator.add, parts, self._lanes_per_row)
        sums = all_reduce(b, operator.add, sums, tile.s.subgroups, b.target.subgroup)
        for part, whole in zip(parts, sums, strict=True):
            b.store(part, whole)
        return totals[i]

    def stage(self) -> None:
        b, stream = self._b, self._tile.streams[0]
        order = stream.order(self._k_in_span)
        place = self.at(self._row, order // stream.per_vector, order % stream.per_vector)
        for _ in b.nest(self._i, self._vector):
            write(
                b, [Store(Load(place.buffer, place.index, self._row < self._tile.s.block_m), self._value)], self._elem
            )
        b.barrier("subgroup")


class _Sums:
    """The weights that a lane holds, and what it has added up of their products.

    Of the tile's columns it has every so many, from its `first` on, and of each `lanes_k` vectors it has one.
    """

    def __init__(self, tile: _Tile, rows: _Rows, first: Expr, lane_k: Expr) -> None:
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


class _ScalarSums(_Sums):
    def __init__(self, tile: _Tile, rows: _Rows) -> None:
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


class _UnitSums(_Sums):
    """The weights are the matrix unit's first operand, so it computes the tile's transpose.

    A sum is the same in any order of K. So the elements of a lane's fragments are just the next few that it holds.
    """

    def __init__(self, tile: _Tile, rows: _Rows, unit: MatrixUnit) -> None:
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


class _Epilogue:
    """In each `turn` a thread adds up the partial sums of a short vector of results, and stores what follows."""

    def __init__(self, tile: _Tile) -> None:
        self._tile, b, s, problem = tile, tile.b, tile.s, tile.problem
        per_half = s.block_n // tile.halves
        width = math.gcd(2, per_half, problem.shape.n // tile.halves, problem.fusions.distance)
        vectors = s.block_m * s.block_n // width
        self._turn, self._elem = b.var("turn", ceil_div(vectors, b.threads)), b.var("elem", width)
        number, shape = self._turn * b.threads + b.thread, (s.block_m, tile.halves, per_half // width)
        self._row, self._half, vector = unflatten(number % vectors, shape)
        self._place = vector * width + self._elem
        (column, valid), row = tile.column(self._half, self._place), tile.top + self._row
        self._busy, self._sum = number < vectors, b.var("sum", dtype=F32)
        wanted = self._busy & valid & (row < problem.domain[1])
        self._stores = problem.store(tile.matrix, row, column, self._sum, where=wanted)

    def prefetch(self, *, weights_only: bool = False) -> None:
        """Load its operands now, and any that its addresses depend on."""
        if self._turn.capacity <= _MOST_PREFETCHED_TURNS:
            parts = [x for store in self._stores for x in (*store.place.args, store.value)]
            fetched = iter(fetch(self._tile.b, parts, self._elem, self._turn, weights_only=weights_only))
            self._stores = [
                Store(Load(x.place.buffer, next(fetched), next(fetched)), next(fetched)) for x in self._stores
            ]

    def write(self) -> None:
        b, turn = self._tile.b, self._turn
        for _ in b.unrolled(turn) if turn.capacity <= _MOST_PREFETCHED_TURNS else b.over(turn):
            with b.when(self._busy):
                sums = {self._sum: self._total(self._half)}
                if any(PARTNER in store.value.free for store in self._stores):
                    sums[PARTNER] = self._total(1 - self._half)
                write(b, [Store(store.place, substitute(store.value, sums)) for store in self._stores], self._elem)

    def _total(self, half: Expr) -> Expr:
        tile, elem = self._tile, self._elem
        b, slices = tile.b, tile.tiling.slices
        parts, place = (
            b.private("parts", F32, slices * elem.capacity),
            half * (tile.s.block_n // tile.halves) + self._place,
        )
        for n in b.unrolled(slices):
            copy_vector(b, parts[n * elem.capacity + elem], tile.partial_sum(n, self._row, place), elem)
        return pairwise(operator.add, [parts[n * elem.capacity + elem] for n in range(slices)])
