"""Reductions and softmax."""

import math
from collections.abc import Callable, Sequence

from trivet.frontend.node import Node, lowers
from trivet.graph import Tensor, build
from trivet.graph.build import elementwise, reduce
from trivet.ir import F64

_Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    top = reduce(x, "max", axes)
    top = elementwise("select", elementwise("lt", elementwise("abs", top), math.inf), top, 0)
    return build.add(elementwise("log", reduce(elementwise("exp", build.sub(x, top)), "sum", axes)), top)


def _in_reals(reduction: _Reduction) -> _Reduction:
    """Compute in a float type wide enough for the sum, which may be far larger than the result."""
    return lambda x, axes: build.cast(
        reduction(build.widen(x) if x.dtype.is_float else build.cast(x, F64), axes), x.dtype
    )


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceSum": lambda x, axes: reduce(x, "sum", axes),
    "ReduceMean": lambda x, axes: reduce(x, "mean", axes),
    "ReduceProd": lambda x, axes: reduce(x, "prod", axes),
    "ReduceMax": lambda x, axes: reduce(x, "max", axes),
    "ReduceMin": lambda x, axes: reduce(x, "min", axes),
    "ReduceL1": lambda x, axes: reduce(elementwise("abs", x), "sum", axes),
    "ReduceSumSquare": lambda x, axes: reduce(build.mul(x, x), "sum", axes),
    "ReduceL2": _in_reals(lambda x, axes: elementwise("sqrt", reduce(build.mul(x, x), "sum", axes))),
    "ReduceLogSum": _in_reals(lambda x, axes: elementwise("log", reduce(x, "sum", axes))),
    "ReduceLogSumExp": _in_reals(_log_sum_exp),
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
