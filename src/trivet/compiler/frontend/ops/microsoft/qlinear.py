"""Statically quantised ops. Most dequantise their operands, apply one of ONNX's ops, and quantise its result."""

from typing import Any

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.linear import numpy_matmul
from trivet.compiler.frontend.ops.microsoft.common import in_layout
from trivet.compiler.frontend.ops.microsoft.linear import transposed
from trivet.compiler.frontend.ops.microsoft.schemas import Booleans, Bytes, Flag, Floats, Integers, defines, standard
from trivet.compiler.frontend.ops.quantised import broadcastable, dequantised
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, cast, div, mul
from trivet.compiler.ir import F32, DType, equal


def per_tensor(parameter: Tensor) -> Tensor:
    build.require(equal(parameter.size, 1), "it needs one scale and one zero point for the whole of a tensor")
    return build.reshape(parameter, ())


def numbers(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantised(x, per_tensor(scale), zero and per_tensor(zero))


def _quantised(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return build.quantize(x, per_tensor(scale), zero and per_tensor(zero), dtype)


@defines("QuantizeLinear", "DequantizeLinear")
def _convert(node: Node, x: Tensor, scale: Floats, zero: Tensor | None, *, axis: int = 1) -> Tensor:
    return standard(node, node.op_type, x, scale, zero, axis=axis)


@defines("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool")
def _unary(
    node: Node,
    x: Bytes,
    x_scale: Floats,
    x_zero: Bytes | None,
    scale: Floats,
    zero: Bytes | None,
    *,
    channels_last: Flag = 0,
    **others: Any,
) -> Tensor:
    op_type = node.op_type.removeprefix("QLinear")
    y = in_layout(numbers(x, x_scale, x_zero), channels_last, lambda x: standard(node, op_type, x, **others))
    return _quantised(y, scale, zero, x.dtype)


@defines("QLinearReduceMean")
def _reduce_mean(
    node: Node,
    x: Bytes,
    x_scale: Floats,
    x_zero: Bytes | None,
    scale: Floats,
    zero: Bytes | None,
    *,
    axes: list[int],
    keepdims: Flag,
) -> Tensor:
    operands = numbers(x, x_scale, x_zero), build.of_sizes(axes)
    return _quantised(standard(node, "ReduceMean", *operands, keepdims=keepdims), scale, zero, x.dtype)


@defines("QLinearSoftmax")
def _softmax(
    node: Node,
    x: Bytes,
    x_scale: Floats,
    x_zero: Bytes | None,
    scale: Floats,
    zero: Bytes,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """ONNX Runtime multiplies by the whole part of the scale's reciprocal, which matters unless that is whole."""
    axis = build.axis_of(axis, x.rank)
    y = build.softmax(numbers(x, x_scale, x_zero), [axis] if opset >= 13 else range(axis, x.rank))
    levels = build.elementwise("floor", div(1, per_tensor(scale)))
    return _quantised(mul(y, levels), build.constant(1, F32), zero, x.dtype)


@defines("QLinearAdd", "QLinearMul")
def _binary(
    node: Node,
    a: Bytes,
    a_scale: Floats,
    a_zero: Bytes | None,
    b: Bytes,
    b_scale: Floats,
    b_zero: Bytes | None,
    scale: Floats,
    zero: Bytes | None,
) -> Tensor:
    combine = add if node.op_type == "QLinearAdd" else mul
    return _quantised(combine(numbers(a, a_scale, a_zero), numbers(b, b_scale, b_zero)), scale, zero, a.dtype)


@defines("QLinearWhere")
def _where(
    node: Node,
    condition: Booleans,
    a: Bytes,
    a_scale: Floats,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Floats,
    b_zero: Bytes,
    scale: Floats,
    zero: Bytes,
) -> Tensor:
    y = build.elementwise("select", condition, numbers(a, a_scale, a_zero), numbers(b, b_scale, b_zero))
    return _quantised(y, scale, zero, a.dtype)


@defines("QLinearConcat")
def _concat(node: Node, scale: Floats, zero: Bytes, *pieces: Tensor, axis: int) -> Tensor:
    build.require(len(pieces) >= 3 and len(pieces) % 3 == 0, "each of its pieces needs a scale and a zero point")
    floats = map(numbers, pieces[::3], pieces[1::3], pieces[2::3])
    return standard(node, "Concat", *(_quantised(x, scale, zero, zero.dtype) for x in floats), axis=axis)


@defines("QLinearConv")
def _conv(node: Node, x: Bytes, *others: Tensor | None, channels_last: Flag = 0, **geometry: Any) -> Tensor:
    return in_layout(x, channels_last, lambda x: standard(node, "QLinearConv", x, *others, **geometry))


@defines("NhwcMaxPool")
def _channels_last_max_pool(node: Node, x: Bytes, **geometry: Any) -> Tensor:
    return in_layout(x, 1, lambda x: standard(node, "MaxPool", x, **geometry))


@defines("QGemm")
def _gemm(
    node: Node,
    a: Bytes,
    a_scale: Floats,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Floats,
    b_zero: Bytes,
    c: Integers | None,
    scale: Floats | None,
    zero: Bytes | None,
    *,
    alpha: float = 1,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Tensor:
    build.require(a.rank == b.rank == 2, "it multiplies only matrices")
    build.require(bool(scale) == bool(zero), "its result needs both a scale and a zero point, or neither")
    a, b = transposed(a, transA), transposed(b, transB)
    a_scale, b_scale = mul(per_tensor(a_scale), alpha), broadcastable(b_scale, b, 1)
    y = numpy_matmul(numbers(a, a_scale, a_zero), dequantised(b, b_scale, broadcastable(b_zero, b, 1)))
    if c:
        y = add(y, mul(cast(build.conform(c, y.shape), F32), mul(a_scale, b_scale)))
    return _quantised(y, scale, zero, zero.dtype) if scale and zero else y
