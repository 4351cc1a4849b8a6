"""The ops that will be a matmul's epilogue, for the passes that rewrite the two together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trivet.compiler.graph import ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.ir import Index, Var, coordinates, evaluate, symbols_in
from trivet.compiler.ir.semantics import Array

_LONGEST = 32


class Step(NamedTuple):
    tensor: Tensor
    operand: Tensor  # The step before, or the matmul.
    at: Index  # The index of its element, in the matmul's coordinates.

    def constants(self, column: Var) -> list[Array] | None:
        """Its other operands, with a value for each column, if they are constants that depend on nothing else."""
        found = [_by_column(x, self.at, column) for x in self.tensor.inputs if x is not self.operand]
        values = [value for value in found if value is not None]
        return values if len(values) == len(found) else None


class Users(defaultdict[Tensor, list[Tensor]]):
    """The ops that use each tensor of a graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(list)
        self.outputs = {output.tensor for output in graph.outputs}
        for tensor in graph.tensors():
            for operand in tensor.inputs:
                self[operand].append(tensor)

    def epilogue(self, matmul: Tensor) -> Iterator[Step]:
        """The reshapes, transposes and pointwise ops that its result goes through, up to one with several uses."""
        last = matmul
        index: Index = coordinates(matmul.shape)
        for _ in range(_LONGEST):
            if last in self.outputs or len(self[last]) != 1:
                return
            (user,) = self[last]
            if isinstance(user.op, ops.Bijection):
                index = user.op.target(user, index)
            elif not (isinstance(user.op, ops.Pointwise) and user.shape == last.shape):
                return
            yield Step(user, last, index)
            last = user


def with_views(x: Tensor, steps: Iterable[Step]) -> Tensor:
    """`x` in the place of a matmul's result, through the views among these steps."""
    for view in (step.tensor for step in steps if isinstance(step.tensor.op, ops.Bijection)):
        x = replace(view, inputs=(x,), dtype=x.dtype)
    return x


def _by_column(x: Tensor, index: Index, column: Var) -> Array | None:
    if not isinstance(x.op, ops.Constant):
        return None
    at = ops.broadcast_index(index, x.op.stored)
    if any(i.free - {column} for i in at) or symbols_in(*at):
        return None
    columns = np.arange(column.capacity)
    return np.broadcast_to(x.op.compact[tuple(evaluate(i, {column: columns}) for i in at)], columns.shape)
