"""The contract template: a batched matmul. A convolution is the same, with a loader that reads windows of an image.

It has three main loops, which share its loaders and its epilogue. Each is a kind of schedule.
"""

from __future__ import annotations

from trivet.kernels.contract.operands import Axis, Sizes, Windows
from trivet.kernels.contract.patched import Patched
from trivet.kernels.contract.pipelined import Pipelined
from trivet.kernels.contract.problem import Contraction, Loop
from trivet.kernels.contract.tiled import Tiled
from trivet.targets import Target

__all__ = ["Axis", "Contract", "Sizes", "Windows"]


class Contract(Contraction):
    def space(self, target: Target) -> list[Loop]:
        return [schedule for loop in (Tiled, Patched, Pipelined) for schedule in loop.space(self, target)]
