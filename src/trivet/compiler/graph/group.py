"""The tensors that one kernel computes."""

from dataclasses import dataclass, field

from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import Expr, Index


@dataclass(eq=False)
class Group:
    number: int
    anchor: Tensor
    members: dict[Tensor, Index]  # The anchor and its epilogue, each with its index in the anchor's coordinates.
    where: dict[Tensor, Expr] = field(default_factory=dict)  # For a member that covers only part of a `MatVec`.
    distance: int = 0  # Between the columns of a pair, if the epilogue of a `MatVec` has pairs.
