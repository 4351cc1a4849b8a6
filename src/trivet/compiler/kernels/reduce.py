"""The reduce template: a team of threads for each row. It serves reductions, softmax and norms.

Where a row's neighbours are adjacent in memory, as in a sum over a leading axis or in pooling, a thread's lanes run
across rows instead of along one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import Expr, ceil_div, guarded, select, substitute
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.kernels.combine import across_threads, pairwise
from trivet.compiler.kernels.map import SERIAL_GRAIN
from trivet.compiler.kernels.problem import GROUP_CYCLES, Loader, Problem, Schedule, powers_of_two
from trivet.compiler.kernels.vectors import fetch, fetch_stores, steps_by_one, write
from trivet.targets import Target

_MOST_HELD = 80
"""How many elements a thread may keep in registers. A longer share is read again on each pass."""


@dataclass(frozen=True)
class ReduceSchedule(Schedule):
    threads: int
    team: int  # Threads that share a row.
    lanes: int
    turns: int  # Sets of rows that a workgroup takes, one after another.


@dataclass(frozen=True)
class Reduce(Problem[ReduceSchedule]):
    """`store(row, column, op(load(row, ...)))`, for each column if the op is `spreading` and else for column 0."""

    template = "reduce"

    op: ops.RowOp
    rows: int
    columns: int
    spreading: bool
    load: Loader

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.rows, self.columns

    @property
    def traits(self) -> tuple[int, ...]:
        return self.across, self.spreading

    @functools.cached_property
    def across(self) -> bool:
        """Whether adjacent lanes and threads should take adjacent rows."""
        row, column = self.load.parameters
        return steps_by_one(self.load.value, row) and not steps_by_one(self.load.value, column)

    def steps(self, schedule: ReduceSchedule) -> int:
        return ceil_div(self.columns, schedule.team * (1 if self.across else schedule.lanes))

    def groups(self, schedule: ReduceSchedule) -> int:
        rows = schedule.threads // schedule.team * (schedule.lanes if self.across else 1)
        return ceil_div(self.rows, rows * schedule.turns)

    def space(self, target: Target) -> list[ReduceSchedule]:
        extent = self.rows if self.across else self.columns
        lanes = powers_of_two(1, min(extent, target.vector_bytes // self.narrowest))
        if target.is_cpu:
            turns = min(SERIAL_GRAIN // self.columns, self.rows) // (lanes[-1] if self.across else 1)
            return [ReduceSchedule(1, 1, lanes[-1], max(turns, 1))]
        return [
            ReduceSchedule(threads, team, n, 1)
            for threads in powers_of_two(64, min(512, target.max_threads))
            for n in lanes
            for team in powers_of_two(1, min(threads, 2 * ceil_div(self.columns, 1 if self.across else n) - 1))
            if extent % n == 0 and 3 * 8 * threads * (n if self.across else 1) <= target.shared_bytes
        ]

    def estimate(self, target: Target, schedule: ReduceSchedule) -> float:
        s, steps = schedule, self.steps(schedule)
        adjacent = s.threads // s.team if self.across else s.team
        wasted = max(1, 64 / (adjacent * s.lanes * self.narrowest))  # Of each cache line.
        exchange = math.log2(s.team) * (s.lanes if self.across else 1) * (3 if self.spreading else 1.5)
        held = steps * s.lanes <= _MOST_HELD
        passes = 3 if self.spreading and not held else 1
        thread = 30 + passes * steps * (12 * wasted + 4 * s.lanes) + 3 * exchange
        stalls = 0 if held else 100 * passes * steps
        latency = 3 * thread + stalls + 25 * math.log2(s.team)
        crowding = 1 + self.spreading * min(steps * s.lanes, _MOST_HELD) * s.threads / 30000  # Of the registers.
        group = max(GROUP_CYCLES, crowding * thread * s.threads / 64)
        return latency + ceil_div(self.groups(s), target.processors) * group

    def build(self, target: Target, schedule: ReduceSchedule) -> Kernel:
        b = Builder(self.template, target, self.parameters, self.groups(schedule), schedule.threads)
        for turn in b.serial(schedule.turns):
            _Rows(b, self, schedule, b.group * schedule.turns + turn).emit()
        return b.finish()


class _Rows:
    """The code for one set of rows. A thread's elements are numbered by `step` and `lane`."""

    def __init__(self, b: Builder, problem: Reduce, schedule: ReduceSchedule, number: Expr) -> None:
        self.b, self.problem, self.team = b, problem, schedule.team
        self.step, self.lane = b.var("step", problem.steps(schedule)), b.var("lane", schedule.lanes)
        self.held = not b.target.is_cpu and self.step.extent * self.lane.extent <= _MOST_HELD
        teams = b.threads // self.team
        if problem.across:
            self.member, self.stride = b.thread // teams, teams
            self.row = (number * teams + b.thread % teams) * schedule.lanes + self.lane
            self.column = self.step * self.team + self.member
        else:
            self.member, self.stride = b.thread % self.team, 1
            self.row = number * teams + b.thread // self.team
            self.column = (self.step * self.team + self.member) * schedule.lanes + self.lane

    def emit(self) -> None:
        b, problem, step, lane = self.b, self.problem, self.step, self.lane
        in_rows = self.row < problem.rows
        inside = in_rows & (self.column < problem.columns)
        value = guarded(problem.load(self.row, self.column), inside)
        result = problem.store.parameters[-1]
        writes = inside if problem.spreading else in_rows & self.member.equals(0)
        stores = problem.store(self.row, self.column, result, where=writes)

        if self.held:  # Ask for everything at once, weights first, and compute each element only once.
            stores = fetch_stores(b, stores, lane, step, weights_only=True)
            (value,) = fetch(b, [value], lane, step, weights_only=True)
        b.grid_dependency_wait()
        if self.held:
            (value,) = fetch(b, [value], lane, step)
            stores = fetch_stores(b, stores, lane, step)
        if self.held and problem.spreading:
            value = self._keep(value)

        answer = problem.op.compute(ops.Row(value, self.column, problem.columns, self._reduce))
        stores = [Store(store.place, substitute(store.value, {result: answer})) for store in stores]
        if problem.spreading:
            for _ in self._sweep():
                write(b, stores, lane)
        else:
            write(b, stores, lane if problem.across else b.var("lane", 1))

    def _sweep(self) -> Iterator[Expr]:
        return self.b.unrolled(self.step) if self.held else self.b.serial(self.step)

    def _keep(self, value: Expr) -> Expr:
        step, lane = self.step, self.lane
        place = self.b.private("row", value.dtype, step.extent * lane.extent)[step * lane.extent + lane]
        for _ in self.b.nest(step, lane):
            self.b.store(place, value)
        return place

    def _reduce(self, combiner: ops.Combiner, value: Expr) -> Expr:
        b, lane = self.b, self.lane
        combine, neutral = ops.COMBINE[combiner], ops.neutral(combiner, value.dtype)
        totals = b.private(combiner, value.dtype, lane.extent)
        b.fill(totals, neutral)
        for _ in self._sweep():
            (term,) = fetch(b, [select(self.column < self.problem.columns, value, neutral)], lane)
            for _ in b.vector(lane):
                b.store(totals[lane], combine(totals[lane], term))
        parts = [totals[i] for i in range(lane.extent)]
        if not self.problem.across:
            return across_threads(b, combine, [pairwise(combine, parts)], self.team)[0]
        if self.team > 1:
            for part, whole in zip(parts, across_threads(b, combine, parts, self.team, self.stride), strict=True):
                b.store(part, whole)
        return totals[lane]
