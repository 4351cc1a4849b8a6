"""Indices out of range. A kernel can't raise, so they are refused wherever the host can see them."""

from collections.abc import Sequence

from trivet.graph import build, ops
from trivet.graph.tensor import Graph, Tensor
from trivet.ir import I32, I64


def checked(table: Tensor, sizes: Sequence[int], *, from_end: bool = True) -> Tensor:
    """`table`, whose elements in turn are positions along axes of these sizes.

    Constants are checked now, and an input of the model is marked to be checked before each run.
    """
    if table.size and (known := build.value_of(table)) is not None:
        for column, size in zip(known.reshape(-1, len(sizes)).T, sizes, strict=True):
            fits = -size * from_end <= column.min() and column.max() < size
            build.require(fits, f"an index is out of range for an axis of size {size}")
    # With several sizes, the elements must also be in their first order.
    through = ops.Bijection | ops.Repeat if len(sizes) == 1 else ops.Reshape | ops.Checked

    def mark(x: Tensor) -> Tensor:
        if isinstance(x.op, ops.Cast) and x.dtype in (I32, I64) and x.inputs[0].dtype.numpy.kind in "iu":
            return x.with_inputs(build.under_views(x.inputs[0], mark, through))
        if isinstance(x.op, ops.Input):
            return build.make(ops.Checked(x.op.name, tuple(sizes), from_end), [x], x.shape)
        return x

    return build.under_views(table, mark, through)


def checks_of(graph: Graph) -> list[ops.Checked]:
    return list(dict.fromkeys(x.op for x in graph.tensors() if isinstance(x.op, ops.Checked)))
