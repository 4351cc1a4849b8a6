"""Det, by Gaussian elimination with partial pivoting."""

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along
from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.graph.build import elementwise
from trivet.compiler.ir import I64, Size


@lowers("Det")
def _det(node: Node) -> Tensor:
    build.require(node[0].rank >= 2, "it takes matrices")
    *batch, _, size = node[0].shape
    matrices = build.widen(build.relabel(node[0], (*batch, size, size), "its matrices are not square"))
    down, across = len(batch), len(batch) + 1

    def eliminate(k: Size, going: Tensor, a: Tensor, det: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Only the rows below row k are right afterwards, and no later step reads another."""
        rows = along(build.arange(size, I64), 0, 2)
        magnitudes = elementwise(
            "select", elementwise("ge", rows, k), elementwise("abs", build.narrow(a, across, k, 1)), -1
        )
        best = build.arg_reduce(magnitudes, "max", down, last=False)
        pivot_row = build.take_along(a, down, best)
        pivot = build.narrow(pivot_row, across, k, 1)
        a = elementwise("select", elementwise("eq", rows, best), build.narrow(a, down, k, 1), a)
        factors = elementwise("select", elementwise("eq", pivot, 0), 0, build.div(build.narrow(a, across, k, 1), pivot))
        signed = elementwise("select", elementwise("eq", best, k), pivot, elementwise("neg", pivot))
        return going, [build.pack(build.sub(a, build.mul(factors, pivot_row))), build.mul(det, signed)], []

    (_, det), _ = control.loop(
        size, None, [matrices, build.full((*batch, 1, 1), 1, matrices.dtype)], eliminate, most_unrolled=4
    )
    return build.cast(build.reshape(det, batch), node[0].dtype)
