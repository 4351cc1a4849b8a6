"""Pack the weights of matmuls into panels, as a CPU's microkernel reads them, so that no kernel has to."""

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import DType, ceil_div, is_static, product, static
from trivet.targets import Target


def pack_panels(graph: Graph, target: Target) -> Graph:
    """A panel is one vector of columns for each step of K. Its readers take a view of the panels, in the old shape.

    An embedding table that may be a matmul's weight too is packed alike, so that the two are stored once.
    """
    lanes = target.vector_bytes // 4
    multiplied = {(x.inputs[1].shape, x.inputs[1].dtype) for x in graph.tensors() if isinstance(x.op, ops.MatMul)}

    def panels(weight: Tensor, sums: DType, depth: int = 1) -> Tensor:
        width = target.vector_bytes // sums.arithmetic.itemsize
        return _through_panels(weight, min(width, static(weight.shape[-2])), depth)

    def rule(tensor: Tensor) -> Tensor | None:
        match tensor.op, tensor.inputs:
            case ops.Unpack(), parts:
                return tensor.with_inputs(*(_through_panels(x, lanes) if _has_rows(x) else x for x in parts))
            case ops.MatMul(), (rows, weight) if _is_dense(weight):
                unit = target.unit_for_pair(rows.dtype.arithmetic.value, weight.dtype.arithmetic.value)
                depth = unit.k if unit else 1
                rows, weight = _with_whole_pixels(rows, weight, depth)
                return tensor.with_inputs(rows, panels(weight, tensor.dtype, depth))
            case ops.Gather((None, int())), (table, *indices) if (table.shape, table.dtype) in multiplied:
                tied = _is_dense(table) and table.dtype.is_float
                return tensor.with_inputs(panels(table, table.dtype), *indices) if tied else None
        return None

    return graph.rewrite(rule)


def _is_dense(x: Tensor) -> bool:
    return isinstance(x.op, ops.Constant) and x.op.stored == x.shape and x.size != 1


def _has_rows(x: Tensor) -> bool:
    """Whether it is a constant that is not one row repeated."""
    return isinstance(x.op, ops.Constant) and x.op.stored[0] > 1


def _with_whole_pixels(rows: Tensor, filters: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """A direct convolution takes `depth` channels at a time, so an image of bytes gains some with weights of zero."""
    windows = ops.windows_under(rows)
    if windows is None or product(rows.shape[:-2]) != 1 or not is_static(channels := windows.shape[-1]):
        return rows, filters
    if not (padding := -static(channels) % depth):
        return rows, filters
    image, taps = build.pad_axis(windows.inputs[0], -1, 0, padding), filters.shape[-1] // channels
    wider = build.make(windows.op, [image], (*windows.shape[:-1], channels + padding))
    padded, k = _padded(build.reshape(filters, (filters.size // channels, channels)), 1, depth), taps * wider.shape[-1]
    return build.reshape(wider, (*rows.shape[:-1], k)), build.reshape(padded, (*filters.shape[:-1], k))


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
