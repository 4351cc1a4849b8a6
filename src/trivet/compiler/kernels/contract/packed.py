"""A second operand of packed codes, for the mainloops that unpack whole words of it."""

import functools
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import Const, DType, Load, loads
from trivet.compiler.kernels.problem import LoadFunction

_LEAST_BLOCK = 16  # One step of a matrix unit.


@dataclass(frozen=True)
class PackedOperand:
    """Its elements are `(code - zero) * scale`. Rows are padded to whole spans, with elements that are finite."""

    layout: ops.CodeLayout
    block: int  # A power of two, or else a whole row.
    words: LoadFunction  # Of the matrix, the row and the word.
    scales: LoadFunction  # These two give floats, of the matrix, the row and the block.
    zeros: LoadFunction

    @staticmethod
    def of(op: ops.Unpack, words: LoadFunction, *parameters: LoadFunction) -> "PackedOperand | None":
        """It is None for floats and odd blocks, which are left to the plain load function."""
        scales, zeros = (LoadFunction(x.parameters, x.value.to(DType.F32)) for x in parameters)
        regular = scales.shape[-1] == 1 or (op.block >= _LEAST_BLOCK and op.block.bit_count() == 1)
        return PackedOperand(op.layout, op.block, words, scales, zeros) if regular and not op.floats else None

    @property
    def symmetric(self) -> bool:
        """Whether all its blocks have one zero point."""
        return isinstance(self.zeros.value, Const)

    @functools.cached_property
    def tables(self) -> list[Load]:
        """What its zero points and scales are loaded from. A constant needs no load."""
        return loads(self.zeros.value, self.scales.value)

    @property
    def traits(self) -> tuple[int, ...]:
        return self.layout.bits, self.block

    @property
    def itemsize(self) -> float:
        """The bytes of an element, with its share of a scale and a zero point."""
        return self.layout.bits / 8 + sum(load.dtype.itemsize for load in self.tables) / self.block
