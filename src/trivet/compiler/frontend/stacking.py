"""Sequences as tensors, for when their length or a position in them is not known when compiling."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from trivet.compiler.frontend.node import UnsupportedNodeError
from trivet.compiler.frontend.values import Items, Listed, Packed, Stacked
from trivet.compiler.graph import Tensor, assumptions, build, control, ops
from trivet.compiler.graph.indices import checked
from trivet.compiler.graph.tensor import set_origin
from trivet.compiler.ir import I32, I64, Size, larger, measures_in, product


def uniform(x: Tensor) -> Stacked:
    """The slices of `x` along its first axis."""
    return Stacked(x, (None,) * (x.rank - 1))


def ragged(padded: Tensor, axis: int, sizes: Tensor) -> Stacked:
    """Items that differ along one of their axes."""
    return Stacked(padded, tuple(sizes if i == axis else None for i in range(padded.rank - 1)))


def alone(x: Tensor) -> Stacked:
    return uniform(build.reshape(x, (1, *x.shape)))


def stacked(sequence: Items) -> Stacked:
    if isinstance(sequence, Stacked):
        return sequence
    if isinstance(sequence, Packed):
        total, sizes = sequence.rows.shape[0], sequence.sizes
        longest = measured(build.elementwise("max", build.reduce(sizes, "max", [0]), 0), total)
        rows = build.add(build.reshape(_starts(sizes), (sequence.length, 1)), build.arange(longest, I64))
        rows = build.elementwise("clip", rows, 0, larger(total - 1, 0))
        padded = build.index_select(build.non_empty(sequence.rows, 0), 0, rows)
        return ragged(build.move_axis(padded, 1, sequence.axis + 1), sequence.axis, sizes)
    return joined([*map(alone, sequence.items)]) if sequence.items else uniform(build.constant([], sequence.dtype))


def packed(sequence: Items, axis: int) -> Packed:
    """The items must have one size along each other axis."""
    if isinstance(sequence, Packed) and sequence.axis == axis:
        return sequence
    sequence = stacked(sequence)
    return Packed(build.move_axis(concatenated(sequence, axis), axis, 0), axis, sizes_along(sequence, axis))


def appended(sequence: Items, x: Tensor) -> Items:
    """Where it can, this concatenates along the first axis, which a loop does in place."""
    build.require(x.dtype is sequence.dtype, "the tensor and the sequence differ in type")
    if isinstance(sequence, Listed):
        return Listed((*sequence.items, x), x.dtype)
    if isinstance(sequence, Packed) and x.rank == sequence.rows.rank:
        rows = build.move_axis(x, sequence.axis, 0)
        if rows.shape[1:] == sequence.rows.shape[1:]:
            sizes = build.concat([sequence.sizes, build.of_sizes(rows.shape[:1])], 0)
            return Packed(build.concat([sequence.rows, rows], 0), sequence.axis, sizes)
    return joined([stacked(sequence), alone(x)])


def taken(sequence: Stacked, positions: Tensor) -> Stacked:
    """The items at a vector of positions, which must be in range."""
    sizes = tuple(x and build.index_select(x, 0, positions) for x in sequence.sizes)
    return Stacked(build.index_select(sequence.padded, 0, positions), sizes, sequence.mixed)


def item_at(sequence: Items, position: Tensor) -> Tensor:
    if isinstance(sequence, Listed) and (known := build.scalar_of(position)) is not None:
        return sequence.items[int(known)]
    if isinstance(sequence, Packed):
        rows, sizes = sequence.rows, sequence.sizes
        start, size = (build.index_select(x, 0, position) for x in (_starts(sizes), sizes))
        positions = build.add(build.arange(measured(size, rows.shape[0]), I64), start)
        positions = build.elementwise("clip", positions, 0, larger(rows.shape[0] - 1, 0))
        return build.move_axis(build.index_select(build.non_empty(rows, 0), 0, positions), 0, sequence.axis)
    x = dense(taken(stacked(sequence), build.reshape(position, (1,))))
    return build.reshape(x, x.shape[1:])


def dense(sequence: Stacked, but: int | None = None) -> Tensor:
    """The items without their padding. They must have one size along each axis, `but` for one."""
    if sequence.mixed:
        raise UnsupportedNodeError("tensors of several ranks in a sequence whose positions are not known")
    x = sequence.padded
    for axis, sizes in enumerate(sequence.sizes):
        if sizes and axis != but:
            common = build.elementwise("max", build.reduce(sizes, "max", [0]), 0)
            if sequence.length != 1:
                common = build.add(common, build.reduce(zero_checked(build.sub(sizes, common)), "sum", [0]))
            x = build.narrow(x, axis + 1, 0, measured(common, x.shape[axis + 1]))
    return x


def concatenated(sequence: Stacked, axis: int) -> Tensor:
    """The items, joined along one of their axes."""
    x = build.move_axis(dense(sequence, but=axis), 0, axis)
    count, longest = x.shape[axis : axis + 2]
    x = build.reshape(x, (*x.shape[:axis], product([count, longest]), *x.shape[axis + 2 :]))
    if not (sizes := sequence.sizes[axis]):
        return x
    # The product of two capacities is far more room than all that follows should be given.
    total = measured(build.reduce(sizes, "sum", [0]), None if measures_in(longest) else x.shape[axis])
    starts = _starts(sizes)
    begun = build.make(ops.SearchSorted(0), [build.cast(starts, I32)], [total + 1], I32)
    items = build.cast(build.sub(build.narrow(begun, 0, 1, total), 1), I64)
    offsets = build.sub(build.arange(total, I64), build.index_select(build.non_empty(starts, 0), 0, items))
    return build.index_select(build.non_empty(x, axis), axis, build.add(build.mul(items, longest), offsets))


def _starts(sizes: Tensor) -> Tensor:
    return build.scan(sizes, "sum", 0, exclusive=True, reverse=False)


def measured(count: Tensor, most: Size | None) -> Size:
    """No result of the node leads to `count`, so the checks under it are given their origin here."""
    if trace := assumptions.current():
        set_origin([count], trace.node)
    return control.measure(count, most)


def zero_checked(x: Tensor) -> Tensor:
    """`x`, which a run reports as an index out of range unless it is all zeros."""
    return checked(x, 1, from_end=False)


def joined(parts: Sequence[Stacked]) -> Stacked:
    """The items of all the parts, one after another."""
    parts = [part for part in parts if part.length != 0] or parts[:1]
    parts = [with_rank(part, max(len(each.sizes) for each in parts)) for part in parts]
    largest: list[Size] = []
    sizes: list[Tensor | None] = []
    for axis in range(len(parts[0].sizes)):
        extents = [part.padded.shape[axis + 1] for part in parts]
        largest.append(functools.reduce(larger, extents))
        uniform = len(set(extents)) == 1 and not any(part.sizes[axis] for part in parts)
        sizes.append(None if uniform else build.concat([sizes_along(part, axis) for part in parts], 0))
    padded = build.concat([padded_to(part.padded, (part.length, *largest)) for part in parts], 0)
    return Stacked(padded, tuple(sizes), any(part.mixed for part in parts))


def with_rank(sequence: Stacked, rank: int) -> Stacked:
    """The same items, in a tensor that has room for items of this rank."""
    if not (added := rank - len(sequence.sizes)):
        return sequence
    padded = build.reshape(sequence.padded, sequence.padded.shape + (1,) * added)
    return Stacked(padded, sequence.sizes + (build.full([sequence.length], -1, I64),) * added, mixed=True)


def padded_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    after = [new - old for old, new in zip(x.shape, shape, strict=True)]
    return build.pad(x, [0] * x.rank, after)


def sizes_along(sequence: Stacked, axis: int) -> Tensor:
    """The size of each item along one of its axes."""
    common = build.of_sizes([sequence.padded.shape[axis + 1]])
    return sequence.sizes[axis] or build.broadcast(common, [sequence.length])


def table_of(sequence: Stacked) -> Tensor:
    """A row for each item, with its shape."""
    columns = [build.reshape(sizes_along(sequence, i), (sequence.length, 1)) for i in range(len(sequence.sizes))]
    return build.concat(columns, 1) if columns else build.full((sequence.length, 0), 0, I64)
