"""Sorting, and scattering by way of it.

A scatter sorts its updates by destination, and then each element of the result looks up its own. So nothing is
written twice or out of bounds, and updates to one element are combined in the order that they were given.
"""

from typing import Literal

import numpy as np

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import BOOL, I32, I64, DType, Size, as_expr, capacity, ceil_div, product, smaller

_FIRST_WAYS, _WAYS = 64, 8
"""How many runs a round merges. Those of the first are single elements, which cost only one comparison each."""


def argsort(x: Tensor, axis: int, count: Size, *, descending: bool = False) -> Tensor:
    """The first `count` indices of a stable sort along an axis. NaN counts as the greatest value."""
    length = x.shape[axis]
    build.require((as_expr(count) >= 0) & (as_expr(count) <= length), f"it asks for {count} of {length} elements")
    lines = build.move_axis(x, axis, -1)
    if count == 0 or x.size == 0 or length == 1:
        order = build.full((*lines.shape[:-1], count), 0, I32)
    elif (known := build.value_of(lines)) is not None:
        ascending = np.argsort(known[..., ::-1] if descending else known, kind="stable")
        order = build.constant(known.shape[-1] - 1 - ascending[..., ::-1] if descending else ascending, I32)
    else:
        order = _merge_sort(build.reshape(lines, (product(lines.shape[:-1]), length)), capacity(count), descending)
        order = build.reshape(order, (*lines.shape[:-1], order.shape[-1]))
    return build.move_axis(build.narrow(order, order.rank - 1, 0, count), -1, axis)


def lexsort(words: Tensor) -> Tensor:
    """The indices of a stable sort of a matrix's rows, which are compared as words are in a dictionary."""
    length, letters = words.shape
    if letters == 0 or capacity(length) <= 1:
        return build.arange(length)
    if letters == 1:
        return argsort(build.reshape(words, (length,)), 0, length)
    if (known := build.value_of(words)) is not None:
        return build.constant(np.lexsort(known.T[::-1]), I32)
    order = _merge_sort(build.reshape(words, (1, length, letters)), capacity(length), descending=False)
    return build.narrow(build.reshape(order, order.shape[1:]), 0, 0, length)


def invert(destinations: Tensor, count: Size) -> Tensor:
    """Where in a vector each number below `count` is. The vector's other elements are negative."""
    return build.make(ops.Invert(), [destinations], (count,), I32)


def _merge_sort(rows: Tensor, count: int, descending: bool) -> Tensor:
    """Each round keeps only the first `count` elements of every merged run. The capacity decides the rounds."""
    (height, width, *letters), most, run, order = rows.shape, capacity(rows.shape[1]), 1, None
    build.require(most < 2**31, f"it sorts {width} elements, and the most is 2**31 - 1")

    def in_order(order: Tensor) -> Tensor:
        return build.take_along(rows, 1, build.reshape(order, (*order.shape, 1)) if letters else order)

    def merged(width: Size, op: ops.Merge) -> Size:
        return width // (op.run * op.ways) * op.kept + smaller(width % (op.run * op.ways), op.kept)

    while order is None or most > run:
        ways = min(ceil_div(most, run), _WAYS if order else _FIRST_WAYS)
        op = ops.Merge(run, ways, min(run * ways, count), descending)
        most, run = capacity(merged(most, op)), op.kept
        width = smaller(merged(width, op), most)
        order = build.make(op, [in_order(order), order] if order else [rows], (height, width), I32)
    return order


def scatter(
    data: Tensor, axis: int, destinations: Tensor, updates: Tensor, kind: ops.Combiner | Literal["mean"] | None
) -> Tensor:
    """`data` with each update combined into its destination. With no `kind`, the last update replaces the element.

    Along the other axes, `updates` has the shape of `data`, and `destinations` broadcasts to it. An update whose
    destination is out of range is dropped.
    """
    build.require_one_type([data, updates])
    if updates.size == 0 or data.size == 0:
        return data
    size = data.shape[axis]
    order = argsort(destinations, axis, destinations.shape[axis])
    shape = (*destinations.shape[:axis], size + 1, *destinations.shape[axis + 1 :])
    bounds = build.make(ops.SearchSorted(axis), [build.take_along(destinations, axis, order)], shape, I32)
    starts, ends = (build.narrow(bounds, axis, first, size) for first in (0, 1))
    if kind is None:
        last = build.take_along(build.non_empty(order, axis), axis, build.sub(ends, 1))
        last = build.take_along(build.non_empty(updates, axis), axis, last)
        return build.elementwise("select", build.elementwise("lt", starts, ends), last, data)

    def accumulate(combiner: ops.Combiner, first: Tensor, others: Tensor) -> Tensor:
        operands = [first, build.take_along(others, axis, order), starts, ends]
        return build.make(ops.Accumulate(axis, combiner), operands, data.shape)

    if kind != "mean":
        return accumulate(kind if data.dtype is not BOOL else "max" if kind in ("sum", "max") else "min", data, updates)
    build.require(data.dtype is not BOOL, "booleans have no mean")
    counts = build.add(build.sub(ends, starts), 1)
    if data.dtype.is_float:
        total = accumulate("sum", build.widen(data), build.widen(updates))
        return build.cast(build.div(total, build.cast(counts, total.dtype)), data.dtype)
    # Integers are divided before they are added, so that no sum overflows, and their mean is rounded down.
    counts = build.cast(counts, DType.U64 if data.dtype is DType.U64 else I64)
    terms = [(data, counts), (updates, build.take_along(counts, axis, destinations))]
    quotient, rest = (
        accumulate("sum", *(build.elementwise(function, build.cast(x, n.dtype), n) for x, n in terms))
        for function in ("div", "rem")
    )
    carry = build.div(build.sub(rest, build.elementwise("mod", rest, counts)), counts)
    return build.cast(build.add(quotient, carry), data.dtype)
