"""State: tensors that stay on the device from run to run, and that kernels update in place."""

from dataclasses import dataclass

from trivet.compiler.graph.ops.inlinable import Gather, Inlinable, Read
from trivet.compiler.graph.tensor import Op, Tensor
from trivet.compiler.ir import Expr, Index, Shape, inside


@dataclass(frozen=True)
class State(Op):
    """What the last run left under a name. Unless it is `exact`, a precision may store it in halves."""

    name: str
    exact: bool = False


@dataclass(frozen=True)
class Deposit(Inlinable):
    """Its first operand, on its way into a state of this `shape`, at the places that a `Gather` would read.

    The axes that run along the state's begin at its `starts`. An element that so falls outside is dropped.
    """

    axes: tuple[int | None, ...]
    starts: tuple[int, ...]
    shape: Shape

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        return read(result.inputs[0], index)

    def destination(self, result: Tensor, index: Index, read: Read) -> tuple[Index, Expr]:
        """An element's index in the state, and whether that is inside it."""
        places = Gather(self.axes).source(self.shape, result.inputs[1:], index, read)
        moved = tuple(place + start for place, start in zip(places, self.starts, strict=True))
        return moved, inside(moved, self.shape)


@dataclass(frozen=True)
class Updated(Op):
    """A state after a `Deposit`, which are its operands. It is the same memory, so the earlier value is gone."""
