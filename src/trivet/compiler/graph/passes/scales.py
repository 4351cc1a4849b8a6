"""Fold a scale for each column, as a BatchNorm or a layer scale is, into the weights of the matmul before it.

That leaves one bias, and a mainloop can start its accumulators from a bias and a residual.
"""

from dataclasses import replace

import numpy as np

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.epilogues import Step, Users, with_views
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import F32, coordinates

_TYPICAL_SCALES = 2**-5, 2**5  # Beyond these, the weights might underflow or overflow in halves.


def fold_scales(graph: Graph) -> Graph:
    users = Users(graph)
    matmuls = (x for x in graph.tensors() if isinstance(x.op, ops.MatMul) and x.inputs[1].dtype is F32)
    owners = (x for x in matmuls if isinstance(x.inputs[1].op, ops.Constant) and len(users[x.inputs[1]]) == 1)
    return graph.replace(dict(filter(None, (_folded(x, users) for x in owners))))


def _folded(matmul: Tensor, users: Users) -> tuple[Tensor, Tensor] | None:
    """The last of the affine steps after a matmul, and what replaces it."""
    rows, weights = matmul.inputs
    column = coordinates(matmul.shape)[-1]
    scale, shift = np.ones(column.capacity), np.zeros(column.capacity)
    steps: list[Step] = []
    for step in users.epilogue(matmul):
        with np.errstate(all="ignore"):
            match step.tensor.op, step.constants(column):
                case ops.Bijection(), _:
                    pass
                case ops.Elementwise("mul"), [factor]:
                    scale, shift = scale * factor, shift * factor
                case ops.Elementwise("add"), [term]:
                    shift = shift + term
                case ops.Elementwise("sub"), [term] if step.tensor.inputs[0] is step.operand:
                    shift = shift - term
                case _:
                    break
        steps.append(step)
    least, most = _TYPICAL_SCALES
    if not np.isfinite([scale, shift]).all() or (scale == 1).all() or not least <= np.median(abs(scale)) <= most:
        return None
    scaled = matmul.with_inputs(rows, build.mul(weights, build.constant(scale[:, None], F32)))
    origin = next(step.tensor.origin for step in reversed(steps) if isinstance(step.tensor.op, ops.Pointwise))
    shifted = replace(build.add(scaled, build.constant(shift, F32)), origin=origin) if shift.any() else scaled
    return steps[-1].tensor, with_views(shifted, steps)
