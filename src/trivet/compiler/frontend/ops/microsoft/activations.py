"""The GELUs, and the biases that ONNX Runtime's optimiser fuses with them or with a residual."""

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.common import quotient
from trivet.compiler.frontend.ops.microsoft.common import biased
from trivet.compiler.frontend.ops.microsoft.schemas import Floats, defines
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, elementwise, mul


@defines("Gelu")
def _gelu(node: Node, x: Floats) -> Tensor:
    return elementwise("gelu", x)


@defines("BiasGelu")
def _bias_gelu(node: Node, x: Floats, bias: Floats) -> Tensor:
    return elementwise("gelu", biased(x, bias))


@defines("FastGelu")
def _fast_gelu(node: Node, x: Floats, bias: Floats | None) -> Tensor:
    return elementwise("gelu_tanh", biased(x, bias))


@defines("QuickGelu")
def _quick_gelu(node: Node, x: Floats, *, alpha: float = 1.702) -> Tensor:
    return elementwise("silu", x) if alpha == 1 else mul(x, elementwise("sigmoid", mul(x, alpha)))


@defines("BiasSplitGelu")
def _bias_split_gelu(node: Node, x: Floats, bias: Floats) -> Tensor:
    x = biased(x, bias)
    half = quotient(x.shape[-1], 2, "it needs an even number of channels")
    return mul(build.narrow(x, -1, 0, half), elementwise("gelu", build.narrow(x, -1, half, half)))


@defines("BiasAdd")
def _bias_add(node: Node, x: Floats, bias: Floats, skip: Floats) -> Tensor:
    return add(biased(x, bias), build.relabel(skip, x.shape))
