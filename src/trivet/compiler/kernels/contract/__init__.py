"""The contract template: a batched matmul. A convolution is the same, with a loader that reads windows of an image.

Its main loops share its loaders and its epilogue.
"""

from typing import Any

from trivet.compiler.kernels.contract.patched import Patched
from trivet.compiler.kernels.contract.pipelined import Pipelined
from trivet.compiler.kernels.contract.problem import Contraction, Sizes
from trivet.compiler.kernels.contract.tiled import Tiled
from trivet.compiler.kernels.problem import Loop
from trivet.targets import Target

__all__ = ["Contract", "Sizes"]

_SMALL_FLOPS = 1 << 26


class Contract(Contraction):
    loops = Patched, Pipelined, Tiled

    def space(self, target: Target) -> list[Loop[Any]]:
        """The portable loop has many schedules, which are not worth listing where another loop is sure to win."""
        patched, pipelined = list(Patched.space(self, target)), list(Pipelined.space(self, target))
        beaten = (patched and self.converts) or (pipelined and self.flops > _SMALL_FLOPS)
        return [*patched, *pipelined, *(() if beaten else Tiled.space(self, target))]
