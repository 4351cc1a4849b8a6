"""Running sums and products."""

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.graph import Tensor, build


@lowers("CumSum", "CumProd")
def _scan(node: Node) -> Tensor:
    axis = node.required_integers(1)
    build.require(len(axis) == 1, "its axis is not one number")
    exclusive, reverse = (bool(node.attribute(name)) for name in ("exclusive", "reverse"))
    return build.scan(node[0], "sum" if node.op_type == "CumSum" else "prod", axis[0], exclusive, reverse)
