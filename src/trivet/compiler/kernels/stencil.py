"""The stencil template: pooling and depthwise convolution on a GPU.

A thread takes a few channels of a run of adjacent windows. Those overlap, and equal loads are one expression, so it
loads each pixel and weight once for the whole run.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from trivet.compiler.graph import ops
from trivet.compiler.ir import Const, Expr, ceil_div, loads, minimum, unflatten
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.problem import GROUP_CYCLES, Loader, Problem, Schedule, powers_of_two
from trivet.compiler.kernels.vectors import fetch, fetch_stores, write
from trivet.targets import Target

MOST_TAPS = 64
"""A larger window is better shared by a team of threads, as the reduce template does it."""

_RUNS = range(1, 9)


@dataclass(frozen=True)
class StencilSchedule(Schedule):
    threads: int
    lanes: int
    run: int


@dataclass(frozen=True)
class Stencil(Problem[StencilSchedule]):
    """`store(line, x, channel, all of load(line, x, channel, row, tap) combined)`. Taps lie along a line."""

    template = "stencil"

    combiner: ops.Combiner
    load: Loader

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(parameter.extent for parameter in self.load.parameters)

    def space(self, target: Target) -> list[StencilSchedule]:
        _, width, channels, _, taps = self.sizes
        lanes = [n for n in powers_of_two(1, target.vector_bytes // self.narrowest) if channels % n == 0][-3:]
        choices = itertools.product(powers_of_two(64, min(256, target.max_threads)), lanes, _RUNS)
        return [
            StencilSchedule(threads, n, run)
            for threads, n, run in choices
            if width % run == 0 and (run == 1 or 2 * n * (run + taps) <= target.registers // 2)
        ]

    def estimate(self, target: Target, schedule: StencilSchedule) -> float:
        s, (lines, width, channels, rows, taps) = schedule, self.sizes
        fetched = self._fetched[s.run]
        thread = 40 + rows * (fetched * (6 + 1.5 * s.lanes) + s.run * taps * s.lanes) + 4 * s.run * s.lanes
        groups = ceil_div(lines * width * channels // (s.run * s.lanes), s.threads)
        return 3 * thread + ceil_div(groups, target.processors) * max(GROUP_CYCLES, thread * s.threads / 96)

    def build(self, target: Target, schedule: StencilSchedule) -> Kernel:
        s, (lines, width, channels, rows, taps) = schedule, self.sizes
        shape = lines, width // s.run, channels // s.lanes
        count = math.prod(shape)
        b = Builder(self.template, target, self.parameters, ceil_div(count, s.threads), s.threads)
        task, position, lane = b.group * s.threads + b.thread, b.var("position", s.run), b.var("lane", s.lanes)
        combine, dtype = ops.COMBINE[self.combiner], self.load.value.dtype
        totals = b.private("totals", dtype, s.run * s.lanes)

        # A thread past the end repeats the last one's loads, and stores nothing.
        line, run, vector = unflatten(b.let("task", minimum(task, count - 1), count), shape)
        x, channel, row = run * s.run, vector * s.lanes + lane, b.var("row", rows)
        terms = self._terms(line, x, channel, row, s.run)
        stores = self.store(line, x + position, channel, totals[position * s.lanes + lane])
        stores = fetch_stores(b, stores, lane, position, weights_only=True)
        if rows * taps * s.lanes <= target.registers // 4:
            terms = fetch(b, terms, lane, row, weights_only=True)
        b.grid_dependency_wait()
        stores = fetch_stores(b, stores, lane, position)
        b.fill(totals, ops.neutral(self.combiner, dtype))
        for _ in b.unrolled(row):
            fetched = fetch(b, terms, lane)
            for _ in b.vector(lane):
                for n, term in enumerate(fetched):
                    total = totals[n // taps * s.lanes + lane]
                    b.store(total, combine(total, term))
        with b.when(task < count):
            for _ in b.unrolled(position):
                write(b, stores, lane)
        return b.finish()

    @cached_property
    def _fetched(self) -> dict[int, int]:
        """For each length of a run, the loads in one row of its taps."""
        (line, x, channel, row, _), taps = self.load.parameters, self.sizes[-1]
        runs = [run for run in _RUNS if x.extent % run == 0]
        terms = self._terms(line, Const(0), channel, row, runs[-1])
        return {run: len(loads(*terms[: run * taps])) for run in runs}

    def _terms(self, line: Expr, x: Expr, channel: Expr, row: Expr, run: int) -> list[Expr]:
        """One row of taps, for each window of a run."""
        return [self.load(line, x + n, channel, row, Const(tap)) for n in range(run) for tap in range(self.sizes[-1])]
