"""Staging the rows, and normalising them on the way."""

import operator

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
    substitute,
)
from trivet.compiler.ir.kernel import Store
from trivet.compiler.kernels.combine import all_reduce, pairwise
from trivet.compiler.kernels.contract.gemv.tile import WorkgroupTile
from trivet.compiler.kernels.contract.gemv.weights import VECTOR_BYTES
from trivet.compiler.kernels.lookahead import Lookahead
from trivet.compiler.kernels.vectors import fetch, write

_MOST_UNROLLED_VECTORS = 8  # Of a row whose statistics are being taken.


class Rows:
    """The first operand, on its way through registers to shared memory. Each lane has a few vectors of a few rows."""

    def __init__(self, tile: WorkgroupTile) -> None:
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
