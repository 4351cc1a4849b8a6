"""A matrix of weights as the matrix-vector mainloop sees it: lines of 16-byte vectors, loaded straight to registers."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trivet.compiler.graph.ops.packed import as_integer
from trivet.compiler.ir import (
    F32,
    U32,
    ZERO,
    Buffer,
    Const,
    DType,
    Expr,
    Load,
    Var,
    bitcast,
    ceil_div,
    divides,
    guarded,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Store
from trivet.compiler.kernels.contract.fusions import Weights
from trivet.compiler.kernels.contract.packed import PackedOperand
from trivet.compiler.kernels.lookahead import Lookahead
from trivet.compiler.kernels.problem import LoadFunction
from trivet.compiler.kernels.unpacking import unpack_pair
from trivet.compiler.kernels.vectors import access_width, write
from trivet.targets import Target

VECTOR_BYTES = 16
_WORDS = VECTOR_BYTES // 4
_EXPONENT_BITS = 0xFF << 23


@dataclass(frozen=True)
class Position:
    """Which vector of which matrix a lane loads, in terms of the mainloop's variables."""

    matrix: Expr
    column: Expr
    vector: Expr
    valid: Expr  # Whether the column exists.


@dataclass(frozen=True)
class Held:
    """The vectors that a lane holds. A vector is a few *pieces*, and these values are those of the current piece."""

    registers: Sequence[Lookahead]
    dot: Callable[[Expr, Sequence[Expr]], Expr]  # A sum, plus the piece's weights times as many inputs.
    to_fragment: Callable[[Buffer, Callable[[Expr], Expr]], None]  # Put each element at an index of a fragment.


class WeightStream(ABC):
    per_vector: int  # Weights.
    per_piece: int
    registers: float  # For each vector in flight.
    itemsize: float  # With its share of a scale and a zero point.
    is_packed = False

    @staticmethod
    @functools.lru_cache(maxsize=64)  # A cost model asks for each of a problem's schedules.
    def of(weights: Weights, dtype: DType) -> WeightStream:
        return _Packed(weights, dtype) if isinstance(weights, PackedOperand) else _Plain(weights, dtype.storage)

    def is_vectorised(self, target: Target) -> bool:
        """Whether its lines lie in memory as whole, aligned vectors."""
        return True

    def order(self, k: Expr) -> Expr:
        """How many weights of its line the pieces give before the one at k."""
        return k

    def fragments(self, b: Builder, dtype: DType, size: int) -> Buffer:
        """Registers for this many elements of a matrix unit's operands."""
        return b.private("fragments", dtype, size)

    @abstractmethod
    def hold(self, b: Builder, at: Position, piece: Var, *loops: Var) -> Held: ...


class _Plain(WeightStream):
    def __init__(self, load: LoadFunction, dtype: DType) -> None:
        self._load, self._dtype = load, dtype
        self.per_vector = self.per_piece = VECTOR_BYTES // dtype.itemsize
        self.registers, self.itemsize = _WORDS, dtype.itemsize

    def is_vectorised(self, target: Target) -> bool:
        (matrix, column, k), count = self._load.parameters, self.per_vector
        vector, elem = Var("vector", ceil_div(k.size, count), depth=1), Var("elem", count, depth=2)
        value = self._load(matrix, column, vector * count + elem).to(self._dtype)
        return divides(count, k.size) and isinstance(value, Load) and access_width(target, elem, value) == count

    def hold(self, b: Builder, at: Position, piece: Var, *loops: Var) -> Held:
        elem = b.var("elem", self.per_vector)
        k = at.vector * self.per_vector + elem
        value = guarded(self._load(at.matrix, at.column, k), at.valid & (k < self._load.shape[-1]))
        vector = Lookahead(b, value.to(self._dtype), elem, *loops)

        def dot(total: Expr, inputs: Sequence[Expr]) -> Expr:
            return sum((vector.at(Const(i)).to(F32) * x for i, x in enumerate(inputs)), total)

        def to_fragment(fragments: Buffer, index: Callable[[Expr], Expr]) -> None:
            write(b, [Store(fragments[index(elem)], vector.value)], elem)

        return Held([vector], dot, to_fragment)


class _Packed(WeightStream):
    """A piece is a word. Its codes come in *runs*, which are adjacent along K."""

    is_packed = True

    def __init__(self, operand: PackedOperand, dtype: DType) -> None:
        self._operand, self._layout, self._dtype = operand, operand.layout, dtype
        self.per_piece, self._runs = self._layout.per_word, self._layout.fields
        self.per_vector = _WORDS * self.per_piece
        self._blocks = max(1, self._layout.lanes * self.per_piece // operand.block)  # That a word has codes of.
        tables = 1 + (not operand.symmetric)
        self.registers = _WORDS + tables * max(1, self._layout.lanes * self.per_vector // operand.block // 2)
        self.itemsize = operand.itemsize

    def order(self, k: Expr) -> Expr:
        (word, shift), bits, run = self._layout.locate(k), self._layout.bits, self._layout.run
        return word * self.per_piece + shift % (32 // run) // bits * run + shift // (32 // run)

    def fragments(self, b: Builder, dtype: DType, size: int) -> Buffer:
        return (
            b.private("fragments", U32, size // 2) if b.target.backend == "cuda" else super().fragments(b, dtype, size)
        )

    def hold(self, b: Builder, at: Position, piece: Var, *loops: Var) -> Held:
        operand, layout, per_block = self._operand, self._layout, self._runs // self._blocks
        word, valid = at.vector * _WORDS + piece, at.valid & (at.vector * _WORDS < operand.words.shape[-1])

        def held(table: LoadFunction, index: Expr) -> Lookahead:
            return Lookahead(b, guarded(table(at.matrix, at.column, index), valid), piece, *loops)

        blocks = [
            layout.position(word, Const(first), ZERO) // operand.block for first in range(0, self._runs, per_block)
        ]
        blocks = [ZERO] if operand.scales.shape[-1] == 1 else blocks
        words = held(operand.words, word)
        scales, zeros = ([held(table, block) for block in blocks] for table in (operand.scales, operand.zeros))

        def centred(n: int) -> Expr:
            run, element = divmod(n, layout.run)
            shift = element * (32 // layout.run) + run * layout.bits
            return _centred(words.value, shift, layout.bits, zeros[run // per_block].value)

        def dot(total: Expr, inputs: Sequence[Expr]) -> Expr:
            count = per_block * layout.run
            for block, scale in enumerate(scales):
                terms = (centred(n) * inputs[n] for n in range(block * count, (block + 1) * count))
                total += functools.reduce(operator.add, terms) * scale.value
            return total

        def to_fragment(fragments: Buffer, index: Callable[[Expr], Expr]) -> None:
            for run in range(self._runs):
                zero, scale = (table[run // per_block].value for table in (zeros, scales))
                if fragments.dtype is U32:
                    pair = unpack_pair(layout, self._dtype, words.value, run, zero, scale)
                    b.store(fragments[index(Const(2 * run)) // 2], pair)
                else:
                    for n in range(run * layout.run, (run + 1) * layout.run):
                        b.store(fragments[index(Const(n))], centred(n) * scale)

        return Held([words, *scales, *zeros], dot, to_fragment)


def _centred(word: Expr, shift: int, bits: int, zero: Expr) -> Expr:
    """A code less its zero point. It is masked into the fraction of a float in which its lowest bit is worth one."""
    if isinstance(zero, Const) and as_integer(zero) is None:  # A Vulkan driver may add it to the bias, and round it.
        return (word >> shift & (1 << bits) - 1).to(F32) - zero
    word, shift = word >> shift // 16 * 16 if shift >= 16 else word, shift % 16
    exponent = 23 - shift
    biased = bitcast((word | _EXPONENT_BITS) & ((127 + exponent) << 23 | (1 << bits) - 1 << shift), F32)
    return biased - 2.0**exponent - zero if as_integer(zero) is None else biased - (zero + 2.0**exponent)
