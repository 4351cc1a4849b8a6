"""What the mainloops of the contract template are given."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trivet.compiler.ir import F32, Apply, Buffer, DType, Load, Shape, Size, as_expr, capacity, loads, product, walk
from trivet.compiler.ir.affine import alignment
from trivet.compiler.kernels.contract.fusions import GemvFusions
from trivet.compiler.kernels.contract.packed import PackedOperand
from trivet.compiler.kernels.problem import LoadFunction, Mainloop, MainloopProblem
from trivet.compiler.kernels.tma import Im2colTmaOperand, TiledTmaOperand, TmaOperand
from trivet.compiler.kernels.vectors import is_column_major
from trivet.compiler.kernels.windows import ConvWindows
from trivet.targets import Target

_SMALL_FLOPS = 1 << 26


class GemmShape(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class ContractProblem(MainloopProblem):
    """`store(batch, i, j, sum of lhs(batch, i, k) * rhs(batch, j, k))`, for operands of the type `dtype`."""

    template = "contract"
    depends_on_size = *MainloopProblem.depends_on_size, "shape", "traffic_bytes"

    dtype: DType
    lhs: LoadFunction
    rhs: LoadFunction
    windows: ConvWindows | None  # What `lhs` is, if this is a convolution.
    rhs_dtype: DType | None = field(default=None, kw_only=True)  # Of 8-bit operands, the second may have its own type.
    packed: PackedOperand | None = field(default=None, kw_only=True)  # What `rhs` is, if it is packed codes.
    fusions: GemvFusions = field(default=GemvFusions(), kw_only=True)  # With any, there is only one mainloop.
    backwards: bool = field(default=False, kw_only=True)  # Its last rows are the likeliest to be in the cache.

    @property
    def operand_types(self) -> tuple[DType, DType]:
        return self.dtype, self.rhs_dtype or self.dtype

    @property
    def domain(self) -> Shape:
        return *self.lhs.shape[:2], *self.rhs.shape[1:]

    @functools.cached_property
    def shape(self) -> GemmShape:
        """The typical one."""
        return GemmShape(*self.sizes)

    @property
    def traits(self) -> tuple[int, ...]:
        first = () if self._is_grouped else (*self._geometry, *(() if self.dtype is F32 else self._tma_traits))
        return (
            self.dtype.trait,
            *self.transposed,
            *first,
            *(self.packed.traits if self.packed else ()),
            *self.fusions.traits,
        )

    @property
    def later_traits(self) -> tuple[int, ...]:
        """Those that the first release's tuning records lack. Only its multistage loop took groups or floats."""
        narrow = (0,) if self.tma_operands and not self.tma_operands[1].can_permute else ()
        if self._is_grouped:
            return *self._geometry, *self._tma_traits
        return *(self._tma_traits if self.dtype is F32 else ()), *narrow

    @property
    def signature(self) -> str:
        return super().signature + " + " * bool(self.later_traits) + " ".join(map(str, self.later_traits))

    @property
    def _is_grouped(self) -> bool:
        return self.windows is not None and self.windows.groups > 1

    @property
    def _geometry(self) -> tuple[int, ...]:
        return self.windows.traits if self.windows else ()

    @property
    def _tma_traits(self) -> tuple[int, ...]:
        return tuple(operand.trait for operand in self.tma_operands or ())

    @functools.cached_property
    def column_multiple(self) -> int:
        """A number that always divides N."""
        return alignment(as_expr(self.domain[2]))

    @property
    def flops(self) -> Size:
        return 2 * product(self.domain)

    def space(self, target: Target) -> list[Mainloop[Any]]:
        """The multistage loops have many schedules, which are not worth listing where another loop is sure to win.

        The plain one's are listed all the same where a tuning record of the first release may name one.
        """
        conv, gemm, gemv, patch, *hopper, unpacking, tf32x3, multistage = (
            mainloop.space(self, target) for mainloop in self.mainloops
        )
        if target.is_cpu:
            return [*conv, *gemm]
        if self.fusions:
            return list(gemv)
        patches, warp_specialized = list(patch), list(itertools.chain(*hopper))
        if self.packed and (in_registers := warp_specialized or list(unpacking)):
            return [*in_registers, *gemv]
        beaten = (patches and self.converts_pixels) or (warp_specialized and capacity(self.flops) > _SMALL_FLOPS)
        recorded = self.dtype is F32 or self._is_grouped
        portable = (multistage if recorded else ()) if beaten else (*tf32x3, *multistage)
        return [*patches, *warp_specialized, *portable, *gemv]

    @functools.cached_property
    def epilogue_size(self) -> tuple[int, int]:
        """How many operations the epilogue does for each element, and how many inputs it reads."""
        values = [store.value for store in self.store.stores]
        operations = sum(isinstance(node, Apply) and node.dtype.is_float for node in walk(values))
        return operations, sum(load.buffer.space == "input" for load in loads(*values))

    @functools.cached_property
    def traffic_bytes(self) -> int:
        batch, m, n, k = self.shape
        distinct_k = k // math.prod(axis.taps / axis.stride for axis in self.windows.axes) if self.windows else k
        weights = n * k * (self.packed or self.dtype).itemsize
        return int(batch * ((m * distinct_k + m * n * (1 + self.epilogue_size[1])) * self.dtype.itemsize + weights))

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
    def converts_pixels(self) -> bool:
        """Whether it is a convolution that must gather and round its image's pixels, instead of copying them."""
        return self.windows is not None and not isinstance(self.windows.image.value.to(self.dtype.storage), Load)

    @property
    def lhs_run(self) -> int:
        """How many adjacent elements along K are of one pixel, if it is a convolution, and else all of them."""
        return self.shape.k // math.prod(axis.taps for axis in self.windows.axes) if self.windows else self.shape.k

    @functools.cached_property
    def transposed(self) -> tuple[bool, bool]:
        return is_column_major(self.lhs), is_column_major(self.rhs)

    @functools.cached_property
    def tma_operands(self) -> tuple[TmaOperand, TiledTmaOperand] | None:
        """Both operands, if TMA can load both."""
        lhs = TiledTmaOperand.of(self.lhs) or (self.windows and Im2colTmaOperand.of(self.windows))
        rhs = TiledTmaOperand.of(self.rhs)
        lhs, rhs = lhs and lhs.read_as(self.dtype), rhs and rhs.read_as(self.operand_types[1])
        return (lhs, rhs) if lhs and rhs else None
