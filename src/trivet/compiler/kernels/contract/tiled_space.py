"""The schedules of the portable loop, and a model of their cost that picks the default and orders the search."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from trivet.compiler.ir import ceil_div, round_up
from trivet.compiler.ir.builder import SHARED_ALIGNMENT
from trivet.compiler.kernels.contract.costs import (
    TILED_ON_CPU,
    TILED_THROUGH_REGISTERS,
    TILED_WITH_ASYNC_COPY,
    CpuCosts,
    TiledCosts,
)
from trivet.compiler.kernels.contract.problem import Contraction, Sizes
from trivet.compiler.kernels.problem import GROUP_CYCLES, Loop, even_part, fitting, powers_of_two
from trivet.compiler.kernels.product import Arithmetic, register_block
from trivet.compiler.kernels.tiles import TileShape, slots
from trivet.targets import Target


@dataclass(frozen=True)
class Tiling(Loop[Contraction]):
    rows: int  # A workgroup's tile of the result,
    columns: int
    depth: int  # and how much of the depth it takes in one step.
    subgroups_m: int
    subgroups_n: int
    stages: int
    split: int  # Workgroups that share one tile's depth.

    @property
    def subgroups(self) -> int:
        return self.subgroups_m * self.subgroups_n

    def steps(self, sizes: Sizes) -> int:
        return ceil_div(sizes.k, self.depth * self.split)

    def groups(self, sizes: Sizes) -> int:
        return sizes.batch * ceil_div(sizes.m, self.rows) * ceil_div(sizes.n, self.columns) * self.split

    @classmethod
    def space(cls, problem: Contraction, target: Target) -> Iterator[Self]:
        arithmetic = Arithmetic.of(target, problem.dtype)

        @functools.cache
        def slot_bytes(rows: int, columns: int, depth: int) -> int:
            return sum(tile.nbytes for tile in tile_shapes(problem, arithmetic, rows, columns, depth))

        for fields in (_for_cores if target.is_cpu else _for_workgroups)(arithmetic, problem.shape):
            s = cls(*fields)
            ring = slots(s.stages, s.steps(problem.shape)) * slot_bytes(s.rows, s.columns, s.depth)
            if ring + arithmetic.shared_bytes(s.subgroups) + SHARED_ALIGNMENT <= target.shared_bytes:
                yield s

    def estimate(self, problem: Contraction, target: Target) -> float:
        return self.cycles(problem, target, self.costs(target))

    @staticmethod
    def costs(target: Target) -> TiledCosts | CpuCosts:
        if target.is_cpu:
            return TILED_ON_CPU
        return TILED_WITH_ASYNC_COPY if target.async_copy else TILED_THROUGH_REGISTERS

    def cycles(self, problem: Contraction, target: Target, costs: TiledCosts | CpuCosts) -> float:
        arithmetic = Arithmetic.of(target, problem.dtype)
        if isinstance(costs, CpuCosts):
            return _on_cores(arithmetic, problem.shape, self, costs)
        return _on_workgroups(arithmetic, problem.shape, self, costs)


def tile_shapes(
    problem: Contraction, arithmetic: Arithmetic, rows: int, columns: int, depth: int
) -> tuple[TileShape, TileShape]:
    left, right = problem.transposed
    return arithmetic.lhs(rows, depth, transposed=left), arithmetic.rhs(columns, depth, transposed=right)


# ---- A CPU ----


def _for_cores(arithmetic: Arithmetic, sizes: Sizes) -> Iterator[tuple[int, ...]]:
    unit = arithmetic.unit
    if unit.layouts:  # No vector unit for this type: the whole tile is in scalar registers.
        yield min(sizes.m, 4), min(sizes.n, 4), min(round_up(sizes.k, unit.k), 32), 1, 1, 1, 1
        return

    rows = {even_part(sizes.m, most, multiple) for most in (24, 48, 96, 144, 240) for multiple in (1, 4, 5, 6)}
    columns = {even_part(sizes.n, most, multiple * unit.n) for most in (32, 64, 128, 256) for multiple in (1, 2, 4)}
    depths = {even_part(sizes.k, most, unit.n) for most in (128, 256)}
    for tile in itertools.product(sorted(rows), sorted(columns), sorted(depths)):
        yield *tile, 1, 1, 1, 1


def _on_cores(arithmetic: Arithmetic, sizes: Sizes, s: Tiling, c: CpuCosts) -> float:
    target, width = arithmetic.target, arithmetic.unit.n
    down, along = register_block(s.rows, s.columns // width, target.registers)
    update = max(down * along / c.fmas_per_cycle, (down + along) / c.loads_per_cycle, c.fma_latency)
    microkernel = update * s.depth + c.accumulator_cycles * down * along + c.microkernel_overhead_cycles
    packing = (c.pack_lhs_cycles * s.rows + c.pack_rhs_cycles * s.columns) * s.depth / width
    step = packing + microkernel * (s.rows // down) * (s.columns // width // along)
    group = s.steps(sizes) * step + c.tile_overhead_cycles
    # The number of cores is not known until it runs: weigh the total work and the critical path on a typical machine.
    return group * (s.groups(sizes) + ceil_div(s.groups(sizes), target.processors) * target.processors / 2)


# ---- A GPU ----

_SCHEDULERS = 4  # A processor needs as many subgroups to use all its arithmetic units.
_VECTOR_BYTES = 16
# What decides occupancy. A kernel's registers and its tiles' padding are not known until it is built.
_REGISTER_FILE, _MOST_REGISTERS = 65536, 255
_BASE_REGISTERS, _REGISTERS_PER_ACCUMULATOR = 60, 1.2
_TILE_PADDING, _RESERVED_SHARED_BYTES = 1.15, 1024


def _for_workgroups(arithmetic: Arithmetic, sizes: Sizes) -> Iterator[tuple[int, ...]]:
    target, unit = arithmetic.target, arithmetic.unit
    deepest = (128 if target.async_copy else 256) if unit.instruction else 32
    depths = fitting(powers_of_two(16, deepest), sizes.k, max(unit.k, 16))[-4:]
    for rows, columns, down, along in _tilings(arithmetic, sizes):
        threads = down * along * unit.lanes
        sums = rows * columns * arithmetic.result.itemsize // (4 * threads)
        spare = target.registers - sums - arithmetic.fragment_registers(rows // down, columns // along)
        for depth in depths:
            if arithmetic.feed_registers((rows + columns) * depth, threads) > spare:
                continue
            for split in _splits(target.processors, sizes, rows, columns, depth):
                steps = ceil_div(sizes.k, depth * split)
                stages = (2, 3, 4, 6, 9, 12) if target.async_copy else (1, 2)
                for count in sorted({min(count, steps) for count in stages}):
                    yield rows, columns, depth, down, along, count, split


def _tilings(arithmetic: Arithmetic, sizes: Sizes) -> Iterator[tuple[int, int, int, int]]:
    """A workgroup's rows and columns, and its subgroups down and along."""
    target, unit = arithmetic.target, arithmetic.unit
    most_sums = (target.registers + 1) // (2 if unit.instruction else 4) * 4 // max(4, arithmetic.result.itemsize)
    heights = fitting((8, 16, 32, 64, 128, 256), sizes.m, unit.m)
    widths = fitting((8, 16, 32, 48, 64, 96, 128, 256), sizes.n, unit.n)
    grids = itertools.product((1, 2, 4, 8), (1, 2, 4))
    tilings = [
        (rows, columns, down, along)
        for rows, columns, (down, along) in itertools.product(heights, widths, grids)
        if rows % (down * unit.m) == columns % (along * unit.n) == 0
        and down * along * unit.lanes <= min(256, target.max_threads)
        and rows * columns <= most_sums * down * along * unit.lanes
    ]
    # Leave out what never wins, unless there is nothing else: slender shares, few subgroups with much to do, and
    # small tiles of a large problem.
    smallest = min(sizes.batch * sizes.m * sizes.n / (8 * target.processors), heights[-1] * widths[-1] / 4, 2048)
    likely = [
        (rows, columns, down, along)
        for rows, columns, down, along in tilings
        if max(share := (rows // down, columns // along)) <= max(64, 4 * min(share))
        and (down * along >= 4 or math.prod(share) <= 512)
        and rows * columns >= smallest
    ]
    return iter(likely or tilings)


def _splits(processors: int, sizes: Sizes, rows: int, columns: int, depth: int) -> Iterator[int]:
    """Splitting the depth pays only while the tiles alone leave processors idle, and if it then fills most."""
    tiles = sizes.batch * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns)
    steps = ceil_div(sizes.k, depth)
    yield 1
    splits = [
        split
        for split in (2, 3, 4, 6, 8, 9, 12, 16)
        if round_up(steps, split) <= 1.15 * steps and tiles * split <= 2 * processors and sizes.k >= 128 * split
    ]
    yield from splits[-4:]


def _on_workgroups(arithmetic: Arithmetic, sizes: Sizes, s: Tiling, c: TiledCosts) -> float:
    """A processor's workgroups take the longer of their total work and their delays, softened where those are close."""
    target, unit, itemsize = arithmetic.target, arithmetic.unit, arithmetic.operand.itemsize
    steps, threads, cells = s.steps(sizes), s.subgroups * unit.lanes, s.rows * s.columns
    ring, tile_bytes = slots(s.stages, steps), (s.rows + s.columns) * s.depth * itemsize

    multiplying = cells * s.depth / (c.matrix_fmas_per_cycle if unit.instruction else c.scalar_fmas_per_cycle)
    fragment_bytes = (s.rows * s.subgroups_n + s.columns * s.subgroups_m) * s.depth * itemsize
    sharing = (fragment_bytes + tile_bytes) / c.shared_bytes_per_cycle
    copying = (tile_bytes + (s.rows + s.columns) * c.row_overhead_bytes) / c.global_bytes_per_cycle
    step = math.hypot(multiplying, sharing, copying) + c.step_overhead_cycles
    work = steps * step + cells / c.stored_elements_per_cycle

    issuing = tile_bytes / threads / _VECTOR_BYTES * c.load_issue_cycles
    alone = multiplying * max(1, _SCHEDULERS / s.subgroups) + issuing + c.barrier_latency
    waiting = (0 if ring == steps else c.global_latency / (ring - 1)) if target.async_copy else c.global_latency
    delay = c.prologue_cycles + steps * math.hypot(alone, waiting)

    queue = ceil_div(s.groups(sizes), target.processors)
    waves = math.ceil(queue / _occupancy(target, threads, cells, ring, tile_bytes))
    reducing = c.split_k_latency + (s.split + 1) * cells * 4 / c.split_k_bytes_per_cycle if s.split > 1 else 0
    return math.hypot(queue * max(work, GROUP_CYCLES), waves * delay) + reducing


def _occupancy(target: Target, threads: int, accumulators: int, ring: int, tile_bytes: int) -> float:
    """How many workgroups a processor holds at once."""
    staging = 0 if target.async_copy else tile_bytes / 4
    registers = min(_MOST_REGISTERS, _BASE_REGISTERS + (_REGISTERS_PER_ACCUMULATOR * accumulators + staging) / threads)
    shared_bytes = _TILE_PADDING * ring * tile_bytes + _RESERVED_SHARED_BYTES
    return max(1, min(target.shared_bytes * target.sharers // shared_bytes, _REGISTER_FILE // (threads * registers)))
