"""The map template: every element on its own. It serves elementwise chains, views, gathers and resizes."""

from __future__ import annotations

from dataclasses import dataclass

from trivet.compiler.ir import Expr, ceil_div
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.problem import GROUP_CYCLES, Loader, Problem, Schedule, powers_of_two
from trivet.compiler.kernels.vectors import write
from trivet.targets import Target

SERIAL_GRAIN = 1 << 13
"""About how many elements a workgroup of one thread should take, to be worth handing to a core."""


@dataclass(frozen=True)
class MapSchedule(Schedule):
    threads: int
    lanes: int  # Adjacent elements that a thread takes at once,
    turns: int  # and how many times it does.


@dataclass(frozen=True)
class Map(Problem[MapSchedule]):
    """`store(position, load(position))` for each position."""

    template = "map"

    size: int
    load: Loader

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,)

    def space(self, target: Target) -> list[MapSchedule]:
        lanes = powers_of_two(1, min(self.size, target.vector_bytes // self.narrowest))
        if target.is_cpu:
            return [MapSchedule(1, lanes[-1], min(SERIAL_GRAIN, self.size) // lanes[-1])]
        return [MapSchedule(t, n, 1) for t in powers_of_two(64, min(512, target.max_threads)) for n in lanes]

    def estimate(self, target: Target, schedule: MapSchedule) -> float:
        groups = ceil_div(self.size, schedule.threads * schedule.lanes * schedule.turns)
        thread = 24 + 6 * schedule.lanes
        return 4 * thread + ceil_div(groups, target.processors) * max(GROUP_CYCLES, thread * schedule.threads / 64)

    def build(self, target: Target, schedule: MapSchedule) -> Kernel:
        vectors, leftover = divmod(self.size, schedule.lanes)
        groups = ceil_div(vectors + bool(leftover), schedule.threads * schedule.turns)
        b = Builder(self.template, target, self.parameters, groups, schedule.threads)

        def compute(start: Expr, lanes: int) -> None:
            lane = b.var("lane", lanes)
            write(b, self.store(start + lane, self.load(start + lane)), lane)

        b.grid_dependency_wait()
        for turn in b.serial(schedule.turns):
            vector = (b.group * schedule.turns + turn) * b.threads + b.thread
            with b.when(vector < vectors):
                compute(b.let("vector", vector, vectors) * schedule.lanes, schedule.lanes)
            with b.when(vector.equals(vectors)):
                for i in b.serial(leftover):
                    compute(vectors * schedule.lanes + i, 1)
        return b.finish()
