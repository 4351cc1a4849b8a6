"""The contract template: a batched matmul, or GEMM. A convolution is an implicit GEMM over the windows of an image."""

from trivet.compiler.kernels.contract.cpu_conv import CpuConv
from trivet.compiler.kernels.contract.cpu_gemm import CpuGemm
from trivet.compiler.kernels.contract.fp8 import Fp8WarpSpecializedGemm
from trivet.compiler.kernels.contract.gemv.mainloop import Gemv
from trivet.compiler.kernels.contract.int8 import Int8WarpSpecializedGemm
from trivet.compiler.kernels.contract.multistage import MultistageGemm, Tf32x3MultistageGemm
from trivet.compiler.kernels.contract.patch import PatchConv
from trivet.compiler.kernels.contract.problem import ContractProblem, GemmShape
from trivet.compiler.kernels.contract.tf32x3 import Tf32x3WarpSpecializedGemm
from trivet.compiler.kernels.contract.unpacking_multistage import UnpackingMultistageGemm
from trivet.compiler.kernels.contract.unpacking_warp_specialized import UnpackingWarpSpecializedGemm
from trivet.compiler.kernels.contract.warp_specialized import WarpSpecializedGemm

__all__ = ["ContractProblem", "CpuConv", "CpuGemm", "GemmShape", "MultistageGemm", "PatchConv", "WarpSpecializedGemm"]

# The mainloops import their problem, so it can't name them itself.
ContractProblem.mainloops = (
    CpuConv,
    CpuGemm,
    Gemv,
    PatchConv,
    WarpSpecializedGemm,
    Int8WarpSpecializedGemm,
    Fp8WarpSpecializedGemm,
    Tf32x3WarpSpecializedGemm,
    UnpackingWarpSpecializedGemm,
    UnpackingMultistageGemm,
    Tf32x3MultistageGemm,
    MultistageGemm,
)
