"""The schedules of the pipelined loop: what they need of a processor, and a model of their cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from trivet.ir import ceil_div, round_up
from trivet.kernels.contract.problem import Contraction
from trivet.kernels.problem import Loop, fitting
from trivet.kernels.warpgroups import SLAB, Crew
from trivet.targets import Target

_MOST_STAGES = 12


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
        if not (target.warpgroups and problem.boxes):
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
        work = self.work(problem, target)
        depth, cells = self.depth * self.boxes * work.steps, self.rows * self.columns
        multiplying = self.rows / SLAB * depth / 16 * max(self.columns / 2, 16 + self.columns / 4)
        lines = (self.rows + self.columns * (not self.resident) / self.multicast) * self.boxes * work.steps
        copying = lines * (2 * self.depth + 16) / 55
        storing = cells / 12 + 400
        queue = ceil_div(work.tiles * self.cluster, target.processors)
        loop = max(multiplying, copying) + 0.1 * min(multiplying, copying)
        busy = max(loop, storing) + 0.2 * min(loop, storing) if self.teams * self.occupancy > 1 else loop + storing
        return 2000 + storing + (queue - 1) * busy + loop + 800 * (self.split > 1) + 600 * work.steps / self.stages**2
