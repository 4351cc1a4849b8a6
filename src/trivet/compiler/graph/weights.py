"""Constants that are computed from others, but only if a plan needs their contents."""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from trivet.compiler.graph import ops
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import F16, DType, Shape, static
from trivet.compiler.ir.semantics import Array
from trivet.support.parallel import Rows, by_rows, of_rows, whole

_LEAST_NORMAL_F16 = 2.0**-14


def derived(
    recipe: object,
    operands: Sequence[Tensor],
    shape: Shape,
    dtype: DType,
    compute: Callable[[], Rows],
    *,
    stored: tuple[int, ...] | None = None,
    transient: bool | None = None,
) -> Tensor:
    """The constant that `compute` gives. The `recipe` says how, and with the operands' names it makes the result's.

    Unless it is told, the result is `transient` if an operand is. See `ops.Weight` for that and for `stored`.
    """
    known = constants_of(operands)
    weights = [op for op in known if isinstance(op, ops.Weight)]
    if not weights or math.prod(map(static, shape)) < ops.LEAST_WEIGHT:
        return Tensor(ops.Constant(whole(compute())), (), shape, dtype)
    names = [(_name(op), x.shape, x.dtype) for op, x in zip(known, operands, strict=True)]
    name = hashlib.sha256(repr((recipe, names, shape, dtype)).encode()).hexdigest()[:32]
    transient = any(op.transient for op in weights) if transient is None else transient
    return Tensor(ops.Weight(name, weights[0].facts, compute, stored, transient=transient), (), shape, dtype)


def derived_by_rows(
    recipe: object,
    operands: Sequence[Tensor],
    shape: Shape,
    dtype: DType,
    function: Callable[..., Array],
    *,
    transient: bool = True,
) -> Tensor:
    """The same for a function that gives some rows of the result from those rows of the operands."""
    sizes = tuple(map(static, shape))

    def compute() -> Rows:
        return by_rows(function, list(map(rows_of, operands)), sizes, dtype.numpy)

    return derived(recipe, operands, shape, dtype, compute, stored=sizes, transient=transient)


def narrowed_scales(scales: Tensor, half: DType | None) -> Tensor:
    """Constant scales in the type of the halves, unless its range would spoil them."""
    (op,) = constants_of([scales])

    def fit_fp16() -> bool:
        totals, largest = zip(*of_rows(_total_and_largest, op.rows), strict=True)
        return bool(sum(totals) / op.count >= _LEAST_NORMAL_F16 and np.max(largest) <= F16.largest)

    if half is None or scales.dtype is half or (half is F16 and not op.fact("fit fp16", fit_fp16)):
        return scales
    shape = tuple(map(static, scales.shape))

    def narrowed() -> Array:
        return np.broadcast_to(whole(by_rows(np.asarray, [op.rows], op.stored, half.numpy)), shape)

    return derived("narrowed", [scales], shape, half, narrowed, stored=op.stored)


def rows_of(x: Tensor) -> Rows:
    """A constant with any repeats, to be taken some rows at a time."""
    (op,) = constants_of([x])
    return op.rows if op.stored == x.shape else op.array


def constants_of(tensors: Sequence[Tensor]) -> list[ops.Constant]:
    """Their ops, if all are constants, and else none."""
    known = [x.op for x in tensors if isinstance(x.op, ops.Constant)]
    return known if len(known) == len(tensors) else []


def _total_and_largest(scales: Array) -> tuple[float, float]:
    magnitudes = np.abs(scales.astype(np.float32, copy=False))
    return float(magnitudes.sum()), float(magnitudes.max())


def _name(op: ops.Constant) -> object:
    return op.name if isinstance(op, ops.Weight) else (op.stored, hashlib.sha256(op.compact.tobytes()).hexdigest())
