"""The schedules of attention on Hopper: what fits in registers and shared memory, and what each costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from trivet.compiler.ir import (
    ceil_div,
    round_up,
    static,
)
from trivet.compiler.kernels.attention.costs import WarpSpecializedAttentionCosts
from trivet.compiler.kernels.attention.problem import AttentionProblem
from trivet.compiler.kernels.problem import Mainloop, balanced_tile, tile_sizes
from trivet.compiler.kernels.warp_specialization import WGMMA_M, WarpRoles
from trivet.targets import Target

WGMMA_K = 16
_MAX_STAGES = 8


def boxes_of(dim: int) -> tuple[int, int]:
    """How many TMA boxes cover a head dimension, and how wide each is. A swizzled line is at most 64 elements."""
    width = tile_sizes((16, 32, 64), dim)[-1]
    return ceil_div(dim, width), width


@dataclass(frozen=True)
class WarpSpecializedSchedule(Mainloop[AttentionProblem]):
    warpgroups: int
    block_n: int  # The keys of a step. The last step may have fewer.
    stages: int
    occupancy: int

    @property
    def block_m(self) -> int:
        return WGMMA_M * self.warpgroups

    def roles(self, problem: AttentionProblem) -> WarpRoles:
        """With room for all that it would keep in registers, if there is so much."""
        wanted = self._roles(problem, problem.score_registers(self.block_n), overlaps=self.overlaps(problem))
        return wanted if wanted.fits else self._roles(problem, 0)

    def _roles(self, problem: AttentionProblem, loaded: int, *, overlaps: bool = False) -> WarpRoles:
        """`loaded` registers hold the scores' operands. Overlapping keeps the rounded probabilities too."""
        accumulators = (self.block_n + round_up(problem.value_dim, WGMMA_K)) // 2
        others = loaded + self.block_n // 4 - 8 if overlaps else max(loaded, self.block_n // 16)
        return WarpRoles(self.warpgroups, self.occupancy, accumulators + others, self.block_n // 2)

    def loads_early(self, problem: AttentionProblem) -> bool:
        """Whether there are registers to load what a step's scores need before their MMA."""
        return self._roles(problem, problem.score_registers(self.block_n)).fits

    def overlaps(self, problem: AttentionProblem) -> bool:
        """Whether a step's softmax runs beside the MMA of the previous step's values. That takes more registers."""
        roles = self._roles(problem, problem.score_registers(self.block_n), overlaps=True)
        return self.stages > 1 and roles.fits

    def tiles(self, sizes: Sequence[int]) -> int:
        heads, queries, *_ = sizes
        return heads * ceil_div(queries, self.block_m)

    def iterations(self, sizes: Sequence[int], target: Target) -> int:
        """The most tiles that a workgroup takes."""
        return ceil_div(self.tiles(sizes), target.processors * self.occupancy)

    def query_stages(self, problem: AttentionProblem, target: Target) -> int:
        return min(self.iterations(problem.capacities, target), 2 if problem.head_dim <= 256 else 1)

    def last_step(self, problem: AttentionProblem) -> int:
        """The keys that the last step multiplies. It can be narrower only if their number is fixed."""
        keys = problem.domain[2]
        is_fixed = isinstance(keys, int) and (not problem.band or (keys <= self.block_n and not problem.band.is_data))
        return round_up((static(keys) - 1) % self.block_n + 1, WGMMA_K) if is_fixed else self.block_n

    @classmethod
    def space(cls, problem: AttentionProblem, target: Target) -> Iterator[Self]:
        if not (target.warpgroups and problem.tma_operands):
            return
        head_dim, value_dim = (math.prod(boxes_of(dim)) for dim in (problem.head_dim, problem.value_dim))
        sizes = _, queries, typical_keys, _ = problem.sizes
        keys, limits = round_up(typical_keys, 16), (64, 96, 128, 256)
        blocks_n = {min(keys, most) for most in (32, *limits)} | {balanced_tile(keys, most, 16) for most in limits}
        for warpgroups, block_n, occupancy in itertools.product((1, 2, 3, 4), problem.blocks_n(blocks_n), (1, 2, 3)):
            s = cls(warpgroups, block_n, 1, occupancy)
            roles = s._roles(problem, 0)
            free = roles.shared_bytes(target) - s.query_stages(problem, target) * 2 * s.block_m * head_dim
            wanted = s.iterations(sizes, target) * ceil_div(typical_keys, block_n)
            stages = min(free // (2 * block_n * (head_dim + value_dim)), wanted, _MAX_STAGES)
            useful = s.block_m - WGMMA_M < queries and (occupancy - 1) * target.processors < s.tiles(sizes)
            fits = roles.fits and (block_n <= 208 or s.loads_early(problem))  # Spills would serialise a wider `wgmma`.
            if useful and fits and stages >= min(wanted, 2):
                yield replace(s, stages=stages)

    @staticmethod
    def costs(target: Target) -> WarpSpecializedAttentionCosts:
        return WarpSpecializedAttentionCosts()

    def estimate(self, problem: AttentionProblem, target: Target, c: WarpSpecializedAttentionCosts) -> float:
        steps, _ = problem.typical_steps(WGMMA_M, self.block_n)
        keys, dims = (steps - 1) * self.block_n + self.last_step(problem), problem.head_dim + problem.value_dim
        multiplying = WGMMA_M * keys * dims / c.matrix_fmas_per_cycle
        softmax = c.softmax_key_cycles * keys + steps * (c.softmax_step_cycles + problem.value_dim)
        if not self.loads_early(problem):
            softmax *= c.spill_factor
        latency = multiplying + softmax + c.step_latency * steps + c.tile_latency
        copying = 2 * (keys * dims + self.block_m * problem.head_dim) / c.global_bytes_per_cycle
        per_processor = ceil_div(self.tiles(problem.sizes), target.processors)
        work = per_processor * max(copying, self.warpgroups * math.hypot(multiplying, softmax))
        return c.prologue_cycles + math.hypot(work, self.iterations(problem.sizes, target) * latency)
