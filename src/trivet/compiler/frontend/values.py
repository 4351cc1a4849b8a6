"""The values of a model that are not tensors of numbers. They exist only when compiling, and are made of tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.ir import DType, Size
from trivet.runtime.artifact.plan import onnx_type


@dataclass(frozen=True)
class Labels:
    """A tensor of strings. Each is interned: it is its int32 number in the model's one table of strings."""

    numbers: Tensor

    def take(self, indices: Tensor) -> Labels:
        """The labels at these positions of a vector of labels. The positions must be in range."""
        return Labels(build.index_select(self.numbers, 0, indices))


@dataclass(frozen=True)
class Zipped:
    """A sequence of maps, as ZipMap gives: a row for each. The outline has their keys, one for each column."""

    rows: Tensor


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known when compiling."""

    items: tuple[Tensor, ...]
    dtype: DType

    @property
    def length(self) -> int:
        return len(self.items)


@dataclass(frozen=True)
class Stacked:
    """A sequence of any length. Item i is at the start of `padded[i]`, and the rest of that may hold anything."""

    padded: Tensor
    sizes: tuple[Tensor | None, ...]  # For each axis of the items, an int64 for each item. None if all fill the axis.
    mixed: bool = False  # The items may differ in rank. One that lacks the last axes has the size -1 for them.

    @property
    def length(self) -> Size:
        return self.padded.shape[0]

    @property
    def dtype(self) -> DType:
        return self.padded.dtype


@dataclass(frozen=True)
class Packed:
    """A sequence whose items differ along one axis alone. They are joined along it, and it is moved to the front."""

    rows: Tensor
    axis: int
    sizes: Tensor  # An int64 for each item.

    @property
    def length(self) -> Size:
        return self.sizes.shape[0]

    @property
    def dtype(self) -> DType:
        return self.rows.dtype


@dataclass(frozen=True)
class Maybe:
    """An optional value that may be absent. One that is sure to be present is simply the value."""

    present: Tensor
    value: Value | None  # None if it is sure to be absent.


Items: TypeAlias = Listed | Stacked | Packed
Value: TypeAlias = Tensor | Labels | Zipped | Items | Maybe


def absent() -> Maybe:
    return Maybe(build.constant(False), None)


def maybe(present: Tensor, value: Value) -> Value:
    known = build.scalar_of(present)
    return Maybe(present, value) if known is None else value if known else absent()


def element_of(optional: Value) -> Value:
    """A run fails here if it is absent."""
    if not isinstance(optional, Maybe):
        return optional
    build.require(control.truth(optional.present, "device"), "its input is absent")
    assert optional.value
    return optional.value


def type_of(value: Value) -> str:
    """As ONNX writes it."""
    match value:
        case Tensor():
            return onnx_type(value.dtype.value)
        case Labels():
            return onnx_type("string")
        case Zipped():
            return "seq(map)"
        case Listed() | Stacked() | Packed():
            return f"seq({onnx_type(value.dtype.value)})"
        case Maybe():
            return f"optional({type_of(value.value) if value.value else ''})"


def tensors_in(value: Value | None) -> list[Tensor]:
    if value is None or isinstance(value, Tensor):
        return [value] if value else []
    fields = (part for field in vars(value).values() for part in (field if isinstance(field, tuple) else [field]))
    return [x for part in fields if isinstance(part, Value) for x in tensors_in(part)]
