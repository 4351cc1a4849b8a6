"""Scalar and index expressions with their simplifier; sizes; the kernel IR and its builder."""

from trivet.compiler.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, INDEX, TF32, U32, DType
from trivet.compiler.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Assert,
    Buffer,
    Const,
    Expr,
    Load,
    NotStaticError,
    Operand,
    Size,
    Sum,
    Symbol,
    Var,
)  # fmt: skip
from trivet.compiler.ir.indexing import Index, Shape, all_of, coordinates, flatten, inside, reshaped, unflatten
from trivet.compiler.ir.simplify import apply, bitcast, clamp, maximum, minimum, select
from trivet.compiler.ir.sizes import (
    Point,
    as_expr,
    as_size,
    capacity,
    ceil_div,
    divides,
    equal,
    is_static,
    larger,
    measures_in,
    product,
    round_up,
    smaller,
    static,
    symbols_in,
    value_at,
)  # fmt: skip
from trivet.compiler.ir.traverse import evaluate, guarded, loads, masked, rewrite, stride, substitute, walk

__all__ = [
    "BF16", "BOOL", "F16", "F32", "F64", "FALSE", "I32", "I64", "INDEX", "TF32", "TRUE", "U32", "ZERO",
    "Apply", "Assert", "Buffer", "Const", "DType", "Expr", "Index", "Load", "NotStaticError", "Operand", "Point",
    "Shape", "Size", "Sum", "Symbol", "Var",
    "all_of", "apply", "as_expr", "as_size", "bitcast", "capacity", "ceil_div", "clamp", "coordinates", "divides",
    "equal", "evaluate", "flatten", "guarded", "inside", "is_static", "larger", "loads", "masked", "maximum",
    "measures_in", "minimum", "product", "reshaped", "rewrite", "round_up", "select", "smaller", "static", "stride",
    "substitute", "symbols_in", "unflatten", "value_at", "walk",
]  # fmt: skip
