"""Split long rows into pieces, so that they spread over workgroups and are read in the order of memory.

Rows may be *interleaved* in memory, as the channels of a channels-last image are, or its groups in a GroupNorm. A piece
is then some adjacent pixels of one channel, so that a workgroup reads whole pixels.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.assumptions import typical
from trivet.compiler.graph.layout import Layouts
from trivet.compiler.graph.tensor import Graph, Op, Tensor
from trivet.compiler.ir import (
    Expr,
    Shape,
    as_expr,
    as_size,
    capacity,
    ceil_div,
    coordinates,
    minimum,
    product,
    select,
)
from trivet.compiler.ir.affine import exact_quotient

_LONG_ROW = 1 << 16
_FEW_ROWS = 128
_LONG_NORM = 3 << 12  # From this length on, three launches in memory's order take less than one across it.
_VECTOR = 8
_PIECE = 1 << 12
_PIXELS = 128, 256, 512  # In an interleaved piece: the fewest that make no more than `_PIECE // 2` pieces.


def split_long_rows(graph: Graph) -> Graph:
    layouts = Layouts()

    def rule(tensor: Tensor) -> Tensor | None:
        if isinstance(tensor.op, ops.Reshape):  # It may undo one that `_unflattened` made.
            return build.reshape(tensor.inputs[0], tensor.shape) if tensor.inputs[0].op == tensor.op else None
        if not isinstance(tensor.op, ops.Reduce | ops.Softmax | ops.Normalize | ops.Scan):
            return None
        unflattened = _unflattened(tensor, layouts)
        result = _split(unflattened, layouts) or unflattened
        return build.reshape(build.cast(result, tensor.dtype), tensor.shape)

    return graph.rewrite(rule)


def _unflattened(tensor: Tensor, layouts: Layouts) -> Tensor:
    """The same op on the axes that its rows were flattened from, if those are not in memory's order.

    PyTorch exports GroupNorm so, with the channels and the pixels of a group as one axis.
    """
    (x,), op = tensor.inputs, tensor.op
    if not (isinstance(op, ops.RowOp) and isinstance(x.op, ops.Reshape) and op.axes[0] + len(op.axes) == x.rank):
        return tensor
    kept, (source,) = x.shape[: op.axes[0]], x.inputs
    if list(digits := layouts[source].digits) == sorted(digits, reverse=True):
        return tensor
    for axis in range(source.rank):
        if (size := exact_quotient(as_expr(product(source.shape[: axis + 1])), as_expr(product(kept)))) is not None:
            row: Shape = as_size(size), *source.shape[axis + 1 :]
            x, op = build.reshape(source, (*kept, *row)), replace(op, axes=tuple(range(len(kept), len(kept + row))))
            return replace(tensor, op=op, inputs=(x,), shape=kept + ((1,) * len(row) if op.statistics else row))
    return tensor


class _Pieces:
    """A tensor's rows as [*outer, count, piece, *inner, run].

    The `inner` axes are those whose rows are interleaved, in runs of `run` elements. If there are none, that is 1.
    """

    def __init__(self, x: Tensor, axes: Sequence[int], order: Sequence[int]) -> None:
        self._shape, self._axes = x.shape, axes
        order = [axis for axis in order if x.shape[axis] != 1]
        fast = list(itertools.takewhile(axes.__contains__, reversed(order)))[::-1]
        slow = [axis for axis in order if axis in axes and axis not in fast]
        inner = [axis for axis in order[order.index(slow[-1]) :] if axis not in axes] if slow else []
        slow, fast = (slow, fast) if inner else (fast, [])
        outer = [axis for axis in range(x.rank) if axis not in (*slow, *inner, *fast)]
        self._order, self._outer, self._inner = [*outer, *slow, *inner, *fast], outer, inner
        self.axis = len(outer)
        self.span, self.run = (product(x.shape[axis] for axis in part) for part in (slow, fast))
        self.length = self.span * self.run
        self.interleaved = bool(inner)
        sizes = _PIXELS if inner else (_PIECE,)
        self.piece = next((size for size in sizes if typical(self.span) <= size * _PIECE // 2), sizes[-1])
        self.count = ceil_div(self.span, self.piece)

    def are_needed(self, op: Op) -> bool:
        """A workgroup must take as many interleaved rows as fill a vector, so those count as one."""
        outer, inner = (typical(product(self._sizes(part))) for part in (self._outer, self._inner))
        together = min(ceil_div(_VECTOR, max(typical(self.run), 1)), inner)
        length = typical(self.length) * together
        if self.interleaved and isinstance(op, ops.Normalize):
            return length >= _LONG_NORM and typical(self.span) > self.piece
        return length >= _LONG_ROW and outer * inner <= _FEW_ROWS * together and typical(self.span) > self.piece

    def _sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(self._shape[axis] for axis in axes)

    def cut(self, x: Tensor, fill: float) -> Tensor:
        before, after = self._sizes(self._outer), (*self._sizes(self._inner), self.run)
        rows = build.reshape(build.transpose(x, self._order), (*before, self.span, *after))
        rows = build.pad_axis(rows, self.axis, 0, self.count * self.piece - self.span, fill)
        return build.reshape(rows, (*before, self.count, self.piece, *after))

    def restore(self, x: Tensor, *, whole: bool = False) -> Tensor:
        """From the pieces' axes back to the tensor's, for one element of each row or for `whole` rows."""
        sizes = [self._shape[axis] if whole or axis not in self._axes else 1 for axis in self._order]
        return build.transpose(build.reshape(x, sizes), [self._order.index(axis) for axis in range(len(sizes))])

    def reduce(self, x: Tensor, kind: ops.Combiner) -> Tensor:
        partial = build.reduce(self.cut(x, ops.neutral(kind, x.dtype)), kind, [self.axis + 1])
        return self.restore(build.reduce(partial, kind, [self.axis, -1]))

    def moments(self, x: Tensor) -> Tensor:
        """The mean and the variance along `axis`. They are merged from the pieces' own, so `x` is read once."""
        pieces, axis, dtype = self.cut(x, 0), self.axis, x.dtype.arithmetic
        shape = self.count, self.piece, *[1] * (pieces.rank - axis - 2)
        number, column, *_ = coordinates(shape)
        size = minimum(self.span - number * self.piece, self.piece).to(dtype)
        in_piece = select(number * self.piece + column < self.span, 1 / size, 0)
        in_row = size / as_expr(self.length, dtype)
        partial = build.moments(pieces, build.scalar(0, dtype), _generated(in_piece, shape), [axis + 1])
        means, variances = (build.narrow(partial, axis + 1, i, 1) for i in range(2))
        return build.moments(means, variances, _generated(in_row, (self.count, 1, *shape[2:])), [axis, -1])

    def scan(self, x: Tensor, op: ops.Scan) -> Tensor:
        parts, axis = self.cut(x, ops.neutral(op.kind, x.dtype)), self.axis
        earlier = build.scan(build.reduce(parts, op.kind, [axis + 1]), op.kind, axis, True, op.reverse)
        join = build.add if op.kind == "sum" else build.mul
        whole = join(earlier, build.scan(parts, op.kind, axis + 1, op.exclusive, op.reverse))
        rows = build.reshape(whole, (*whole.shape[:axis], self.count * self.piece, *whole.shape[axis + 2 :]))
        return self.restore(build.narrow(rows, axis, 0, self.span), whole=True)


def _generated(value: Expr, shape: Shape) -> Tensor:
    return build.make(ops.Generated(value), [], shape, value.dtype)


def _split(tensor: Tensor, layouts: Layouts) -> Tensor | None:
    (x,), op = tensor.inputs, tensor.op
    assert isinstance(op, ops.RowOp | ops.Scan)
    rows = _Pieces(x, op.axes if isinstance(op, ops.RowOp) else (op.axis,), layouts[x].order)
    if not rows.are_needed(op):
        return None

    def mean(value: Tensor) -> Tensor:
        return build.div(rows.reduce(value, "sum"), rows.length)

    def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
        return build.div(1, build.elementwise("sqrt", build.add(variance, epsilon)))

    wide = build.widen(x)
    match op:
        case ops.Reduce(kind=kind):
            return mean(wide) if kind == "mean" else rows.reduce(wide, kind)
        case ops.Softmax(log=log):
            shifted = build.sub(wide, rows.reduce(x, "max"))
            weight = build.elementwise("exp", shifted)
            total = rows.reduce(weight, "sum")
            return build.sub(shifted, build.elementwise("log", total)) if log else build.div(weight, total)
        case ops.Normalize(epsilon=epsilon, centre=False):
            operands = [x, build.scalar(0, wide.dtype), inverse_deviation(mean(build.mul(wide, wide)), epsilon)]
            return build.make(ops.Standardize(capacity(rows.length)), operands, x.shape)
        case ops.Normalize(epsilon=epsilon):
            moments = rows.moments(x)
            is_mean = _generated(coordinates([2])[0].equals(0), (2, *[1] * (moments.rank - rows.axis - 1)))
            both = build.elementwise("select", is_mean, moments, inverse_deviation(moments, epsilon))
            operands = [x, *(rows.restore(build.narrow(both, rows.axis, i, 1)) for i in range(2))]
            return build.make(ops.Standardize(capacity(rows.length)), operands, x.shape)
    assert isinstance(op, ops.Scan)
    return rows.scan(wide, op)
