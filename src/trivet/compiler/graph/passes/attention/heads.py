"""Spread heads of an odd size, such as 36, so that each starts at a whole vector and TMA can load it.

The projection gets a few columns of zero weights after each head, and attention reads a slice that leaves them out.
"""

from collections import Counter
from dataclasses import replace

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Graph, Tensor, set_origin
from trivet.compiler.ir import is_static, round_up, static


def align_heads(graph: Graph, vector: int) -> Graph:
    uses, replacements = graph.uses(), dict[Tensor, Tensor]()
    for attention in (x for x in graph.tensors() if isinstance(x.op, ops.Attention)):
        q, k, v = attention.inputs[:3]
        dims = {q: static(q.shape[-1]), k: static(k.shape[-1]), v: static(v.shape[-2])}
        aligned = [_aligned(x, dim, round_up(dim, vector), uses) for x, dim in dims.items() if dim % vector]
        if all(aligned):
            replacements.update(filter(None, aligned))
    return graph.replace(replacements)


def _aligned(x: Tensor, dim: int, pitch: int, uses: Counter[Tensor]) -> tuple[Tensor, Tensor] | None:
    """The reshape under `x` that parts a projection into heads, and its replacement."""
    while isinstance(x.op, ops.View):
        (operand,) = x.inputs
        parts = isinstance(x.op, ops.Reshape) and x.shape[-1:] == (dim,) and operand.shape[-1:] != (dim,)
        if parts and (wider := _spread(operand, dim, pitch, uses)):
            heads = build.narrow(build.reshape(wider, (*x.shape[:-1], pitch)), x.rank - 1, 0, dim)
            set_origin([heads], x.origin)
            return x, heads
        x = operand
    return None


def _spread(x: Tensor, dim: int, pitch: int, uses: Counter[Tensor], axis: int = -1) -> Tensor | None:
    """`x` with each `dim` of its columns `pitch` apart, if it is a weight, or the epilogue of a matmul by one."""
    if isinstance(x.op, ops.Constant) and (not x.rank or x.shape[axis] == 1):
        return x
    if not x.rank or not is_static(columns := x.shape[axis]) or columns % dim:
        return None
    before, after = x.shape[:axis], x.shape[axis:][1:]
    shape = *before, columns // dim * pitch, *after
    if isinstance(x.op, ops.Constant):
        heads = build.reshape(x, (*before, columns // dim, dim, *after))
        return build.reshape(build.pad_axis(heads, axis, 0, pitch - dim), shape)
    inputs: list[Tensor | None]
    match x.op, x.inputs:
        case _ if uses[x] > 1:
            return None
        case ops.MatMul(), (rows, Tensor(ops.Constant()) as weights):
            inputs = [rows, _spread(weights, dim, pitch, uses, axis=-2)]
        case ops.Reshape(), (operand,) if operand.shape[-1:] == (columns,):
            inputs = [_spread(operand, dim, pitch, uses)]
        case ops.Elementwise(), operands:
            inputs = [_spread(operand, dim, pitch, uses) for operand in operands]
        case _:
            return None
    return None if None in inputs else replace(x, inputs=tuple(filter(None, inputs)), shape=shape)
