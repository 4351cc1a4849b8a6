"""Reductions and softmax."""

import math
from collections.abc import Callable, Sequence

from trivet.frontend.node import Node, lowers
from trivet.graph import Tensor, build
from trivet.graph.build import elementwise, reduce
from trivet.ir import F64


def _in_floats(function: str, x: Tensor) -> Tensor:
    """A function of real numbers, which ONNX also allows on integers."""
    return (
        elementwise(function, x) if x.dtype.is_float else build.cast(elementwise(function, build.cast(x, F64)), x.dtype)
    )


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    top = reduce(x, "max", axes)
    top = elementwise("select", elementwise("lt", elementwise("abs", top), math.inf), top, 0)
    return build.add(elementwise("log", reduce(elementwise("exp", build.sub(x, top)), "sum", axes)), top)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: reduce(x, "sum", axes),
    "ReduceMean": lambda x, axes: reduce(x, "mean", axes),
    "ReduceProd": lambda x, axes: reduce(x, "prod", axes),
    "ReduceMax": lambda x, axes: reduce(x, "max", axes),
    "ReduceMin": lambda x, axes: reduce(x, "min", axes),
    "ReduceL1": lambda x, axes: reduce(elementwise("abs", x), "sum", axes),
    "ReduceSumSquare": lambda x, axes: reduce(build.mul(x, x), "sum", axes),
    "ReduceL2": lambda x, axes: _in_floats("sqrt", reduce(build.mul(x, x), "sum", axes)),
    "ReduceLogSum": lambda x, axes: _in_floats("log", reduce(x, "sum", axes)),
    "ReduceLogSumExp": lambda x, axes: build.cast(
        _log_sum_exp(x if x.dtype.is_float else build.cast(x, F64), axes), x.dtype
    ),
}


def _without_axes(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drop the reduced axes, unless the node keeps them."""
    dropped = () if node.attribute("keepdims") else build.axes_of(axes, x.rank)
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@lowers(*_REDUCTIONS)
def _reduction(node: Node) -> Tensor:
    x = node[0]
    axes = node.integers(1, "axes") or ([] if node.attribute("noop_with_empty_axes") else range(x.rank))
    return _without_axes(node, _REDUCTIONS[node.op_type](x, axes), axes)


@lowers("ArgMax", "ArgMin")
def _arg_reduction(node: Node) -> Tensor:
    axis, last = node.axis(node[0].rank), bool(node.attribute("select_last_index"))
    found = build.arg_reduce(node[0], "max" if node.op_type == "ArgMax" else "min", axis, last=last)
    return _without_axes(node, found, [axis])


@lowers("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    return reduce(node[0], "max" if node.op_type == "GlobalMaxPool" else "mean", range(2, node[0].rank))


@lowers("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Tensor:
    x, axis = node[0], node.axis(node[0].rank)
    return build.softmax(x, [axis] if node.opset >= 13 else range(axis, x.rank), log=node.op_type == "LogSoftmax")
