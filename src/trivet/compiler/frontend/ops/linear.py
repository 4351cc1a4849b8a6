"""Matrix products."""

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import F64


def numpy_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Unlike `build.matmul`, it takes `b` as [k, n], and vectors too."""
    build.require(a.rank > 0 and b.rank > 0, "it can't multiply a scalar")
    rows = a if a.rank > 1 else build.reshape(a, (1, a.size))
    columns = build.move_axis(b, -1, -2) if b.rank > 1 else build.reshape(b, (1, b.size))
    result = build.matmul(rows, columns)
    *batch, m, n = result.shape
    return build.reshape(result, batch + [m] * (a.rank > 1) + [n] * (b.rank > 1))


@lowers("MatMul")
def _matmul(node: Node) -> Tensor:
    return numpy_matmul(node[0], node[1])


@lowers("Gemm")
def _gemm(node: Node) -> Tensor:
    pairs = (node[0], node.attribute("transA")), (node[1], node.attribute("transB"))
    a, b = (build.move_axis(x, -1, -2) if swapped and x.rank > 1 else x for x, swapped in pairs)
    y = scaled(numpy_matmul(a, b), node.attribute("alpha"))
    c, beta = node.optional(2), node.attribute("beta")
    return y if c is None or beta == 0 else build.add(y, build.broadcast(scaled(c, beta), y.shape))


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return build.mul(x, factor) if x.dtype.is_float else build.cast(build.mul(build.cast(x, F64), factor), x.dtype)
