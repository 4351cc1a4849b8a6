"""The ops that have no operands: inputs and constants."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeVar, cast

from trivet.compiler.graph.tensor import Op, Tensor
from trivet.compiler.ir.semantics import Array
from trivet.support.parallel import Rows, whole

LEAST_WEIGHT = 1 << 12
"""A constant of fewer elements is quicker to look at than to remember."""

_LEAST_TRANSIENT = 1 << 16

_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class Input(Op):
    name: str


class Constant(Op):
    """A known array. It may be broadcast; `compact` is the same without the repeats, and has the shape `stored`."""

    def __init__(self, array: Array) -> None:
        self._array, self.stored = array, _without_repeats(array)
        self._key: Hashable = (array.dtype, self.stored, self.compact.tobytes()) if self.count <= 16 else id(self)

    @property
    def array(self) -> Array:
        return self._array

    @property
    def compact(self) -> Array:
        index: tuple[slice | EllipsisType, ...] = *map(slice, self.stored), ...
        return self.array[index]

    @property
    def rows(self) -> Rows:
        """`compact`, to be taken some rows at a time."""
        return self.compact

    @property
    def count(self) -> int:
        """How many elements are stored."""
        return math.prod(self.stored)

    def fact(self, question: str, answer: Callable[[], _Fact]) -> _Fact:
        """Something about its elements, which a `Weight` remembers. It must be a value that JSON can hold."""
        return answer()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Weight(Constant):
    """A large constant of a model, or one that was folded from such. Its `name` stands for its contents.

    The model keeps the `facts` that any compile has learnt of its weights. So a further plan, which asks the same
    questions, finds the answers without the arrays being read or computed again.

    A large one that is `transient` is loaded each time that it is needed, so that a model's weights are never all in
    memory in more than their final form. If it is not told what is `stored`, it is loaded at once to find that out.
    """

    transposed: Tensor | None = None  # The matrix that it is the transpose of, if that can be taken by rows.

    def __init__(
        self,
        name: str,
        facts: dict[str, Any],
        load: Callable[[], Rows],
        stored: tuple[int, ...] | None = None,
        *,
        transient: bool = False,
    ) -> None:
        self._key = self.name = name
        self.facts, self._source, self.transient = facts, load, transient
        self.stored = stored or tuple(self.fact("stored", lambda: _without_repeats(self.array)))
        self.transient = transient and self.count >= _LEAST_TRANSIENT

    @property
    def array(self) -> Array:
        array = whole(self._source())
        if not self.transient:
            self._source = lambda: array  # That frees whatever it was computed from.
        return array

    @property
    def rows(self) -> Rows:
        rows = self._source() if self.transient else self.array
        return rows if rows.shape == self.stored else self.compact

    def fact(self, question: str, answer: Callable[[], _Fact]) -> _Fact:
        if (key := f"{self.name} {question}") not in self.facts:
            self.facts[key] = answer()
        return cast(_Fact, self.facts[key])

    def __reduce__(self) -> tuple[type[Constant], tuple[Array]]:
        """Another process gets the array itself, since it has no model to read it from."""
        return Constant, (self.array,)


def _without_repeats(array: Array) -> tuple[int, ...]:
    return tuple(size if stride else min(size, 1) for size, stride in zip(array.shape, array.strides, strict=True))
