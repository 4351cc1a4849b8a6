"""Arrange a matmul so that its adjacent columns are adjacent for whatever reads its result.

An epilogue accesses memory in vectors along the columns. If the reader's innermost axis is the rows, the operands trade
places. If it is every n-th column, as after a pixel shuffle, the rows of the weights are reordered.
"""

from dataclasses import replace

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.assumptions import typical
from trivet.compiler.graph.layout import Layouts
from trivet.compiler.graph.passes.epilogues import Step, Users
from trivet.compiler.graph.tensor import Graph, Tensor, set_origin
from trivet.compiler.ir import Index, coordinates, static, stride
from trivet.targets import Target


def put_softmax_first(graph: Graph) -> Graph:
    """Convolutional networks write attention as values times the transposed weights."""

    def rule(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, ops.MatMul):
            return None
        softmax = ops.base_of(tensor.inputs[1], ops.Reshape | ops.Cast)
        return _swapped(tensor) if softmax.op == ops.Softmax((softmax.rank - 1,)) else None

    return graph.rewrite(rule)


def orient_matmuls(graph: Graph, target: Target, vector: int) -> Graph:
    users, layouts, replacements = Users(graph), Layouts(), dict[Tensor, Tensor]()
    for matmul in (x for x in graph.tensors() if isinstance(x.op, ops.MatMul)):
        if isinstance(matmul.inputs[1].op, ops.Unpack):  # Only a second operand is unpacked in whole words.
            continue
        steps = list(users.epilogue(matmul))
        count, axis = _innermost_wanted(steps, users, layouts)
        if not count or typical((last := steps[count - 1].tensor).shape[axis]) < vector:
            continue
        along = coordinates(last.shape)[axis]
        index: Index = coordinates(last.shape)
        for view in (step.tensor for step in reversed(steps[:count])):
            index = view.op.source(view, index) if isinstance(view.op, ops.View) else index
        (lhs, rhs), (row_step, column_step) = matmul.inputs, (stride(i, along) or 0 for i in index[-2:])
        has_weights = isinstance(rhs.op, ops.Constant)
        if row_step == 1 and not ops.windows_under(lhs) and not (has_weights and target.is_cpu):
            replacements[matmul] = _swapped(matmul)
        elif column_step > 1 and has_weights and static(rhs.shape[-2]) % column_step == 0:
            replacements[matmul] = _deinterleaved(matmul, column_step)
        if matmul in replacements:
            set_origin([replacements[matmul]], matmul.origin)
            layouts[matmul] = layouts[replacements[matmul]]
    return graph.replace(replacements)


def _innermost_wanted(steps: list[Step], users: Users, layouts: Layouts) -> tuple[int, int]:
    """After how many steps the result meets a residual or a reader, and the innermost axis there. Else zeros."""
    for count, (x, operand, _) in enumerate(steps, 1):
        residuals = (each for each in x.inputs if each is not operand and each.inputs and each.shape == x.shape)
        if residual := next(residuals, None):
            return count, layouts.innermost(residual) or 0
    last = steps[-1].tensor if steps else None
    if last and last.rank and any(isinstance(x.op, ops.Im2col | ops.MatMul) for x in users[last]):
        return len(steps), last.rank - 1
    return 0, 0


def _swapped(matmul: Tensor) -> Tensor:
    lhs, rhs = matmul.inputs
    transposed = replace(matmul, inputs=(rhs, lhs), shape=(*matmul.shape[:-2], *matmul.shape[:-3:-1]))
    return build.move_axis(transposed, -1, -2)


def _deinterleaved(matmul: Tensor, step: int) -> Tensor:
    """The same result, from a matmul in which columns that are `step` apart are adjacent."""
    (lhs, weights), (*rows, n) = matmul.inputs, matmul.shape
    *batch, _, k = weights.shape
    weights = build.move_axis(build.reshape(weights, (*batch, n // step, step, k)), -2, -3)
    result = build.reshape(matmul.with_inputs(lhs, build.reshape(weights, (*batch, n, k))), (*rows, step, n // step))
    return build.reshape(build.move_axis(result, -1, -2), matmul.shape)
