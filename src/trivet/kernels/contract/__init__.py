"""The contract template: a batched matmul. A convolution is the same, with a loader that reads windows of an image.

Its main loops share its loaders and its epilogue.
"""

from trivet.kernels.contract.patched import Patched
from trivet.kernels.contract.pipelined import Pipelined
from trivet.kernels.contract.problem import Contraction, Sizes
from trivet.kernels.contract.tiled import Tiled

__all__ = ["Contract", "Sizes"]


class Contract(Contraction):
    loops = Tiled, Patched, Pipelined
