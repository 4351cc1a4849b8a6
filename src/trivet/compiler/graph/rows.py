"""A proof that each row of a batch is computed from its own inputs alone, and in the same way as the others.

Trying values can't show that, since one row may reach another only at a NaN, or past a threshold. So this follows the
rows through every op, and gives up at the first that might mix them or tell them apart.

A graph has one batch size, and constant folding hides any use that the model made of that size. So the caller also
compares the fingerprints of graphs for two sizes.
"""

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
    """An op might mix the rows, or treat them differently."""


@dataclass(frozen=True)
class _BatchAxis:
    """Where a tensor keeps its rows: position `i` along `axis` belongs to row `i // run % count`."""

    axis: int
    run: int
    count: int

    def first(self, array: Array) -> Array:
        """The first row's part of an array, unless that is broadcast along the axis."""
        size = array.shape[self.axis]
        return array if size == 1 else array.compress(np.arange(size) // self.run % self.count == 0, self.axis)

    def within(self, positions: Array) -> Array:
        """These positions along the axis, counted within their own row."""
        return np.asarray(positions // (self.run * self.count) * self.run + positions % self.run)


_Operand = tuple[Tensor, _BatchAxis | None]


def analyse(graph: Graph, batched: Collection[str], count: int) -> tuple[str, str]:
    """Why the `count` rows of the `batched` inputs may not be independent, and their fingerprint. One is empty.

    The fingerprint is a SHA-256 of all that is done to one row: each op, each element of a constant, and the outputs'
    shapes. Two batch sizes with the same fingerprint give a row the same results.
    """
    try:
        row = _ValueNumbering(graph, _prove(graph, batched, count))
    except _UnprovedError as error:
        return str(error), ""
    first = _BatchAxis(0, 1, count) if count > 1 else None
    return "", _digest([(_row_shape(x.tensor, first), row.term(x.tensor, first)) for x in graph.outputs])


# ---- The proof ----


def _prove(graph: Graph, batched: Collection[str], count: int) -> dict[Tensor, _BatchAxis]:
    """The batch axis of each tensor that depends on a batched input."""
    first = _BatchAxis(0, 1, count)
    known: dict[Tensor, _BatchAxis] = {}
    if count < 2:
        return known
    for tensor in graph.tensors():
        if isinstance(tensor.op, ops.Input) and tensor.op.name in batched:
            known[tensor] = first
        elif any(operand in known for operand in tensor.inputs):
            try:
                known[tensor] = _propagate(tensor, known)
            except _UnprovedError:
                origin = f"the {tensor.origin.kind} node {tensor.origin.node!r}" if tensor.origin else "a node"
                raise _UnprovedError(f"{origin} may mix the rows, or tell them apart") from None
    for output in graph.outputs:
        tensor = output.tensor
        has_rows = tensor.shape[:1] == (count,)
        if not (has_rows and (known[tensor] == first if tensor in known else _same_for_all_rows(tensor, first))):
            raise _UnprovedError(f"the output {output.name!r} does not have one row for each row of the inputs")
    return known


def _propagate(tensor: Tensor, known: Mapping[Tensor, _BatchAxis]) -> _BatchAxis:
    """The batch axis of a tensor that has an operand with one."""
    operand = tensor.inputs[0]
    match tensor.op:
        case ops.Pointwise() | ops.MatMul():
            return _unify(_operand_axes(tensor), tensor, known)
        case ops.Gather(axes):
            return _gathered(tensor, axes, known)
        case ops.Concat(axis) | ops.Scan(axis) | ops.SearchSorted(axis) | ops.Accumulate(axis):
            return _unify_except((axis,), tensor, known)
        case ops.RowOp(axes):
            return _unify_except(axes, tensor, known)
        case ops.Merge():
            return _unify_except((1,), tensor, known)
        case ops.Checked():
            return known[operand]
        case ops.Reshape():
            return _reshaped(operand, tensor, known[operand])
        case ops.Transpose(axes):
            return _unify([(operand, map(axes.index, range(tensor.rank)))], tensor, known)
        case ops.Pad(before, _) if before[known[operand].axis] == 0:
            return _unify_except((), tensor, known)
        case ops.Im2col():
            return _unify([(operand, [0, *[None] * (operand.rank - 2), tensor.rank - 1])], tensor, known)
        case ops.Slice() | ops.Repeat():
            return _selected(_source_positions(tensor, known[operand].axis), known[operand])
    raise _UnprovedError


def _unify(
    operands: Iterable[tuple[Tensor, Iterable[int | None]]],
    result: Tensor,
    known: Mapping[Tensor, _BatchAxis],
    found: Iterable[_BatchAxis] = (),
) -> _BatchAxis:
    """The one batch axis that all the operands give the result. They come as `_operand_axes` gives them."""
    mapped = [(operand, list(axes)) for operand, axes in operands]
    found = list(found)
    for operand, axes in mapped:
        if rows := known.get(operand):
            axis = axes[rows.axis]
            if axis is None or result.shape[axis] != operand.shape[rows.axis]:
                raise _UnprovedError
            found.append(_BatchAxis(axis, rows.run, rows.count))
    rows, *others = set(found)
    if others:
        raise _UnprovedError
    for operand, axes in mapped:
        shared = operand not in known and rows.axis in axes
        if shared and not _same_for_all_rows(operand, _BatchAxis(axes.index(rows.axis), rows.run, rows.count)):
            raise _UnprovedError
    return rows


def _unify_except(mixed: Collection[int], result: Tensor, known: Mapping[Tensor, _BatchAxis]) -> _BatchAxis:
    """For an op that combines elements along the `mixed` axes, and keeps the others."""
    axes = [None if axis in mixed else axis for axis in range(result.rank)]
    return _unify(((operand, axes) for operand in result.inputs), result, known)


def _gathered(result: Tensor, axes: tuple[int | None, ...], known: Mapping[Tensor, _BatchAxis]) -> _BatchAxis:
    (data, _), *operands = _operand_axes(result)
    if data not in known or axes[known[data].axis] is not None:
        return _unify([(data, axes), *operands], result, known)
    rows = known[data]
    table, _ = operands.pop(axes[: rows.axis].count(None))
    if not isinstance(table.op, ops.Constant):
        raise _UnprovedError
    positions = table.op.array.astype(np.int64).reshape((1,) * (result.rank - table.rank) + table.shape)
    rows = _selected(positions % data.shape[rows.axis], rows)
    if rows.axis in axes:
        raise _UnprovedError
    return _unify(operands, result, known, [rows])


def _reshaped(operand: Tensor, result: Tensor, rows: _BatchAxis) -> _BatchAxis:
    """The rows must still lie along one axis."""
    stride = rows.run * math.prod(operand.shape[rows.axis + 1 :])
    for axis, size in enumerate(result.shape):
        run, rest = divmod(stride, math.prod(result.shape[axis + 1 :]))
        if not rest and size % (run * rows.count) == 0:
            return _BatchAxis(axis, run, rows.count)
    raise _UnprovedError


def _selected(positions: Array, source: _BatchAxis) -> _BatchAxis:
    """For a result that reads these positions along the source's axis. Each row must read the same ones of its own."""
    owners = positions // source.run % source.count
    for axis, size in enumerate(owners.shape):
        line = np.moveaxis(owners, axis, 0).reshape(size, -1)
        run = int(np.argmax(line[:, 0] != 0))
        rows = _BatchAxis(axis, run, source.count)
        regular = run and (line == (np.arange(size) // run % source.count)[:, None]).all()
        if regular and _has_equal_rows(positions - owners * source.run, rows):
            return rows
    raise _UnprovedError


def _same_for_all_rows(tensor: Tensor, rows: _BatchAxis) -> bool:
    """Whether a tensor that depends on no batched input gives every row the same values."""
    if isinstance(tensor.op, ops.Constant):
        return tensor.op.compact.shape[rows.axis] <= 1 or _has_equal_rows(tensor.op.compact, rows)
    return (tensor.inputs[0] if isinstance(tensor.op, ops.Repeat) else tensor).shape[rows.axis] == 1


def _has_equal_rows(array: Array, rows: _BatchAxis) -> bool:
    line = np.moveaxis(array, rows.axis, 0)
    if len(line) % (rows.run * rows.count):
        return False
    first, *others = line.reshape(-1, rows.count, rows.run, *line.shape[1:]).swapaxes(0, 1)
    return all(other.tobytes() == first.tobytes() for other in others)


def _operand_axes(result: Tensor) -> list[tuple[Tensor, Sequence[int | None]]]:
    """Each operand, with the result's axis that runs along each of its own, or None."""
    axes: list[Sequence[int | None]] = [range(result.rank - x.rank, result.rank) for x in result.inputs]
    match result.op:
        case ops.Gather():
            axes[0] = result.op.axes
        case ops.MatMul():
            *batch, m, n = range(result.rank)
            axes = [[*batch, m, None], [*batch, n, None]]
    return list(zip(result.inputs, axes, strict=True))


def _source_positions(view: Tensor, axis: int) -> Array:
    """The positions that a Slice or a Repeat reads along one axis, in an array of its rank."""
    positions = np.arange(view.shape[axis]).reshape([-1 if each == axis else 1 for each in range(view.rank)])
    if isinstance(view.op, ops.Slice):
        return view.op.starts[axis] + view.op.steps[axis] * positions
    return positions // (view.shape[axis] // view.inputs[0].shape[axis])


# ---- The fingerprint ----


class _ValueNumbering:
    """Value numbering of the graph as its first row sees it.

    A tensor's term stands for that row's elements in row-major order. A view that keeps those has its operand's term,
    since a batch of one does without many such views.
    """

    def __init__(self, graph: Graph, known: Mapping[Tensor, _BatchAxis]) -> None:
        self._known = known
        self._terms: dict[_Operand, str] = {}
        for tensor in graph.tensors():  # Operands first, so that nothing recurses far.
            if tensor.inputs:
                self.term(tensor, known.get(tensor))

    def term(self, tensor: Tensor, rows: _BatchAxis | None) -> str:
        if (tensor, rows) not in self._terms:
            self._terms[tensor, rows] = self._number(tensor, rows)
        return self._terms[tensor, rows]

    def _number(self, tensor: Tensor, rows: _BatchAxis | None) -> str:
        operands, shape = self._operands(tensor, rows), _row_shape(tensor, rows)
        match tensor.op:
            case ops.Constant() as op:
                return _array_term(rows.first(op.compact) if rows else op.compact, shape)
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
                matrix = _row_shape(*b)[-2:]
                if isinstance(b[0].op, ops.Repeat):
                    (single,) = self._operands(*b)
                    b = single if _squeezed(_row_shape(*single)) == _squeezed(matrix) else b
                return _digest(tensor.op, matrix, self.term(*a), self.term(*b))
            case ops.Gather(axes):
                data, *tables = operands
                along = (axis for axis, each in enumerate(axes) if each is None)
                terms = [self.term(*data), *map(functools.partial(self._number_table, *data), along, tables)]
            case _:
                terms = [self.term(*operand) for operand in operands]
        return _digest(tensor.op, tensor.dtype, shape, [_row_shape(*operand) for operand in operands], terms)

    def _number_picks(self, view: Tensor, rows: _BatchAxis | None, operand: Tensor, source: _BatchAxis | None) -> str:
        picks = []
        for axis, size in enumerate(_row_shape(operand, source)):
            positions = _source_positions(view, axis)
            if rows and rows.axis == axis:
                positions = source.within(rows.first(positions)) if source else rows.first(positions)
            if size > 1 or positions.size > 1:
                picks.append((size, positions.ravel()))
        term = self.term(operand, source)
        if all(np.array_equal(positions, np.arange(size)) for size, positions in picks):
            return term
        return _digest(term, [(size, _array_term(positions, positions.shape)) for size, positions in picks])

    def _number_table(self, data: Tensor, source: _BatchAxis | None, axis: int, table: _Operand) -> str:
        """Constant positions along the axis of the rows are counted within a row."""
        tensor, rows = table
        if not isinstance(tensor.op, ops.Constant):
            return self.term(*table)
        positions = (rows.first(tensor.op.compact) if rows else tensor.op.compact).astype(np.int64) % data.shape[axis]
        in_row = source.within(positions) if source and source.axis == axis else positions
        return _array_term(in_row, _row_shape(*table))

    def _operands(self, tensor: Tensor, rows: _BatchAxis | None) -> list[_Operand]:
        """The operands with their batch axes. One that no input reaches has one too, if it was tiled to the batch."""
        found = []
        for operand, axes in _operand_axes(tensor):
            own = self._known.get(operand)
            if not own and rows and rows.axis in axes and operand.shape[axis := axes.index(rows.axis)] > 1:
                own = _BatchAxis(axis, rows.run, rows.count)
            found.append((operand, own))
        return found


def _row_shape(tensor: Tensor, rows: _BatchAxis | None) -> Shape:
    """The shape of one row's part of a tensor."""
    return tuple(size // rows.count if rows and axis == rows.axis else size for axis, size in enumerate(tensor.shape))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _array_term(array: Array, shape: Shape) -> str:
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
