"""The Gather and Scatter families."""

from typing import Literal

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.assumptions import always
from trivet.compiler.graph.indices import checked
from trivet.compiler.graph.ordering import scatter
from trivet.compiler.graph.symbolic import formula_of
from trivet.compiler.ir import (
    BOOL,
    I32,
    I64,
    Const,
    Shape,
    Size,
    as_expr,
    as_size,
    capacity,
    coordinates,
    equal,
    is_static,
    product,
    static,
)

_REDUCTIONS: dict[str, ops.Combiner | Literal["mean"] | None] = {
    "none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean",
}  # fmt: skip


@lowers("Gather")
def _gather(node: Node) -> Tensor:
    data, axis = node[0], node.axis(node[0].rank)
    return build.index_select(data, axis, checked(node[1], data.shape[axis]))


@lowers("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    data, (axis, indices) = node[0], _axis_and_indices(node)
    axes = [None if i == axis else i for i in range(data.rank)]
    return build.gather(data, axes, [checked(indices, data.shape[axis])], indices.shape)


@lowers("GatherND")
def _gather_nd(node: Node) -> Tensor:
    data, indices, batch = node[0], node[1], node.attribute("batch_dims", 0)
    outer, depth = [*data.shape[:batch], *indices.shape[batch:-1]], static(indices.shape[-1])
    indices = build.relabel(indices, [*outer, depth], "its indices and its data differ in their batch axes")
    inner = data.shape[batch + depth :]
    columns = [build.reshape(x, outer + [1] * len(inner)) for x in _coordinates(indices, data.shape[batch:])]
    axes = [*range(batch), *[None] * depth, *range(len(outer), len(outer) + len(inner))]
    return build.gather(data, axes, columns, (*outer, *inner))


@lowers("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Tensor:
    data, (axis, indices) = node[0], _axis_and_indices(node)
    updates = build.relabel(node[2], indices.shape, "its indices and its updates differ in shape")
    before = [0] * data.rank
    after = [0 if i == axis else as_size(data.shape[i] - indices.shape[i]) for i in range(data.rank)]
    if after == before:  # Indices that were expanded along the other axes are sorted only once.
        indices = build.unrepeated(indices)
        indices = build.broadcast(indices, (*indices.shape[:axis], updates.shape[axis], *indices.shape[axis + 1 :]))
    positions = _flat_positions([checked(indices, data.shape[axis])], (data.shape[axis],))
    positions, updates = build.pad(positions, before, after, -1), build.pad(updates, before, after)
    return scatter(data, axis, positions, updates, _reduction(node))


@lowers("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    data, indices = node[0], node[1]
    outer, depth = indices.shape[:-1], static(indices.shape[-1])
    sizes, inner, count = data.shape[:depth], data.shape[depth:], product(outer)
    updates = build.relabel(node[2], (*outer, *inner), f"its updates should have the shape {[*outer, *inner]}")
    if _reduction(node) is None and outer == sizes and _lists_every_position(indices):
        return updates
    if _reduction(node) is None and (corner := _corner_of_block(indices, data.shape)) is not None:
        before = [*corner, *[0] * len(inner)]
        after = [size - start - length for size, start, length in zip(data.shape, before, updates.shape, strict=True)]
        inside = build.pad(build.full(updates.shape, True, BOOL), before, after)
        return build.elementwise("select", inside, build.pad(updates, before, after), data)
    columns = [build.reshape(column, (count, 1)) for column in _coordinates(indices, data.shape)]
    positions = _flat_positions(columns, sizes) if depth else build.full((count, 1), 0, I32)
    slices = build.reshape(data, (product(sizes), product(inner)))
    updates = build.reshape(updates, (count, product(inner)))
    return build.reshape(scatter(slices, 0, positions, updates, _reduction(node)), data.shape)


def _lists_every_position(indices: Tensor) -> bool:
    """Whether each index is its own position, as PyTorch's are for `x[:] = y`. Language models write their masks so."""
    if not isinstance(op := indices.op, ops.Constant):
        return False
    positions = enumerate(np.indices(tuple(map(static, indices.shape[:-1])), sparse=True))
    return op.fact("own positions", lambda: all((op.array[..., axis] == i).all() for axis, i in positions))


def _corner_of_block(indices: Tensor, shape: Shape) -> list[Size] | None:
    """Where they start, if indices of run-time size list one block in order, as PyTorch's do for `x[a:b, c:d] = y`.

    Such a scatter needs no sorting. With constant indices none does, since the sort folds.
    """
    index, corner = coordinates(indices.shape[:-1]), []
    if is_static(*indices.shape) or not len(index) == indices.shape[-1] <= len(shape):
        return None
    for axis, i in enumerate(index):
        position = formula_of(indices, (*index, Const(axis)))
        if position is None or not (start := position - i).is_extent:
            return None
        if not always((start >= 0) & (start + indices.shape[axis] <= shape[axis]) | equal(indices.size, 0)):
            return None
        corner.append(as_size(start))
    return corner


@lowers("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    cache, update, axis, mode = node[0], node[1], node.axis(node[0].rank), node.attribute("mode")
    starts = node.optional(2) or build.full(cache.shape[:1], 0, I64)
    build.require(mode in ("linear", "circular"), f"it has no mode {mode!r}")
    build.require(axis > 0, "its axis is that of the batch")
    starts = build.relabel(starts, cache.shape[:1], "it needs one write index for each item of a batch")
    size, length, problem = cache.shape[axis], update.shape[axis], "its update does not fit its cache"
    build.require(length <= size, problem)
    update = build.relabel(update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]), problem)
    if update.size == 0:
        return cache
    starts = checked(starts, size - length + 1 if mode == "linear" else I64.limits[1], from_end=False)
    offsets = build.sub(along(build.arange(size, I64), axis, cache.rank), along(starts, 0, cache.rank))
    offsets = build.elementwise("mod", offsets, size) if mode == "circular" else offsets
    nearest = build.elementwise("clip", offsets, 0, length - 1)
    written = build.elementwise("eq", offsets, nearest)
    written = build.elementwise("and", written, as_expr(length) > 0)
    return build.elementwise("select", written, build.take_along(build.non_empty(update, axis), axis, nearest), cache)


def _axis_and_indices(node: Node) -> tuple[int, Tensor]:
    """The axis and the indices of an op that has one index for each element."""
    data, indices, axis = node[0], node[1], node.axis(node[0].rank)
    sizes = enumerate(zip(indices.shape, data.shape, strict=False))
    for fits in indices.rank == data.rank, *(given <= most for i, (given, most) in sizes if i != axis):
        build.require(fits, "its indices have a larger shape than its data")
    return axis, indices


def _coordinates(indices: Tensor, shape: Shape) -> list[Tensor]:
    """Split ONNX's [..., depth] indices into one checked tensor for each of the first axes of `shape`."""
    depth = static(indices.shape[-1])
    build.require(depth <= len(shape), "its indices have more coordinates than its data has axes")
    return [checked(build.take(indices, indices.rank - 1, range(i, i + 1)), shape[i]) for i in range(depth)]


def _flat_positions(columns: list[Tensor], sizes: Shape) -> Tensor:
    """Row-major positions, or -1 for coordinates that are out of range."""
    op = ops.Flatten(sizes, I32 if capacity(product(sizes)) < 2**31 - 1 else I64)
    return build.make(op, columns, columns[0].shape, op.dtype)


def _reduction(node: Node) -> ops.Combiner | Literal["mean"] | None:
    name = node.attribute("reduction", "none")
    build.require(name in _REDUCTIONS, f"it has no reduction {name!r}")
    return _REDUCTIONS[name]
