"""A pointwise op of operands that all repeat along an axis is computed once, and then repeated.

Exporters expand an attention mask to every query before they convert it. This keeps it one row long.
"""

from trivet.graph import build, ops
from trivet.graph.tensor import Graph, Tensor

_MOST_INSPECTED = 1 << 16


def postpone_broadcasts(graph: Graph) -> Graph:
    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, ops.Elementwise | ops.Cast):
            return None
        operands = [_unrepeated(x) for x in tensor.inputs]
        shape = build.broadcast_shapes(*(x.shape for x in operands))
        if shape == tensor.shape:
            return None
        return build.broadcast(build.make(tensor.op, operands, shape, tensor.dtype), tensor.shape)

    return graph.rewrite(rule)


def _unrepeated(x: Tensor) -> Tensor:
    """The least tensor that broadcasts to `x`."""
    match x.op:
        case ops.Repeat() if all(old in (1, new) for old, new in zip(x.inputs[0].shape, x.shape, strict=True)):
            return x.inputs[0]
        case ops.Constant() as op if op.compact.size <= _MOST_INSPECTED:
            array = op.compact
            for axis in range(array.ndim):
                first = array.take([0], axis) if array.size else array
                if first.repeat(array.shape[axis], axis).tobytes() == array.tobytes():
                    array = first
            return build.constant(array)
    return x
