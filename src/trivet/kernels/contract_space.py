"""The schedules of the contract template, and a model of their cost that picks the default and orders the search."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trivet.ir import ceil_div, round_up
from trivet.kernels.problem import Schedule, powers_of_two
from trivet.kernels.product import Arithmetic, register_block
from trivet.kernels.tiles import slots


class Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class ContractSchedule(Schedule):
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


def _fitting(choices: Sequence[int], extent: int, multiple: int) -> list[int]:
    """The tile sizes that suit an extent: those that leave little of their tiles empty, or else the tightest."""
    usable = sorted({round_up(size, multiple) for size in choices})
    tightest = min(round_up(extent, size) for size in usable)
    return [size for size in usable if round_up(extent, size) <= 1.35 * tightest]


def candidates(arithmetic: Arithmetic, sizes: Sizes) -> Iterator[ContractSchedule]:
    """Every schedule that the unit and the registers allow."""
    return _for_cores(arithmetic, sizes) if arithmetic.target.serial else _for_workgroups(arithmetic, sizes)


def estimate(arithmetic: Arithmetic, sizes: Sizes, schedule: ContractSchedule) -> float:
    return (_on_cores if arithmetic.target.serial else _on_workgroups)(arithmetic, sizes, schedule)


# ---- A CPU ----


def _for_cores(arithmetic: Arithmetic, sizes: Sizes) -> Iterator[ContractSchedule]:
    unit = arithmetic.unit
    if unit.layouts:  # No vector unit for this type: the whole tile is in scalar registers.
        yield ContractSchedule(min(sizes.m, 4), min(sizes.n, 4), min(round_up(sizes.k, unit.k), 32), 1, 1, 1, 1)
        return

    def even(extent: int, most: int, multiple: int) -> int:
        """The size that cuts `extent` into equal tiles of about `most` at the most."""
        return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)

    rows = {even(sizes.m, most, multiple) for most in (24, 48, 96, 144, 240) for multiple in (1, 4, 5, 6)}
    columns = {even(sizes.n, most, multiple * unit.n) for most in (32, 64, 128, 256) for multiple in (1, 2, 4)}
    depths = {even(sizes.k, most, unit.n) for most in (128, 256)}
    for tile in itertools.product(sorted(rows), sorted(columns), sorted(depths)):
        yield ContractSchedule(*tile, 1, 1, 1, 1)


def _on_cores(arithmetic: Arithmetic, sizes: Sizes, s: ContractSchedule) -> float:
    target, width = arithmetic.target, arithmetic.unit.n
    down, along = register_block(s.rows, s.columns // width, target.registers)
    # Two multiply-adds and two loads start each cycle, and an accumulator is busy for five.
    block = max(down * along / 2, (down + along) / 2, 5) * s.depth + 2 * down * along + 20
    packing = (4 * s.rows + 8 * s.columns) * s.depth / width
    group = s.steps(sizes) * (packing + block * (s.rows // down) * (s.columns // width // along)) + 1000
    # The number of cores is not known until it runs: weigh the total work and the critical path on a typical machine.
    return group * (s.groups(sizes) + ceil_div(s.groups(sizes), target.processors) * target.processors / 2)


# ---- A GPU ----


def _for_workgroups(arithmetic: Arithmetic, sizes: Sizes) -> Iterator[ContractSchedule]:
    target, unit = arithmetic.target, arithmetic.unit
    deepest = (128 if target.async_copy else 256) if unit.instruction else 32
    depths = _fitting(powers_of_two(16, deepest), sizes.k, max(unit.k, 16))[-4:]
    for rows, columns, down, along in _tilings(arithmetic, sizes):
        threads = down * along * unit.lanes
        sums = rows * columns * arithmetic.result.itemsize // (4 * threads)
        for depth in depths:
            # Operands on their way to shared memory take registers: for themselves, or for their addresses.
            in_flight = (rows + columns) * depth * arithmetic.operand.itemsize // (4 * threads)
            if in_flight > (target.registers - sums) * (0.75 if target.async_copy else 0.4):
                continue
            for split in _splits(target.processors, sizes, rows, columns, depth):
                steps = ceil_div(sizes.k, depth * split)
                stages = (2, 3, 4, 6, 9, 12) if target.async_copy else (1, 2)
                for count in sorted({min(count, steps) for count in stages}):
                    yield ContractSchedule(rows, columns, depth, down, along, count, split)


def _tilings(arithmetic: Arithmetic, sizes: Sizes) -> Iterator[tuple[int, int, int, int]]:
    """A workgroup's rows and columns, and its subgroups down and along."""
    target, unit = arithmetic.target, arithmetic.unit
    most_sums = (target.registers + 1) // (2 if unit.instruction else 4) * 4 // max(4, arithmetic.result.itemsize)
    heights = _fitting((8, 16, 32, 64, 128, 256), sizes.m, unit.m)
    widths = _fitting((8, 16, 32, 48, 64, 96, 128, 256), sizes.n, unit.n)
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


def _on_workgroups(arithmetic: Arithmetic, sizes: Sizes, s: ContractSchedule) -> float:
    target, unit, itemsize = arithmetic.target, arithmetic.unit, arithmetic.operand.itemsize
    steps, threads = s.steps(sizes), s.subgroups * unit.lanes
    height, width = s.rows // s.subgroups_m, s.columns // s.subgroups_n
    cells = s.rows * s.columns / threads
    tile_bytes = (s.rows + s.columns) * s.depth * itemsize
    ring = slots(s.stages, steps)
    resident = max(1, min(target.shared_bytes // (ring * tile_bytes * 1.15), 65536 // (threads * (60 + 1.3 * cells))))
    queue = ceil_div(s.groups(sizes), target.processors)

    math_cycles = s.rows * s.columns * s.depth / (1300 if unit.instruction else 110)
    shared_cycles = (s.subgroups * (height + width) * s.depth * itemsize + tile_bytes) / 128
    copy_cycles = tile_bytes / 40
    busy = steps * (max(math_cycles, shared_cycles, copy_cycles) + 10) + s.rows * s.columns / 16
    alone = math_cycles * max(1, 4 / s.subgroups) + tile_bytes / threads / 2 + 2 * s.depth + 60
    waits = (0 if ring == steps else 900 / max(ring - 1, 0.5)) if target.async_copy else 900
    latency = 1200 + steps * max(alone, waits) + 8 * cells
    handover = (s.split > 1) * (2000 + (s.split + 1) * s.rows * s.columns * 4 / 50)
    return math.hypot(queue * busy, math.ceil(queue / resident) * latency) + handover
