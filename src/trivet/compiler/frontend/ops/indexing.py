"""The Gather and Scatter families."""

import math
from typing import Literal

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.indices import checked
from trivet.compiler.graph.ordering import scatter
from trivet.compiler.ir import I32, I64, Shape

_REDUCTIONS: dict[str, ops.Combiner | Literal["mean"] | None] = {
    "none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean",
}  # fmt: skip


@lowers("Gather")
def _gather(node: Node) -> Tensor:
    data, axis = node[0], node.axis(node[0].rank)
    return build.index_select(data, axis, checked(node[1], data.shape[axis]))


@lowers("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    data, (along, indices) = node[0], _axis_and_indices(node)
    axes = [None if axis == along else axis for axis in range(data.rank)]
    return build.gather(data, axes, [checked(indices, data.shape[along])], indices.shape)


@lowers("GatherND")
def _gather_nd(node: Node) -> Tensor:
    data, indices, batch = node[0], node[1], node.attribute("batch_dims", 0)
    *outer, depth = indices.shape
    inner = data.shape[batch + depth :]
    build.require(indices.shape[:batch] == data.shape[:batch], "its indices and its data differ in their batch axes")
    columns = [build.reshape(x, outer + [1] * len(inner)) for x in _coordinates(indices, data.shape[batch:])]
    axes = [*range(batch), *[None] * depth, *range(len(outer), len(outer) + len(inner))]
    return build.gather(data, axes, columns, (*outer, *inner))


@lowers("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Tensor:
    data, (along, indices), updates = node[0], _axis_and_indices(node), node[2]
    build.require(updates.shape == indices.shape, "its indices and its updates differ in shape")
    before = [0] * data.rank
    after = [0 if axis == along else data.shape[axis] - indices.shape[axis] for axis in range(data.rank)]
    if not any(after):  # Indices that were expanded along the other axes are sorted only once.
        indices = build.unrepeated(indices)
        indices = build.broadcast(indices, (*indices.shape[:along], updates.shape[along], *indices.shape[along + 1 :]))
    positions = _flat_positions([checked(indices, data.shape[along])], (data.shape[along],))
    positions, updates = build.pad(positions, before, after, -1), build.pad(updates, before, after)
    return scatter(data, along, positions, updates, _reduction(node))


@lowers("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    data, indices, updates = node[0], node[1], node[2]
    *outer, depth = indices.shape
    sizes, inner, count = data.shape[:depth], data.shape[depth:], math.prod(outer)
    build.require(updates.shape == (*outer, *inner), f"its updates should have the shape {[*outer, *inner]}")
    columns = [build.reshape(column, (count, 1)) for column in _coordinates(indices, data.shape)]
    positions = _flat_positions(columns, sizes) if depth else build.full((count, 1), 0, I32)
    slices = build.reshape(data, (math.prod(sizes), math.prod(inner)))
    updates = build.reshape(updates, (count, math.prod(inner)))
    return build.reshape(scatter(slices, 0, positions, updates, _reduction(node)), data.shape)


@lowers("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    cache, update, axis, mode = node[0], node[1], node.axis(node[0].rank), node.attribute("mode")
    starts = node.optional(2) or build.full(cache.shape[:1], 0, I64)
    build.require(mode in ("linear", "circular"), f"it has no mode {mode!r}")
    build.require(axis > 0 and starts.shape == cache.shape[:1], "it needs one write index for each item of a batch")
    size, length = cache.shape[axis], update.shape[axis]
    fits = length <= size and update.shape == (*cache.shape[:axis], length, *cache.shape[axis + 1 :])
    build.require(fits, "its update does not fit its cache")
    if update.size == 0:
        return cache
    starts = checked(starts, size - length + 1 if mode == "linear" else I64.limits[1], from_end=False)
    starts = build.reshape(starts, starts.shape + (1,) * (cache.rank - 1))
    offsets = build.sub(build.constant(np.arange(size).reshape(size, *[1] * (cache.rank - 1 - axis))), starts)
    offsets = build.elementwise("mod", offsets, size) if mode == "circular" else offsets
    nearest = build.elementwise("clip", offsets, 0, length - 1)
    written = build.elementwise("eq", offsets, nearest)
    return build.elementwise("select", written, build.take_along(update, axis, nearest), cache)


def _axis_and_indices(node: Node) -> tuple[int, Tensor]:
    """The axis and the indices of an op that has one index for each element."""
    data, indices, along = node[0], node[1], node.axis(node[0].rank)
    fits = indices.rank == data.rank and all(i == along or indices.shape[i] <= data.shape[i] for i in range(data.rank))
    build.require(fits, "its indices have a larger shape than its data")
    return along, indices


def _coordinates(indices: Tensor, shape: Shape) -> list[Tensor]:
    """Split ONNX's [..., depth] indices into one checked tensor for each of the first axes of `shape`."""
    depth = indices.shape[-1]
    build.require(depth <= len(shape), "its indices have more coordinates than its data has axes")
    return [checked(build.take(indices, indices.rank - 1, range(i, i + 1)), shape[i]) for i in range(depth)]


def _flat_positions(coordinates: list[Tensor], sizes: Shape) -> Tensor:
    """Row-major positions, or -1 for coordinates that are out of range."""
    op = ops.Flatten(sizes, I32 if math.prod(sizes) < 2**31 - 1 else I64)
    return build.make(op, coordinates, coordinates[0].shape, op.dtype)


def _reduction(node: Node) -> ops.Combiner | Literal["mean"] | None:
    name = node.attribute("reduction", "none")
    build.require(name in _REDUCTIONS, f"it has no reduction {name!r}")
    return _REDUCTIONS[name]
