"""The order of each tensor's axes in memory.

Tensors keep the model's shapes, and no transposes are run. A matmul, and so a convolution, writes its columns
adjacently, and the order follows the data through the views and ops after it: that is how images stay channels-last.
"""

import math

from trivet.compiler.graph import ops
from trivet.compiler.graph.tensor import Graph, Tensor

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


class Layouts(dict[Tensor, Order]):
    """Add tensors with `infer`, each after its inputs."""

    @classmethod
    def of(cls, graph: Graph) -> "Layouts":
        layouts = cls()
        for tensor in graph.tensors():
            layouts.infer(tensor)
        return layouts

    def infer(self, tensor: Tensor) -> None:
        self[tensor] = self._inherited(tensor) or tuple(range(tensor.rank))

    def innermost(self, tensor: Tensor) -> int | None:
        """The axis along which neighbours are adjacent."""
        return next((axis for axis in reversed(self[tensor]) if tensor.shape[axis] > 1), None)

    def _inherited(self, tensor: Tensor) -> Order | None:
        match tensor.op:
            case ops.Pack() | ops.CastOnLoad() | ops.MatMul() | ops.Attention():
                return None
            case ops.Transpose(axes):
                return tuple(axes.index(axis) for axis in self[tensor.inputs[0]])
            case ops.Reshape():
                return self._reshaped(tensor)
        # The largest operand decides. Among equals, one with a reason not to be row-major does.
        alike = [x for x in tensor.inputs if x.rank == tensor.rank and not isinstance(x.op, ops.Constant)]
        if isinstance(tensor.op, ops.Concat | ops.Pointwise):
            leader = max(alike, key=lambda x: (x.size, self.innermost(x) != x.rank - 1), default=None)
            return self[leader] if leader else None
        return self[tensor.inputs[0]] if tensor.inputs and tensor.inputs[0] in alike else None

    def _reshaped(self, tensor: Tensor) -> Order:
        """Each new axis goes where the old axis that it steps along was."""
        (operand,) = tensor.inputs

        def place(axis: int) -> int:
            step = math.prod(tensor.shape[axis + 1 :])
            old = [a for a in range(operand.rank) if math.prod(operand.shape[a:]) > step]
            return self[operand].index(old[-1]) if old else -1

        return tuple(sorted(range(tensor.rank), key=place))


def pack_operands(graph: Graph) -> Graph:
    """Lay operands out as matmuls and windows want them. A `Pack` that joins an epilogue costs nothing.

    An image is channels-last before windows slide over it, and attention writes its heads side by side.
    """
    layouts = Layouts()

    def packed(x: Tensor) -> Tensor:
        layouts.infer(copy := Tensor(ops.Pack(), (x,), x.shape, x.dtype))
        return copy

    def rule(tensor: Tensor) -> Tensor:
        if isinstance(tensor.op, ops.Im2col):
            (image,) = tensor.inputs
            if image.shape[-1] > 1 and layouts.innermost(image) != image.rank - 1:
                tensor = tensor.with_inputs(packed(image))
        elif isinstance(tensor.op, ops.MatMul):
            rows, columns = tensor.inputs
            if (
                isinstance(ops.base_of(rows, ops.Bijection).op, ops.Attention)
                and layouts.innermost(rows) == rows.rank - 1
            ):
                tensor = tensor.with_inputs(packed(rows), columns)
        layouts.infer(tensor)
        return tensor

    return graph.rewrite(rule)
