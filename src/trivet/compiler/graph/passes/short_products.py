"""Many small matrices that each meet one short vector, as in a dynamic convolution, would leave a GPU's tiles empty.

As a sum of products they are one reduction, which also computes its operands instead of loading stored ones.
"""

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.assumptions import typical
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import capacity, product

_LONGEST, _MANY = 32, 256


def reduce_short_products(graph: Graph) -> Graph:
    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, ops.MatMul) or 1 not in tensor.shape[-2:]:
            return None
        if capacity(tensor.inputs[0].shape[-1]) > _LONGEST or typical(product(tensor.shape[:-2])) < _MANY:
            return None
        sums = build.reduce(build.mul(*(build.cast(x, tensor.dtype.arithmetic) for x in tensor.inputs)), "sum", [-1])
        return build.reshape(build.cast(sums, tensor.dtype), tensor.shape)

    return graph.rewrite(rule)
