"""Operands as a copy engine sees them. A loader qualifies if its index proves that it reads a strided array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trivet.compiler.ir import TRUE, ZERO, Apply, Buffer, Expr, Index, Load, Shape, loads, unflatten
from trivet.compiler.ir.affine import terms_of
from trivet.compiler.kernels.problem import Loader
from trivet.compiler.kernels.windows import Axis, Windows
from trivet.targets import TensorMap

_VECTOR = 8  # Strides and offsets must be multiples of this many halves.
_MOST_DIGITS = 3
_LONGEST_STEP = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # By the number of axes that windows slide along.


class Strided(NamedTuple):
    """Halves in a buffer. Axes go outermost first; one of size 1 has the stride 0."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def of(value: Expr, axes: Sequence[Expr]) -> Strided | None:
        """The array that `value` is an element of, if its index is a sum of multiples of these coordinates."""
        load = value.args[0] if isinstance(value, Apply) and value.op == "cast" else None
        if not (isinstance(load, Load) and load.dtype.is_float and load.dtype.itemsize == 2 and load.guard is TRUE):
            return None
        terms, offset = terms_of(load.index)
        strides = tuple(terms.pop(axis, 0) for axis in axes)
        if terms or strides[-1] != 1 or any(n < 0 or n % _VECTOR for n in (offset, *strides[:-1])):
            return None
        if any(axis.lo < 0 or (axis.hi and not stride) for axis, stride in zip(axes, strides, strict=True)):
            return None
        return Strided(load.buffer, offset, tuple(axis.hi + 1 for axis in axes), strides)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The size and stride of each, innermost first."""
        return list(zip(self.shape, self.strides, strict=True))[::-1]

    def tensor_map(
        self, parameters: Sequence[Buffer], axes: Sequence[tuple[int, int]], box: Shape, *sliding: Shape
    ) -> TensorMap:
        """A map of these sizes and strides, innermost first."""
        shape, strides = tuple(size for size, _ in axes), tuple(2 * (stride or _VECTOR) for _, stride in axes[1:])
        return TensorMap(parameters.index(self.buffer), 2 * self.offset, shape, strides, box, *sliding)


@dataclass(frozen=True)
class Boxes(ABC):
    array: Strided

    @property
    def run(self) -> int:
        """The depth is made of runs of this length, and no box takes from two."""
        return self.array.shape[-1]

    @property
    @abstractmethod
    def kind(self) -> int:
        """Operands of one kind and size have the same schedules."""

    @abstractmethod
    def tensor_map(self, parameters: Sequence[Buffer], rows: int, depth: int) -> TensorMap: ...

    @abstractmethod
    def corner(self, matrix: Expr, row: Expr, run: Expr, k: Expr) -> tuple[Index, Index]:
        """The coordinates of the box that starts at `k` of a run, and its tap if it has one."""


@dataclass(frozen=True)
class Matrices(Boxes):
    """A batch of matrices, or one that the whole batch shares.

    One matrix may be read with its rows dealt out so that `lanes` adjacent ones become a thread's columns of a
    product, as `Product.gather` has them. Three more axes of the map do that.
    """

    digits: tuple[Loader, ...]  # A matrix's place along each outer axis, from its number.
    lanes: int = 2

    @staticmethod
    def of(loader: Loader) -> Matrices | None:
        matrix, row, k = loader.parameters
        terms = (atom for load in loads(loader.value) for atom in terms_of(load.index)[0])
        digits = [atom for atom in terms if atom.free == {matrix}][:_MOST_DIGITS]
        array = Strided.of(loader.value, [*digits, row, k])
        return array and Matrices(array, tuple(Loader((matrix,), digit) for digit in digits))

    @property
    def kind(self) -> int:
        return 2 * bool(self.digits) + (self.array.buffer.space == "weight")

    def tensor_map(self, parameters: Sequence[Buffer], rows: int, depth: int) -> TensorMap:
        line, (height, pitch), *_ = axes = self.array.axes
        if self.lanes == 2:
            return self.array.tensor_map(parameters, axes, (depth, rows, *[1] * len(self.digits)))
        block = 4 * self.lanes
        within = [(2, pitch), (4, self.lanes * pitch), (self.lanes // 2, 2 * pitch)]
        box = depth, *(size for size, _ in within), rows // block
        return self.array.tensor_map(parameters, [line, *within, (height // block, block * pitch)], box)

    def corner(self, matrix: Expr, row: Expr, run: Expr, k: Expr) -> tuple[Index, Index]:
        if self.lanes == 2:
            return (k, row, *(digit(matrix) for digit in reversed(self.digits))), ()
        return (k, ZERO, ZERO, ZERO, row // (4 * self.lanes)), ()


@dataclass(frozen=True)
class Sliding(Boxes):
    """The windows of a batch of images. A run is the channels of one tap."""

    axes: tuple[Axis, ...]

    @staticmethod
    def of(windows: Windows) -> Sliding | None:
        array = Strided.of(windows.image.value, windows.image.parameters)
        sliding = array and Sliding(array, windows.axes)
        return sliding if sliding and sliding.within_limits and not any(windows.margins) else None

    @property
    def kind(self) -> int:
        return 4

    @property
    def corners(self) -> tuple[Shape, Shape]:
        """Where the first window starts, and the last from the last pixel, innermost axis first."""
        axes = list(zip(self.axes, self.array.shape[1:], strict=False))[::-1]
        last = tuple((axis.positions - 1) * axis.stride - axis.before - (size - 1) for axis, size in axes)
        return tuple(-axis.before for axis, _ in axes), last

    @property
    def within_limits(self) -> bool:
        limit = 1 << _CORNER_BITS.get(len(self.axes), 0)
        corners_fit = all(-limit <= 2 * corner < limit for corner in sum(self.corners, ()))
        taps_fit = all(axis.span(1) <= limit and axis.stride <= _LONGEST_STEP for axis in self.axes)
        return len(self.axes) in _CORNER_BITS and corners_fit and taps_fit and self.run % _VECTOR == 0

    def tensor_map(self, parameters: Sequence[Buffer], rows: int, depth: int) -> TensorMap:
        steps = tuple(axis.stride for axis in reversed(self.axes))
        return self.array.tensor_map(parameters, self.array.axes, (depth, rows), steps, *self.corners)

    def corner(self, matrix: Expr, row: Expr, run: Expr, k: Expr) -> tuple[Index, Index]:
        # One image more than there are, since a tile may lie wholly past the end.
        image, *position = unflatten(row, [self.array.shape[0] + 1, *(axis.positions for axis in self.axes)])
        taps = unflatten(run, [axis.taps for axis in self.axes])
        start = [p * axis.stride - axis.before for p, axis in zip(position, self.axes, strict=True)]
        offsets = [tap * axis.dilation for tap, axis in zip(taps, self.axes, strict=True)]
        return (k, *reversed(start), image), tuple(reversed(offsets))
