"""Hopper's mainloop for packed weights, in the manner of vLLM's Machete.

Only the first operand of `wgmma` may come from registers, so it computes the transposed product. TMA brings the words
to shared memory, and each consumer unpacks its own into fragments while its previous `wgmma`s run.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from trivet.compiler.ir import U32, ZERO, Buffer, Const, Expr, Index, Load, Var, ceil_div, loads, round_up, substitute
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.contract.costs import UNPACKING, UnpackingCosts
from trivet.compiler.kernels.contract.epilogue import converts_bare_sum
from trivet.compiler.kernels.contract.packed import PackedOperand
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.contract.warp_specialized import Consumer, Producer, WarpSpecializedGemm, Workgroup
from trivet.compiler.kernels.contract.warp_specialized_schedule import CLUSTER_UTILIZATION, PersistentGrid, smooth_max
from trivet.compiler.kernels.problem import tile_sizes
from trivet.compiler.kernels.tiles import Tile, TileLayout
from trivet.compiler.kernels.tma import StridedArray, TiledTmaOperand
from trivet.compiler.kernels.unpacking import unpack_pair
from trivet.compiler.kernels.vectors import copy_vector
from trivet.compiler.kernels.warp_specialization import WGMMA_M, WarpgroupMma, WarpRoles
from trivet.targets import Target
from trivet.targets.tensor_map import SWIZZLE_BYTES

_BOX_K = 64  # Of the first operand, whose boxes have the widest swizzle.
_WGMMA_K = 16
_GROUP_WGMMAS = 4
_QUAD = 4  # The lanes that share a row of a fragment.


def _packed(problem: ContractProblem) -> PackedOperand:
    assert problem.packed is not None
    return problem.packed


def _inputs(problem: ContractProblem) -> TiledTmaOperand | None:
    operand = TiledTmaOperand.of(problem.lhs)
    return operand and operand.read_as(problem.dtype)


@dataclass(frozen=True)
class UnpackingWarpSpecializedGemm(WarpSpecializedGemm):
    """The warpgroups share a tile's columns, and each `wgmma` spans all its rows."""

    unpacks: bool = True  # It tells a tuning record of this loop from one of the plain one.

    @property
    def wgmmas_m(self) -> int:
        return self.block_n // (WGMMA_M * self.warpgroups)

    @property
    def stage_k(self) -> int:
        return self.block_k * self.boxes_per_stage

    @property
    def group_k(self) -> int:
        """How much of K is unpacked, and then multiplied, at a time. A stage has at least two such groups."""
        return min(_GROUP_WGMMAS * _WGMMA_K // self.wgmmas_m, self.stage_k // 2)

    def stage_words(self, problem: ContractProblem) -> int:
        """Of one column."""
        return self.stage_k // _packed(problem).layout.per_word

    def rhs_tiles(self, problem: ContractProblem, target: Target) -> tuple[TileLayout, int]:
        return TileLayout(target, U32, self.block_n, self.stage_words(problem), swizzled=True), 1

    def loaded_bytes(self, problem: ContractProblem) -> int:
        return self.block_m * self.row_bytes(problem) + self.block_n * 4 * self.stage_words(problem)

    @property
    def roles(self) -> WarpRoles:
        """Beside its sums, a thread has two groups of fragments, the words of a stage, and the scales of two."""
        sums, operands = self.block_m // 2, self.group_k // 2 + self.stage_k // 8
        return WarpRoles(self.warpgroups * self.pingpong_sets, self.occupancy, self.wgmmas_m * (sums + operands), sums)

    def vector_width(self, problem: ContractProblem) -> int:
        return 2 * self.wgmmas_m

    def grid(self, problem: ContractProblem, target: Target, *, largest: bool = False) -> PersistentGrid:
        batch, m, n, k = problem.capacities if largest else problem.shape
        shape = batch, ceil_div(m, self.block_m), ceil_div(n, self.block_n)
        clusters = min(math.prod(shape), target.processors * self.occupancy) if self.split_k == 1 else math.prod(shape)
        return PersistentGrid(shape, clusters, ceil_div(k, self.block_k), ceil_div(k, self.stage_k * self.split_k))

    @classmethod
    def space(cls, problem: ContractProblem, target: Target) -> Iterator[Self]:
        if not (target.warpgroups and problem.packed and problem.dtype.is_half and _inputs(problem)):
            return
        layout, (_, m, n, k) = problem.packed.layout, problem.shape
        depths = [nbytes // 4 * layout.per_word for nbytes in SWIZZLE_BYTES]
        depths = tile_sizes([size for size in depths if size >= max(_BOX_K, layout.span)], k)[-2:]
        blocks_m = tile_sizes((8, 16, 32, 48, 64, 96, 128, 192, 256), m)[-3:]
        for block_m, block_n, depth in itertools.product(blocks_m, tile_sizes((64, 128, 192, 256), n), depths):
            for s in cls(block_m, block_n, _BOX_K, depth // _BOX_K)._variants(problem, target):
                if s.roles.fits and (stages := s._stages_that_fit(problem, target)):
                    yield replace(s, stages=stages)

    def _variants(self, problem: ContractProblem, target: Target) -> Iterator[Self]:
        grid, processors = self.grid(problem, target), target.processors
        for wgmmas in (1, 2) if self.block_n == 4 * WGMMA_M else (1,):
            s = replace(self, warpgroups=self.block_n // (WGMMA_M * wgmmas))
            for split_k in (2, 3, 4, 6, 8):
                even = round_up(grid.steps, split_k) <= 1.1 * grid.steps
                if even and grid.steps >= 2 * split_k and grid.tiles * split_k <= 3 * processors:
                    yield replace(s, split_k=split_k, occupancy=ceil_div(grid.tiles * split_k, processors))
            for occupancy, sets in (1, 1), (1, 2), (2, 1), (3, 1):
                if (occupancy * sets - 1) * processors < grid.tiles:
                    yield replace(s, occupancy=occupancy, pingpong_sets=sets)

    @staticmethod
    def costs(target: Target) -> UnpackingCosts:  # type: ignore[override]
        return UNPACKING

    def estimate(self, problem: ContractProblem, target: Target, c: UnpackingCosts) -> float:  # type: ignore[override]
        """A smooth maximum of a processor's total work, a workgroup's critical path and the time that DRAM needs."""
        s, grid = self, self.grid(problem, target)
        wgmmas, groups = s.wgmmas_m * s.stage_k // _WGMMA_K, s.stage_k // s.group_k
        multiplying = wgmmas * max(s.block_m / 2, c.wgmma_issue_cycles)
        unpacking = wgmmas * c.unpack_cycles + groups * c.group_cycles + c.step_cycles
        busy = smooth_max(
            s.warpgroups * multiplying, s.warpgroups * unpacking, s.loaded_bytes(problem) / c.l2_bytes_per_cycle
        )
        alone = smooth_max(
            busy, unpacking * c.stall_ratio + groups * c.wgmma_latency, c.tma_latency / max(s.stages - 1, 1)
        )
        storing = s.block_m * s.block_n * (1 + problem.epilogue_size[1]) / c.stored_elements_per_cycle
        per_processor = math.ceil(grid.tiles * s.split_k / (target.processors * CLUSTER_UTILIZATION[s.split_k]))
        work = per_processor * (grid.steps * busy + storing / (s.occupancy * s.pingpong_sets))
        critical_path = ceil_div(per_processor, s.occupancy) * (grid.steps * alone + storing / s.pingpong_sets)
        reducing = (s.split_k > 1) * (c.split_k_latency + s.block_m * s.block_n / c.split_k_elements_per_cycle)
        streaming = problem.traffic_bytes / c.dram_bytes_per_cycle
        return c.prologue_cycles + reducing + smooth_max(max(work, critical_path), streaming)

    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        group = Workgroup(self, problem, target)
        self.roles.emit(group.b, group.init, _Producer(group).emit, lambda subgroup: _Consumer(group, subgroup).emit())
        return group.b.finish()


class _Producer(Producer):
    def __init__(self, group: Workgroup) -> None:
        self._group, b, s, problem = group, group.b, group.s, group.problem
        words, inputs = _packed(problem).words, _inputs(problem)
        assert inputs is not None
        (word,), (_, n, length) = loads(words.value), words.shape
        self._lhs, self._rhs = inputs, TiledTmaOperand(StridedArray(word.buffer, 0, (n, length), (length, 1)), ())
        self._lhs_map = b.tensor_map(self._lhs.tensor_map(problem.parameters, s.block_m, s.block_k))
        self._rhs_map = b.tensor_map(self._rhs.tensor_map(problem.parameters, s.block_n, group.rhs.layout.block_k))

    def _load(self, origin: Index, step: Expr, k: Expr, *, lhs: bool = False, rhs: bool = False) -> None:
        group, b, s, (matrix, row, column) = self._group, self._group.b, self._group.s, origin
        number, full = group.rank * group.grid.steps + k, group.pipeline.full(step)
        if rhs:
            words = group.rhs.stage(step % s.stages)
            b.emit(w.TmaLoad(words.at(ZERO, ZERO), full, self._rhs_map, (number * words.layout.block_k, column)))
        for box in b.unrolled(s.boxes_per_stage if lhs else 0):
            at = self._lhs.coordinates(matrix, row, ZERO, (number * s.boxes_per_stage + box) * s.block_k)
            b.emit(w.TmaLoad(group.operands(step, k, box)[0].at(ZERO, ZERO), full, self._lhs_map, *at))


class _TransposedMma(WarpgroupMma):
    """The instructions' rows are the tile's columns. A thread loads those itself, so it takes adjacent ones.

    To the epilogue, a thread's sums are one long row, with a vector for each row of the tile that it has a part of.
    """

    def __init__(self, b: Builder, problem: ContractProblem, subgroup: Expr, wgmmas: int, block_m: int) -> None:
        super().__init__(b, problem.dtype, subgroup, wgmmas, block_m)
        self._width, self.thread_rows, self.thread_columns = self.thread_rows, 1, self.per_thread
        self._first_column = (subgroup * (b.target.subgroup // _QUAD) + b.lane // _QUAD) * self._width

    def row_of(self, vector: Expr) -> Expr:
        return super().column(vector)

    def column(self, j: Expr) -> Expr:
        return self._first_column + j % self._width

    def permute_column(self, column: Expr, vector_width: int) -> Expr:
        return column

    def in_vector(self, vector: Var, elem: Var) -> Expr:
        return vector * self._width + elem

    def accumulator(self, i: Expr, j: Expr) -> Load:
        return super().accumulator(j % self._width, j // self._width)

    def multiply_fragments(self, fragments: Buffer, inputs: list[tuple[Tile, int]]) -> None:
        """Issue one group. The fragments go by step and then by instruction, and `inputs` has each step's place."""
        self._b.emit(w.FenceOperands(fragments))
        self.fence()
        for number, ((tile, k), i) in enumerate(itertools.product(inputs, range(self._fragments_m))):
            operands = self.accumulator(ZERO, Const(2 * i)), fragments[4 * number], tile.at(ZERO, Const(k))
            self._b.emit(w.Wgmma(*operands, self._block_n, tile.layout.line_bytes, transposed=False))
        self.commit()


class _Consumer(Consumer):
    _mma: _TransposedMma
    _s: UnpackingWarpSpecializedGemm

    def __init__(self, group: Workgroup, subgroup: Expr) -> None:
        super().__init__(group, subgroup)
        self._index.row = self._mma.row_of(self._index.vector)
        self._operand, self._column = _packed(group.problem), self._b.var("column", self._index.elem.capacity)
        self._block = self._b.var("block", ceil_div(self._s.stage_k, min(self._operand.block, self._s.stage_k)))

    def _make_mma(self) -> _TransposedMma:
        return _TransposedMma(self._b, self._group.problem, self._subgroup, self._s.wgmmas_m, self._s.block_m)

    def _mainloop(self, number: Expr) -> None:
        """Scales and zero points go straight from global memory to registers, a step ahead."""
        group, b, operand, step = self._group, self._b, self._operand, self._b.var("step", self._group.grid.steps)
        (matrix, _, left), steps, first = group.tile_origin(number), step.capacity, number * step.capacity
        start = (group.rank * steps + step) * self._s.stage_k
        at = matrix, left + self._mma.column(self._column), start // operand.block + self._block
        parameters = [x.predicated(*at) for x in (operand.zeros, operand.scales)]
        ahead, current = ({x: self._registers(x) for x in loads(*parameters)} for _ in range(2))
        zero, scale = (substitute(x, dict[Expr, Expr](current.items())) for x in parameters)

        def prefetch(k: Expr) -> None:
            for source, place in ahead.items():
                self._copy(place, substitute(source, {step: k}))

        def issue(k: Expr, *, last: bool) -> None:
            for source, place in current.items():
                self._copy(place, ahead[source])
            if not last:
                prefetch(k + 1)
            group.pipeline.consumer_wait(first + k)
            self._multiply_stage(first + k, k, zero, scale, last=last)

        prefetch(ZERO)
        for k in b.serial(steps - 1):
            issue(k, last=False)
        issue(Const(steps - 1), last=True)  # It is peeled off for the reason that `Consumer._mainloop` gives.
        self._pass_turn(number)
        self._mma.wait()
        group.pipeline.consumer_release(first + steps - 1)
        if self._s.split_k == 1 and converts_bare_sum(self._store):
            self._mma.add_zero()

    def _registers(self, load: Load) -> Load:
        blocks = self._block.capacity
        return self._b.private("blocks", load.dtype, self._column.capacity * blocks)[
            self._column * blocks + self._block
        ]

    def _copy(self, place: Load, source: Expr) -> None:
        assert isinstance(source, Load)
        for _ in self._b.unrolled(self._column):
            copy_vector(self._b, place, source, self._block)

    def _multiply_stage(self, step: Expr, k: Expr, zero: Expr, scale: Expr, *, last: bool) -> None:
        """While one group of `wgmma`s is in flight, the next one's fragments are unpacked."""
        group, b, s, layout = self._group, self._b, self._s, self._operand.layout
        words, per_column = self._load_words(group.rhs.stage(step % s.stages))

        def pair(column: int, start: int) -> Expr:
            """This lane's two weights among the eight from `start` on."""
            word, field = divmod(start // (_QUAD * layout.run), layout.fields)
            at = {self._column: Const(column), self._block: Const(start // self._operand.block)}
            parameters = (substitute(x, at) for x in (zero, scale))
            return unpack_pair(layout, group.problem.dtype, words[column * per_column + word], field, *parameters)

        for first in range(0, s.stage_k, s.group_k):
            starts = range(first, first + s.group_k, _WGMMA_K)
            registers = list(itertools.product(starts, range(s.wgmmas_m), (0, _WGMMA_K // 2), range(2)))
            fragments = b.private("fragments", U32, len(registers))
            b.emit(w.FenceOperands(words))  # Unpacking must follow the wait, or it would need more registers.
            for number, (start, i, half, column) in enumerate(registers):
                b.store(fragments[number], pair(2 * i + column, start + half))
            inputs = [(group.operands(step, k, Const(start // s.block_k))[0], start % s.block_k) for start in starts]
            self._mma.multiply_fragments(fragments, inputs)
            if not (last and starts.stop == s.stage_k):
                self._mma.wait(1)
            if first == 0:
                with b.when(k > 0):
                    group.pipeline.consumer_release(step - 1)

    def _load_words(self, tile: Tile) -> tuple[Buffer, int]:
        """This lane's words of a stage, and how many each of its columns has."""
        b, vector, count = self._b, self._operand.layout.vector, tile.layout.block_k // _QUAD
        words, elem = b.private("words", U32, self._column.capacity * count), b.var("elem", vector)
        for column, span in itertools.product(range(self._column.capacity), range(count // vector)):
            source = tile.at(self._mma.column(Const(column)), (span * _QUAD + b.lane % _QUAD) * vector + elem)
            copy_vector(b, words[column * count + span * vector + elem], source, elem)
        return words, count
