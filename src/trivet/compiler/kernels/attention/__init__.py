"""The attention template. A workgroup takes some queries past all the keys, and never stores the scores."""

from trivet.compiler.kernels.attention.pipelined import Pipelined
from trivet.compiler.kernels.attention.problem import Attending, widest_head
from trivet.compiler.kernels.attention.tiled import Tiled

__all__ = ["Attention", "widest_head"]


class Attention(Attending):
    loops = Tiled, Pipelined
