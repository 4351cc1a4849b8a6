"""Lowers a fused group to a template's problem, whose operands are the group's load and store functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trivet.compiler.graph import ops
from trivet.compiler.graph.group import Group
from trivet.compiler.graph.score import PRODUCT
from trivet.compiler.graph.storage import Placement, Storage, StorageBlock
from trivet.compiler.graph.tensor import Origin, Tensor
from trivet.compiler.ir import (
    I32,
    TRUE,
    ZERO,
    DType,
    Expr,
    Index,
    Size,
    Var,
    as_expr,
    capacity,
    is_static,
    product,
    static,
    stride,
    substitute,
)
from trivet.compiler.ir.affine import alignment
from trivet.compiler.ir.indexing import coordinates, unflatten
from trivet.compiler.kernels.assertions import Subject
from trivet.compiler.kernels.attention import AttentionProblem
from trivet.compiler.kernels.composition import Composition
from trivet.compiler.kernels.contract import ContractProblem
from trivet.compiler.kernels.contract.fusions import GemvFusions
from trivet.compiler.kernels.contract.packed import PackedOperand
from trivet.compiler.kernels.cpu.map import CpuMapProblem
from trivet.compiler.kernels.cpu.merge import CpuMergeProblem
from trivet.compiler.kernels.cpu.stencil import CpuStencilProblem
from trivet.compiler.kernels.map import MapProblem
from trivet.compiler.kernels.ordering import AccumulateProblem, InvertProblem, MergeProblem, SearchSortedProblem
from trivet.compiler.kernels.problem import LoadFunction, Problem
from trivet.compiler.kernels.reduce import ReduceProblem
from trivet.compiler.kernels.roi_align import RoiAlignProblem
from trivet.compiler.kernels.scan import ScanProblem
from trivet.compiler.kernels.stencil import StencilProblem, suits_stencil
from trivet.compiler.kernels.suppress import SuppressProblem
from trivet.compiler.kernels.vectors import largest_load
from trivet.compiler.kernels.windows import ConvAxis, ConvWindows
from trivet.targets import Target


@dataclass(frozen=True)
class Task:
    """One launch of a model: a problem, and the memory behind each of its parameters."""

    problem: Problem[Any]
    blocks: tuple[StorageBlock, ...]
    origins: tuple[Origin, ...]
    traffic_bytes: Size  # About what it reads and writes.
    asserted: tuple[Subject, ...]  # One for each fault word.
    why_fp32: str  # Of the largest tensor that it loads or stores, if a precision left that in fp32.
    cases: tuple[tuple[Expr, Problem[Any]], ...] = ()  # Conditions on its extents, with the problem to launch for each.

    @property
    def alternatives(self) -> tuple[tuple[Expr, Problem[Any]], ...]:
        return self.cases or ((TRUE, self.problem),)


def lower(group: Group, storage: Storage, target: Target) -> Task:
    return _GroupLowering(group, storage, target).task()


def _index_of(rank: int, *parts: tuple[Sequence[int], Sequence[Expr]]) -> Index:
    """An index with the given coordinates on the given axes, and zero on the others."""
    known = {axis: coordinate for axes, index in parts for axis, coordinate in zip(axes, index, strict=True)}
    return tuple(known.get(axis, ZERO) for axis in range(rank))


def _unflatten_axes(position: Expr, tensor: Tensor, axes: Sequence[int]) -> Index:
    return unflatten(position, [tensor.shape[axis] for axis in axes])


def _with_coordinate(index: Index, axis: int, coordinate: Expr) -> Index:
    return *index[:axis], coordinate, *index[axis + 1 :]


class _GroupLowering(Composition):
    def __init__(self, group: Group, storage: Storage, target: Target) -> None:
        super().__init__(group, storage)
        self._target = target

    def task(self) -> Task:
        problem = self._problem()
        blocks = tuple(block for block, _ in self._buffers)
        asserted = tuple(self._assertions.subjects)
        return Task(problem, blocks, self._origins(), self._traffic(), asserted, self._why_fp32())

    def _problem(self) -> Problem[Any]:
        match self._anchor.op:
            case ops.MatMul():
                return self._contract()
            case ops.Attention() as op:
                return self._attention(op)
            case ops.Reduce(axes, kind, windows=True) if kind != "mean" and self._suits_stencil(axes):
                return self._stencil(axes, kind)
            case ops.RowOp() as op:
                return self._reduce(op)
            case ops.Scan() as op:
                return self._scan(op)
            case ops.Merge() as op:
                return self._merge(op)
            case ops.SearchSorted(axis):
                return self._searchsorted(axis)
            case ops.Invert():
                return self._invert()
            case ops.Accumulate() as op:
                return self._accumulate(op)
            case ops.Suppress() as op:
                return self._suppress(op)
            case ops.RoiAlign() as op:
                return self._roi_align(op)
        return self._map()

    # The templates. Making a load or store function adds buffers, so each template makes those before `_parameters()`.

    def _map(self) -> MapProblem:
        """A map follows the layout that it writes."""
        anchor, (written, place) = self._anchor, self._storage.writes[self._group][0]
        destination, _ = self._destination(written, self._group.members[written])
        address, axes = place.address(destination), coordinates(anchor.shape)
        order = sorted(range(anchor.rank), key=lambda axis: -abs(stride(address, axes[axis]) or 0))
        order = [axis for axis in order if anchor.shape[axis] != 1]
        (position,) = parameters = coordinates([anchor.size])
        index = self._map_index(position, order, place)
        load = LoadFunction(parameters, self._compute(anchor, index))
        parts = self._epilogue(parameters, index), self._parameters(), load
        if self._target.is_cpu:
            return CpuMapProblem(*parts, tuple(anchor.shape[axis] for axis in order))
        return MapProblem(*parts)

    def _map_index(self, position: Expr, order: Sequence[int], place: Placement) -> Index:
        """If a map reads along another axis than it writes, a GPU tiles those two axes."""
        anchor, axes = self._anchor, coordinates(self._anchor.shape)
        source = largest_load(self._compute(anchor, axes))
        read = next((axis for axis in order if source is not None and stride(source.index, axes[axis]) == 1), None)
        if self._target.is_cpu or source is None or read is None or read == order[-1]:
            return _index_of(anchor.rank, (order, _unflatten_axes(position, anchor, order)))
        # Vectors run along the contiguous axis of the smaller element type, and adjacent threads along the other.
        along, across = (read, order[-1]) if source.dtype.itemsize < place.block.dtype.itemsize else (order[-1], read)
        others = [axis for axis in order if axis not in (along, across)]
        block = math.gcd(alignment(as_expr(anchor.shape[along])), 16)
        sizes = *(anchor.shape[axis] for axis in others), anchor.shape[along] // block, anchor.shape[across], block
        *outer, high, middle, low = unflatten(position, sizes)
        return _index_of(anchor.rank, (others, outer), ((along, across), (high * block + low, middle)))

    def _suits_stencil(self, axes: Sequence[int]) -> bool:
        (x,) = self._anchor.inputs
        *rows, taps = (x.shape[axis] for axis in axes)
        vectorises = not self._target.is_cpu or capacity(x.shape[-1]) >= 4  # If not, a CPU does better across windows.
        return suits_stencil(product(rows), taps, self._anchor.capacity) and vectorises and x.shape[axes[0] - 1] != 1

    def _stencil(self, axes: Sequence[int], combiner: ops.Combiner) -> StencilProblem:
        (x,) = self._anchor.inputs
        (*lines, width), (*rows, taps) = x.shape[: axes[0]], x.shape[axes[0] : -1]
        parameters = coordinates([product(lines), width, x.shape[-1], product(rows), taps])
        line, place, channel, row, tap = parameters
        index = *unflatten(line, lines), place, *unflatten(row, rows), tap, channel
        load = LoadFunction(parameters, self._read(x, index))
        store = self._epilogue(parameters[:3], ops.broadcast_index(index, self._anchor.shape))
        kind = CpuStencilProblem if self._target.is_cpu else StencilProblem
        return kind(store, self._parameters(), combiner, load)

    def _reduce(self, op: ops.RowOp) -> ReduceProblem:
        operands = self._anchor.inputs
        parameters, index = self._row_index(operands[0], op.axes)
        loads = tuple(LoadFunction(parameters, self._read(x, ops.broadcast_index(index, x.shape))) for x in operands)
        if op.statistics:
            index = _with_coordinate(index, op.axes[0], parameters[1])
        store = self._epilogue(parameters, ops.broadcast_index(index, self._anchor.shape))
        return ReduceProblem(store, self._parameters(), op, loads)

    def _scan(self, op: ops.Scan) -> ScanProblem:
        (x,) = self._anchor.inputs
        parameters, index = self._row_index(x, [op.axis])
        if op.reverse:
            index = _with_coordinate(index, op.axis, x.shape[op.axis] - 1 - index[op.axis])
        load = LoadFunction(parameters, self._read(x, index))
        return ScanProblem(self._epilogue(parameters, index), self._parameters(), op.kind, op.exclusive, load)

    def _merge(self, op: ops.Merge) -> MergeProblem:
        keys, *labels = self._anchor.inputs
        index = coordinates((*keys.shape, 1)[:3])
        key = LoadFunction(index, self._read(keys, index[: keys.rank]))
        label = self._load(labels[0]) if labels else LoadFunction(index[:2], index[1].to(I32))
        kind = CpuMergeProblem if self._target.is_cpu and keys.rank == 2 else MergeProblem
        return kind(self._store(), self._parameters(), op, key, label)

    def _searchsorted(self, axis: int) -> SearchSortedProblem:
        (keys,) = self._anchor.inputs
        position, index = self._element_index()
        key, limit = self._line(keys, axis), LoadFunction(position, index[axis].to(keys.dtype))
        return SearchSortedProblem(self._epilogue(position, index), self._parameters(), key, limit)

    def _invert(self) -> InvertProblem:
        destination = self._load(*self._anchor.inputs)
        return InvertProblem(self._store(), self._parameters(), destination)

    def _accumulate(self, op: ops.Accumulate) -> AccumulateProblem:
        firsts, terms, *bounds = self._anchor.inputs
        position, index = self._element_index()
        first, start, end = (
            LoadFunction(position, self._read(x, ops.broadcast_index(index, x.shape))) for x in (firsts, *bounds)
        )
        term = self._line(terms, op.axis)
        store = self._epilogue(position, index)
        return AccumulateProblem(store, self._parameters(), op.kind, first, start, end, term)

    def _suppress(self, op: ops.Suppress) -> SuppressProblem:
        boxes, bounds, progress, limit, threshold = map(self._load, self._anchor.inputs)
        return SuppressProblem(self._store(), self._parameters(), op, boxes, bounds, progress, limit(), threshold())

    def _roi_align(self, op: ops.RoiAlign) -> RoiAlignProblem:
        images, boxes, image_of_box = map(self._load, self._anchor.inputs)
        return RoiAlignProblem(self._store(), self._parameters(), op, images, boxes, image_of_box)

    def _contract(self) -> ContractProblem:
        a, b = ops.multiplied(self._anchor)
        dtype, rhs_dtype = _byte_types(self._anchor, self._target) or (_operand_type(self._anchor), None)
        lhs, rhs = _widened(self._matrices(a), dtype), _widened(self._matrices(b), rhs_dtype or dtype)
        store = self._epilogue(*self._matrix_index(self._anchor.shape))
        packed, fusions = self._packed(b), self._gemv_fusions()
        parts = store, self._parameters(), dtype, lhs, rhs, self._windows(a, dtype)
        return ContractProblem(*parts, rhs_dtype=rhs_dtype, packed=packed, fusions=fusions)

    def _packed(self, x: Tensor) -> PackedOperand | None:
        return PackedOperand.of(x.op, *map(self._matrices, x.inputs)) if isinstance(x.op, ops.Unpack) else None

    def _gemv_fusions(self) -> GemvFusions:
        if not isinstance(op := self._anchor.op, ops.MatVec):
            return GemvFusions()
        _, weights, *parameters = self._anchor.inputs
        halves = weights.inputs if isinstance(weights.op, ops.InlineConcat) else ()
        affine = None
        if op.norm:
            (k,), x = coordinates(weights.shape[1:]), Var("normalised", dtype=DType.F32)
            scale, shift = (self._read(y, ops.broadcast_index((k,) * y.rank, y.shape)) for y in parameters)
            affine = LoadFunction((k, x), x * scale + shift)
        matrices = tuple(self._packed(x) or self._matrices(x) for x in halves)
        return GemvFusions(op.norm, affine, self._group.distance, matrices)

    def _windows(self, matrix: Tensor, dtype: DType) -> ConvWindows | None:
        windows = ops.windows_under(matrix)
        if windows is None or not isinstance(op := windows.op, ops.Im2col):
            return None
        (image,), rank = windows.inputs, len(op.strides)
        positions, taps = windows.shape[1 : 1 + rank], windows.shape[1 + rank : -1]
        if not is_static(*taps, image.shape[-1], groups := product(matrix.shape[:-2])):
            return None
        axes = map(ConvAxis, positions, map(static, taps), op.strides, op.dilations, op.before)
        return ConvWindows(_widened(self._load(image), dtype), tuple(axes), op.margins, static(groups))

    def _attention(self, op: ops.Attention) -> AttentionProblem:
        q, k, v, *others = self._anchor.inputs
        load_q, load_k, load_v = map(self._matrices, (q, k, v))
        parameters, index = self._matrix_index((*q.shape[:-1], k.shape[-2]))
        bindings = op.score.bindings(index, others, self._read)
        score = LoadFunction((*parameters, PRODUCT), substitute(op.score.value, bindings))
        band = op.band.bound(bindings)
        store = self._epilogue(*self._matrix_index(self._anchor.shape))
        dtype = _operand_type(self._anchor)
        parts = dtype, load_q, load_k, load_v, score, band, op.zero_nans
        return AttentionProblem(store, self._parameters(), *parts, weight=op.score.weight)

    def _row_index(self, x: Tensor, axes: Sequence[int]) -> tuple[tuple[Var, ...], Index]:
        """Variables for the row and column of `x`, whose rows run along `axes`, and the index that they make."""
        order = self._storage.layouts[x].order
        kept, along = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
        row, column = parameters = coordinates([product(x.shape[axis] for axis in part) for part in (kept, along)])
        index = _index_of(x.rank, (kept, _unflatten_axes(row, x, kept)), (along, _unflatten_axes(column, x, along)))
        return parameters, index

    def _element_index(self) -> tuple[tuple[Var, ...], Index]:
        """A variable for the anchor's row-major position, and the index that it makes."""
        (position,) = parameters = coordinates([self._anchor.size])
        return parameters, unflatten(position, self._anchor.shape)

    def _line(self, x: Tensor, axis: int) -> LoadFunction:
        """For a position of the anchor, the elements of `x` that differ from it only along an axis."""
        position, step = parameters = coordinates([self._anchor.size, x.shape[axis]])
        index = _with_coordinate(unflatten(position, self._anchor.shape), axis, step)
        return LoadFunction(parameters, self._read(x, index))

    @staticmethod
    def _matrix_index(shape: Sequence[Size]) -> tuple[tuple[Var, ...], Index]:
        """Variables for the matrix, row and column of a batch of matrices, and the index that they make."""
        matrix, row, column = parameters = coordinates([product(shape[:-2]), *shape[-2:]])
        return parameters, (*unflatten(matrix, shape[:-2]), row, column)

    def _matrices(self, tensor: Tensor) -> LoadFunction:
        parameters, index = self._matrix_index(tensor.shape)
        return LoadFunction(parameters, self._read(tensor, index))


def _widened(load: LoadFunction, dtype: DType) -> LoadFunction:
    return LoadFunction(load.parameters, load.value.to(dtype.arithmetic))


def _byte_types(product: Tensor, target: Target) -> tuple[DType, DType] | None:
    """What 8-bit operands are multiplied as: their own types if a unit takes those, or else one that holds both."""
    lhs, rhs = (x.dtype if x.dtype.is_float else x.dtype.arithmetic for x in ops.multiplied(product))
    if max(lhs.itemsize, rhs.itemsize) > 1:
        return None
    if target.unit_for_pair(lhs.value, rhs.value):
        return lhs, rhs
    wide = DType.F16 if lhs.is_float and target.unit_for_pair("float16", "float16") else product.dtype.arithmetic
    return wide, wide


def _operand_type(product: Tensor) -> DType:
    if isinstance(product.op, ops.MatVec) and product.op.norm:  # The rows are rounded only once they are normalised.
        return product.inputs[1].dtype
    first, *others = (x.dtype for x in ops.multiplied(product))
    dtype = first if all(other is first for other in others) else first.arithmetic
    return DType.TF32 if product.tf32 and dtype is DType.F32 else dtype
