"""A pointwise op of operands that all repeat along an axis is computed once, and then repeated.

Exporters expand an attention mask to every query before they convert it. This keeps it one row long.
"""

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Graph, Tensor


def postpone_broadcasts(graph: Graph) -> Graph:
    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, ops.Elementwise | ops.Cast):
            return None
        operands = [build.unrepeated(x) for x in tensor.inputs]
        shape = build.broadcast_shapes(*(x.shape for x in operands))
        if shape == tensor.shape:
            return None
        return build.broadcast(build.make(tensor.op, operands, shape, tensor.dtype), tensor.shape)

    return graph.rewrite(rule)
