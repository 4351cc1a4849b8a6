"""Pack the weights of matmuls into panels, as a CPU's microkernel reads them, so that no kernel has to."""

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import ceil_div, static
from trivet.targets import Target


def pack_panels(graph: Graph, target: Target) -> Graph:
    """A panel is one vector of columns for each step of K. The matmul takes a view of the panels, in the old shape."""

    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, ops.MatMul):
            return None
        rows, weight = tensor.inputs
        if not isinstance(weight.op, ops.Constant) or weight.op.stored != weight.shape or weight.size == 1:
            return None
        unit = target.unit_for_pair(rows.dtype.arithmetic.value, weight.dtype.arithmetic.value)
        lanes = min(target.vector_bytes // tensor.dtype.arithmetic.itemsize, static(weight.shape[-2]))
        return tensor.with_inputs(rows, _through_panels(weight, lanes, unit.k if unit else 1))

    return graph.rewrite(rule)


def _through_panels(weight: Tensor, lanes: int, depth: int = 1) -> Tensor:
    """Each lane has `depth` elements that are adjacent along K."""
    *batch, n, k = map(static, weight.shape)
    rank, padded = weight.rank, _padded(_padded(weight, weight.rank - 2, lanes), weight.rank - 1, depth)
    split = build.reshape(padded, (*batch, ceil_div(n, lanes), lanes, ceil_div(k, depth), depth))
    swap = *range(rank - 1), rank, rank - 1, rank + 1
    view = build.transpose(split, swap)
    steps = ops.Transpose(swap), ops.Reshape(), ops.Slice((0,) * rank, (1,) * rank)
    for op, like in zip(steps, (split, padded, weight), strict=True):  # The constructors would fold these.
        view = Tensor(op, (view,), like.shape, weight.dtype)
    return view


def _padded(x: Tensor, axis: int, multiple: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = -static(shape[axis]) % multiple
    return build.concat([x, build.full(tuple(shape), 0, x.dtype)], axis) if shape[axis] else x
