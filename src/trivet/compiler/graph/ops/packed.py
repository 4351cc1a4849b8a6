"""Quantised weights as kernels read them: rows of 32-bit words, each of which holds several codes."""

from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph.ops.inlinable import Inlinable, Read
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import F32, U32, Apply, Const, DType, Expr, Index, bitcast, flatten
from trivet.compiler.ir.semantics import Array

_BIAS = 2.0**23  # Its last place is worth one.


@dataclass(frozen=True)
class CodeLayout:
    """Where in its row each code lies. A row is a whole number of spans, and codes are permuted only within one.

    Along K, a span goes by (word of a vector, field, lane, element of a run). In memory it goes by (lane, word of a
    vector). A run's codes are spread evenly over their word, so one shift and one mask isolate any *field* of it.
    With the defaults, codes are in their own order.
    """

    bits: int
    run: int = 1  # Adjacent codes that are unpacked together: two as halves, or four as bytes.
    lanes: int = 1  # They take the runs in turn, as those of a matrix unit do.
    vector: int = 4  # The adjacent words that one lane has of a span.

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def fields(self) -> int:
        """The runs in a word."""
        return self.per_word // self.run

    @property
    def span(self) -> int:
        return self.lanes * self.vector * self.per_word

    def locate(self, k: Expr) -> tuple[Expr, Expr]:
        """The word of a row that holds a code, and the bit at which it starts."""
        element, lane, field = k % self.run, k // self.run % self.lanes, k // (self.run * self.lanes) % self.fields
        word = (k // self.span * self.lanes + lane) * self.vector + k // (self.lanes * self.per_word) % self.vector
        return word, element * (32 // self.run) + field * self.bits

    def position(self, word: Expr, field: Expr, element: Expr) -> Expr:
        """The inverse: where along K an element of a field of a word belongs."""
        span, lane = word // (self.lanes * self.vector), word // self.vector % self.lanes
        digits = word % self.vector, field, lane, element
        return span * self.span + flatten(digits, (self.vector, self.fields, self.lanes, self.run))

    def pack(self, codes: Array) -> Array:
        """The words for rows of whole spans, of one code in each byte."""
        # The fields that share a byte are merged for all lanes at once. What is left is to permute each span's bytes.
        first, *others = codes.view(f"u{self.lanes * self.run}").reshape(-1, 8 // self.bits).T
        merged = first.copy()
        for number, field in enumerate(others, 1):
            merged |= field << number * self.bits
        places = np.arange(4 * self.lanes * self.vector).reshape(self.vector, -1, self.lanes, self.run)
        spans: Array = merged.view(np.uint8).reshape(-1, places.size).take(places.transpose(2, 0, 3, 1).ravel(), 1)
        return spans.view(np.uint32).reshape(len(codes), -1)


@dataclass(frozen=True)
class Unpack(Inlinable):
    """The matrix for (words, scales, zero points), which have its rows. It is never stored.

    An element is `(code - zero) * scale`, and a `block` of adjacent ones has one scale and one zero point.
    """

    layout: CodeLayout
    block: int
    floats: DType | None = None  # The type of the codes, unless they are unsigned integers.

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        (words, *parameters), (row, k) = result.inputs, index
        word, shift = self.layout.locate(k)
        code = read(words, (row, word)) >> shift.to(U32) & (1 << self.layout.bits) - 1
        scale, zero = (read(x, (row, k // self.block)).to(F32) for x in parameters)
        if self.floats:
            return (bitcast(code.to(DType.U8), self.floats).to(F32) - zero) * scale
        return dequantised(code, zero, scale)


def dequantised(code: Expr, zero: Expr, scale: Expr) -> Expr:
    """A GPU converts integers slowly, so the code is put in the fraction of a float where that is safe.

    A Vulkan driver may regroup constants, which would round a fractional zero point or a product with the bias.
    """
    if as_integer(zero) is None or isinstance(scale, Const):
        return (code.to(F32) - zero) * scale
    return (bitcast(code | bitcast(Const(_BIAS, F32), U32), F32) - (zero + _BIAS)) * scale


def as_integer(zero: Expr) -> Expr | None:
    """A zero point as a word, if it is known to be a code."""
    match zero:
        case Const(value) if value == int(value) >= 0:
            return Const(value, U32)
        case Apply("cast", (whole,)) if not whole.dtype.is_float:
            return whole.to(U32)
    return None
