"""Compute on the codes of a quantised graph, and not on the numbers that they stand for.

Every quantised op is lowered as a float op between Dequantize and Quantize. Each Dequantize is moved past whatever can
take codes, up to the end of a product. What then lies before the next Quantize is mostly affine, and becomes one op.
"""

from trivet.compiler.graph import ops
from trivet.compiler.graph.passes.quantised.codes import Signs, through_view
from trivet.compiler.graph.passes.quantised.products import multiply_codes, scaled_total
from trivet.compiler.graph.passes.quantised.requantising import folded, requantised
from trivet.compiler.graph.passes.quantised.scalars import load_repeated_scales
from trivet.compiler.graph.passes.quantised.windows import reduce_codes
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.targets import Target

__all__ = ["compute_on_codes", "load_repeated_scales"]


def compute_on_codes(graph: Graph, target: Target) -> Graph:
    if not any(isinstance(x.op, ops.Quantize | ops.Dequantize) for x in graph.tensors()):
        return graph
    signs = Signs(graph, target)

    def postpone(tensor: Tensor) -> Tensor | None:
        match tensor.op:
            case ops.Dequantize():
                return signs.preferred(tensor)
            case ops.View() | ops.Gather():
                return through_view(tensor)
            case ops.MatMul():
                return multiply_codes(tensor, signs, target)
            case ops.Reduce(windows=True):
                return reduce_codes(tensor)
        return scaled_total(tensor)

    return signs.rounded_once(graph.rewrite(postpone)).rewrite(lambda tensor: folded(tensor) or requantised(tensor))
