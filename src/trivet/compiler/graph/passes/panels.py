"""Pack the weights of matmuls into panels, as a CPU's microkernel reads them, so that no kernel has to."""

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import static


def pack_panels(graph: Graph, vector_bytes: int) -> Graph:
    """A panel is one vector of columns for each step of K. The matmul takes a view of the panels, in the old shape."""

    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, ops.MatMul):
            return None
        rows, weight = tensor.inputs
        if not isinstance(weight.op, ops.Constant) or weight.op.stored != weight.shape or weight.size == 1:
            return None
        return tensor.with_inputs(rows, _through_panels(weight, vector_bytes // weight.dtype.arithmetic.itemsize))

    return graph.rewrite(rule)


def _through_panels(weight: Tensor, lanes: int) -> Tensor:
    *batch, n, k = map(static, weight.shape)
    width, rank = min(lanes, n), weight.rank
    swap = *range(rank - 1), rank, rank - 1
    padded = build.concat([weight, build.full((*batch, -n % width, k), 0, weight.dtype)], -2) if n % width else weight
    split = build.reshape(padded, (*batch, padded.shape[-2] // width, width, k))
    view = build.transpose(split, swap)
    steps = ops.Transpose(swap), ops.Reshape(), ops.Slice((0,) * rank, (1,) * rank)
    for op, like in zip(steps, (split, padded, weight), strict=True):  # The constructors would fold these.
        view = Tensor(op, (view,), like.shape, weight.dtype)
    return view
