"""What the main loops of the contract template are given."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from trivet.compiler.ir import Apply, Buffer, DType, Load, loads, walk
from trivet.compiler.kernels.boxes import Boxes, Matrices, Sliding
from trivet.compiler.kernels.problem import Loader, Looped
from trivet.compiler.kernels.tiles import lies_transposed
from trivet.compiler.kernels.windows import Windows


class Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Contraction(Looped):
    """`store(batch, i, j, sum of lhs(batch, i, k) * rhs(batch, j, k))`, for operands stored as `dtype`."""

    template = "contract"

    shape: Sizes
    dtype: DType
    lhs: Loader
    rhs: Loader
    windows: Windows | None  # What `lhs` is, if this is a convolution.

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape)

    @property
    def traits(self) -> tuple[int, ...]:
        geometry = self.windows.traits if self.windows else ()
        return self.dtype.itemsize, *self.transposed, *geometry, *(x.kind for x in self.boxes or ())

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape)

    @functools.cached_property
    def epilogue_size(self) -> tuple[int, int]:
        """The operations for each result, and the inputs that it reads."""
        values = [store.value for store in self.store.stores]
        operations = sum(isinstance(node, Apply) and node.dtype.is_float for node in walk(values))
        return operations, sum(load.buffer.space == "input" for load in loads(*values))

    @functools.cached_property
    def traffic_bytes(self) -> int:
        batch, m, n, k = self.shape
        depth = k // math.prod(axis.taps / axis.stride for axis in self.windows.axes) if self.windows else k
        return int(batch * (m * depth + n * k + m * n * (1 + self.epilogue_size[1])) * self.dtype.itemsize)

    def overwritable(self) -> tuple[Buffer, Buffer] | None:
        if len(self.store.stores) > 1:
            return None
        (store,) = self.store.stores
        result = store.place.buffer
        read, multiplied = (
            [node for node in walk(values) if isinstance(node, Load)]
            for values in ([store.value], [self.lhs.value, self.rhs.value])
        )
        for load in loads(store.value):
            buffer = load.buffer
            alike = (buffer.space, buffer.dtype, buffer.size) == ("input", result.dtype, result.size)
            once = sum(other.buffer == buffer for other in read + multiplied) == 1
            if alike and once and load.index is store.place.index:
                return result, buffer
        return None

    @property
    def converts(self) -> bool:
        """Whether it is a convolution that must gather and round its image's pixels."""
        return self.windows is not None and not isinstance(self.windows.image.value.to(self.dtype), Load)

    @functools.cached_property
    def transposed(self) -> tuple[bool, bool]:
        return lies_transposed(self.lhs), lies_transposed(self.rhs)

    @functools.cached_property
    def boxes(self) -> tuple[Boxes, Matrices] | None:
        """The operands as a copy engine can take them, if it can take both."""
        lhs, rhs = Matrices.of(self.lhs) or (self.windows and Sliding.of(self.windows)), Matrices.of(self.rhs)
        return (lhs, rhs) if lhs and rhs and lhs.array.buffer.dtype is rhs.array.buffer.dtype is self.dtype else None
