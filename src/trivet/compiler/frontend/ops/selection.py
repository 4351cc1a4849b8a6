"""Ops that pick elements by their values, so that the data decides the size of the result."""

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.selection import Distinct, coordinates_of, nonzero
from trivet.compiler.ir import I64, product, smaller


@lowers("NonZero")
def _non_zero(node: Node) -> Tensor:
    """A scalar counts as a vector, as it does for ONNX Runtime."""
    x = node[0]
    return build.transpose(coordinates_of(nonzero(x), x.shape or (1,)), (1, 0))


@lowers("Compress")
def _compress(node: Node) -> Tensor:
    (x, axis), condition = _with_axis(node), node[1]
    build.require(condition.rank == 1, "its condition is not a vector")
    condition = build.narrow(condition, 0, 0, smaller(condition.size, x.shape[axis]))
    return build.index_select(x, axis, nonzero(condition))


@lowers("Unique")
def _unique(node: Node) -> list[Tensor]:
    x, axis = _with_axis(node)
    slices = build.move_axis(x, axis, 0)
    found = Distinct.ascending(build.reshape(slices, (slices.shape[0], product(slices.shape[1:]))))
    found = found if node.attribute("sorted") else found.by_first_occurrence()
    numbers = found.firsts, found.inverse, found.counts
    return [build.index_select(x, axis, found.firsts), *(build.cast(each, I64) for each in numbers)]


def _with_axis(node: Node) -> tuple[Tensor, int]:
    """The first input and the axis. Without an axis, the input is flattened."""
    x = node[0]
    return (build.reshape(x, (x.size,)), 0) if node.attribute("axis") is None else (x, node.axis(x.rank))
