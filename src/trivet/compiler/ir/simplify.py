"""The constructors of expressions, which fold constants, track bounds and remove identity operations."""

from __future__ import annotations

import functools

import numpy as np

from trivet.compiler.ir import affine, semantics
from trivet.compiler.ir.dtypes import BOOL, I32, INDEX, DType
from trivet.compiler.ir.expr import FALSE, TRUE, Apply, Const, Expr, Operand


def apply(op: str, *operands: Operand) -> Expr:
    """A primitive applied to operands of one type. Python numbers take that type."""
    if 0 in operands:  # As keys, 0.0 and -0.0 are equal.
        return _apply(op, *_typed(op, operands))
    return _apply(op, *operands)


def _typed(op: str, operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    dtype = next(value.dtype for value in operands[op == "select" :] if isinstance(value, Expr))
    return tuple(operand if isinstance(operand, Expr) else Const(operand, dtype) for operand in operands)


@functools.lru_cache(maxsize=1 << 15, typed=True)  # Kernels, and the schedules of one, share most of their indices.
def _apply(op: str, *operands: Operand) -> Expr:
    args = _typed(op, operands)
    dtype = args[-1].dtype
    if any(arg.dtype is not dtype for arg in args[op == "select" :]):
        raise TypeError(f"{op} of mixed types: {[arg.dtype for arg in args]}")
    result = BOOL if op in semantics.PREDICATES else dtype
    if dtype is INDEX and (index := _index_rule(op, args)) is not None:
        return index
    if all(isinstance(arg, Const) for arg in args):
        return _fold(op, args, result)
    if (simpler := _identity(op, args)) is not None:
        return simpler
    return Apply(op, args, result, None if result.is_float else _bounds(op, args))


def _fold(op: str, args: tuple[Expr, ...], dtype: DType) -> Const:
    arrays = [np.array(arg.value, arg.dtype.numpy) for arg in args if isinstance(arg, Const)]
    return Const(semantics.compute(op, arrays, dtype).item(), dtype)


def _index_rule(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match op, args:
        case "add", (a, b):
            return affine.combine([(a, 1), (b, 1)])
        case "sub", (a, b):
            return affine.combine([(a, 1), (b, -1)])
        case "neg", (a,):
            return affine.combine([(a, -1)])
        case "mul", (a, b):
            return affine.multiply(a, b)
        case "floordiv", (a, b):
            return affine.divide(a, b)
        case "mod", (a, b):
            return affine.remainder(a, b)
        case "max" | "min", (a, b) if a.is_extent and b.is_extent and isinstance(less := a < b, Const):
            return b if (less is TRUE) == (op == "max") else a
        case "max" | "min", (a, b) if a.is_extent and b.is_extent and (a <= b) is TRUE:
            return b if op == "max" else a
        case "lt", (a, b):
            return affine.is_negative(a - b)
        case "le", (a, b):
            return affine.is_negative(a - b - 1)
        case "eq", (a, b) if a.hi < b.lo or b.hi < a.lo:
            return FALSE
        case "eq", (a, b) if a is b or a.lo == a.hi == b.lo == b.hi:
            return TRUE
    return None


def _identity(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match op, args:
        case ("add" | "sub", (x, Const(0))) | ("add", (Const(0), x)):
            return x
        case ("mul" | "div", (x, Const(1))) | ("mul", (Const(1), x)):
            return x
        case ("and" | "or", (x, Const() as known)) | ("and" | "or", (Const() as known, x)) if x.dtype is BOOL:
            return x if (known is TRUE) == (op == "and") else known
        case "and" | "or" | "max" | "min", (a, b) if a is b:
            return a
        case "max" | "min", (a, b) if not a.dtype.is_float and (a.hi <= b.lo or b.hi <= a.lo):
            return b if (a.hi <= b.lo) == (op == "max") else a
        case "select", (condition, a, b) if isinstance(condition, Const) or a is b:
            return b if condition is FALSE else a
    return None


def _bounds(op: str, args: tuple[Expr, ...]) -> tuple[int, int] | None:
    match op, args:
        case "max", (a, b):
            return max(a.lo, b.lo), max(a.hi, b.hi)
        case "min", (a, b):
            return min(a.lo, b.lo), min(a.hi, b.hi)
        case "select", (_, a, b):
            return min(a.lo, b.lo), max(a.hi, b.hi)
    return None


def cast(x: Expr, dtype: DType) -> Expr:
    """Convert a value. Floats round to nearest, or towards zero if `dtype` is an integer.

    A narrow type converts only to and from its arithmetic type. Any other conversion goes by way of that.
    """
    if x.dtype is dtype:
        return x
    if x.dtype.is_narrow and dtype is not x.dtype.arithmetic:
        return cast(cast(x, x.dtype.arithmetic), dtype)
    if dtype.is_narrow and x.dtype is not dtype.arithmetic:
        whole = cast(x, I32) if x.dtype.is_float and not dtype.is_float else x  # So that it wraps around.
        return cast(cast(whole, dtype.arithmetic), dtype)
    if isinstance(x, Const):
        return _fold("cast", (x,), dtype)
    if dtype is BOOL:
        return ~x.equals(0)
    match x:
        case Apply("cast", (inner,)) if dtype.is_narrow or x.dtype.is_narrow:
            if inner.dtype is dtype and dtype.is_narrow:
                return inner
        case Apply("cast", (inner,)) if inner.dtype is dtype and np.can_cast(dtype.numpy, x.dtype.numpy):
            if dtype.is_float or not x.dtype.is_float:  # NumPy calls int64 to float64 safe, and it is not.
                return inner
    lo, hi = dtype.limits
    fits = not x.dtype.is_float and not dtype.is_float and lo <= x.lo and x.hi <= hi
    return Apply("cast", (x,), dtype, (x.lo, x.hi) if fits else None)


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bits as another type of the same size."""
    return _fold("bitcast", (x,), dtype) if isinstance(x, Const) else Apply("bitcast", (x,), dtype)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    return apply("select", condition, if_true, if_false)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def clamp(x: Expr, lo: Operand, hi: Operand) -> Expr:
    """`x` held within `[lo, hi]`. A NaN stays one."""
    return minimum(maximum(x, lo), hi)
