"""A product of a few rows and weights, as in a decoder's step, takes little longer than a launch. So it does more.

It becomes a `MatVec`, which normalises its own rows. Two of one input whose results meet, as a gate and its values do,
become one. Their weights stay where they are, so a plan for many rows shares them.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.epilogues import Users
from trivet.compiler.graph.passes.match import commuted
from trivet.compiler.graph.passes.packing import how_packed
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import F32, capacity, divides, is_static

_MOST_ROWS = 4  # Each workgroup normalises all the rows for itself. With more, a launch costs less.
_ALIGNED_K = 8


def make_matvecs(graph: Graph) -> Graph:
    users, replacements = Users(graph), dict[Tensor, Tensor]()
    meetings: dict[Hashable, list[Tensor]] = defaultdict(list)
    for x in filter(_suits, graph.tensors()):
        rows, weights = x.inputs
        replacements[x] = _matvec(x, weights)
        for step in users.epilogue(x):
            meetings[step.tensor, step.at, rows, x.dtype, weights.shape, weights.dtype, how_packed(weights)].append(x)
    for first, second in (products for products in meetings.values() if len(products) == 2):
        if all(isinstance(replacements[x].op, ops.MatVec) for x in (first, second)):
            (_, upper), (_, lower), (rows, n) = first.inputs, second.inputs, first.shape
            weights = Tensor(ops.InlineConcat(ops.Concat(0)), (upper, lower), (2 * n, upper.shape[1]), upper.dtype)
            narrowed = tuple(dict.fromkeys(first.narrowed + second.narrowed))
            both = replace(_matvec(first, weights), shape=(rows, 2 * n), narrowed=narrowed)
            replacements[first], replacements[second] = (build.narrow(both, 1, start, n) for start in (0, n))
    return graph.replace(replacements)


def _suits(x: Tensor) -> bool:
    if not (isinstance(x.op, ops.MatMul) and x.rank == 2 and capacity(x.shape[0]) <= _MOST_ROWS):
        return False
    rows, weights = x.inputs
    stored = isinstance(weights.op, ops.Constant) and weights.op.stored == weights.shape
    floats = rows.dtype is weights.dtype and (rows.dtype.is_half or rows.dtype is F32)
    regular = is_static(*weights.shape) and divides(_ALIGNED_K, weights.shape[1]) and not ops.windows_under(rows)
    return (stored or isinstance(weights.op, ops.Unpack)) and floats and regular


def _matvec(product: Tensor, weights: Tensor) -> Tensor:
    """It absorbs a norm along K, with any scale and then any bias."""
    rows = product.inputs[0]
    x, affine = _beneath(rows), []
    for function, identity in ("add", 0), ("mul", 1):
        found = next(((a, b) for a, b in commuted(x, function) if a.shape == x.shape and _is_row(b)), None)
        x, parameter = (
            (_beneath(found[0]), found[1]) if found and not x.narrowed else (x, build.constant(identity, F32))
        )
        affine.insert(0, parameter)
    if isinstance(x.op, ops.Normalize) and x.op.axes == (x.rank - 1,) and x.inputs[0].dtype.arithmetic is F32:
        inputs = build.reshape(x.inputs[0], rows.shape), weights, *affine
        return replace(product, op=ops.MatVec(replace(x.op, axes=(1,))), inputs=inputs)
    return replace(product, op=ops.MatVec(), inputs=(rows, weights))


def _beneath(x: Tensor) -> Tensor:
    """What has the same rows, before any reshapes and roundings that can't overflow."""
    while isinstance(x.op, ops.Reshape | ops.Relabel | ops.Cast) or x.op == ops.Elementwise("identity"):
        (operand,) = x.inputs
        if x.narrowed or operand.shape[-1:] != x.shape[-1:] or operand.dtype.arithmetic is not F32:
            break
        x = operand
    return x


def _is_row(x: Tensor) -> bool:
    return isinstance(x.op, ops.Constant) and all(size == 1 for size in x.shape[:-1])
