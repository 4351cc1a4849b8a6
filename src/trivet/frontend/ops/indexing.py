"""The Gather family."""

from trivet.frontend.node import Node, lowers
from trivet.graph import Tensor, build


@lowers("Gather")
def _gather(node: Node) -> Tensor:
    return build.index_select(node[0], node.axis(node[0].rank), node[1])


@lowers("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    data, table, along = node[0], node[1], node.axis(node[0].rank)
    axes = [None if axis == along else axis for axis in range(data.rank)]
    fits = table.rank == data.rank and all(axis is None or table.shape[axis] <= data.shape[axis] for axis in axes)
    build.require(fits, "its indices have a larger shape than its data")
    return build.gather(data, axes, [table], table.shape)


@lowers("GatherND")
def _gather_nd(node: Node) -> Tensor:
    data, table, batch = node[0], node[1], node.attribute("batch_dims", 0)
    *outer, depth = table.shape
    inner = data.shape[batch + depth :]
    build.require(table.shape[:batch] == data.shape[:batch], "its indices and its data differ in their batch axes")
    columns = [build.take(table, table.rank - 1, range(i, i + 1)) for i in range(depth)]
    tables = [build.reshape(column, outer + [1] * len(inner)) for column in columns]
    axes = [*range(batch), *[None] * depth, *range(len(outer), len(outer) + len(inner))]
    return build.gather(data, axes, tables, (*outer, *inner))
