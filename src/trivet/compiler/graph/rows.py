"""A proof that each row of a batch is computed from its own inputs alone, and in the same way as the others.

Trying values can't show that, since one row may reach another only at a NaN, or past a threshold. So this follows the
rows through every op, and gives up at the first that might mix them or tell them apart.

A graph has one batch size, and constant folding hides where the model computed with it. The `fingerprint` shows it.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph import ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import Shape
from trivet.compiler.ir.semantics import Array


class _UnprovedError(Exception):
    pass


@dataclass(frozen=True)
class _Rows:
    """Where a tensor keeps its rows: place `i` along `axis` belongs to row `i // run % count`."""

    axis: int
    run: int
    count: int

    def first(self, array: Array) -> Array:
        """The first row's part of an array, unless that is broadcast along the axis."""
        size = array.shape[self.axis]
        return array if size == 1 else array.compress(np.arange(size) // self.run % self.count == 0, self.axis)

    def within(self, places: Array) -> Array:
        """These places along the axis, counted within their own row."""
        return np.asarray(places // (self.run * self.count) * self.run + places % self.run)


def why_unbatchable(graph: Graph, batched: Collection[str], count: int) -> str:
    """Why the `count` rows along the first axis of the `batched` inputs may not be independent; empty if they are."""
    try:
        _prove(graph, batched, count)
    except _UnprovedError as error:
        return str(error)
    return ""


def fingerprint(graph: Graph, batched: Collection[str], count: int) -> str:
    """A SHA-256 of all that is done to one row: each op, each element of a constant, and the outputs' shapes.

    Two batch sizes with the same recipe give a row the same results. It is empty if the rows are not independent.
    """
    try:
        row = _Row(graph, _prove(graph, batched, count))
    except _UnprovedError:
        return ""
    first = _Rows(0, 1, count) if count > 1 else None
    return _digest([(_shape(x.tensor, first), row.term(x.tensor, first)) for x in graph.outputs])


# ---- The proof ----


def _prove(graph: Graph, batched: Collection[str], count: int) -> dict[Tensor, _Rows]:
    """The rows of each tensor that has several."""
    first = _Rows(0, 1, count)
    known: dict[Tensor, _Rows] = {}
    if count < 2:
        return known
    for tensor in graph.tensors():
        if isinstance(tensor.op, ops.Input) and tensor.op.name in batched:
            known[tensor] = first
        elif any(operand in known for operand in tensor.inputs):
            try:
                known[tensor] = _follow(tensor, known)
            except _UnprovedError:
                origin = f"the {tensor.origin.kind} node {tensor.origin.node!r}" if tensor.origin else "a node"
                raise _UnprovedError(f"{origin} may mix the rows, or tell them apart") from None
    for output in graph.outputs:
        tensor = output.tensor
        if tensor.shape[:1] != (count,) or not (known[tensor] == first if tensor in known else _alike(tensor, first)):
            raise _UnprovedError(f"the output {output.name!r} does not have one row for each row of the inputs")
    return known


def _follow(tensor: Tensor, known: Mapping[Tensor, _Rows]) -> _Rows:
    """The rows of a tensor that has an operand with rows."""
    operand = tensor.inputs[0]
    match tensor.op:
        case ops.Pointwise() | ops.MatMul():
            return _agreed(_placed(tensor), tensor, known)
        case ops.Gather(axes):
            return _gathered(tensor, axes, known)
        case ops.Concat(axis) | ops.Scan(axis) | ops.SearchSorted(axis) | ops.Accumulate(axis):
            return _across((axis,), tensor, known)
        case ops.RowOp(axes):
            return _across(axes, tensor, known)
        case ops.Merge():
            return _across((1,), tensor, known)
        case ops.Checked():
            return known[operand]
        case ops.Reshape():
            return _reshaped(operand, tensor, known[operand])
        case ops.Transpose(axes):
            return _agreed([(operand, map(axes.index, range(tensor.rank)))], tensor, known)
        case ops.Pad(before, _) if before[known[operand].axis] == 0:
            return _across((), tensor, known)
        case ops.Im2col():
            return _agreed([(operand, [0, *[None] * (operand.rank - 2), tensor.rank - 1])], tensor, known)
        case ops.Slice() | ops.Repeat():
            return _picked(_sources(tensor, known[operand].axis), known[operand])
    raise _UnprovedError


def _agreed(
    operands: Iterable[tuple[Tensor, Iterable[int | None]]],
    result: Tensor,
    known: Mapping[Tensor, _Rows],
    found: Iterable[_Rows] = (),
) -> _Rows:
    """The rows that all operands give the result. Each comes with the result's axis for each of its own, or None."""
    placed = [(operand, list(axes)) for operand, axes in operands]
    found = list(found)
    for operand, axes in placed:
        if rows := known.get(operand):
            axis = axes[rows.axis]
            if axis is None or result.shape[axis] != operand.shape[rows.axis]:
                raise _UnprovedError
            found.append(_Rows(axis, rows.run, rows.count))
    rows, *others = set(found)
    if others:
        raise _UnprovedError
    for operand, axes in placed:
        shared = operand not in known and rows.axis in axes
        if shared and not _alike(operand, _Rows(axes.index(rows.axis), rows.run, rows.count)):
            raise _UnprovedError
    return rows


def _across(mixed: Collection[int], result: Tensor, known: Mapping[Tensor, _Rows]) -> _Rows:
    """For an op that combines elements along the `mixed` axes, and keeps the others."""
    axes = [None if axis in mixed else axis for axis in range(result.rank)]
    return _agreed(((operand, axes) for operand in result.inputs), result, known)


def _gathered(result: Tensor, axes: tuple[int | None, ...], known: Mapping[Tensor, _Rows]) -> _Rows:
    (data, _), *operands = _placed(result)
    if data not in known or axes[known[data].axis] is not None:
        return _agreed([(data, axes), *operands], result, known)
    rows = known[data]
    table, _ = operands.pop(axes[: rows.axis].count(None))
    if not isinstance(table.op, ops.Constant):
        raise _UnprovedError
    places = table.op.array.astype(np.int64).reshape((1,) * (result.rank - table.rank) + table.shape)
    rows = _picked(places % data.shape[rows.axis], rows)
    if rows.axis in axes:
        raise _UnprovedError
    return _agreed(operands, result, known, [rows])


def _reshaped(operand: Tensor, result: Tensor, rows: _Rows) -> _Rows:
    """The rows must still lie along one axis."""
    stride = rows.run * math.prod(operand.shape[rows.axis + 1 :])
    for axis, size in enumerate(result.shape):
        run, rest = divmod(stride, math.prod(result.shape[axis + 1 :]))
        if not rest and size % (run * rows.count) == 0:
            return _Rows(axis, run, rows.count)
    raise _UnprovedError


def _picked(places: Array, source: _Rows) -> _Rows:
    """For a result that reads these places along the source's axis: the same places in every row, each in its own."""
    owners = places // source.run % source.count
    for axis, size in enumerate(owners.shape):
        line = np.moveaxis(owners, axis, 0).reshape(size, -1)
        run = int(np.argmax(line[:, 0] != 0))
        rows = _Rows(axis, run, source.count)
        regular = run and (line == (np.arange(size) // run % source.count)[:, None]).all()
        if regular and _repeats(places - owners * source.run, rows):
            return rows
    raise _UnprovedError


def _alike(tensor: Tensor, rows: _Rows) -> bool:
    """Whether a tensor that comes from no row would give every row the same."""
    if isinstance(tensor.op, ops.Constant):
        return tensor.op.compact.shape[rows.axis] <= 1 or _repeats(tensor.op.compact, rows)
    return (tensor.inputs[0] if isinstance(tensor.op, ops.Repeat) else tensor).shape[rows.axis] == 1


def _repeats(array: Array, rows: _Rows) -> bool:
    line = np.moveaxis(array, rows.axis, 0)
    if len(line) % (rows.run * rows.count):
        return False
    first, *others = line.reshape(-1, rows.count, rows.run, *line.shape[1:]).swapaxes(0, 1)
    return all(other.tobytes() == first.tobytes() for other in others)


def _placed(result: Tensor) -> list[tuple[Tensor, Sequence[int | None]]]:
    """Each operand, with the result's axis that runs along each of its own, or None."""
    axes: list[Sequence[int | None]] = [range(result.rank - x.rank, result.rank) for x in result.inputs]
    match result.op:
        case ops.Gather():
            axes[0] = result.op.axes
        case ops.MatMul():
            *batch, m, n = range(result.rank)
            axes = [[*batch, m, None], [*batch, n, None]]
    return list(zip(result.inputs, axes, strict=True))


def _sources(view: Tensor, axis: int) -> Array:
    """The places that a Slice or a Repeat reads along one axis, in an array of its rank."""
    places = np.arange(view.shape[axis]).reshape([-1 if each == axis else 1 for each in range(view.rank)])
    if isinstance(view.op, ops.Slice):
        return view.op.starts[axis] + view.op.steps[axis] * places
    return places // (view.shape[axis] // view.inputs[0].shape[axis])


# ---- The recipe ----


class _Row:
    """Value numbering of the graph as its first row sees it.

    A tensor's term stands for that row's elements in row-major order. A view that keeps those has its operand's term,
    since a batch of one does without many such views.
    """

    def __init__(self, graph: Graph, known: Mapping[Tensor, _Rows]) -> None:
        self._known = known
        self._terms: dict[tuple[Tensor, _Rows | None], str] = {}
        for tensor in graph.tensors():  # Operands first, so that nothing recurses far.
            if tensor.inputs:
                self.term(tensor, known.get(tensor))

    def term(self, tensor: Tensor, rows: _Rows | None) -> str:
        if (tensor, rows) not in self._terms:
            self._terms[tensor, rows] = self._number(tensor, rows)
        return self._terms[tensor, rows]

    def _number(self, tensor: Tensor, rows: _Rows | None) -> str:
        operands, shape = self._operands(tensor, rows), _shape(tensor, rows)
        match tensor.op:
            case ops.Constant() as op:
                return _contents(rows.first(op.compact) if rows else op.compact, shape)
            case ops.Reshape():
                return self.term(*operands[0])
            case ops.Transpose(axes):
                term = self.term(*operands[0])
                order = [axis for axis, size in zip(axes, shape, strict=True) if size != 1]
                return term if order == sorted(order) else _digest(term, np.argsort(order).tolist(), _squeezed(shape))
            case ops.Slice() | ops.Repeat():
                return self._number_picks(tensor, rows, *operands[0])
            case ops.MatMul():  # If one matrix serves the whole batch, the batch axes may have been folded away.
                a, b = operands
                matrix = _shape(*b)[-2:]
                if isinstance(b[0].op, ops.Repeat):
                    (single,) = self._operands(*b)
                    b = single if _squeezed(_shape(*single)) == _squeezed(matrix) else b
                return _digest(tensor.op, matrix, self.term(*a), self.term(*b))
            case ops.Gather(axes):
                data, *tables = operands
                along = (axis for axis, each in enumerate(axes) if each is None)
                terms = [self.term(*data), *map(functools.partial(self._number_table, *data), along, tables)]
            case _:
                terms = [self.term(*operand) for operand in operands]
        return _digest(tensor.op, tensor.dtype, shape, [_shape(*operand) for operand in operands], terms)

    def _number_picks(self, view: Tensor, rows: _Rows | None, operand: Tensor, source: _Rows | None) -> str:
        picks = []
        for axis, size in enumerate(_shape(operand, source)):
            places = _sources(view, axis)
            if rows and rows.axis == axis:
                places = source.within(rows.first(places)) if source else rows.first(places)
            if size > 1 or places.size > 1:
                picks.append((size, places.ravel()))
        term = self.term(operand, source)
        if all(np.array_equal(places, np.arange(size)) for size, places in picks):
            return term
        return _digest(term, [(size, _contents(places, places.shape)) for size, places in picks])

    def _number_table(self, data: Tensor, source: _Rows | None, axis: int, table: tuple[Tensor, _Rows | None]) -> str:
        """Constant positions along the axis of the rows are counted within a row."""
        tensor, rows = table
        if not isinstance(tensor.op, ops.Constant):
            return self.term(*table)
        places = (rows.first(tensor.op.compact) if rows else tensor.op.compact).astype(np.int64) % data.shape[axis]
        return _contents(source.within(places) if source and source.axis == axis else places, _shape(*table))

    def _operands(self, tensor: Tensor, rows: _Rows | None) -> list[tuple[Tensor, _Rows | None]]:
        """Each with its rows. One that comes from no row may have been tiled to meet those of the result."""
        found = []
        for operand, axes in _placed(tensor):
            own = self._known.get(operand)
            if not own and rows and rows.axis in axes and operand.shape[axis := axes.index(rows.axis)] > 1:
                own = _Rows(axis, rows.run, rows.count)
            found.append((operand, own))
        return found


def _shape(tensor: Tensor, rows: _Rows | None) -> Shape:
    """Of one row's part."""
    return tuple(size // rows.count if rows and axis == rows.axis else size for axis, size in enumerate(tensor.shape))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _contents(array: Array, shape: Shape) -> str:
    """The term of an array that broadcasts to `shape`. It is the same whether or not the repeats are stored."""
    bits = array.view(f"u{array.itemsize}")
    for axis in range(bits.ndim):
        first, *others = np.split(bits, [1, 2], axis)
        if all((other == first).all() for other in others):
            bits = first
    stored = [size for size, whole in zip(bits.shape, shape, strict=True) if whole != 1]
    return _digest(array.dtype, _squeezed(shape), stored, hashlib.sha256(bits.ravel().data).hexdigest())


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()
