"""The constructors of tensors. They check shapes and types, fold constants, and skip ops that would change nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import UnionType
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from trivet.compiler.graph import ops
from trivet.compiler.graph.fold import fold
from trivet.compiler.graph.functions import RESULT_TYPES
from trivet.compiler.graph.tensor import Op, Tensor
from trivet.compiler.ir import BOOL, I64, DType, Shape
from trivet.compiler.ir.semantics import Array

_MOST_INSPECTED = 1 << 16  # `unrepeated` looks for repeats only in constants up to this size.


class ShapeError(ValueError):
    """The operands of an op do not fit it."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def constant(value: ArrayLike, dtype: DType | None = None) -> Tensor:
    array = np.asarray(value, dtype and dtype.numpy)
    return Tensor(ops.Constant(array), (), array.shape, DType(array.dtype.name))


def full(shape: Sequence[int], value: float, dtype: DType) -> Tensor:
    return constant(np.broadcast_to(np.array(value, dtype.numpy), shape))


def value_of(x: Tensor) -> Array | None:
    return x.op.array if isinstance(x.op, ops.Constant) else None


def scalar_of(x: Tensor) -> float | None:
    """The one value that fills `x`, if it is such a constant."""
    return x.op.compact.item() if isinstance(x.op, ops.Constant) and x.op.compact.size == 1 else None


def make(op: Op, inputs: Sequence[Tensor], shape: Sequence[int], dtype: DType | None = None) -> Tensor:
    tensor = Tensor(op, tuple(inputs), tuple(map(int, shape)), dtype or inputs[0].dtype)
    require(all(size >= 0 for size in tensor.shape), f"the result would have the shape {list(tensor.shape)}")
    if tensor.size == 0:
        return full(tensor.shape, 0, tensor.dtype)
    value = fold(tensor)
    return tensor if value is None else constant(value)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def require_one_type(operands: Sequence[Tensor]) -> None:
    types = [x.dtype.value for x in operands]
    require(len({x.dtype.arithmetic for x in operands}) == 1, f"its operands have the types {', '.join(types)}")


# ---- Pointwise ----


def elementwise(function: str, *operands: Tensor | float) -> Tensor:
    """Python numbers take the type of the tensors beside them."""
    values = operands[1:] if function == "select" else operands
    dtype = next(x.dtype for x in values if isinstance(x, Tensor))
    inputs = [x if isinstance(x, Tensor) else constant(x, dtype.arithmetic) for x in operands]
    if function == "select":
        require(inputs[0].dtype is BOOL, f"its condition has the type {inputs[0].dtype.value}")
    if function != "pow":
        require_one_type(inputs[-len(values) :])
    shape = broadcast_shapes(*(x.shape for x in inputs))
    if function == "select" and isinstance(known := inputs[0].op, ops.Constant):
        always, never = known.compact.all(), not known.compact.any()
        if always or never:  # As in a guard against masked rows, when there are none.
            return broadcast(cast(inputs[1 if always else 2], dtype), shape)
    return make(ops.Elementwise(function), inputs, shape, RESULT_TYPES.get(function, dtype))


add = functools.partial(elementwise, "add")
sub = functools.partial(elementwise, "sub")
mul = functools.partial(elementwise, "mul")
div = functools.partial(elementwise, "div")


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else make(ops.Cast(dtype), [x], x.shape, dtype)


def widen(x: Tensor) -> Tensor:
    """`x` in fp32 if it is a half, so that arithmetic on constants loses nothing when it folds."""
    return cast(x, x.dtype.arithmetic)


def pack(x: Tensor) -> Tensor:
    """`x`, stored in row-major order. Its readers then load it, where they might have computed it again."""
    return make(ops.Pack(), [x], x.shape)


# ---- Views ----


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    require(math.prod(shape) == x.size, f"the shape {list(x.shape)} can't become {list(shape)}")
    if isinstance(x.op, ops.Reshape):
        (x,) = x.inputs
    return x if x.shape == tuple(shape) else make(ops.Reshape(), [x], shape)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    require(sorted(axes) == list(range(x.rank)), f"{list(axes)} is not a permutation of {x.rank} axes")
    if isinstance(x.op, ops.Transpose):
        axes, x = [x.op.axes[axis] for axis in axes], x.inputs[0]
    if list(axes) == sorted(axes):
        return x
    return make(ops.Transpose(tuple(axes)), [x], [x.shape[axis] for axis in axes])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.rank))
    axes.insert(axis_of(destination, x.rank), axes.pop(axis_of(source, x.rank)))
    return transpose(x, axes)


def take(x: Tensor, axis: int, positions: range) -> Tensor:
    """A slice along one axis."""
    if positions == range(x.shape[axis]):
        return x
    starts, steps, shape = [0] * x.rank, [1] * x.rank, list(x.shape)
    starts[axis], shape[axis] = positions.start, len(positions)
    steps[axis] = positions.step if len(positions) > 1 else 1
    return make(ops.Slice(tuple(starts), tuple(steps)), [x], shape)


def repeat(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeat each element until `x` has `shape`."""
    return x if x.shape == tuple(shape) else make(ops.Repeat(), [x], shape)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    require(broadcast_shapes(x.shape, tuple(shape)) == tuple(shape), f"{list(x.shape)} exceeds {list(shape)}")
    return repeat(reshape(x, (1,) * (len(shape) - x.rank) + x.shape), shape)


def unrepeated(x: Tensor) -> Tensor:
    """The smallest tensor that broadcasts to `x`."""
    match x.op:
        case ops.Repeat() if all(old in (1, new) for old, new in zip(x.inputs[0].shape, x.shape, strict=True)):
            return x.inputs[0]
        case ops.Constant() as op if op.compact.size <= _MOST_INSPECTED:
            array = op.compact
            for axis in range(array.ndim):
                first = array.take([0], axis) if array.size else array
                if first.repeat(array.shape[axis], axis).tobytes() == array.tobytes():
                    array = first
            return constant(array)
    return x


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Tensor:
    """Negative amounts crop."""
    shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
    if x.size == 0:
        return full(shape, fill, x.dtype)
    return make(ops.Pad(tuple(before), fill), [x], shape) if any(before) or any(after) else x


def pad_axis(x: Tensor, axis: int, before: int, after: int, fill: float = 0) -> Tensor:
    first, last = [0] * x.rank, [0] * x.rank
    first[axis], last[axis] = before, after
    return pad(x, first, last, fill)


def under_views(x: Tensor, change: Callable[[Tensor], Tensor], through: type | UnionType = ops.View) -> Tensor:
    """`x`, with `change` applied to the tensor that it is a view of."""
    views = []
    while isinstance(x.op, through):
        views.append(x)
        (x,) = x.inputs
    x = change(x)
    for view in reversed(views):
        x = view if view.inputs == (x,) else replace(view, inputs=(x,), dtype=x.dtype)
    return x


# ---- Gathering and joining ----


def gather(data: Tensor, axes: Sequence[int | None], coordinates: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    sizes = [size for axis, size in zip(axes, data.shape, strict=True) if axis is None]
    for indices, size in zip(coordinates, sizes, strict=True):
        require(indices.dtype.numpy.kind in "iu", f"its indices have the type {indices.dtype.value}")
        known = value_of(indices)
        fits = size > 0 if known is None else bool(((-size <= known) & (known < size)).all())
        require(fits or 0 in shape, f"an index is out of range for an axis of size {size}")
    return make(ops.Gather(tuple(axes)), [data, *coordinates], shape)


def index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """NumPy's `take`. Constant indices that are evenly spaced, or evenly repeated, make it a view."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    known = value_of(indices)
    if known is not None and known.size and known.min() >= -size and known.max() < size:
        positions = known.reshape(-1).astype(np.int64) % size
        first = int(positions[0])
        step = int(positions[1]) - first if known.size > 1 else 1
        if step and (np.diff(positions) == step).all():
            return reshape(take(x, axis, range(first, first + step * known.size, step)), shape)
        if np.array_equal(positions, np.arange(size).repeat(known.size // size)):
            return reshape(repeat(x, (*before, known.size, *after)), shape)
    axes = [*range(axis), None, *range(axis + indices.rank, len(shape))]
    return gather(x, axes, [reshape(indices, indices.shape + (1,) * len(after))], shape)


def take_along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """NumPy's `take_along_axis`. Along the other axes, the two broadcast."""
    shape = broadcast_shapes((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    x = broadcast(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    return gather(x, [None if i == axis else i for i in range(x.rank)], [indices], shape)


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    require_one_type(pieces)
    others = {x.shape[:axis] + x.shape[axis + 1 :] for x in pieces if x.rank == pieces[0].rank}
    same_rank = len({x.rank for x in pieces}) == 1
    require(same_rank and len(others) == 1, f"the shapes {[list(x.shape) for x in pieces]} differ off axis {axis}")
    joined: list[Tensor] = []
    for piece in pieces:
        if whole := joined and _rejoin(joined[-1], piece, axis):
            joined[-1] = whole
        elif piece.shape[axis]:
            joined.append(piece)
    if len(joined) <= 1:
        return (joined or pieces)[0]
    shape = list(pieces[0].shape)
    shape[axis] = sum(x.shape[axis] for x in joined)
    return make(ops.Concat(axis), joined, shape)


def _rejoin(first: Tensor, second: Tensor, axis: int) -> Tensor | None:
    """Two adjacent slices of one tensor, as one slice."""
    if not (isinstance(first.op, ops.Slice) and isinstance(second.op, ops.Slice) and first.inputs == second.inputs):
        return None
    (whole,) = first.inputs
    start = first.op.starts[axis]
    middle = start + first.shape[axis]
    end = middle + second.shape[axis]
    halves = take(whole, axis, range(start, middle)), take(whole, axis, range(middle, end))
    if end <= whole.shape[axis] and [(x.op, x.shape) for x in halves] == [(x.op, x.shape) for x in (first, second)]:
        return take(whole, axis, range(start, end))
    return None


# ---- Anchor ops ----


def _collapsed(x: Tensor, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis_of(axis, rank) for axis in axes}))


def reduce(x: Tensor, kind: ops.Combiner | Literal["mean"], axes: Sequence[int], *, windows: bool = False) -> Tensor:
    """The reduced axes stay, at size one."""
    axes = axes_of(axes, x.rank)
    shape = _collapsed(x, axes)
    if x.size == 0:
        empty_mean = math.nan if x.dtype.is_float else 0
        return full(shape, empty_mean if kind == "mean" else ops.neutral(kind, x.dtype), x.dtype)
    return x if shape == x.shape else make(ops.Reduce(axes, kind, windows), [x], shape)


def arg_reduce(x: Tensor, kind: Literal["max", "min"], axis: int, *, last: bool) -> Tensor:
    axes = axes_of([axis], x.rank)
    require(x.shape[axis] > 0, "the axis is empty")
    return make(ops.ArgReduce(axes, kind, last), [x], _collapsed(x, axes), I64)


def softmax(x: Tensor, axes: Sequence[int], *, log: bool = False) -> Tensor:
    return make(ops.Softmax(axes_of(axes, x.rank), log), [x], x.shape)


def normalize(x: Tensor, axes: Sequence[int], epsilon: float, *, centre: bool = True) -> Tensor:
    return make(ops.Normalize(axes_of(axes, x.rank), epsilon, centre), [x], x.shape)


def scan(x: Tensor, kind: Literal["sum", "prod"], axis: int, exclusive: bool, reverse: bool) -> Tensor:
    return make(ops.Scan(axis_of(axis, x.rank), kind, exclusive, reverse), [x], x.shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """[*batch, m, k] times [*batch, n, k]. The batch axes broadcast."""
    require_one_type([a, b])
    (m, k), (n, depth) = a.shape[-2:], b.shape[-2:]
    require(k == depth, f"it multiplies rows of length {k} by columns of length {depth}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if k == 0:
        return full((*batch, m, n), 0, a.dtype)
    if batch and b.size == n * k:  # One matrix for the whole batch: its rows make one tall matrix.
        rows = reshape(a, (a.size // k, k))
        return reshape(matmul(rows, reshape(b, (n, k))), (*batch, m, n))
    return make(ops.MatMul(), [broadcast(a, (*batch, m, k)), broadcast(b, (*batch, n, k))], (*batch, m, n))
