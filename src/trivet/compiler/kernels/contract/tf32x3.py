"""Hopper's mainloop for floats, which takes three TF32 products: see `kernels/tf32.py`.

Each consumer splits its rows of the first operand in registers. `wgmma` can take the second only from shared memory, so
the idle subgroups of the producer's warpgroup split that there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from trivet.compiler.ir import F32, ZERO, Const, DType, Expr, Load, all_of, ceil_div, substitute
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.kernels import tf32
from trivet.compiler.kernels.contract.costs import WarpSpecializedCosts
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.contract.warp_specialized import Consumer, Producer, WarpSpecializedGemm, Workgroup
from trivet.compiler.kernels.contract.warp_specialized_schedule import smooth_max
from trivet.compiler.kernels.tiles import Tile
from trivet.compiler.kernels.vectors import copy_vector, write
from trivet.compiler.kernels.warp_specialization import (
    TRANSFORM_THREADS,
    WGMMA_K_BYTES,
    Tf32x3WarpgroupMma,
    WarpRoles,
)
from trivet.targets import Target


@dataclass(frozen=True)
class Tf32x3WarpSpecializedGemm(WarpSpecializedGemm):
    """A stage also holds the low parts of the second operand, and a consumer has partial sums."""

    @staticmethod
    def multiplies(dtype: DType) -> bool:
        return dtype is F32

    def stage_bytes(self, problem: ContractProblem) -> int:
        return self.loaded_bytes(problem) + self.block_n * self.row_bytes(problem)

    @property
    def roles(self) -> WarpRoles:
        consumers, sums = self.warpgroups * self.pingpong_sets, self.block_n // 2
        return WarpRoles(consumers, self.occupancy, 2 * sums + self.block_k, sums, transforms=True)

    def _variants(self, problem: ContractProblem, target: Target) -> Iterator[Self]:
        variants = super()._variants(problem, target)
        return (s for s in variants if s.wgmmas_m == s.multicast == 1 and not s.resident_weights)

    def _step_cycles(self, problem: ContractProblem, c: WarpSpecializedCosts) -> tuple[float, float]:
        """A warpgroup splits, multiplies and promotes in turn, so only another's MMAs can hide the first and last."""
        boxes, k = self.boxes_per_stage, self.block_k * self.boxes_per_stage
        multiplying = 3 * self.row_bytes(problem) / WGMMA_K_BYTES * max(self.block_n / 2, c.wgmma_issue_cycles)
        arithmetic = c.split_lhs_cycles * k + c.promote_cycles * self.block_n * boxes
        splitting = c.split_rhs_cycles * self.block_n * k
        busy = smooth_max(self.warpgroups * multiplying, self.warpgroups * arithmetic + splitting / 2)
        return busy, smooth_max(busy, splitting, multiplying + arithmetic + c.wgmma_latency * boxes)

    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        group = Workgroup(self, problem, target)
        splitter = _Splitter(group)

        def init() -> None:
            group.init()
            splitter.init()

        def consume(subgroup: Expr) -> None:
            _Tf32x3Consumer(group, subgroup, splitter).emit()

        self.roles.emit(group.b, init, Producer(group).emit, consume, splitter.emit)
        return group.b.finish()


class _Splitter:
    """Writes the low parts of each stage's second operand beside it, in the same order, whatever that is.

    `wgmma` ignores a float's low bits, so the tile serves as its own high parts, unless it has an infinity.
    """

    _AT_ONCE = 3  # Vectors that a thread loads before it uses any. It has few registers.

    def __init__(self, group: Workgroup) -> None:
        self._group, b, s = group, group.b, group.s
        self._low = group.rhs.layout.allocate(b, "low", s.stages * s.boxes_per_stage)
        self._mbarriers = b.shared("mbarriers", DType.U64, s.stages)

    def init(self) -> None:
        b, stages = self._group.b, self._group.s.stages
        with b.when(b.lane < stages):
            b.emit(w.MbarrierInit(self._mbarriers[b.let("stage", b.lane, stages)], TRANSFORM_THREADS))

    def wait(self, step: Expr) -> None:
        stages = self._group.s.stages
        self._group.b.emit(w.MbarrierWait(self._mbarriers[step % stages], step // stages))

    def parts(self, high: Tile) -> tuple[Tile, Tile]:
        return high, replace(self._low, start=high.start)

    def emit(self, thread: Expr) -> None:
        group, b, s = self._group, self._group.b, self._group.s
        elem, size = b.var("elem", 4), group.rhs.layout.size * s.boxes_per_stage
        rounds, rest = divmod(size // 4, self._AT_ONCE * TRANSFORM_THREADS)

        def split(first: Expr, vectors: int) -> None:
            i = b.var("i", ceil_div(vectors, TRANSFORM_THREADS))
            at, exists = first + (i * TRANSFORM_THREADS + thread) * 4 + elem, i * TRANSFORM_THREADS + thread < vectors
            value = b.private("floats", F32, 4 * i.capacity)[4 * i + elem]
            for _ in b.unrolled(i):
                copy_vector(b, value, Load(group.rhs.buffer, at, exists), elem)
            high, low = tf32.split(value)
            for _ in b.unrolled(i):
                write(b, [Store(Load(self._low.buffer, at, exists), low)], elem)
                with b.when(~all_of(substitute(abs(value) < math.inf, {elem: Const(n)}) for n in range(4))):
                    write(b, [Store(Load(group.rhs.buffer, at, exists), high)], elem)

        for step in b.serial(group.tile_count(ZERO, 1) * group.grid.steps):
            group.pipeline.consumer_wait(step)
            start = step % s.stages * size
            for n in b.serial(rounds):
                split(start + n * self._AT_ONCE * TRANSFORM_THREADS * 4, self._AT_ONCE * TRANSFORM_THREADS)
            if rest:
                split(start + size - 4 * rest, rest)
            b.emit(w.AsyncProxyFence())
            b.emit(w.MbarrierArrive(self._mbarriers[step % s.stages]))


class _Tf32x3Consumer(Consumer):
    _mma: Tf32x3WarpgroupMma

    def __init__(self, group: Workgroup, subgroup: Expr, splitter: _Splitter) -> None:
        super().__init__(group, subgroup)
        self._splitter = splitter

    def _make_mma(self) -> Tf32x3WarpgroupMma:
        return Tf32x3WarpgroupMma(self._b, self._subgroup, self._s.block_n)

    def _mainloop(self, number: Expr) -> None:
        group, b, boxes, mma = self._group, self._b, self._s.boxes_per_stage, self._mma
        for k in b.serial(group.grid.steps):
            step = number * group.grid.steps + k
            group.pipeline.consumer_wait(step)
            for box in b.serial(boxes):
                lhs, rhs = group.operands(step, k, box)
                parts = mma.split(lhs)
                self._splitter.wait(step)
                mma.multiply_parts(parts, self._splitter.parts(rhs))
                with b.when(box.equals(boxes - 1)):
                    group.pipeline.consumer_release(step)
                mma.promote()
        self._pass_turn(number)
