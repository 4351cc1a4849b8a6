"""Quantised ops, as float ops between Dequantize and Quantize. The passes then compute them on the codes."""

from collections.abc import Sequence

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along
from trivet.compiler.frontend.ops.linear import numpy_matmul
from trivet.compiler.frontend.ops.windows import convolve
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import div, elementwise, mul, sub
from trivet.compiler.ir import F32, I32, DType, ceil_div, equal


def broadcastable(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A per-tensor or per-axis scale or zero point, shaped so that it broadcasts against `x`."""
    if parameter.size == 1:
        return build.reshape(parameter, ())
    axis = build.axis_of(axis, x.rank)
    fits = parameter.rank == 1 and equal(parameter.size, x.shape[axis]) | equal(parameter.size, 1)
    build.require(fits, f"it needs {x.shape[axis]} scales and zero points, or one")
    return build.conform(along(parameter, axis, x.rank), x.shape)


def _parameters(node: Node) -> tuple[Tensor, Tensor | None, list[int]]:
    """The scale, the zero point, and how many elements along each axis share one, if they come in blocks."""
    x, axis, block, zero = node[0], node.attribute("axis", 1), node.attribute("block_size", 0), node.optional(2)
    if not block or node[1].size == 1:
        return broadcastable(node[1], x, axis), zero and broadcastable(zero, x, axis), []
    build.require(block > 0, "the size of its blocks is negative")
    blocks = [block if each == build.axis_of(axis, x.rank) else 1 for each in range(x.rank)]
    shape, problem = list(map(ceil_div, x.shape, blocks)), f"it needs a scale for each block of {block}"
    if zero:
        zero = build.reshape(zero, ()) if zero.size == 1 else build.relabel(zero, shape, problem)
    return build.relabel(node[1], shape, problem), zero, blocks


def _type(node: Node, attribute: str, default: DType) -> DType:
    code = node.attribute(attribute)
    return dtype_of(code, f"The {attribute} of {node.op_type} {node.proto.name!r}") if code else default


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """The codes less their zero points, in int32."""
    return build.dequantize(x, build.constant(1, I32), zero and build.conform(zero, x.shape))


def dequantised(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return build.dequantize(x, build.conform(scale, x.shape), zero and build.conform(zero, x.shape), F32)


@lowers("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    scale, zero, blocks = _parameters(node)
    dtype = zero.dtype if zero else _type(node, "output_dtype", DType.U8)
    build.require(dtype.itemsize == 1 or not dtype.is_float, f"it can't quantise to {dtype.value}")
    precision = _type(node, "precision", scale.dtype if scale.dtype.is_half else F32)
    saturate = bool(node.attribute("saturate", 1))
    return build.quantize(node[0], scale, zero, dtype, blocks=blocks, precision=precision, saturate=saturate)


@lowers("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    scale, zero, blocks = _parameters(node)
    dtype = _type(node, "output_dtype", F32 if scale.dtype.is_narrow else scale.dtype)
    return build.dequantize(node[0], scale, zero, dtype, blocks=blocks)


@lowers("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> list[Tensor]:
    y, scale, zero = quantised_to_fit(node[0], range(node[0].rank))
    return [y, build.reshape(scale, ()), build.reshape(zero, ())]


def quantised_to_fit(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scales and zero points that just cover it, and zero, along these axes."""
    _, levels = DType.U8.limits
    least, most = (elementwise(kind, build.reduce(x, kind, axes), 0) for kind in ("min", "max"))
    scale = elementwise("select", elementwise("eq", least, most), 1, div(sub(most, least), levels))
    zero = build.quantize(elementwise("neg", least), scale, None, DType.U8)
    return build.quantize(x, scale, zero, DType.U8), scale, zero


def for_rows(parameter: Tensor) -> Tensor:
    """The left matrix's scale or zero point. A vector has one for each row."""
    return along(parameter, 0, 2) if parameter.rank == 1 and parameter.size != 1 else parameter


@lowers("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    a_zero, b_zero = node.optional(2), node.optional(3)
    return numpy_matmul(centred(node[0], a_zero and for_rows(a_zero)), centred(node[1], b_zero))


@lowers("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Tensor:
    a, b = dequantised(node[0], for_rows(node[1]), for_rows(node[2])), dequantised(node[3], node[4], node[5])
    return build.quantize(numpy_matmul(a, b), node[6], node[7], node[7].dtype)


@lowers("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    x_zero, w_zero = node.optional(2), node.optional(3)
    x = centred(node[0], x_zero and build.reshape(x_zero, ()))
    return convolve(node, x, centred(node[1], w_zero and broadcastable(w_zero, node[1], 0)))


@lowers("QLinearConv")
def _qlinear_conv(node: Node) -> Tensor:
    x_scale, x_zero = (build.reshape(node[i], ()) for i in (1, 2))
    filters = dequantised(node[3], *(broadcastable(node[i], node[3], 0) for i in (4, 5)))
    bias = node.optional(8)
    bias = bias and dequantised(bias, mul(x_scale, broadcastable(node[4], bias, 0)), None)
    y = convolve(node, dequantised(node[0], x_scale, x_zero), filters, bias)
    return build.quantize(y, broadcastable(node[6], y, 1), broadcastable(node[7], y, 1), node[7].dtype)
