"""The schedules of the warp-specialised mainloop: what they need of a processor, and their cost model."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from trivet.compiler.ir import F32, DType, ceil_div, is_static, round_up
from trivet.compiler.kernels.contract.costs import WARP_SPECIALIZED, WarpSpecializedCosts
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.problem import Mainloop, tile_sizes
from trivet.compiler.kernels.tiles import TileLayout
from trivet.compiler.kernels.warp_specialization import WGMMA_K_BYTES, WGMMA_M, WarpRoles
from trivet.targets import Target
from trivet.targets.tensor_map import SWIZZLE_BYTES

_MAX_STAGES = 12
_LONG_K = 64  # Steps.
CLUSTER_UTILIZATION = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}
"""The share of the SMs that clusters of each size can fill, since a cluster must fit in one GPC."""


class PersistentGrid(NamedTuple):
    """How a schedule divides a problem. Cluster `c` takes the tiles `c`, `c + clusters` and so on."""

    shape: tuple[int, int, int]  # The clusters' tiles, by matrix, row and column.
    clusters: int
    boxes_per_segment: int
    steps: int  # Of one workgroup, for one tile.

    @property
    def tiles(self) -> int:
        return math.prod(self.shape)

    @property
    def iterations(self) -> int:
        """The most tiles that a cluster takes."""
        return ceil_div(self.tiles, self.clusters)


@dataclass(frozen=True)
class WarpSpecializedSchedule(Mainloop[ContractProblem]):
    block_m: int
    block_n: int
    block_k: int  # Of one TMA box.
    boxes_per_stage: int = 1  # Of each operand.
    stages: int = 1
    warpgroups: int = 1  # They share a tile's rows, as in CUTLASS's cooperative kernel.
    pingpong_sets: int = 1  # Two sets of warpgroups take alternate tiles, so one's epilogue overlaps the other's MMAs.
    occupancy: int = 1  # Workgroups on each processor.
    split_k: int = 1  # Workgroups of a cluster that share one tile's K.
    multicast: int = 1  # Workgroups of a cluster that lie along M, and share each box of the second operand.
    resident_weights: bool = False  # A workgroup's tiles all have the same columns, so it loads their weights once.

    @property
    def cluster(self) -> int:
        return self.split_k * self.multicast

    @property
    def wgmmas_m(self) -> int:
        """The `wgmma` instructions that cover one warpgroup's rows."""
        return self.block_m // (WGMMA_M * self.warpgroups)

    def row_bytes(self, problem: ContractProblem) -> int:
        """Of one row of an operand, in a stage."""
        return self.block_k * self.boxes_per_stage * problem.dtype.itemsize

    def rhs_tiles(self, problem: ContractProblem, target: Target) -> tuple[TileLayout, int]:
        """A box of the second operand in shared memory, and how many a stage has."""
        dtype = problem.operand_types[1].storage
        return TileLayout(target, dtype, self.block_n, self.block_k, swizzled=True), self.boxes_per_stage

    def loaded_bytes(self, problem: ContractProblem) -> int:
        """What TMA writes to a stage."""
        return (self.block_m + self.block_n * (not self.resident_weights)) * self.row_bytes(problem)

    def stage_bytes(self, problem: ContractProblem) -> int:
        return self.loaded_bytes(problem)

    def resident_bytes(self, problem: ContractProblem, steps: int) -> int:
        return self.resident_weights * self.block_n * self.row_bytes(problem) * steps

    @property
    def roles(self) -> WarpRoles:
        registers = self.block_n // 2
        return WarpRoles(self.warpgroups * self.pingpong_sets, self.occupancy, self.wgmmas_m * registers, registers)

    def vector_width(self, problem: ContractProblem) -> int:
        """How many adjacent columns a thread gets."""
        return self._vector_width(problem, 16 // problem.dtype.itemsize)

    def _vector_width(self, problem: ContractProblem, widest: int) -> int:
        assert problem.tma_operands is not None
        if not problem.tma_operands[1].can_permute:
            return 2
        return max(2, math.gcd(problem.column_multiple, self.block_n // 4, widest))

    def pieces(self, problem: ContractProblem) -> int:
        """Split-K divides a tile into pieces for its reduction. A piece is one vector of each thread of a subgroup."""
        return self.block_m * self.block_n // (32 * self.vector_width(problem))

    def grid(self, problem: ContractProblem, target: Target, *, largest: bool = False) -> PersistentGrid:
        """The typical grid, or else the one at the capacity."""
        assert problem.tma_operands is not None
        (batch, m, n, k), segment = problem.capacities if largest else problem.shape, problem.tma_operands[0].segment
        shape = batch, ceil_div(m, self.block_m * self.multicast), ceil_div(n, self.block_n)
        clusters, most = math.prod(shape), target.processors * self.occupancy // self.cluster
        if self.split_k == 1:
            clusters = min(clusters, max(shape[2], most - most % shape[2]) if self.resident_weights else most)
        boxes = ceil_div(segment, self.block_k)
        return PersistentGrid(shape, clusters, boxes, k // segment * boxes // (self.boxes_per_stage * self.split_k))

    @staticmethod
    def multiplies(dtype: DType) -> bool:
        return dtype is not F32 and dtype.itemsize > 1

    @classmethod
    def space(cls, problem: ContractProblem, target: Target) -> Iterator[Self]:
        if not (target.warpgroups and cls.multiplies(problem.dtype) and problem.tma_operands) or problem.shape.n < 8:
            return
        (_, m, n, k), segment = problem.shape, problem.tma_operands[0].segment
        *_, widest = boxes_k = [nbytes // problem.dtype.itemsize for nbytes in SWIZZLE_BYTES]
        blocks_k = tile_sizes(boxes_k, segment)[-1 if segment % widest == 0 else -2 :]
        if not problem.tma_operands[0].pads_segments:
            blocks_k = [size for size in boxes_k if segment % size == 0][-1:]
        blocks_n = [size for size in tile_sizes((16, 32, 48, 64, 80, 96, 128, 144, 192, 256), n) if size >= min(n, 32)]
        for block_m, block_n, block_k in itertools.product(tile_sizes((64, 128, 192, 256), m), blocks_n, blocks_k):
            boxes = k // segment * ceil_div(segment, block_k)
            per_stage = max(i for i in range(1, 3 * widest // block_k + 1) if boxes % i == 0) if block_k < widest else 1
            for s in cls(block_m, block_n, block_k, per_stage)._variants(problem, target):
                if s.roles.fits and (stages := s._stages_that_fit(problem, target)):
                    yield replace(s, stages=stages)

    def _variants(self, problem: ContractProblem, target: Target) -> Iterator[Self]:
        """The ways to divide tiles of this size among warpgroups, workgroups and clusters."""
        grid, processors = self.grid(problem, target), target.processors
        if grid.tiles > 48 * processors and self.block_m * self.block_n < min(8192, 128 * problem.shape.n):
            return
        assert problem.tma_operands is not None
        rhs = problem.tma_operands[1]
        shared_weights = rhs.array.buffer.space == "weight" and not rhs.batch_axes and is_static(problem.domain[2])
        for warpgroups in (count for count in (1, 2, 3, 4) if self.block_m % (WGMMA_M * count) == 0):
            s = replace(self, warpgroups=warpgroups)
            for split_k in (2, 3, 4, 6, 8):
                if grid.steps % split_k == 0 and grid.steps >= 2 * split_k and grid.tiles * split_k <= 1.5 * processors:
                    yield replace(s, split_k=split_k, occupancy=ceil_div(grid.tiles * split_k, processors))
            if grid.steps % 2 == 0 and grid.steps >= _LONG_K and 0.75 * processors < grid.tiles <= 2 * processors:
                yield replace(s, split_k=2)  # It takes several waves, but shorter ones, so less of the last is idle.
            for occupancy, sets in itertools.product((1, 2, 3), (1, 2)):
                if (occupancy * sets - 1) * processors >= grid.tiles and (occupancy, sets) != (2, 1):
                    continue
                yield (s := replace(s, occupancy=occupancy, pingpong_sets=sets))
                if shared_weights and grid.tiles > occupancy * processors:
                    yield replace(s, resident_weights=True)
                if occupancy == 1 and self.block_n >= 128 and self.block_n % 64 == 0 and grid.shape[1] >= 8:
                    yield replace(s, multicast=2)

    def _stages_that_fit(self, problem: ContractProblem, target: Target) -> int:
        """As many stages as fit and are of use, or 0 if that is too few."""
        grid = self.grid(problem, target)
        free = self.roles.shared_bytes(target) - self.resident_bytes(problem, grid.steps)
        if self.split_k > 1:
            if self.pieces(problem) < self.split_k:
                return 0
            free -= round_up(self.pieces(problem), self.split_k) * 128 * self.vector_width(problem)
        wanted = grid.steps * grid.iterations
        stages = min(free // self.stage_bytes(problem), wanted, _MAX_STAGES)
        return stages if stages >= min(wanted, 3 if grid.steps > 1 else 2) else 0

    @staticmethod
    def costs(target: Target) -> WarpSpecializedCosts:
        return WARP_SPECIALIZED

    def estimate(self, problem: ContractProblem, target: Target, c: WarpSpecializedCosts) -> float:
        """A smooth maximum of a processor's total work, a workgroup's critical path and the time that DRAM needs."""
        s, grid = self, self.grid(problem, target)
        outputs, tiles = s.block_m * s.block_n, grid.tiles * s.cluster
        per_processor = math.ceil(tiles / (target.processors * CLUSTER_UTILIZATION[s.cluster]))

        multiplying, multiply_latency = (grid.steps * cycles for cycles in s._step_cycles(problem, c))
        copying, loading = s._load_cycles(problem, target, c)
        operations, operands = problem.epilogue_size
        ops = operations + c.store_element_ops + c.store_instruction_ops / s.vector_width(problem)
        storing = outputs / s.split_k * (ops + c.load_element_ops * operands) / c.epilogue_ops_per_cycle
        work = per_processor * smooth_max(multiplying, copying, storing)

        mainloop = smooth_max(multiply_latency, loading)
        stalled = storing * (1 + c.epilogue_stall_ratio / s.warpgroups)
        tile = mainloop + (stalled + c.tile_overhead_cycles + c.epilogue_load_latency * operands)
        iterations = grid.iterations * ceil_div(per_processor, s.occupancy * grid.iterations)
        critical_path = tile + (iterations - 1) * (smooth_max(mainloop, tile / 2) if s.pingpong_sets > 1 else tile)

        streaming = problem.traffic_bytes / c.dram_bytes_per_cycle
        return s._launch_cycles(problem, target, c, per_processor) + smooth_max(work, critical_path, streaming)

    def _load_cycles(self, problem: ContractProblem, target: Target, c: WarpSpecializedCosts) -> tuple[float, float]:
        """How long a tile's loads keep TMA busy, and how long they take."""
        s, grid = self, self.grid(problem, target)
        rows = (s.block_m + s.block_n * (not s.resident_weights) / s.multicast) * s.boxes_per_stage * grid.steps
        busy_share = min(1, grid.tiles * s.cluster / target.processors)
        cycles_per_byte = max(1 / c.tma_peak_bytes_per_cycle, busy_share / c.l2_bytes_per_cycle)
        copying = rows * (s.block_k * problem.dtype.itemsize + c.tma_row_overhead_bytes) * cycles_per_byte
        step_issue = c.producer_step_cycles + c.tma_issue_cycles * s.boxes_per_stage * (2 - s.resident_weights)
        waiting = (grid.steps * grid.iterations > s.stages) * grid.steps * c.tma_latency / max(s.stages - 1, 1)
        return copying, smooth_max(copying, grid.steps * step_issue, waiting)

    def _launch_cycles(self, problem: ContractProblem, target: Target, c: WarpSpecializedCosts, tiles: int) -> float:
        """What it takes to start, and to work as clusters, where a processor has so many `tiles`."""
        s, grid = self, self.grid(problem, target)
        weights, busy_share = s.resident_bytes(problem, grid.steps), min(1, grid.tiles * s.cluster / target.processors)
        shared = (s.stages * s.stage_bytes(problem) + weights) * ceil_div(grid.clusters * s.cluster, target.processors)
        # It can't start during the previous kernel if shared memory has no room for both.
        exposed = (2 * shared > target.shared_bytes) * busy_share**2 * c.exposed_launch_cycles
        start = c.prologue_cycles + exposed + weights / c.resident_weight_bytes_per_cycle
        reducing = (s.split_k > 1) * (c.split_k_latency + s.block_m * s.block_n / c.split_k_elements_per_cycle)
        clustering = reducing + (s.multicast > 1) * c.multicast_latency
        waves = ceil_div(tiles, s.occupancy) if s.split_k > 1 else 1  # With split-K, none is persistent.
        return waves * (start + clustering)

    def _step_cycles(self, problem: ContractProblem, c: WarpSpecializedCosts) -> tuple[float, float]:
        """How long one step's MMAs keep the processor busy, and how long they take if it has nothing else to do.

        Each `wgmma` is bound by the tensor cores, or by reading its two operands from shared memory.
        """
        wgmmas = self.block_m / WGMMA_M * self.row_bytes(problem) / WGMMA_K_BYTES
        cycles = wgmmas * max(self.block_n / 2, c.wgmma_a_read_cycles + self.block_n / 4)
        return cycles, cycles


def smooth_max(*times: float) -> float:
    """The longest of times that overlap, and a little more where others come close."""
    return math.cbrt(sum(time**3 for time in times))
