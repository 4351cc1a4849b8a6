"""What can join the epilogue of a `MatVec`, which sees more than that of a matmul.

It may compute on a slice of the result alone, such as the queries of a merged projection. And for each column it holds
the sum in one other column too, as gating and rotary embeddings need. Columns then come in runs of one *distance*, and
a pair lies at the same place in two adjacent runs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trivet.compiler.graph import ops
from trivet.compiler.graph.group import Group
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import (
    TRUE,
    Buffer,
    Expr,
    Index,
    Load,
    Var,
    all_of,
    coordinates,
    evaluate,
    inside,
    is_static,
    loads,
    symbols_in,
    walk,
)
from trivet.compiler.ir.assertions import conjuncts

IsInline = Callable[[Tensor], bool]
ReadyAfter = Callable[[Tensor], int]


class Place(NamedTuple):
    """The element of a tensor that an epilogue computes for each of its anchor's, and `where` there is one."""

    at: Index
    where: Expr


def join(
    group: Group, tensor: Tensor, operands: Sequence[Tensor], is_inline: IsInline, ready_after: ReadyAfter
) -> bool:
    """Make a pointwise `tensor` a member, if the epilogue can read those `operands`, which depend on the group."""
    places = [_place_of(group, x, is_inline) if x.shape == tensor.shape else None for x in operands]
    if (place := next(filter(None, places), None)) is None:
        return False
    elsewhere = [x for x, other in zip(operands, places, strict=True) if other != place]
    distances = _distances(group, elsewhere, place, is_inline, ready_after)
    if distances is None or len(distances := {*distances, group.distance} - {0}) > 1:
        return False
    group.members[tensor], group.where[tensor] = place
    group.distance = max(distances, default=0)
    return True


def _place_of(group: Group, x: Tensor, is_inline: IsInline) -> Place | None:
    if x in group.members:
        return Place(group.members[x], group.where.get(x, TRUE))
    if not (is_inline(x) and isinstance(x.op, ops.Bijection | ops.Slice)):
        return None
    if (place := _place_of(group, whole := x.inputs[0], is_inline)) is None:
        return None
    if isinstance(x.op, ops.Bijection):
        return Place(x.op.target(x, place.at), place.where)
    index, where = list(place.at), place.where
    for axis, (start, step, size) in enumerate(zip(x.op.starts, x.op.steps, x.shape, strict=True)):
        if (start, step, size) != (0, 1, whole.shape[axis]):
            if step < 0 or not is_static(start, size):
                return None
            offset = index[axis] - start
            where &= inside([offset], [size * step]) & (offset % step).equals(0)
            index[axis] = offset // step % size  # It stays in range, so that reshapes cancel everywhere.
    return Place(tuple(index), where)


def _distances(
    group: Group, operands: Sequence[Tensor], place: Place, is_inline: IsInline, ready_after: ReadyAfter
) -> set[int] | None:
    """How far from its own column the epilogue would read these. It is None if they need more than pairs."""
    _, column = coordinates(group.anchor.shape)
    sums, readable = Buffer("sums", group.anchor.dtype.arithmetic, column.capacity, "input"), True
    elements: dict[tuple[Tensor, Index], Expr] = {}

    def read(x: Tensor, index: Index) -> Expr:
        nonlocal readable
        if x is group.anchor:
            readable &= index[0] is group.members[x][0]
            return sums[index[1]]
        if not (x in group.members or is_inline(x)):
            readable &= ready_after(x) < group.number
            return Var("operand", dtype=x.dtype.arithmetic)
        assert isinstance(x.op, ops.Inlinable)
        if (x, index) not in elements:
            elements[x, index] = x.op.element(x, index, read)
        return elements[x, index]

    def of_column(x: Expr) -> bool:
        return x.free <= {column} and not (symbols_in(x) or loads(x))

    values = [read(x, ops.broadcast_index(place.at, x.shape)) for x in operands]
    found, columns = set(), np.arange(column.capacity)
    for load in (x for x in walk(values) if isinstance(x, Load)):
        if not (readable and of_column(load.index)):
            return None
        wanted = all_of(filter(of_column, conjuncts(load.guard & place.where)))
        offsets = (evaluate(load.index, {column: columns}) - columns) * evaluate(wanted, {column: columns})
        if distance := int(np.abs(offsets).max()):
            partners = np.where(columns // distance % 2, -distance, distance)
            if columns.size % (2 * distance) or ((offsets != 0) & (offsets != partners)).any():
                return None
        found.add(distance)
    return found if readable else None
