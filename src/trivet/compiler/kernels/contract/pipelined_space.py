"""The schedules of the pipelined loop: what they need of a processor, and a model of their cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from trivet.compiler.ir import ceil_div, round_up
from trivet.compiler.kernels.contract.costs import PIPELINED, PipelinedCosts
from trivet.compiler.kernels.contract.problem import Contraction
from trivet.compiler.kernels.problem import Loop, fitting
from trivet.compiler.kernels.warpgroups import SLAB, Crew
from trivet.targets import Target

_MOST_STAGES = 12
_WGMMA_DEPTH = 16
_CLUSTERED = 0.91  # The share of the processors that large clusters can fill, since each lies in one corner of a chip.


class Work(NamedTuple):
    """How a schedule divides a problem."""

    grid: tuple[int, int, int]  # The clusters' tiles, by matrix, row and column.
    clusters: int
    chunks: int  # The boxes in a run of the depth.
    steps: int  # Of one workgroup, for one tile.

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)

    @property
    def turns(self) -> int:
        """The most tiles that a cluster takes."""
        return ceil_div(self.tiles, self.clusters)


@dataclass(frozen=True)
class Pipeline(Loop[Contraction]):
    rows: int  # A workgroup's tile.
    columns: int
    depth: int  # Of a box,
    boxes: int = 1  # of which each operand has this many in a stage.
    stages: int = 1
    groups: int = 1  # Warpgroups that share a tile's rows.
    teams: int = 1  # Sets of those. They take turns to multiply, so that one's epilogue overlaps the other's loop.
    occupancy: int = 1  # Workgroups on each processor.
    split: int = 1  # Workgroups that share one tile's depth,
    multicast: int = 1  # or that lie one above another and share each box of the second operand.
    resident: bool = False  # A workgroup's tiles all lie in one column, and it loads their weights only once.

    @property
    def cluster(self) -> int:
        return self.split * self.multicast

    @property
    def slabs(self) -> int:
        """Of one warpgroup."""
        return self.rows // (SLAB * self.groups)

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.rows + self.columns * (not self.resident)) * self.depth * self.boxes

    @property
    def crew(self) -> Crew:
        return Crew(self.groups * self.teams, self.occupancy, self.slabs * self.columns // 2, self.columns // 2)

    def lanes(self, problem: Contraction) -> int:
        """How many adjacent columns a thread gets."""
        assert problem.boxes is not None
        block = math.gcd(problem.shape.n, self.columns // self.multicast, 32)
        return 2 if problem.boxes[1].digits else max(2, block // 4)

    def pieces(self, problem: Contraction) -> int:
        """A split sum is dealt out in pieces, each a vector from every thread of one subgroup."""
        return self.rows * self.columns // (32 * self.lanes(problem))

    def work(self, problem: Contraction, target: Target) -> Work:
        assert problem.boxes is not None
        (batch, m, n, k), run = problem.shape, problem.boxes[0].run
        grid = batch, ceil_div(m, self.rows * self.multicast), ceil_div(n, self.columns)
        clusters, most = math.prod(grid), target.processors * self.occupancy // self.cluster
        if self.split == 1:
            clusters = min(clusters, max(grid[2], most - most % grid[2]) if self.resident else most)
        chunks = ceil_div(run, self.depth)
        return Work(grid, clusters, chunks, k // run * chunks // (self.boxes * self.split))

    @classmethod
    def space(cls, problem: Contraction, target: Target) -> Iterator[Self]:
        if not (target.warpgroups and problem.boxes) or problem.shape.n < 8:
            return
        (_, m, n, k), run = problem.shape, problem.boxes[0].run
        depths = fitting((16, 32, 64), run)[-1 if run % 64 == 0 else -2 :]
        widths = [width for width in fitting((16, 32, 48, 64, 80, 96, 128, 144, 192, 256), n) if width >= min(n, 32)]
        for rows, columns, depth in itertools.product(fitting((64, 128, 192, 256), m), widths, depths):
            count = k // run * ceil_div(run, depth)
            boxes = max(n for n in range(1, 192 // depth + 1) if count % n == 0 and (n == 1 or depth < 64))
            for s in cls(rows, columns, depth, boxes)._arrangements(problem, target):
                if s.crew.fits and (stages := s._room(problem, target)):
                    yield replace(s, stages=stages)

    def _arrangements(self, problem: Contraction, target: Target) -> Iterator[Self]:
        """The ways to set warpgroups to work on tiles of this size."""
        work = self.work(problem, target)
        if work.tiles > 48 * target.processors and self.rows * self.columns < min(8192, 128 * problem.shape.n):
            return
        constant = problem.boxes is not None and problem.boxes[1].kind == 1
        for groups in (count for count in (1, 2, 3, 4) if self.rows % (SLAB * count) == 0):
            s = replace(self, groups=groups)
            for split in (2, 3, 4, 6, 8):
                if (
                    work.steps % split == 0
                    and work.steps >= 2 * split
                    and work.tiles * split <= 1.5 * target.processors
                ):
                    yield replace(s, split=split, occupancy=ceil_div(work.tiles * split, target.processors))
            for occupancy, teams in itertools.product((1, 2, 3), (1, 2)):
                if (occupancy * teams - 1) * target.processors >= work.tiles and (occupancy, teams) != (2, 1):
                    continue
                yield (s := replace(s, occupancy=occupancy, teams=teams))
                if constant and work.tiles > occupancy * target.processors:
                    yield replace(s, resident=True)
                if occupancy == 1 and self.columns >= 128 and self.columns % 64 == 0 and work.grid[1] >= 8:
                    yield replace(s, multicast=2)

    def _room(self, problem: Contraction, target: Target) -> int:
        """As many stages as fit and are of use; 0 if that is too few."""
        work = self.work(problem, target)
        free = self.crew.shared_bytes(target)
        free -= self.resident * 2 * self.columns * self.depth * self.boxes * work.steps
        if self.split > 1:
            if self.pieces(problem) < self.split:
                return 0
            free -= round_up(self.pieces(problem), self.split) * 128 * self.lanes(problem)
        wanted = work.steps * work.turns
        stages = min(free // self.stage_bytes, wanted, _MOST_STAGES)
        return stages if stages >= min(wanted, 3 if work.steps > 1 else 2) else 0

    def estimate(self, problem: Contraction, target: Target) -> float:
        return self.cycles(problem, target, self.costs(target))

    @staticmethod
    def costs(target: Target) -> PipelinedCosts:
        return PIPELINED

    def cycles(self, problem: Contraction, target: Target, c: PipelinedCosts) -> float:
        """The longest of a processor's work, a workgroup's chain of waits and the memory's time, softened."""
        s, work = self, self.work(problem, target)
        cells, copies, groups = s.rows * s.columns, s.boxes * work.steps, work.tiles * s.cluster
        busy_share = min(1, groups / target.processors)
        queue = math.ceil(groups / (target.processors * (_CLUSTERED if s.cluster > 2 else 1)))

        # Each `wgmma` is bound by the tensor cores, or by reading its two operands from shared memory.
        wgmma_cycles = max(s.columns / 2, c.wgmma_a_read_cycles + s.columns / 4)
        multiplying = s.rows / SLAB * s.depth * copies / _WGMMA_DEPTH * wgmma_cycles
        box_rows = (s.rows + s.columns * (not s.resident) / s.multicast) * copies
        cycles_per_byte = max(1 / c.tma_peak_bytes_per_cycle, busy_share / c.l2_bytes_per_cycle)
        copying = box_rows * (2 * s.depth + c.tma_row_overhead_bytes) * cycles_per_byte
        operations, operands = problem.epilogue_size
        ops = operations + c.store_element_ops + c.store_instruction_ops / s.lanes(problem)
        storing = cells / s.split * (ops + c.load_element_ops * operands) / c.epilogue_ops_per_cycle

        issuing = work.steps * (c.producer_step_cycles + c.tma_issue_cycles * s.boxes * (2 - s.resident))
        waiting = (work.steps * work.turns > s.stages) * work.steps * c.tma_latency / max(s.stages - 1, 1)
        loop = _softly(multiplying, copying, issuing, waiting)
        stalled = storing * (1 + c.epilogue_stall_ratio / s.groups)
        end = stalled + c.tile_overhead_cycles + c.epilogue_load_latency * operands
        turns = work.turns * ceil_div(queue, s.occupancy * work.turns)
        chain = loop + end + (turns - 1) * (_softly(loop, (loop + end) / 2) if s.teams > 1 else loop + end)

        weights = s.resident * 2 * s.columns * s.depth * copies
        shared = (s.stages * s.stage_bytes + weights) * ceil_div(work.clusters * s.cluster, target.processors)
        # It can't start under the previous kernel if there is no room for both.
        exposed = (2 * shared > target.shared_bytes) * busy_share**2 * c.exposed_launch_cycles
        start = c.prologue_cycles + exposed + weights / c.resident_weight_bytes_per_cycle
        reducing = (s.split > 1) * (c.split_k_latency + cells / c.split_k_elements_per_cycle)
        sharing = reducing + (s.multicast > 1) * c.multicast_latency
        traffic = problem.traffic_bytes / c.dram_bytes_per_cycle
        return start + sharing + _softly(queue * _softly(multiplying, copying, storing), chain, traffic)


def _softly(*times: float) -> float:
    """The longest of times that overlap, and a little more where others come close."""
    return math.cbrt(sum(time**3 for time in times))
