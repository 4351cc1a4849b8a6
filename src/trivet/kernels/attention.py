"""The attention template. A workgroup takes some queries past all the keys, and never stores the scores.

The softmax is *online*: each row keeps its greatest score so far and the sum of its weights, and what has been
accumulated is rescaled whenever the greatest score grows. A subgroup owns whole rows, so it needs no other's help.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from trivet.ir import F32, ZERO, DType, Expr, Operand, Var, guarded, masked, maximum, select
from trivet.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.ir.indexing import ceil_div, inside, round_up, unflatten
from trivet.ir.kernel import Kernel, Store
from trivet.ir.mathlib import fast_exp
from trivet.kernels.combine import Combine, across_threads, pairwise
from trivet.kernels.problem import Loader, Problem, Schedule, even_part, powers_of_two
from trivet.kernels.product import Arithmetic, InLanes, Product
from trivet.kernels.tiles import Feed, Ring, Tile, TileShape, lies_transposed, slots
from trivet.kernels.vectors import fetch, write
from trivet.targets import Target


def widest_head(target: Target) -> int:
    """A workgroup holds the whole width of a few queries, keys and values."""
    return min(256, target.shared_bytes // 256)


@dataclass(frozen=True)
class AttentionSchedule(Schedule):
    queries: int  # For a workgroup.
    keys: int  # For a step.
    subgroups: int
    stages: int


@dataclass(frozen=True)
class Attention(Problem[AttentionSchedule]):
    """`store(head, i, c, sum over j of softmax(score(head, i, j, q(head, i, :) . k(head, j, :))) * v(head, c, j))`."""

    template = "attention"

    heads: int
    queries: int
    keys: int
    depth: int  # Of a query and a key.
    width: int  # Of a value.
    dtype: DType
    q: Loader
    k: Loader
    v: Loader
    score: Loader
    zero_nans: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.queries, self.keys, self.depth

    @property
    def traits(self) -> tuple[int, ...]:
        return self.width, self.dtype.itemsize, *self._transposed

    @property
    def flops(self) -> int:
        return 2 * self.heads * self.queries * self.keys * (self.depth + self.width)

    def tiles(self, arithmetic: Arithmetic, s: AttentionSchedule) -> tuple[TileShape, TileShape, TileShape, TileShape]:
        """The tiles of the queries, keys, weights and values."""
        unit = arithmetic.unit
        depth, width = round_up(self.depth, max(unit.k, 8)), round_up(self.width, max(unit.n, 8))
        q, k, v = self._transposed
        return (
            arithmetic.lhs(s.queries, depth, transposed=q),
            arithmetic.rhs(s.keys, depth, transposed=k),
            arithmetic.lhs(s.queries, s.keys),
            arithmetic.rhs(width, s.keys, transposed=v),
        )

    @functools.cached_property
    def _transposed(self) -> tuple[bool, ...]:
        return tuple(lies_transposed(operand) for operand in (self.q, self.k, self.v))

    def space(self, target: Target) -> list[AttentionSchedule]:
        arithmetic = Arithmetic.of(target, self.dtype)
        unit = arithmetic.unit
        fewest_keys = max(unit.k, unit.n, 8)
        keys = powers_of_two(fewest_keys, max(fewest_keys, min(128, 2 * self.keys - 1)))
        if target.serial:
            rows = {even_part(self.queries, most, 6) for most in (36, 72, 144)}
            return [AttentionSchedule(count, step, 1, 1) for count in sorted(rows) for step in keys]

        keys = sorted({*keys, *(even_part(self.keys, most, fewest_keys) for most in (64, 128, 256))})

        def fits(s: AttentionSchedule) -> bool:
            q, k, weights, v = self.tiles(arithmetic, s)
            shared = q.nbytes + slots(s.stages, ceil_div(self.keys, s.keys)) * (k.nbytes + v.nbytes)
            shared += 0 if arithmetic.chained else weights.nbytes
            shared += 2 * arithmetic.shared_bytes(s.subgroups)
            shared += 0 if target.lockstep else 4 * s.subgroups * unit.lanes + SHARED_ALIGNMENT
            useful = (s.subgroups == 1 or s.queries < 2 * self.queries) and s.stages // 2 * s.keys < self.keys
            return useful and shared <= target.shared_bytes and s.subgroups * unit.lanes <= min(256, target.max_threads)

        def registers(s: AttentionSchedule) -> float:
            threads, both = s.subgroups * unit.lanes, self.depth + self.width
            if arithmetic.chained:
                return s.queries * (1.5 * s.keys + self.width) / threads + 32
            cells = 2 * s.queries * (s.keys + self.width) / threads  # Scores and a mask; the output and its update.
            fragments = arithmetic.fragment_registers(s.queries // s.subgroups, max(s.keys, self.width))
            return cells + fragments + (0 if target.async_copy else arithmetic.feed_registers(s.keys * both, threads))

        schedules = (
            AttentionSchedule(rows * count, step, count, stages)
            for rows in powers_of_two(unit.m, 32)
            for count in sorted({1, 2, 4, 8, *(even_part(ceil_div(self.queries, rows), most, 1) for most in (4, 8))})
            for step, stages in itertools.product(keys, (1, 2, 4) if target.async_copy else (1, 2))
        )
        valid = list(filter(fits, schedules))
        allowed = max(target.registers, min(map(registers, valid), default=0))
        return [s for s in valid if registers(s) <= allowed]

    def estimate(self, target: Target, schedule: AttentionSchedule) -> float:
        s, unit = schedule, Arithmetic.of(target, self.dtype).unit
        steps, both = ceil_div(self.keys, s.keys), self.depth + self.width
        queue = ceil_div(self.heads * ceil_div(self.queries, s.queries), target.processors)
        if target.serial:
            return queue * steps * (s.keys * both * (s.queries / unit.n + 4) + s.queries * (100 + self.width))
        rows = s.queries // s.subgroups
        subgroup = rows * s.keys * (both / (300 if unit.instruction else 25) + 0.6) + s.keys * both / 16 + 3 * rows
        copy = s.keys * both * self.dtype.itemsize
        latency = steps * (subgroup + copy / (4 * s.subgroups * unit.lanes) + (500 if s.stages > 1 else 700))
        return latency + queue * steps * (subgroup * s.subgroups / 4 + copy / 40)

    def build(self, target: Target, schedule: AttentionSchedule) -> Kernel:
        s, arithmetic = schedule, Arithmetic.of(target, self.dtype)
        grid, steps = (self.heads, ceil_div(self.queries, s.queries)), ceil_div(self.keys, s.keys)
        b = Builder(self.template, target, self.parameters, math.prod(grid), s.subgroups * target.subgroup)
        head, tile = unflatten(b.group, grid)
        first = tile * s.queries

        q_shape, k_shape, weights_shape, v_shape = self.tiles(arithmetic, s)
        q = q_shape.allocate(b, "tile")
        k, v = (shape.allocate(b, "tile", slots(s.stages, steps)) for shape in (k_shape, v_shape))
        weights = None if arithmetic.chained else weights_shape.allocate(b, "tile")
        scores, update = arithmetic.product(b, s.queries, s.keys), arithmetic.product(b, s.queries, v.shape.rows)

        def read(load: Loader, row: Expr, depth: Expr) -> Expr:
            return masked(load(head, row, depth), inside((row, depth), [p.extent for p in load.parameters[1:]]))

        queries = Feed(b, q, 1, lambda _, row, d: read(self.q, first + row, d))
        keys = Feed(b, k, steps, lambda step, row, d: read(self.k, step * s.keys + row, d))
        values = Feed(b, v, steps, lambda step, row, d: read(self.v, row, step * s.keys + d))
        ring = Ring(b, [keys, values], steps, s.stages)
        softmax = _OnlineSoftmax(b, scores, weights)
        i, vector, lane = _cells(b, update)
        j = vector * lane.extent + lane
        total = update.cell(i, j)
        if not update.in_place:
            total = b.private("output", F32, update.rows * update.columns)[i * update.columns + j]

        def set_totals(value: Operand) -> None:
            for _ in b.nest(i, vector):
                for _ in b.vector(lane):
                    b.store(total, value)

        ring.load_weights()
        b.await_inputs()
        finish_queries = queries.start(ZERO, ZERO)
        ring.load_inputs()
        finish_queries()
        set_totals(0)
        for step, slot in ring:

            def score(row: Expr, column: Expr, product: Expr, step: Expr = step) -> Expr:
                query, key = first + row, step * s.keys + column
                value = guarded(self.score(head, query, key, product), query < self.queries)
                return masked(value, key < self.keys, -math.inf)

            softmax.prefetch(score)
            _multiply(scores, q, k.slot(slot))
            softmax.advance()
            if update.in_place and steps > 1:
                set_totals(total * softmax.rescale[i])
            if weights is None:
                assert isinstance(scores, InLanes)
                assert isinstance(update, InLanes)
                update.accumulate(scores.rounded(), v.slot(slot))
                continue
            b.barrier("subgroup")
            if update.in_place:
                update.accumulate(weights, v.slot(slot))
            else:
                _multiply(update, weights, v.slot(slot))
                set_totals(total * softmax.rescale[i] + update.cell(i, j))

        index = first + update.row(i), update.column(j)
        for _ in b.unrolled(i):
            weight = softmax.total(i)
            result = total * b.let("scale", 1 / weight)
            result = select(weight > 0, result, 0) if self.zero_nans else result
            stores = self.store(head, *index, result, where=inside(index, (self.queries, self.width)))
            for _ in b.unrolled(vector):
                write(b, stores, lane)
        return b.finish()


def _multiply(product: Product, lhs: Tile, rhs: Tile) -> None:
    product.clear()
    product.accumulate(lhs, rhs)
    product.finish()


def _cells(b: Builder, product: Product) -> tuple[Var, Var, Var]:
    """Variables for a thread's rows, the runs in each, and the cells of a run."""
    return b.var("i", product.rows), b.var("j", product.columns // product.run), b.var("lane", product.run)


class _OnlineSoftmax:
    """Turns each step's products into weights, relative to the greatest score of their row so far."""

    def __init__(self, b: Builder, scores: Product, weights: Tile | None) -> None:
        self._b, self._scores, self._weights = b, scores, weights
        self._variables = _cells(b, scores)
        self._greatest, self._sum, self.rescale = (
            b.private(name, F32, scores.rows) for name in ("top", "sum", "rescale")
        )
        b.fill(self._greatest, -math.inf)
        b.fill(self._sum, 0)

    def prefetch(self, score: Callable[[Expr, Expr, Expr], Expr]) -> None:
        """Take this step's function of row, column and product, and start to load any mask that it reads."""
        scores, (i, vector, lane) = self._scores, self._variables
        j = vector * lane.extent + lane
        self._score = score(scores.row(i), scores.column(j), scores.cell(i, j))
        if not self._b.target.serial:
            (self._score,) = fetch(self._b, [self._score], lane, i, vector)

    def advance(self) -> None:
        b, scores, (i, vector, lane) = self._b, self._scores, self._variables
        j = vector * lane.extent + lane
        cell = scores.cell(i, j)

        def sweep(value: Expr, combine: Combine, start: float) -> Expr:
            """Set each cell of the row to `value`, and combine them."""
            totals = b.private("totals", F32, lane.extent)
            b.fill(totals, start)
            for _ in b.unrolled(vector):
                (term,) = fetch(b, [value], lane)
                for _ in b.vector(lane):
                    b.store(cell, term)
                    b.store(totals[lane], combine(totals[lane], cell))
            return pairwise(combine, [totals[n] for n in range(lane.extent)])

        for _ in b.unrolled(i):
            (top,) = across_threads(b, maximum, [sweep(self._score, maximum, -math.inf)], scores.across)
            top = b.let("top", maximum(self._greatest[i], top))
            shift = b.let("shift", select(top > -math.inf, top, 0))  # So far, the row may be wholly masked.
            b.store(self.rescale[i], fast_exp(self._greatest[i] - shift))
            b.store(self._greatest[i], top)
            b.store(self._sum[i], self._sum[i] * self.rescale[i] + sweep(fast_exp(cell - shift), operator.add, 0))
            if self._weights:
                for _ in b.unrolled(vector):
                    write(b, [Store(self._weights.at(scores.row(i), scores.column(j)), cell)], lane)

    def total(self, i: Expr) -> Expr:
        """The sum of a row's weights, over the lanes that share it."""
        return across_threads(self._b, operator.add, [self._sum[i]], self._scores.across)[0]
