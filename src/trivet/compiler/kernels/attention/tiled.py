"""Attention on any chip: a `Ring` of keys and values feeds two `Product`s."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trivet.compiler.ir import ZERO, Expr, ceil_div, inside, masked, round_up, unflatten
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.attention.problem import Attending
from trivet.compiler.kernels.attention.softmax import OnlineSoftmax
from trivet.compiler.kernels.problem import Loader, Loop, even_part, powers_of_two
from trivet.compiler.kernels.product import Arithmetic, InLanes, Product
from trivet.compiler.kernels.tiles import Feed, Ring, Tile, TileShape, slots
from trivet.targets import Target


@dataclass(frozen=True)
class Tiled(Loop[Attending]):
    queries: int  # For a workgroup.
    keys: int  # For a step.
    subgroups: int
    stages: int

    @classmethod
    def space(cls, problem: Attending, target: Target) -> Iterator[Tiled]:
        arithmetic = Arithmetic.of(target, problem.dtype)
        unit = arithmetic.unit
        fewest_keys = max(unit.k, unit.n, 8)
        keys = powers_of_two(fewest_keys, max(fewest_keys, min(128, 2 * problem.keys - 1)))
        if target.is_cpu:
            counts = {even_part(problem.queries, most, 6) for most in (36, 72, 144)}
            return (cls(count, step, 1, 1) for count in sorted(counts) for step in keys)
        keys = sorted({*keys, *(even_part(problem.keys, most, fewest_keys) for most in (64, 128))})
        schedules = (
            cls(rows * count, step, count, stages)
            for rows in powers_of_two(unit.m, 32)
            for count in sorted({1, 2, 4, 8, *(even_part(ceil_div(problem.queries, rows), most, 1) for most in (4, 8))})
            for step, stages in itertools.product(keys, (1, 2))
        )
        registers = {s: s._registers(problem, arithmetic) for s in schedules if s._fits(problem, arithmetic)}
        allowed = max(target.registers, min(registers.values(), default=0))
        return (s for s in registers if registers[s] <= allowed)

    def _tiles(self, problem: Attending, arithmetic: Arithmetic) -> tuple[TileShape, TileShape, TileShape, TileShape]:
        """The tiles of the queries, keys, weights and values."""
        unit = arithmetic.unit
        depth, width = round_up(problem.depth, max(unit.k, 8)), round_up(problem.width, max(unit.n, 8))
        q, k, v = problem.transposed
        return (
            arithmetic.lhs(self.queries, depth, transposed=q),
            arithmetic.rhs(self.keys, depth, transposed=k),
            arithmetic.lhs(self.queries, self.keys),
            arithmetic.rhs(width, self.keys, transposed=v),
        )

    def _fits(self, problem: Attending, arithmetic: Arithmetic) -> bool:
        s, target, threads = self, arithmetic.target, self.subgroups * arithmetic.unit.lanes
        q, k, weights, v = s._tiles(problem, arithmetic)
        shared = q.nbytes + slots(s.stages, ceil_div(problem.keys, s.keys)) * (k.nbytes + v.nbytes)
        shared += (0 if arithmetic.chained else weights.nbytes) + 2 * arithmetic.shared_bytes(s.subgroups)
        shared += 0 if target.lockstep else 4 * threads + SHARED_ALIGNMENT
        useful = (s.subgroups == 1 or s.queries < 2 * problem.queries) and (s.stages == 1 or s.keys < problem.keys)
        return useful and shared <= target.shared_bytes and threads <= min(256, target.max_threads)

    def _registers(self, problem: Attending, arithmetic: Arithmetic) -> float:
        s, threads, width = self, self.subgroups * arithmetic.unit.lanes, problem.width
        cells = 2 * s.queries * (s.keys + width) / threads  # Scores and a mask; the output and its update.
        fragments = arithmetic.fragment_registers(s.queries // s.subgroups, max(s.keys, width))
        feed = (
            0 if arithmetic.target.async_copy else arithmetic.feed_registers(s.keys * (problem.depth + width), threads)
        )
        return cells + fragments + feed

    def estimate(self, problem: Attending, target: Target) -> float:
        s, unit = self, Arithmetic.of(target, problem.dtype).unit
        steps, both = ceil_div(problem.keys, s.keys), problem.depth + problem.width
        queue = ceil_div(problem.heads * ceil_div(problem.queries, s.queries), target.processors)
        if target.is_cpu:
            return queue * steps * (s.keys * both * (s.queries / unit.n + 4) + s.queries * (100 + problem.width))
        rows = s.queries // s.subgroups
        subgroup = rows * s.keys * (both / (300 if unit.instruction else 25) + 0.6) + s.keys * both / 16 + 3 * rows
        copy = s.keys * both * problem.dtype.itemsize
        latency = steps * (subgroup + copy / (4 * s.subgroups * unit.lanes) + (500 if s.stages > 1 else 700))
        return latency + queue * steps * (subgroup * s.subgroups / 4 + copy / 40)

    def build(self, problem: Attending, target: Target) -> Kernel:
        s, arithmetic = self, Arithmetic.of(target, problem.dtype)
        grid, steps = (problem.heads, ceil_div(problem.queries, s.queries)), ceil_div(problem.keys, s.keys)
        b = Builder(problem.template, target, problem.parameters, math.prod(grid), s.subgroups * target.subgroup)
        head, tile = unflatten(b.group, grid)
        first = tile * s.queries

        q_shape, k_shape, weights_shape, v_shape = s._tiles(problem, arithmetic)
        q = q_shape.allocate(b, "tile")
        k, v = (shape.allocate(b, "tile", slots(s.stages, steps)) for shape in (k_shape, v_shape))
        weights = None if arithmetic.chained else weights_shape.allocate(b, "tile")
        scores, update = arithmetic.product(b, s.queries, s.keys), arithmetic.product(b, s.queries, v.shape.rows)

        def read(load: Loader, row: Expr, depth: Expr) -> Expr:
            return masked(load(head, row, depth), inside((row, depth), [p.extent for p in load.parameters[1:]]))

        queries = Feed(b, q, 1, lambda _, row, d: read(problem.q, first + row, d))
        keys = Feed(b, k, steps, lambda step, row, d: read(problem.k, step * s.keys + row, d))
        values = Feed(b, v, steps, lambda step, row, d: read(problem.v, row, step * s.keys + d))
        ring = Ring(b, [keys, values], steps, s.stages)

        ring.load_weights()
        b.grid_dependency_wait()
        finish_queries = queries.start(ZERO, ZERO)
        ring.load_inputs()
        finish_queries()
        softmax = OnlineSoftmax(b, problem, head, first, update)
        for step, slot in ring:
            weigh = softmax.prepare(scores, step * s.keys)
            _multiply(scores, q, k.slot(slot))
            weigh(weights)
            if update.in_place and steps > 1:
                softmax.rescale()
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
                softmax.rescale()
        softmax.finish()
        return b.finish()


def _multiply(product: Product, lhs: Tile, rhs: Tile) -> None:
    product.clear()
    product.accumulate(lhs, rhs)
    product.finish()
