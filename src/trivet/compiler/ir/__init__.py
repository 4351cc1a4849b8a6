"""Scalar and index expressions with their simplifier; the kernel IR and its builder."""

from trivet.compiler.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, INDEX, U32, DType
from trivet.compiler.ir.expr import FALSE, TRUE, ZERO, Apply, Assert, Buffer, Const, Expr, Load, Operand, Sum, Var
from trivet.compiler.ir.indexing import (
    Index,
    Shape,
    all_of,
    ceil_div,
    coordinates,
    flatten,
    inside,
    round_up,
    unflatten,
)
from trivet.compiler.ir.simplify import apply, bitcast, clamp, maximum, minimum, select
from trivet.compiler.ir.traverse import evaluate, guarded, loads, masked, rewrite, stride, substitute, walk

__all__ = [
    "BF16", "BOOL", "F16", "F32", "F64", "FALSE", "I32", "I64", "INDEX", "TRUE", "U32", "ZERO",
    "Apply", "Assert", "Buffer", "Const", "DType", "Expr", "Index", "Load", "Operand", "Shape", "Sum", "Var",
    "all_of", "apply", "bitcast", "ceil_div", "clamp", "coordinates", "evaluate", "flatten", "guarded", "inside",
    "loads", "masked", "maximum", "minimum", "rewrite", "round_up", "select", "stride", "substitute", "unflatten",
    "walk",
]  # fmt: skip
