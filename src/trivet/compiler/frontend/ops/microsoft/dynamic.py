"""Dynamically quantised ops, which give floats."""

from collections.abc import Sequence
from typing import Any

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.common import along
from trivet.compiler.frontend.ops.linear import numpy_matmul
from trivet.compiler.frontend.ops.microsoft.common import biased
from trivet.compiler.frontend.ops.microsoft.norms import embed_layer_norm
from trivet.compiler.frontend.ops.microsoft.qlinear import numbers, per_tensor
from trivet.compiler.frontend.ops.microsoft.schemas import Bytes, Floats, Integers, as_standard, defines
from trivet.compiler.frontend.ops.quantised import centred, dequantised, quantised_to_fit
from trivet.compiler.frontend.ops.recurrent import recurrent
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import cast, mul, widen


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
    total = numpy_matmul(centred(a, a_zero and per_tensor(a_zero)), centred(b, b_zero))
    scale = build.conform(mul(widen(a_scale), b_scale), total.shape)
    return cast(biased(dequantised(total, scale, None), bias), a_scale.dtype)


@defines("DynamicQuantizeMatMul")
def _dynamic_matmul(
    node: Node, a: Floats, b: Bytes, b_scale: Floats, b_zero: Bytes | None, bias: Floats | None
) -> Tensor:
    a, a_scale, a_zero = quantised_to_fit(widen(a), range(a.rank))
    return integer_matmul(node, a, b, per_tensor(a_scale), b_scale, a_zero, b_zero, bias)


@defines("DynamicQuantizeLSTM")
def _lstm(
    node: Node,
    x: Floats,
    weights: Bytes,
    recurrence: Bytes,
    bias: Floats | None,
    lengths: Integers | None,
    h: Floats | None,
    c: Floats | None,
    peepholes: Floats | None,
    weight_scale: Floats,
    weight_zero: Bytes,
    recurrence_scale: Floats,
    recurrence_zero: Bytes,
    **attributes: Any,
) -> list[Tensor]:
    """An LSTM whose input is rounded to bytes as a whole, and whose state is at each step, for each direction.

    The state's range is taken over the batch. ONNX Runtime takes it over the rows that one of its threads has.
    """
    matrices = _matrices(weights, weight_scale, weight_zero), _matrices(recurrence, recurrence_scale, recurrence_zero)
    lstm = as_standard(
        node, "LSTM", _rounded(x, range(x.rank)), *matrices, bias, lengths, h, c, peepholes, **attributes
    )
    return recurrent(lstm, lambda state: _rounded(state, [1, 2]))


def _rounded(x: Tensor, axes: Sequence[int]) -> Tensor:
    return dequantised(*quantised_to_fit(x, axes))


def _matrices(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """[directions, features, gates] as ONNX's floats. Each direction has one scale, or one for each gate's unit."""
    build.require(x.rank == 3 and {scale.rank, zero.rank} <= {1, 2}, "its weights need three axes, and scales fewer")
    x = build.move_axis(x, 1, 2)
    scale, zero = (build.conform(along(each, 0, 3), x.shape) for each in (scale, zero))
    return dequantised(x, scale, zero)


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
        return numbers(x, node[8 + number], node[13 + number])

    tables = floats(words, 0), floats(positions, 1), segments and floats(segments, 2)
    norm = floats(gamma, 3), floats(beta, 4)
    return embed_layer_norm(node, word_ids, segment_ids, *tables, *norm, mask, None, epsilon=epsilon)[:2]
