"""Ops that rearrange a tensor. All but Concat and the mirroring kinds of Pad become views."""

import itertools
import math

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along, arange, choice, item, unsqueeze
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import BOOL, I64, ceil_div


@lowers("Reshape")
def _reshape(node: Node) -> Tensor:
    x, shape = node[0], node.required_integers(1)
    if not node.attribute("allowzero"):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0 and x.size % rest == 0:
        shape[shape.index(-1)] = x.size // rest
    return build.reshape(x, shape)


@lowers("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis")
    build.require(abs(axis) <= x.rank, f"axis {axis} does not exist")
    return build.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, given = node[0], node.integers(1, "axes")
    axes = build.axes_of(given, x.rank) if given else [axis for axis, size in enumerate(x.shape) if size == 1]
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@lowers("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x, given = node[0], node.required_integers(1, "axes")
    shape = list(x.shape)
    for axis in build.axes_of(given, x.rank + len(given)):
        shape.insert(axis, 1)
    return build.reshape(x, shape)


@lowers("Transpose")
def _transpose(node: Node) -> Tensor:
    return build.transpose(node[0], node.attribute("perm", range(node[0].rank)[::-1]))


@lowers("Expand")
def _expand(node: Node) -> Tensor:
    return build.broadcast(node[0], build.broadcast_shapes(node[0].shape, tuple(node.required_integers(1))))


@lowers("Tile")
def _tile(node: Node) -> Tensor:
    pairs = list(zip(node.required_integers(1), node[0].shape, strict=True))
    x = build.reshape(node[0], [n for _, size in pairs for n in (1, size)])
    return build.reshape(build.broadcast(x, [n for pair in pairs for n in pair]), list(map(math.prod, pairs)))


@lowers("Concat")
def _concat(node: Node) -> Tensor:
    return build.concat(node.operands, node.axis(node[0].rank))


@lowers("Split")
def _split(node: Node) -> list[Tensor]:
    x, axis, count = node[0], node.axis(node[0].rank), len(node.proto.output)
    size, even = x.shape[axis], ceil_div(x.shape[axis], count)
    sizes = node.integers(1, "split") or [max(0, min(even, size - i * even)) for i in range(count)]
    build.require(sum(sizes) == size and min(sizes) >= 0, f"the parts {sizes} do not add up to {size}")
    return [build.take(x, axis, range(*ends)) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@lowers("Slice")
def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.required_integers(1, "starts"), node.required_integers(2, "ends")
    axes, steps = node.integers(3, "axes") or range(len(starts)), node.integers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[build.axis_of(axis, x.rank)]
        # Unlike Python, ONNX moves a start that lies before the first element onto it, whichever way it steps.
        x = build.take(x, axis % x.rank, range(size)[max(start, -size) : end : step])
    return x


@lowers("Pad")
def _pad(node: Node) -> Tensor:
    x, pads = node[0], node.required_integers(1, "pads")
    mode = choice(node, "mode", ["constant", "edge", "reflect", "wrap"])
    axes = node.integers(3) or range(x.rank)
    before, after = [0] * x.rank, [0] * x.rank
    for axis, start, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[build.axis_of(axis, x.rank)], after[axis] = start, end
    if mode == "constant":
        fill = node.optional(2)
        if fill is None:
            return build.pad(x, before, after, node.attribute("value", 0))
        if (known := build.scalar_of(fill)) is not None:
            return build.pad(x, before, after, known)
        inside = build.pad(build.full(x.shape, True, BOOL), before, after)
        return build.elementwise("select", inside, build.pad(x, before, after), build.reshape(fill, ()))
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        if not start and not end:
            continue
        kept = np.arange(max(-start, 0), x.shape[axis] + min(end, 0))
        x = build.index_select(x, axis, build.constant(np.pad(kept, (max(start, 0), max(end, 0)), mode)))
    return x


@lowers("DepthToSpace")
def _depth_to_space(node: Node) -> Tensor:
    (n, c, h, w), size = node[0].shape, node.attribute("blocksize")
    depth = c // size**2
    if node.attribute("mode") == "CRD":
        x = build.transpose(build.reshape(node[0], (n, depth, size, size, h, w)), (0, 1, 4, 2, 5, 3))
    else:
        x = build.transpose(build.reshape(node[0], (n, size, size, depth, h, w)), (0, 3, 4, 1, 5, 2))
    return build.reshape(x, (n, depth, h * size, w * size))


@lowers("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    (n, c, h, w), size = node[0].shape, node.attribute("blocksize")
    x = build.reshape(node[0], (n, c, h // size, size, w // size, size))
    x = build.transpose(x, (0, 1, 3, 5, 2, 4) if node.attribute("mode") == "CRD" else (0, 3, 5, 1, 2, 4))
    return build.reshape(x, (n, c * size**2, h // size, w // size))


@lowers("Trilu")
def _trilu(node: Node) -> Tensor:
    x, diagonal = node[0], node.optional(1)
    rows, columns = x.shape[-2:]
    edge = build.add(along(arange(rows, I64), 0, 2), build.reshape(diagonal, ()) if diagonal else 0)
    keep = build.elementwise("ge" if node.attribute("upper") else "le", arange(columns, I64), edge)
    return build.elementwise("select", keep, x, 0)


@lowers("OneHot")
def _one_hot(node: Node) -> Tensor:
    (depth,), axis = node.required_integers(1), node.axis(node[0].rank + 1)
    build.require(depth >= 0 and node[2].shape == (2,), "it needs a depth that is not negative, and two values")
    index = unsqueeze(build.cast(node[0], I64), axis)
    index = build.elementwise("select", build.elementwise("lt", index, 0), build.add(index, depth), index)
    hot = build.elementwise("eq", index, along(arange(depth, I64), axis, index.rank))
    return build.elementwise("select", hot, item(node[2], 0, 1), item(node[2], 0, 0))


@lowers("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    x, batch_axis, time_axis = node[0], node.attribute("batch_axis"), node.attribute("time_axis")
    fits = x.rank > 1 and {batch_axis, time_axis} == {0, 1} and node[1].shape == (x.shape[batch_axis],)
    build.require(fits, "its first two axes must be the batch and time, and it needs a length for each sequence")
    lengths = along(checked(node[1], x.shape[time_axis] + 1, from_end=False), batch_axis, x.rank)
    time = along(arange(x.shape[time_axis], I64), time_axis, x.rank)
    mirrored = build.sub(build.sub(lengths, 1), time)
    source = build.elementwise("select", build.elementwise("lt", time, lengths), mirrored, time)
    return build.take_along(x, time_axis, source)
