"""A CPU's microkernel: a block of MR rows by NR vectors of a matrix product, which stays in the vector registers.

Each step along K loads NR vectors of the second operand, and broadcasts MR elements of the first against them. With
8-bit operands, what a lane holds and what is broadcast is a word of 2 or 4 elements that are adjacent along K.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trivet.compiler.ir import I32, DType, Load
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import ClearFragment, Mma, MoveFragment
from trivet.targets import MatrixUnit, Target
from trivet.targets.units import vector_fma

_MOST_ROWS = 10  # Each row's address takes a general register.
_MOST_VECTORS = 8


@dataclass(frozen=True)
class VectorUnit:
    """A CPU's multiply-add, with the types of the registers that it takes."""

    unit: MatrixUnit
    lhs: DType
    rhs: DType
    sums: DType

    @staticmethod
    @functools.cache
    def of(target: Target, lhs: DType, rhs: DType) -> "VectorUnit":
        unit = target.unit_for_pair(lhs.value, rhs.value)
        if unit is None or unit.k == 1:
            dtype = lhs.arithmetic
            return VectorUnit(vector_fma(lanes_of(target, dtype)), dtype, dtype, dtype)
        return VectorUnit(unit, lhs, rhs, I32) if unit.k == 4 else VectorUnit(unit, DType.I16, DType.I16, I32)

    @property
    def lanes(self) -> int:
        return self.unit.n

    @property
    def depth(self) -> int:
        """How many elements along K one multiply-add takes."""
        return self.unit.k

    @property
    def is_fused(self) -> bool:
        """If not, its products pass through a register on their way to the sums."""
        return self.unit.name not in ("vpmaddwd", "pairwise_dot")


@dataclass(frozen=True, kw_only=True)
class CpuCosts:
    """Of one core. Its multiply-adds, loads and copies are of whole vectors."""

    fmas_per_cycle: float = 2
    loads_per_cycle: float = 1.8
    fma_latency: float = 4.5
    l2_bytes_per_cycle: float = 24
    l3_bytes_per_cycle: float = 24
    accumulator_cycles: float = 1.5  # To load and store one, around each call of the microkernel.
    call_cycles: float = 30
    copy_cycles: float = 3
    widen_cycles: float = 7  # To convert a vector of halves as it is copied.
    widen_bytes_cycles: float = 0.4  # To load a vector of bytes as 16-bit integers.
    unpack_cycles: float = 0.6  # To make a vector of floats from a word of codes.
    copy_run_cycles: float = 4  # To find a run of adjacent elements, and see whether it is padding.
    copy_line_cycles: float = 100  # Until the hardware has begun to prefetch a line of an image.
    softmax_row_cycles: float = 30
    softmax_vector_cycles: float = 12
    merge_cycles: float = 2  # For each output of attention, in each part of the keys.
    workgroup_cycles: float = 300

    def microkernel(self, target: Target, mr: int, nr: int, k: float, unpacking: float = 0) -> float:
        """The cycles of one call, whose second operand streams from the L2 cache. `unpacking` is for each vector."""
        streaming = nr * target.vector_bytes / self.l2_bytes_per_cycle
        loading = (mr + nr) / self.loads_per_cycle
        step = max(nr * (mr / self.fmas_per_cycle + unpacking), loading, streaming, self.fma_latency) + loading / 32
        return k * step + self.accumulator_cycles * mr * nr + self.call_cycles

    def copy(self, dtype: DType) -> float:
        return self.copy_cycles + self.widen_cycles * dtype.is_half

    def launch(self, target: Target, workgroups: int, cycles: float) -> float:
        """The number of cores is not known until it runs. On a typical machine, each idles for half a workgroup."""
        return (cycles + self.workgroup_cycles) * (workgroups + target.processors / 2)


CPU_COSTS = CpuCosts()


def lanes_of(target: Target, dtype: DType) -> int:
    """How many elements fill a vector register, in the type that `dtype` is computed in."""
    return target.vector_bytes // dtype.arithmetic.itemsize


def register_blocks(target: Target, rows: int, vectors: int, spare: int = 0) -> Iterator[tuple[int, int]]:
    """The choices of MR and NR for a product of that size: for each NR, the few tallest that the registers hold."""
    for nr in range(1, min(vectors, _MOST_VECTORS) + 1):
        tallest = min((target.registers - spare - nr - 1) // nr, _MOST_ROWS, rows)
        yield from ((mr, nr) for mr in range(tallest, max(2 * tallest // 3 - 1, 0), -1))


class Microkernel:
    def __init__(self, b: Builder, unit: VectorUnit, mr: int, nr: int) -> None:
        self._b, self._nr, self._unit = b, nr, unit.unit
        self._row = b.private("a", unit.sums, 1, (self._unit, "a"))[0]
        self._columns = b.private("b", unit.rhs, nr, (self._unit, "b"))
        self._sums = b.private("c", unit.sums, mr * nr, (self._unit, "c"))

    def clear(self) -> None:
        for n in range(self._sums.size):
            self._b.emit(ClearFragment(self._sums[n]))

    def load(self, places: Sequence[Load]) -> None:
        """`places` has the start of each vector, row by row."""
        for n, place in enumerate(places):
            self._move(self._sums[n], place)

    def store(self, places: Sequence[Load]) -> None:
        for n, place in enumerate(places):
            self._move(place, self._sums[n])

    def update(self, lhs: Sequence[Load], rhs: Sequence[Load]) -> None:
        """Add the outer product of an element for each row, and a vector for each column, which may need widening."""
        for j, source in enumerate(rhs):
            self._move(self._columns[j], source)
        for i, source in enumerate(lhs):
            self._move(self._row, source)
            for j in range(self._nr):
                self._b.emit(Mma(self._unit, self._sums[i * self._nr + j], self._row, self._columns[j]))

    def _move(self, place: Load, source: Load) -> None:
        self._b.emit(MoveFragment(place, source, 0))
