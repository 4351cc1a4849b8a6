"""The order in which the matrix-vector mainloop loads, waits, multiplies and stores."""

from dataclasses import dataclass

from trivet.compiler.ir import (
    ZERO,
)
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.contract.gemv.epilogue import Epilogue
from trivet.compiler.kernels.contract.gemv.rows import Rows
from trivet.compiler.kernels.contract.gemv.schedule import GemvSchedule
from trivet.compiler.kernels.contract.gemv.sums import ScalarSums, UnitSums
from trivet.compiler.kernels.contract.gemv.tile import WorkgroupTile
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.targets import Target


@dataclass(frozen=True)
class Gemv(GemvSchedule):
    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        tile = WorkgroupTile(self, problem, target)
        b, rounds = tile.b, tile.tiling.rounds
        rows, epilogue = Rows(tile), Epilogue(tile)
        sums = UnitSums(tile, rows, tile.tiling.unit) if tile.tiling.unit else ScalarSums(tile, rows)

        for _ in b.unrolled(tile.stage):
            sums.load({tile.round: ZERO})
        rows.prefetch(weights=True)
        epilogue.prefetch(weights_only=True)
        b.grid_dependency_wait()
        rows.prefetch(weights=False)
        epilogue.prefetch()
        rows.normalise()
        for _ in b.over(tile.round):
            rows.stage()
            for following in tile.next_round():
                rows.load(following)
            for _ in b.unrolled(tile.stage):
                sums.accumulate()
                for following in tile.next_round():
                    sums.load(following)
            if rounds > 1:
                b.barrier("subgroup")
        sums.finish()
        b.barrier()
        epilogue.write()
        return b.finish()
