"""Dynamically quantised ops, which multiply bytes exactly and give floats."""

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.linear import numpy_matmul
from trivet.compiler.frontend.ops.microsoft.common import biased
from trivet.compiler.frontend.ops.microsoft.norms import embed_layer_norm
from trivet.compiler.frontend.ops.microsoft.qlinear import dequantised, per_tensor
from trivet.compiler.frontend.ops.microsoft.schemas import Bytes, Floats, Integers, defines, standard_outputs
from trivet.compiler.frontend.ops.quantised import minus_zero_point
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import cast, mul, widen
from trivet.compiler.ir import F32


@defines("MatMulIntegerToFloat")
def integer_matmul(
    node: Node,
    a: Bytes,
    b: Bytes,
    a_scale: Floats,
    b_scale: Floats,
    a_zero: Bytes | None,
    b_zero: Bytes | None,
    bias: Floats | None,
) -> Tensor:
    """The scales are simply factors of the product, since the optimiser fuses any Mul there."""
    b_zero = b_zero and build.conform(b_zero, b.shape)
    total = numpy_matmul(minus_zero_point(a, a_zero and per_tensor(a_zero)), minus_zero_point(b, b_zero))
    scale = build.conform(mul(widen(a_scale), b_scale), total.shape)
    return cast(biased(mul(cast(total, F32), scale), bias), a_scale.dtype)


@defines("DynamicQuantizeMatMul")
def _dynamic_matmul(
    node: Node, a: Floats, b: Bytes, b_scale: Floats, b_zero: Bytes | None, bias: Floats | None
) -> Tensor:
    a, a_scale, a_zero = standard_outputs(node, "DynamicQuantizeLinear", a)
    return integer_matmul(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@defines("QEmbedLayerNormalization")
def _embed_layer_norm(
    node: Node,
    word_ids: Integers,
    segment_ids: Integers | None,
    words: Bytes,
    positions: Bytes,
    segments: Bytes | None,
    gamma: Bytes,
    beta: Bytes,
    mask: Integers | None,
    *parameters: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """The parameters are the scales of the five quantised inputs, and then their zero points."""
    build.require(len(parameters) == 10, "it needs five scales and five zero points")

    def floats(x: Tensor, number: int) -> Tensor:
        return dequantised(x, node[8 + number], node[13 + number])

    tables = floats(words, 0), floats(positions, 1), segments and floats(segments, 2)
    norm = floats(gamma, 3), floats(beta, 4)
    return embed_layer_norm(node, word_ids, segment_ids, *tables, *norm, mask, None, epsilon=epsilon)[:2]
