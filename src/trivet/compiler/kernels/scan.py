"""The scan template: running sums and products. A team of threads goes along each row, a stretch at a time."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import Const, Expr, ceil_div, guarded, maximum, select, substitute
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.combine import Combine
from trivet.compiler.kernels.map import SERIAL_GRAIN
from trivet.compiler.kernels.problem import GROUP_CYCLES, Loader, Problem, Schedule, powers_of_two
from trivet.compiler.kernels.vectors import fetch, steps_by_one, write
from trivet.targets import Target


@dataclass(frozen=True)
class ScanSchedule(Schedule):
    threads: int
    team: int  # Threads that share a row.
    lanes: int  # Successive elements that a thread takes at once.
    turns: int  # Sets of rows that a workgroup takes, one after another.


@dataclass(frozen=True)
class Scan(Problem[ScanSchedule]):
    """`store(row, column, all of load(row, 0...column) combined)`, without the last if `exclusive`."""

    template = "scan"

    combiner: ops.Combiner
    exclusive: bool
    load: Loader

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(parameter.extent for parameter in self.load.parameters)

    @functools.cached_property
    def across(self) -> bool:
        """Whether adjacent threads should take adjacent rows."""
        return steps_by_one(self.load.value, self.load.parameters[0])

    def space(self, target: Target) -> list[ScanSchedule]:
        rows, columns = self.sizes
        if target.is_cpu:
            return [ScanSchedule(1, 1, 1, max(min(SERIAL_GRAIN // columns, rows), 1))]
        return [
            ScanSchedule(threads, team, lanes, 1)
            for threads in powers_of_two(64, min(512, target.max_threads))
            for lanes in powers_of_two(1, min(8, columns))
            for team in powers_of_two(1, min(threads, 2 * ceil_div(columns, lanes) - 1))
        ]

    def estimate(self, target: Target, schedule: ScanSchedule) -> float:
        s, (rows, columns) = schedule, self.sizes
        steps = ceil_div(columns, s.team * s.lanes)
        adjacent = s.threads // s.team if self.across else s.team * s.lanes
        work = steps * (20 + 8 * s.lanes * max(1, 16 / adjacent) + 12 * math.log2(s.team))
        groups = ceil_div(rows * s.team, s.threads)
        return 3 * work + 400 * steps + ceil_div(groups, target.processors) * max(GROUP_CYCLES, work * s.threads / 64)

    def build(self, target: Target, schedule: ScanSchedule) -> Kernel:
        s, (rows, columns), dtype = schedule, self.sizes, self.load.value.dtype
        teams = s.threads // s.team
        b = Builder(self.template, target, self.parameters, ceil_div(rows, teams * s.turns), s.threads)
        stride = teams if self.across else 1
        team, member = b.thread % teams if self.across else b.thread // s.team, b.thread // stride % s.team
        combine, neutral = ops.COMBINE[self.combiner], Const(ops.neutral(self.combiner, dtype), dtype)
        carry, results, lane = (
            b.private("carry", dtype, 1)[0],
            b.private("sums", dtype, s.lanes),
            b.var("lane", s.lanes),
        )

        b.grid_dependency_wait()
        for turn in b.serial(s.turns):
            row = (b.group * s.turns + turn) * teams + team
            b.store(carry, neutral)
            for step in b.serial(ceil_div(columns, s.team * s.lanes)):
                column = (step * s.team + member) * s.lanes + lane
                inside = (row < rows) & (column < columns)
                (term,) = fetch(b, [select(column < columns, guarded(self.load(row, column), inside), neutral)], lane)
                terms = (substitute(term, {lane: Const(i)}) for i in range(s.lanes))
                own = [neutral, *itertools.accumulate(terms, lambda x, y: b.let("own", combine(x, y)))]
                before, whole = _across_team(b, combine, neutral, own[-1], s.team, stride)
                start = b.let("start", combine(carry, before))
                for i in range(s.lanes):
                    b.store(results[i], combine(start, own[i if self.exclusive else i + 1]))
                b.store(carry, combine(carry, whole))
                write(b, self.store(row, column, results[lane], where=inside), lane)
        return b.finish()


def _across_team(b: Builder, combine: Combine, neutral: Expr, value: Expr, team: int, stride: int) -> tuple[Expr, Expr]:
    """The values of a team's earlier members combined, and those of all. Its threads lie `stride` apart."""
    if team == 1:
        return neutral, value
    parts, member = b.shared("parts", value.dtype, b.threads), b.thread // stride % team

    def share(part: Expr) -> None:
        b.barrier()
        b.store(parts[b.thread], part)
        b.barrier()

    def earlier(distance: int) -> Expr:
        return select(member >= distance, parts[maximum(b.thread - distance * stride, 0)], neutral)

    for distance in powers_of_two(1, team // 2):
        share(value)
        value = b.let("part", combine(earlier(distance), value))
    share(value)
    return b.let("before", earlier(1)), b.let("whole", parts[b.thread + (team - 1 - member) * stride])
