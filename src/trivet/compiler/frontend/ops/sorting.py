"""TopK."""

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.ordering import argsort
from trivet.compiler.ir import I64


@lowers("TopK")
def _top_k(node: Node) -> list[Tensor]:
    x, axis = node[0], node.axis(node[0].rank)
    count = node.required_sizes(1, "k", x.shape[axis] + 1, -1)
    build.require(len(count) == 1, "its k is not one number")
    order = argsort(x, axis, count[0], descending=bool(node.attribute("largest", 1)))
    return [build.take_along(x, axis, order), build.cast(order, I64)]
