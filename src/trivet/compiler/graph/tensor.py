"""The graph: tensors, each the result of one op, and the two ways to go over them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

from trivet.compiler.ir import DType, Shape
from trivet.compiler.ir.traverse import postorder


class Op:
    """What computes a tensor from its inputs. Ops are values: equal ones do the same thing."""


@dataclass(frozen=True)
class Origin:
    """The node of the model that a tensor came from, or the pattern that was recognised there."""

    kind: str
    node: str


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in the graph. Ops compute in `dtype.arithmetic`; `dtype` itself only matters if it is stored."""

    op: Op
    inputs: tuple[Tensor, ...]
    shape: Shape
    dtype: DType
    origin: Origin | None = None
    pinned: bool = False  # It stays fp32 whatever the precision. So does what a pass puts in its place.
    narrowed: tuple[Origin, ...] = ()  # If it became fp16 and might overflow: the nodes that would then need fp32.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_inputs(self, *inputs: Tensor) -> Tensor:
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype.value}{list(self.shape)}>"


def topological(roots: Iterable[Tensor], enter: Callable[[Tensor], bool] = lambda _: True) -> list[Tensor]:
    """Each tensor once, inputs first. The inputs of a tensor that `enter` refuses are left out."""
    return postorder(roots, lambda tensor: tensor.inputs if enter(tensor) else ())


def claim(roots: Iterable[Tensor], origin: Origin | None) -> None:
    """Give an origin to the newly built tensors under `roots`."""
    for tensor in topological(roots, lambda tensor: tensor.origin is None):
        tensor.origin = tensor.origin or origin


@dataclass(frozen=True)
class Output:
    name: str
    tensor: Tensor
    dtype: DType  # What the caller gets, whatever a pass does to the tensor's.


@dataclass(frozen=True)
class Graph:
    outputs: tuple[Output, ...]

    def tensors(self) -> list[Tensor]:
        return topological(output.tensor for output in self.outputs)

    def uses(self) -> Counter[Tensor]:
        """How many ops and outputs use each tensor."""
        uses = Counter(operand for tensor in self.tensors() for operand in set(tensor.inputs))
        uses.update(output.tensor for output in self.outputs)
        return uses

    def rewrite(self, rule: Callable[[Tensor], Tensor | None]) -> Graph:
        """Offer `rule` each tensor, its inputs already rewritten. Tensors that turn out equal become one."""
        done: dict[Tensor, Tensor] = {}
        known: dict[Hashable, Tensor] = {}
        for old in self.tensors():
            new = old.with_inputs(*(done[operand] for operand in old.inputs))
            key = new.op, new.inputs, new.shape, new.dtype
            if key not in known:
                known[key] = rule(new) or new
                claim([known[key]], old.origin)
            done[old] = known[key]
        return self._successor(done)

    def replace(self, replacements: Mapping[Tensor, Tensor]) -> Graph:
        """Put new tensors, which may be built on any of the graph's, in the place of some old ones."""
        roots, done = [output.tensor for output in self.outputs], dict[Tensor, Tensor]()
        for old in postorder(roots, lambda x: (replacements[x],) if x in replacements else x.inputs):
            done[old] = (
                done[replacements[old]] if old in replacements else old.with_inputs(*map(done.__getitem__, old.inputs))
            )
        return self._successor(done)

    def _successor(self, done: Mapping[Tensor, Tensor]) -> Graph:
        """The graph that a pass has made. The pin of a tensor that is gone goes to what now does its work."""
        graph, olds = Graph(tuple(replace(x, tensor=done[x.tensor]) for x in self.outputs)), self.tensors()
        if any(old.pinned for old in olds):
            alive, images, absorbed = set(graph.tensors()), {done.get(old) for old in olds}, set[Tensor]()
            for old in (old for old in olds if old.pinned or not absorbed.isdisjoint(old.inputs)):
                if (new := done.get(old)) is None or new not in alive:
                    absorbed.add(old)
                    continue
                built = (x for x in topological(new.inputs, lambda x: x not in images) if x not in images)
                for tensor in (new, *built):
                    tensor.pinned = bool(tensor.inputs)
        return graph
