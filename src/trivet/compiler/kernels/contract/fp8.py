"""Hopper's mainloop for fp8, whose `wgmma` keeps only about 14 bits of its sums.

So it adds up one stage at a time, and ordinary additions accumulate those partial sums, as cuBLAS does by default.
The rest is as for int8.
"""

from dataclasses import dataclass, replace

from trivet.compiler.ir import Const, DType, Expr
from trivet.compiler.kernels.contract.costs import WarpSpecializedCosts
from trivet.compiler.kernels.contract.int8 import Int8Consumer, Int8WarpSpecializedGemm
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.contract.warp_specialized import Workgroup
from trivet.compiler.kernels.contract.warp_specialized_schedule import smooth_max
from trivet.compiler.kernels.warp_specialization import PromotingWarpgroupMma, WarpRoles


@dataclass(frozen=True)
class Fp8WarpSpecializedGemm(Int8WarpSpecializedGemm):
    @staticmethod
    def multiplies(dtype: DType) -> bool:
        return dtype.is_narrow

    @property
    def roles(self) -> WarpRoles:
        roles = super().roles
        return replace(roles, live_registers=roles.live_registers + roles.wgmma_registers)

    def _step_cycles(self, problem: ContractProblem, c: WarpSpecializedCosts) -> tuple[float, float]:
        """A warpgroup multiplies and promotes in turn, so only another's MMAs can hide its promotion."""
        busy, _ = super()._step_cycles(problem, c)
        promoting = self.wgmmas_m * (c.wgmma_latency + c.promote_cycles * self.block_n)
        return busy, smooth_max(busy, busy / self.warpgroups + promoting)

    def _consumer(self, group: Workgroup, subgroup: Expr) -> Int8Consumer:
        return _Consumer(group, subgroup)


class _Consumer(Int8Consumer):
    _mma: PromotingWarpgroupMma

    def _make_mma(self) -> PromotingWarpgroupMma:
        s = self._s
        return PromotingWarpgroupMma(self._b, self._group.problem.dtype, self._subgroup, s.wgmmas_m, s.block_n)

    def _mainloop(self, number: Expr) -> None:
        group, s = self._group, self._s
        for k in self._b.serial(group.grid.steps):
            step = number * group.grid.steps + k
            group.pipeline.consumer_wait(step)
            tiles = [group.operands(step, k, Const(box)) for box in range(s.boxes_per_stage)]
            for i in range(s.wgmmas_m):
                self._mma.multiply_rows(Const(i), tiles)
                if i == s.wgmmas_m - 1:
                    group.pipeline.consumer_release(step)
                self._mma.promote(Const(i))
        self._pass_turn(number)
