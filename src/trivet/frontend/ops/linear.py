"""Matrix products."""

from trivet.frontend.node import Node, lowers
from trivet.graph import Tensor, build
from trivet.ir import F64


@lowers("MatMul")
def _matmul(node: Node) -> Tensor:
    a, b = node[0], node[1]
    build.require(a.rank > 0 and b.rank > 0, "it can't multiply a scalar")
    rows = a if a.rank > 1 else build.reshape(a, (1, a.size))
    columns = build.move_axis(b, -1, -2) if b.rank > 1 else build.reshape(b, (1, b.size))
    product = build.matmul(rows, columns)
    *batch, m, n = product.shape
    return build.reshape(product, batch + [m] * (a.rank > 1) + [n] * (b.rank > 1))


@lowers("Gemm")
def _gemm(node: Node) -> Tensor:
    a = build.transpose(node[0], (1, 0) if node.attribute("transA") else (0, 1))
    b = build.transpose(node[1], (0, 1) if node.attribute("transB") else (1, 0))
    product = _scaled(build.matmul(a, b), node.attribute("alpha"))
    c, beta = node.optional(2), node.attribute("beta")
    return product if c is None or beta == 0 else build.add(product, build.broadcast(_scaled(c, beta), product.shape))


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return build.mul(x, factor) if x.dtype.is_float else build.cast(build.mul(build.cast(x, F64), factor), x.dtype)
