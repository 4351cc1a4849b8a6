"""A Concat is free if kernels write its pieces into it. One of views would cost a copy of each, so it is read instead.

Exporters write `roll` so, and the rotation of a rotary embedding.
"""

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.layout import Layouts
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import divides, is_static, static

_MOST_PIECES = 4


def inline_concats(graph: Graph, vector: int) -> Graph:
    """No `vector` of elements may straddle two pieces."""
    layouts = Layouts()

    def rule(tensor: Tensor) -> Tensor | None:
        op, pieces = tensor.op, tensor.inputs
        if not isinstance(op, ops.Concat) or len(pieces) > _MOST_PIECES or not all(map(_is_copy, pieces)):
            return None
        if layouts.innermost(tensor) == op.axis and not all(divides(vector, x.shape[op.axis]) for x in pieces):
            return None
        return _as_roll(tensor, op.axis) or build.make(ops.InlineConcat(op), pieces, tensor.shape, tensor.dtype)

    return graph.rewrite(rule)


def _is_copy(piece: Tensor) -> bool:
    """Whether it is a part of another tensor, or a pointwise function of one, and so in no kernel's epilogue."""
    x = ops.base_of(piece, ops.Bijection)
    if isinstance(x.op, ops.Pointwise):
        variable = [ops.base_of(each, ops.Bijection) for each in x.inputs if not isinstance(each.op, ops.Constant)]
        return bool(variable) and all(isinstance(each.op, ops.Slice) for each in variable)
    return isinstance(x.op, ops.Slice)


def _as_roll(tensor: Tensor, axis: int) -> Tensor | None:
    tail, *others = tensor.inputs
    if not (isinstance(tail.op, ops.Slice) and is_static(tail.op.starts[axis], tensor.shape[axis])):
        return None
    (whole,), start = tail.inputs, static(tail.op.starts[axis])
    if whole.shape != tensor.shape or len(others) != 1:
        return None
    parts = build.narrow(whole, axis, start, whole.shape[axis] - start), build.narrow(whole, axis, 0, start)
    wanted, found = ([(x.op, x.inputs, x.shape) for x in pieces] for pieces in (parts, tensor.inputs))
    return build.make(ops.Roll(axis, start), [whole], whole.shape) if wanted == found else None
