"""The attention template, after FlashAttention: a block of queries meets all the keys, and no score is stored."""

from trivet.compiler.kernels.attention.cpu import CpuAttention
from trivet.compiler.kernels.attention.multistage import MultistageAttention, Tf32x3MultistageAttention
from trivet.compiler.kernels.attention.problem import AttentionProblem
from trivet.compiler.kernels.attention.split_keys import SplitKeysAttention
from trivet.compiler.kernels.attention.warp_specialized import WarpSpecializedAttention

__all__ = [
    "AttentionProblem",
    "CpuAttention",
    "MultistageAttention",
    "SplitKeysAttention",
    "Tf32x3MultistageAttention",
    "WarpSpecializedAttention",
]

# The mainloops import their problem, so it can't name them itself.
AttentionProblem.mainloops = (
    CpuAttention,
    MultistageAttention,
    Tf32x3MultistageAttention,
    WarpSpecializedAttention,
    SplitKeysAttention,
)
