"""Every layer has scales of its own. As literals they give each a kernel of its own, so layers that repeat load them.

That takes about 1% of their time.
"""

from collections import Counter

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import F32

_MANY = 8


def load_repeated_scales(graph: Graph) -> Graph:
    """Those of one op make one small weight. This comes late, since no pass would see through it."""
    counts = Counter((x.op, x.shape) for x in graph.tensors() if _literals(x))

    def rule(tensor: Tensor) -> Tensor | None:
        if counts[tensor.op, tensor.shape] < _MANY or not (literals := _literals(tensor)):
            return None
        table = build.constant([*literals.values(), 0], F32)  # Of one element, it would be a literal again.
        loaded = {n: Tensor(ops.Slice((i,), (1,)), (table,), (1,), F32) for i, n in enumerate(literals)}
        return tensor.with_inputs(*(loaded.get(n, x) for n, x in enumerate(tensor.inputs)))

    return graph.rewrite(rule) if max(counts.values(), default=0) >= _MANY else graph


def _literals(tensor: Tensor) -> dict[int, float]:
    """The operands that are one number from calibration, by their places."""
    if not (isinstance(tensor.op, ops.Requantize) or ops.widens_codes(tensor)) or not tensor.rank:
        return {}
    if tensor.inputs[1].dtype is not F32:
        return {}
    numbers = {n: build.scalar_of(x) for n, x in enumerate(tensor.inputs) if n and x.size == 1}
    return {n: number for n, number in numbers.items() if number is not None and number not in (0, 1)}
