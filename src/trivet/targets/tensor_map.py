"""The description of a tensor that TMA copies from. The driver encodes it as a `CUtensorMap`, a kernel's argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

SWIZZLE_ALIGNMENT = 1024
"""Every swizzle pattern repeats within this many bytes of shared memory, so a box may start at any multiple of it."""

SWIZZLE_BYTES = 32, 64, 128

ITEMSIZES = {"uint8": 1, "float16": 2, "float32": 4, "tfloat32": 4}
"""The types of a map. The first two serve any type of their size, and "tfloat32" rounds floats as it loads them."""

ROW_LENGTH = 16
OFFSET, SHAPE, STRIDES, LOWER, UPPER = 0, slice(1, 6), slice(6, 10), slice(10, 13), slice(13, 16)
"""Where `TensorMap.row` has each field. A table of such rows lets a run size and check all its maps at once."""

_Size = TypeVar("_Size", covariant=True)
_Other = TypeVar("_Other")


@dataclass(frozen=True)
class TensorMap(Generic[_Size]):
    """A tensor in one of a kernel's arguments, and the box that each copy takes from it.

    Axes go innermost first. A box is written to shared memory as rows of `box[0]` elements, swizzled over that length,
    which is one of `SWIZZLE_BYTES`. Whatever lies outside `shape` reads as zero.

    A map with `steps` is an im2col map of [channels, *image, batch]. Its box is [channels, pixels]: one filter tap of
    that many consecutive windows. Along each axis of the image, the corner of a window moves by `steps` from `lower`
    to the last pixel plus `upper`.

    Its sizes are expressions in the compiler, numbers or names of extents in a plan, and numbers for the driver.
    """

    argument: int
    offset: _Size  # In bytes, as are `strides`, which leave out the first axis.
    shape: tuple[_Size, ...]
    strides: tuple[_Size, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] = ()
    lower: tuple[_Size, ...] = ()
    upper: tuple[_Size, ...] = ()
    dtype: str = "float16"

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def swizzle_bytes(self) -> int:
        return self.box[0] * self.itemsize

    @property
    def row(self) -> tuple[_Size | int, ...]:
        """Its sizes, padded to five axes."""
        row: list[_Size | int] = [self.offset, *[1] * 5, *[0] * 10]
        for field, sizes in (SHAPE, self.shape), (STRIDES, self.strides), (LOWER, self.lower), (UPPER, self.upper):
            row[field.start : field.start + len(sizes)] = sizes
        return tuple(row)

    @property
    def is_fixed(self) -> bool:
        return all(isinstance(size, int) for size in self.row)

    def with_row(self, row: Sequence[int]) -> TensorMap[int]:
        fields = (SHAPE, self.shape), (STRIDES, self.strides), (LOWER, self.lower), (UPPER, self.upper)
        shape, strides, lower, upper = (tuple(row[field][: len(old)]) for field, old in fields)
        return TensorMap(self.argument, row[OFFSET], shape, strides, self.box, self.steps, lower, upper, self.dtype)

    def placeholder(self) -> TensorMap[int]:
        """A map of one element. It stands in for that of an empty tensor, which the driver would refuse."""
        rank, corner = len(self.shape), (0,) * len(self.steps)
        shape, strides = (1,) * rank, (16,) * (rank - 1)
        return TensorMap(self.argument, 0, shape, strides, self.box, self.steps, corner, corner, self.dtype)

    def with_sizes(self, convert: Callable[[_Size], _Other]) -> TensorMap[_Other]:
        shape, strides = tuple(map(convert, self.shape)), tuple(map(convert, self.strides))
        lower, upper = tuple(map(convert, self.lower)), tuple(map(convert, self.upper))
        return TensorMap(
            self.argument, convert(self.offset), shape, strides, self.box, self.steps, lower, upper, self.dtype
        )
