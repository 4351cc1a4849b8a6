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
from trivet.compiler.ir import F32, capacity, divides, is_static, product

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
    for pair in (products for products in meetings.values() if len(products) == 2):
        if all(isinstance(replacements[x].op, ops.MatVec) for x in pair):  # They go on together after they meet.
            replacements.update(zip(pair, _side_by_side(*pair), strict=True))
    return graph.replace(replacements)


def _suits(x: Tensor) -> bool:
    if not (isinstance(x.op, ops.MatMul) and x.rank == 2 and capacity(x.shape[0]) <= _MOST_ROWS):
        return False
    rows, weights = x.inputs
    stored = isinstance(weights.op, ops.Constant) and weights.op.stored == weights.shape
    floats = rows.dtype is weights.dtype and (rows.dtype.is_half or rows.dtype is F32)
    regular = is_static(*weights.shape) and divides(_ALIGNED_K, weights.shape[1]) and not ops.windows_under(rows)
    return (stored or isinstance(weights.op, ops.Unpack)) and floats and regular


def _side_by_side(first: Tensor, second: Tensor) -> list[Tensor]:
    """The same two results, as the halves of one."""
    matrices, (m, n) = (first.inputs[1], second.inputs[1]), first.shape
    weights = Tensor(ops.InlineConcat(ops.Concat(0)), matrices, (2 * n, matrices[0].shape[1]), matrices[0].dtype)
    narrowed = tuple(dict.fromkeys(first.narrowed + second.narrowed))
    both = replace(_matvec(first, weights), shape=(m, 2 * n), narrowed=narrowed)
    return [build.narrow(both, 1, start, n) for start in (0, n)]


def _matvec(matmul: Tensor, weights: Tensor) -> Tensor:
    """It absorbs a norm along K, with any scale and then any shift."""
    rows = matmul.inputs[0]
    scaled, shift = _before("add", _beneath(rows), identity=0)
    x, scale = _before("mul", scaled, identity=1)
    if isinstance(x.op, ops.Normalize) and x.op.axes == (x.rank - 1,) and x.inputs[0].dtype.arithmetic is F32:
        inputs = build.reshape(x.inputs[0], rows.shape), weights, scale, shift
        return replace(matmul, op=ops.MatVec(replace(x.op, axes=(1,))), inputs=inputs)
    return replace(matmul, op=ops.MatVec(), inputs=(rows, weights))


def _before(function: str, y: Tensor, identity: float) -> tuple[Tensor, Tensor]:
    """x and a constant row such that `y` is that function of the two. What might overflow keeps its own kernel."""
    for x, row in commuted(y, function):
        if x.shape == y.shape and isinstance(row.op, ops.Constant) and product(row.shape[:-1]) == 1 and not y.narrowed:
            return _beneath(x), row
    return y, build.constant(identity, F32)


def _beneath(x: Tensor) -> Tensor:
    """What has the same rows, before any reshapes and roundings that can't overflow."""
    while isinstance(x.op, ops.Reshape | ops.Relabel | ops.Cast) or x.op == ops.Elementwise("identity"):
        (operand,) = x.inputs
        if x.narrowed or operand.shape[-1:] != x.shape[-1:] or not (operand.dtype.is_half or operand.dtype is F32):
            break
        x = operand
    return x
