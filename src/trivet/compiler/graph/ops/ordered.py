"""The ops that depend on the order of elements: scans, sorting and searching."""

from dataclasses import dataclass
from typing import Literal

from trivet.compiler.graph.ops.reductions import Combiner
from trivet.compiler.graph.tensor import Op


@dataclass(frozen=True)
class Scan(Op):
    """Each element combined with all those before it along an axis, or after it if `reverse`."""

    axis: int
    kind: Literal["sum", "prod"]
    exclusive: bool  # The element itself is left out.
    reverse: bool


@dataclass(frozen=True)
class Merge(Op):
    """One round of a stable sort. Each row of its operand is sorted runs of `run` keys; the last may be shorter.

    Every `ways` runs become one, of which the first `kept` stay. For each key, the result has the same element of a
    second operand or, without one, its column. Keys with a third axis are compared lexicographically along it.
    """

    run: int
    ways: int
    kept: int
    descending: bool


@dataclass(frozen=True)
class SearchSorted(Op):
    """Element `i` along the axis counts the operand's elements that are less than i. The operand is sorted."""

    axis: int


@dataclass(frozen=True)
class Invert(Op):
    """Element `i` of a vector is where i is in the operand. That holds each once, among any negative numbers."""


@dataclass(frozen=True)
class Accumulate(Op):
    """A segmented reduction of (first, terms, starts, ends): `first` combined with `terms[start:end]`."""

    axis: int
    kind: Combiner
