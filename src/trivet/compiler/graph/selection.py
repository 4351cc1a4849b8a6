"""Results whose length the data decides: the set flags of a mask, distinct rows, and boxes that survive suppression."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph import build, control, ops
from trivet.compiler.graph.assumptions import always
from trivet.compiler.graph.build import add, elementwise, mul, sub
from trivet.compiler.graph.ordering import argsort, invert, lexsort
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import BOOL, I32, I64, DType, Shape, capacity, ceil_div, round_up, smaller

_WIDEST_PANEL = 4096  # A GPU sweeps it with a thread for every 32 boxes, and some have only 128 to a workgroup.
_MATRIX_BYTES = 16 << 20  # What the bit matrices of all the rows' panels may take, unless the scores take more.


class Compaction:
    """The elements of a mask that are not zero, in row-major order."""

    def __init__(self, mask: Tensor) -> None:
        build.require(mask.capacity < 2**31 - 1, f"it selects among {mask.size} elements, and the most is 2**31 - 2")
        self._flags = _settled(build.reshape(build.cast(mask, BOOL), (mask.size,)))
        self._same = build.scalar_of(mask)

    @functools.cached_property
    def ranks(self) -> Tensor:
        """How many there are before each position, and before the end."""
        padded = build.pad_axis(build.cast(self._flags, I32), 0, 0, 1)
        return build.scan(padded, "sum", 0, exclusive=True, reverse=False)

    @functools.cached_property
    def positions(self) -> Tensor:
        (length,) = self._flags.shape
        if self._same is not None:  # As in an old idiom for a range.
            return build.arange(length if self._same else 0)
        count = control.measure(build.narrow(self.ranks, 0, length, 1), most=length)
        before, after = (build.narrow(self.ranks, 0, start, length) for start in (0, 1))
        # The count limits nothing, but keeps the comparison after the measure, in the kernel that needs it.
        is_set = elementwise("lt", before, elementwise("min", after, count))
        return invert(elementwise("select", is_set, before, -1), count)


def nonzero(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero. Exporters ask again for each use of a mask."""
    return control.once(("nonzero", mask), lambda: Compaction(mask).positions)


def _settled(flags: Tensor) -> Tensor:
    """Flags that come from sizes as constants, if each goes one way at all the graph's sizes."""
    if not isinstance(op := flags.op, ops.Symbolic) or not all(flag.is_extent for flag in op.values):
        return flags
    known = [True if always(flag) else False if always(~flag) else None for flag in op.values]
    return flags if None in known else build.constant(np.array(known, bool))


def coordinates_of(positions: Tensor, shape: Shape) -> Tensor:
    """A row of coordinates in `shape` for each row-major position."""
    if len(shape) == 1:
        return build.reshape(build.cast(positions, I64), (*positions.shape, 1))
    return build.make(ops.Unflatten(shape), [positions], (*positions.shape, len(shape)), I64)


def _at(x: Tensor, positions: Tensor) -> Tensor:
    return build.index_select(x, 0, positions)


@dataclass(frozen=True)
class Distinct:
    """The distinct rows of a matrix. NaN equals NaN."""

    firsts: Tensor  # Where each first occurs.
    inverse: Tensor  # For every row, which of them it is.
    counts: Tensor

    @staticmethod
    def ascending(rows: Tensor) -> "Distinct":
        rows, length = build.cast(rows, DType.U8) if rows.dtype is BOOL else rows, rows.shape[0]
        order, places = lexsort(rows), build.arange(length)
        this, previous = _at(rows, order), _at(rows, _at(order, elementwise("max", sub(places, 1), 0)))
        same = elementwise("eq", this, previous)
        if rows.dtype.is_float:
            same = elementwise("or", same, elementwise("and", *(elementwise("isnan", x) for x in (this, previous))))
        repeats = build.reshape(build.reduce(build.cast(same, I32), "min", [1]), (length,))
        runs = Compaction(elementwise("or", elementwise("le", repeats, 0), elementwise("eq", places, 0)))
        starts, (count,) = runs.positions, runs.positions.shape
        # Past the last run the padding is 0, which counts from the end as `length` would.
        ends = build.narrow(build.pad_axis(sub(starts, length), 0, 0, 1), 0, 1, count)
        inverse = sub(_at(runs.ranks, add(invert(order, length), 1)), 1)
        return Distinct(_at(order, starts), inverse, sub(add(ends, length), starts))

    def by_first_occurrence(self) -> "Distinct":
        (count,) = self.firsts.shape
        order = argsort(self.firsts, 0, count)
        return Distinct(_at(self.firsts, order), _at(invert(order, count), self.inverse), _at(self.counts, order))


def suppress(
    boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, least_score: Tensor | None, *, centred: bool
) -> Tensor:
    """Non-maximum suppression of [batch, n, 4] boxes, for each row of [batch, classes, n] scores.

    It gives the positions in `scores` of the boxes that are kept: row by row, and the best first.
    """
    (batch, classes, length), known = scores.shape, build.scalar_of(limit)
    rows, most = batch * classes, length if known is None else smaller(length, max(int(known), 0))
    if scores.size == 0 or most == 0:
        return build.full((0,), 0, I32)
    build.require(scores.capacity < 2**31 - 1, f"it has {scores.size} scores, and the most is 2**31 - 2")
    candidates, bounds = _candidates(build.reshape(scores, (rows, length)), least_score)
    in_batch = add(mul(build.div(candidates, classes * length), length), elementwise("rem", candidates, length))
    boxes = build.pack(_at(build.reshape(boxes, (batch * length, 4)), candidates if classes == 1 else in_batch))
    limit = build.cast(elementwise("clip", limit, 0, most), I32) if known is None else build.scalar(most, I32)

    op = ops.Suppress(_panel(capacity(rows), capacity(length)), centred)
    progress = build.full((rows, op.KEPT + most), 0, I32)
    for _ in range(ceil_div(capacity(length), op.panel) * (boxes.size != 0)):
        progress = build.make(op, [boxes, bounds, progress, limit, overlap], progress.shape, I32)
    counts, kept = build.narrow(progress, 1, op.COUNT, 1), build.narrow(progress, 1, op.KEPT, most)
    kept = build.reshape(kept, (kept.size,))
    if rows == 1:
        return _at(candidates, build.narrow(kept, 0, 0, control.measure(counts, most=most)))
    return _at(candidates, _at(kept, nonzero(elementwise("lt", build.arange(most), counts))))


def _candidates(scores: Tensor, least: Tensor | None) -> tuple[Tensor, Tensor]:
    """The positions of the scores above `least`, row by row and the best first; and where each row's begin."""
    rows, length = scores.shape
    starts = mul(build.arange(rows + 1), length)
    if least is None:
        order = argsort(scores, 1, length, descending=True)
        order = order if rows == 1 else add(order, build.reshape(build.narrow(starts, 0, 0, rows), (rows, 1)))
        return build.reshape(order, (scores.size,)), starts
    # Usually few pass, so they are picked out first, and sorted all together by one key for their row and score.
    passing = Compaction(elementwise("gt", scores, least))
    bits = elementwise("to_bits", _at(build.reshape(scores, (scores.size,)), passing.positions))
    descending = elementwise("select", elementwise("lt", bits, 0), elementwise("and", bits, 2**31 - 1), sub(0, bits))
    keys = add(mul(build.cast(build.div(passing.positions, length), I64), 2**32), build.cast(descending, I64))
    return _at(passing.positions, argsort(build.pack(keys), 0, keys.size)), _at(passing.ranks, starts)


def _panel(rows: int, length: int) -> int:
    """How many candidates of each row a round decides. A GPU keeps a bit for every pair of them."""
    affordable = math.isqrt(8 * max(_MATRIX_BYTES // rows, 4 * length))
    return round_up(min(length, affordable, _WIDEST_PANEL), 32)
