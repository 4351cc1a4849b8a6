"""Sequences as tensors, for when their length or a position in them is not known when compiling."""

import functools
from collections.abc import Sequence

from trivet.compiler.frontend.values import Listed, Stacked
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import I64, Size, larger


def stacked(sequence: Listed | Stacked) -> Stacked:
    if isinstance(sequence, Stacked):
        return sequence
    alone = [Stacked(build.reshape(x, (1, *x.shape)), (None,) * x.rank) for x in sequence.items]
    return joined(alone) if alone else Stacked(build.constant([], sequence.dtype), ())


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
