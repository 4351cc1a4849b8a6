"""Ops that rearrange a tensor. All but Concat and the mirroring kinds of Pad become views."""

import functools
import itertools
from collections.abc import Sequence

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along, choice, either, item, quotient, unsqueeze
from trivet.compiler.graph import Tensor, build, control, symbolic
from trivet.compiler.graph.assumptions import always, decide
from trivet.compiler.graph.build import arange, elementwise
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import (
    BOOL,
    I64,
    Size,
    as_expr,
    capacity,
    ceil_div,
    equal,
    larger,
    product,
    select,
    smaller,
)


@lowers("Reshape")
def _reshape(node: Node) -> Tensor:
    if (target := node.optional(1)) and not symbolic.is_known(target):
        return _reshape_by_data(node[0], symbolic.scalars_of(target), copies=not node.attribute("allowzero"))
    x, shape = node[0], [-1 if decide(equal(size, -1)) else size for size in node.required_sizes(1)]
    problem = f"the shape {list(x.shape)} can't become {shape}"
    if not node.attribute("allowzero"):
        shape = _with_copied_axes(x, shape, problem)
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = quotient(x.size, -product(shape), problem)
    return build.reshape(x, shape)


def _reshape_by_data(x: Tensor, sizes: Sequence[Tensor], *, copies: bool) -> Tensor:
    """Kernels resolve any 0 and -1 before the sizes are measured, so that neither needs a plan of its own."""
    sizes = [size if (known := symbolic.elements_of(size)) is None else build.scalar(known[0], I64) for size in sizes]
    for axis, old in enumerate(x.shape[: len(sizes)] if copies else ()):
        sizes[axis] = elementwise("select", elementwise("eq", sizes[axis], 0), build.scalar(old, I64), sizes[axis])
    if (inferred := next((i for i, size in enumerate(sizes) if build.scalar_of(size) == -1), None)) is None:
        rest = functools.reduce(build.mul, (elementwise("abs", size) for size in sizes), build.scalar(1, I64))
        missing = build.div(build.scalar(x.size, I64), elementwise("max", rest, 1))
        sizes = [elementwise("select", elementwise("eq", size, -1), missing, size) for size in sizes]
    shape = list(map(control.measure, sizes))
    if inferred is not None:
        shape[inferred] = quotient(x.size, -product(shape), f"the shape {list(x.shape)} can't become {shape}")
    return build.reshape(x, shape)


def _with_copied_axes(x: Tensor, shape: Sequence[Size], problem: str) -> list[Size]:
    """A size of 0 stands for that of `x`. An extent that is 0 seldom leaves a valid shape, so that is tested first."""
    for size in shape[x.rank :]:
        build.require(~equal(size, 0), problem)
    pairs, rest = list(zip(x.shape, shape, strict=False)), shape[x.rank :]
    if not all(new in (0, old) or always(~equal(new, 0)) for old, new in pairs):
        count = product([*(select(equal(new, 0), as_expr(old), new) for old, new in pairs), *rest])
        build.require(count < 0 if -1 in shape else equal(count, x.size), problem)
    kept = (old if new in (0, old) or decide(equal(new, 0) & ~equal(old, 0)) else new for old, new in pairs)
    return [*kept, *rest]


@lowers("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis")
    build.require(abs(axis) <= x.rank, f"axis {axis} does not exist")
    return build.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@lowers("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x = node[0]
    given = node.integers(1, "axes") or [axis for axis, size in enumerate(x.shape) if decide(equal(size, 1))]
    axes = build.axes_of(given, x.rank)
    x = build.relabel(x, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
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
    return build.broadcast(node[0], build.broadcast_shapes(node[0].shape, tuple(node.required_sizes(1))))


@lowers("Tile")
def _tile(node: Node) -> Tensor:
    pairs = list(zip(node.required_sizes(1), node[0].shape, strict=True))
    x = build.reshape(node[0], [n for _, size in pairs for n in (1, size)])
    return build.reshape(build.broadcast(x, [n for pair in pairs for n in pair]), list(map(product, pairs)))


@lowers("Concat")
def _concat(node: Node) -> Tensor:
    return control.concat(node.operands, node.axis(node[0].rank))


@lowers("Split")
def _split(node: Node) -> list[Tensor]:
    x, axis, count = node[0], node.axis(node[0].rank), len(node.proto.output)
    size, even = x.shape[axis], ceil_div(x.shape[axis], count)
    if sizes := node.sizes(1, "split", size + 1, -1):
        for condition in equal(sum(sizes), size), *(part >= 0 for part in sizes):
            build.require(condition, f"the parts {sizes} do not add up to {size}")
    else:
        sizes = [larger(smaller(even, size - i * even), 0) for i in range(count)]
    return [build.narrow(x, axis, *part) for part in zip(itertools.accumulate([0, *sizes]), sizes, strict=False)]


@lowers("Slice")
def _slice(node: Node) -> Tensor:
    x, most = node[0], max(map(capacity, node[0].shape), default=0)
    starts, ends = (node.required_sizes(*bound, most, ~most) for bound in ((1, "starts"), (2, "ends")))
    axes, steps = node.integers(3, "axes") or range(len(starts)), node.integers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        build.require(step != 0, "its step is zero")
        size = x.shape[build.axis_of(axis, x.rank)]
        first, stop, stride = _from_start(start, size), _from_start(end, size), min(abs(step), capacity(size) + 1)
        # Unlike Python, ONNX moves a start that lies before the first element onto it, whichever way it steps.
        first = larger(first, 0) if step > 0 else smaller(larger(first, 0), size - 1)
        distance = smaller(stop, size) - first if step > 0 else first - larger(stop, -1)
        x = build.narrow(x, axis, first, ceil_div(larger(distance, 0), stride), stride if step > 0 else -stride)
    return x


def _from_start(position: Size, size: Size) -> Size:
    """A position that may count from the end. Exporters write the limits of int64 for the ends themselves."""
    if isinstance(position, int):
        position = max(min(position, capacity(size)), ~capacity(size))
    return either(position < 0, position + size, position)


@lowers("Pad")
def _pad(node: Node) -> Tensor:
    x, pads = node[0], node.required_sizes(1, "pads", least=None)
    mode = choice(node, "mode", ["constant", "edge", "reflect", "wrap"])
    axes = node.integers(3) or range(x.rank)
    before: list[Size] = [0] * x.rank
    after = before.copy()
    for axis, start, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[build.axis_of(axis, x.rank)], after[axis] = start, end
    if mode == "constant":
        fill = node.optional(2)
        if fill is None:
            return build.pad(x, before, after, node.attribute("value", 0))
        if (known := build.scalar_of(fill)) is not None:
            return build.pad(x, before, after, known)
        inside = build.pad(build.full(x.shape, True, BOOL), before, after)
        return elementwise("select", inside, build.pad(x, before, after), build.reshape(fill, ()))
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        if (start, end) != (0, 0):
            x = build.index_select(x, axis, _padded_positions(x.shape[axis], start, end, mode))
    return x


def _padded_positions(size: Size, before: Size, after: Size, mode: str) -> Tensor:
    """Where each element of a padded axis comes from. Negative amounts crop it first."""
    first, added = larger(-before, 0), larger(before, 0) + larger(after, 0)
    kept = larger(size + smaller(after, 0) - first, 0)
    build.require(~equal(kept, 0) | equal(added, 0), "it can't extend an empty axis")
    i, last = build.sub(arange(kept + added, I64), larger(before, 0)), kept - 1
    if mode == "reflect":
        i = build.sub(last, elementwise("abs", build.sub(elementwise("mod", i, larger(2 * last, 1)), last)))
    else:
        i = elementwise("mod", i, kept) if mode == "wrap" else elementwise("clip", i, 0, last)
    return build.pack(build.add(i, first))


@lowers("DepthToSpace")
def _depth_to_space(node: Node) -> Tensor:
    (n, c, h, w), size = node[0].shape, node.attribute("blocksize")
    depth = quotient(c, size**2, f"{c} channels do not make blocks of {size} by {size}")
    if node.attribute("mode") == "CRD":
        x = build.transpose(build.reshape(node[0], (n, depth, size, size, h, w)), (0, 1, 4, 2, 5, 3))
    else:
        x = build.transpose(build.reshape(node[0], (n, size, size, depth, h, w)), (0, 3, 4, 1, 5, 2))
    return build.reshape(x, (n, depth, h * size, w * size))


@lowers("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    (n, c, h, w), size = node[0].shape, node.attribute("blocksize")
    h, w = (quotient(side, size, f"its image does not make blocks of {size} by {size}") for side in (h, w))
    x = build.reshape(node[0], (n, c, h, size, w, size))
    x = build.transpose(x, (0, 1, 3, 5, 2, 4) if node.attribute("mode") == "CRD" else (0, 3, 5, 1, 2, 4))
    return build.reshape(x, (n, c * size**2, h, w))


@lowers("Trilu")
def _trilu(node: Node) -> Tensor:
    x, diagonal = node[0], node.optional(1)
    rows, columns = x.shape[-2:]
    edge = build.add(along(arange(rows, I64), 0, 2), build.reshape(diagonal, ()) if diagonal else 0)
    keep = elementwise("ge" if node.attribute("upper") else "le", arange(columns, I64), edge)
    return elementwise("select", keep, x, 0)


@lowers("OneHot")
def _one_hot(node: Node) -> Tensor:
    (depth,), axis = node.required_sizes(1), node.axis(node[0].rank + 1)
    build.require(depth >= 0, "its depth is negative")
    values = build.relabel(node[2], [2], "it needs two values")
    index = unsqueeze(build.cast(node[0], I64), axis)
    index = elementwise("select", elementwise("lt", index, 0), build.add(index, depth), index)
    hot = elementwise("eq", index, along(arange(depth, I64), axis, index.rank))
    return elementwise("select", hot, item(values, 0, 1), item(values, 0, 0))


@lowers("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    x, batch_axis, time_axis = node[0], node.attribute("batch_axis"), node.attribute("time_axis")
    build.require(x.rank > 1 and {batch_axis, time_axis} == {0, 1}, "its first two axes must be the batch and time")
    lengths = build.relabel(node[1], [x.shape[batch_axis]], "it needs a length for each sequence")
    lengths = along(checked(lengths, x.shape[time_axis] + 1, from_end=False), batch_axis, x.rank)
    time = along(arange(x.shape[time_axis], I64), time_axis, x.rank)
    mirrored = build.sub(build.sub(lengths, 1), time)
    source = elementwise("select", elementwise("lt", time, lengths), mirrored, time)
    return build.take_along(x, time_axis, source)
