"""Operands that TMA, Hopper's Tensor Memory Accelerator, can load: those whose index proves a strided array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from trivet.compiler.ir import (
    F32,
    TF32,
    TRUE,
    ZERO,
    Apply,
    Buffer,
    DType,
    Expr,
    Index,
    Load,
    NotStaticError,
    Shape,
    Size,
    Var,
    as_expr,
    as_size,
    ceil_div,
    divides,
    is_static,
    loads,
    static,
    symbols_in,
    unflatten,
)
from trivet.compiler.ir.affine import strides_of
from trivet.compiler.ir.sizes import tabulate
from trivet.compiler.kernels.problem import LoadFunction
from trivet.compiler.kernels.windows import ConvAxis, ConvWindows
from trivet.targets import TensorMap

# The limits of `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`.
_ALIGNMENT = 16  # Strides and offsets must be multiples of this many bytes.
_MAX_BATCH_AXES = 3
_MAX_TRAVERSAL_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # By the number of spatial axes.


class StridedArray(NamedTuple):
    """An array of floats, halves or bytes. Its axes go outermost first, and one of size 1 has the stride 0."""

    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape
    rounded: bool = False  # TMA rounds its floats to TF32.

    @staticmethod
    def of(value: Expr, axes: Sequence[Expr]) -> StridedArray | None:
        """The array that `value` is an element of, if its index is a sum of multiples of these coordinates."""
        load = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
        if not (isinstance(load, Load) and load.dtype.arithmetic in (F32, DType.I8, DType.U8) and load.guard is TRUE):
            return None
        terms, offset = strides_of(load.index)
        strides = tuple(as_size(terms.pop(axis, 0)) for axis in axes)
        multiple = _ALIGNMENT // load.dtype.itemsize
        aligned = all(n.lo >= 0 and divides(multiple, n) for n in map(as_expr, (offset, *strides[:-1])))
        if terms or strides[-1] != 1 or not aligned:
            return None
        shape = tuple(size for axis in axes if (size := _size_of(axis)) is not None)
        broadcasts = any(size != 1 and stride == 0 for size, stride in zip(shape, strides, strict=False))
        return None if len(shape) < len(axes) or broadcasts else StridedArray(load.buffer, offset, shape, strides)

    @property
    def axes(self) -> list[tuple[Size, Size]]:
        """The size and stride of each axis, innermost first."""
        return list(zip(self.shape, self.strides, strict=True))[::-1]

    def tensor_map(
        self, parameters: Sequence[Buffer], axes: Sequence[tuple[Size, Size]], box: tuple[int, ...]
    ) -> TensorMap[Size]:
        """A map of the array's memory with these sizes and strides, innermost first."""
        itemsize, shape = self.buffer.dtype.itemsize, tuple(size for size, _ in axes)
        strides = tuple(_ALIGNMENT if stride == 0 else itemsize * stride for _, stride in axes[1:])
        dtype = {1: DType.U8, 2: DType.F16, 4: TF32 if self.rounded else F32}[itemsize]
        return TensorMap(parameters.index(self.buffer), itemsize * self.offset, shape, strides, box, dtype=dtype.value)


def _size_of(coordinate: Expr) -> Size | None:
    """How many values a coordinate takes, from 0 on, if that is plain."""
    match coordinate:
        case Var(size=size):
            return size
        case Apply("cast") if coordinate.lo >= 0:  # An index that was loaded, and clamped to its axis.
            return coordinate.hi + 1
        case _ if not symbols_in(coordinate, *(var.size for var in coordinate.free)):
            return coordinate.hi + 1 if coordinate.lo >= 0 else None
        case Apply("mod", (_, modulus)):
            return as_size(modulus)
        case Apply("floordiv", (whole, divisor)) if (count := _size_of(whole)) is not None:
            return ceil_div(count, divisor)
    return None


@dataclass(frozen=True)
class TmaOperand(ABC):
    """An operand of a matmul. Each TMA load copies one *box* of it, of some rows by `block_k`, to shared memory."""

    array: StridedArray

    @property
    def segment(self) -> int:
        """K is made of contiguous segments of this length. No box spans two of them."""
        return static(self.array.shape[-1])

    @property
    def pads_segments(self) -> bool:
        """Whether a box may run past the end of a segment, since it reads zeros there."""
        return True

    def read_as(self, dtype: DType) -> Self | None:
        """The operand of a unit that multiplies this type, if TMA can give it that."""
        if self.array.buffer.dtype is not dtype.storage:
            return None
        return replace(self, array=self.array._replace(rounded=dtype is TF32))

    @property
    @abstractmethod
    def trait(self) -> int:
        """Its part of a problem's signature. Operands of the same trait and size have the same schedules."""

    @abstractmethod
    def tensor_map(self, parameters: Sequence[Buffer], rows: int, block_k: int) -> TensorMap[Size]: ...

    @abstractmethod
    def coordinates(self, matrix: Expr, row: Expr, segment: Expr, k: Expr) -> tuple[Index, Index]:
        """The tensor coordinates of the box that starts at `k` within a segment, and its im2col offsets, if any."""


@dataclass(frozen=True)
class TiledTmaOperand(TmaOperand):
    """A batch of matrices, or one that the whole batch shares, for TMA's tiled mode.

    `wgmma` gives each thread two adjacent columns. For a wider `vector_width`, two more axes of the map permute
    the rows as they are loaded, in the way that `WarpgroupMma.permute_column` describes.
    """

    batch_axes: tuple[LoadFunction, ...]  # Each gives one coordinate of a matrix from its number.
    vector_width: int = 2
    parts: int = 1  # A box is only one of this many equal parts of a tile.

    @staticmethod
    def of(operand: LoadFunction) -> TiledTmaOperand | None:
        matrix, row, k = operand.parameters
        terms = (atom for load in loads(operand.value) for atom in strides_of(load.index)[0])
        batch = [atom for atom in terms if atom.free <= {matrix}][:_MAX_BATCH_AXES]
        array = StridedArray.of(operand.value, [*batch, row, k]) if is_static(k.size) else None
        return array and TiledTmaOperand(array, tuple(LoadFunction((matrix,), axis) for axis in batch))

    @property
    def can_permute(self) -> bool:
        """Whether its map has two axes to spare."""
        return len(self.batch_axes) <= _MAX_BATCH_AXES - 2

    @property
    def trait(self) -> int:
        return 2 * bool(self.batch_axes) + (self.array.buffer.space == "weight")

    def tensor_map(self, parameters: Sequence[Buffer], rows: int, block_k: int) -> TensorMap[Size]:
        line, (height, pitch), *batch = axes = self.array.axes
        width, ones = self.vector_width, [1] * len(batch)
        if width == 2:
            return self.array.tensor_map(parameters, axes, (block_k, rows // self.parts, *ones))
        permuted: list[tuple[Size, Size]] = [(2, pitch), (height // width, width * pitch), (width // 2, 2 * pitch)]
        box = block_k, 2, rows // width, width // 2 // self.parts, *ones
        return self.array.tensor_map(parameters, [line, *permuted, *batch], box)

    def coordinates(self, matrix: Expr, row: Expr, segment: Expr, k: Expr) -> tuple[Index, Index]:
        return self.part_coordinates(matrix, row, k, ZERO, 0), ()

    def part_coordinates(self, matrix: Expr, row: Expr, k: Expr, part: Expr, rows: int) -> Index:
        """The coordinates of one part of the tile of `rows` that starts at `row` and `k`."""
        width, batch = self.vector_width, [axis(matrix) for axis in reversed(self.batch_axes)]
        if width == 2:
            return k, row + part * (rows // self.parts), *batch
        return k, ZERO, row // width, part * (width // 2 // self.parts), *batch


@dataclass(frozen=True)
class Im2colTmaOperand(TmaOperand):
    """The windows of a batch of images, for TMA's im2col mode. A segment of K is the channels of one tap."""

    axes: tuple[ConvAxis, ...]
    groups: int  # Each is one matrix.

    @staticmethod
    def of(windows: ConvWindows) -> Im2colTmaOperand | None:
        array = StridedArray.of(windows.image.value, windows.image.parameters)
        operand = array and Im2colTmaOperand(array, windows.axes, windows.groups)
        return operand if operand and operand.within_limits and not any(windows.margins) else None

    @property
    def segment(self) -> int:
        return super().segment // self.groups

    @property
    def pads_segments(self) -> bool:
        return self.groups == 1

    @property
    def trait(self) -> int:
        return 4

    @property
    def corners(self) -> tuple[Shape, Shape]:
        """Where the first window starts, and where the last does relative to the last pixel, innermost axis first."""
        axes = list(zip(self.axes, self.array.shape[1:], strict=False))[::-1]
        upper = tuple(as_size((axis.positions - 1) * axis.stride - axis.padding - (size - 1)) for axis, size in axes)
        return tuple(-axis.padding for axis, _ in axes), upper

    @property
    def within_limits(self) -> bool:
        limit = 1 << _CORNER_BITS.get(len(self.axes), 0)
        try:
            corners = [2 * tabulate(as_expr(corner))[1] for corner in sum(self.corners, ())]
        except NotStaticError:
            return False
        corners_fit = all(-limit <= corner.min() and corner.max() < limit for corner in corners)
        taps_fit = all(axis.span(1) <= limit and axis.stride <= _MAX_TRAVERSAL_STRIDE for axis in self.axes)
        aligned = self.segment * self.array.buffer.dtype.itemsize % _ALIGNMENT == 0
        return len(self.axes) in _CORNER_BITS and corners_fit and taps_fit and aligned

    def tensor_map(self, parameters: Sequence[Buffer], rows: int, block_k: int) -> TensorMap[Size]:
        steps, (lower, upper) = tuple(axis.stride for axis in reversed(self.axes)), self.corners
        tiled = self.array.tensor_map(parameters, self.array.axes, (block_k, rows))
        return replace(tiled, steps=steps, lower=lower, upper=upper)

    def coordinates(self, matrix: Expr, row: Expr, segment: Expr, k: Expr) -> tuple[Index, Index]:
        # A tile may lie wholly past the last image, so the index allows for one more.
        image, *position = unflatten(row, [self.array.shape[0] + 1, *(axis.positions for axis in self.axes)])
        taps = unflatten(segment, [axis.taps for axis in self.axes])
        start = [p * axis.stride - axis.padding for p, axis in zip(position, self.axes, strict=True)]
        offsets = [tap * axis.dilation for tap, axis in zip(taps, self.axes, strict=True)]
        return (matrix % self.groups * self.segment + k, *reversed(start), image), tuple(reversed(offsets))
