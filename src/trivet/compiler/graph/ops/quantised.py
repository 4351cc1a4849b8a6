"""The ops that convert between numbers and *codes*: a code stands for `(code - zero) * scale`."""

from dataclasses import dataclass

from trivet.compiler.graph.ops.inlinable import Pointwise, Read, broadcast_index
from trivet.compiler.graph.ops.products import MatMul
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import F32, I32, DType, Expr, Index, apply, clamp, select
from trivet.compiler.ir.narrow import saturate


@dataclass(frozen=True)
class Quantize(Pointwise):
    """The codes for (x, scale, zero). The quotient is first rounded to the type `precision`."""

    to: DType
    precision: DType = F32
    saturate: bool = True  # If not, a float code overflows as a cast does.

    def apply(self, *values: Expr) -> Expr:
        x, scale = (value.to(self.precision).to(self.precision.arithmetic) for value in values[:2])
        if not self.to.is_float:  # A GPU divides zero slowly, and padding and ReLUs make many.
            x = select(x.equals(0), scale * 0.25, x)
        quotient, zero = (x / scale).to(self.precision).to(x.dtype), values[2].to(x.dtype)
        if not self.to.is_float:
            code = clamp(apply("round", quotient) + zero, *self.to.limits)
        else:
            code = saturate(quotient + zero, self.to) if self.saturate else quotient + zero
        return code.to(self.to).to(self.to.arithmetic)


@dataclass(frozen=True)
class Dequantize(Pointwise):
    """The numbers for (codes, scale, zero). With a scale of int32, they are integers too.

    Only constants keep their `blocks`, which say for each axis how many adjacent codes share a scale and a zero point.
    """

    blocks: tuple[int, ...] = ()

    def apply(self, *values: Expr) -> Expr:
        code, scale, zero = values
        whole = I32 if code.dtype is zero.dtype is I32 else scale.dtype  # A float holds any smaller integer.
        return (code.to(whole) - zero.to(whole)).to(scale.dtype) * scale

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        codes, *parameters = result.inputs
        block = tuple(i // size for i, size in zip(index, self.blocks, strict=True)) if self.blocks else index
        return self.apply(read(codes, index), *(read(x, broadcast_index(block, x.shape)) for x in parameters))


@dataclass(frozen=True)
class Requantize(Pointwise):
    """The codes for (zero, shift, x, factor, ...): `shift` plus each x times its factor, rounded, plus `zero`."""

    to: DType
    limits: tuple[int, int] | None  # Float codes have none but those of their type.

    def apply(self, *values: Expr) -> Expr:
        zero, total, *terms = values
        for x, factor in zip(terms[::2], terms[1::2], strict=True):
            total = x.to(F32) * factor + total
        code = clamp(apply("round", total) + zero, *self.limits) if self.limits else saturate(total, self.to)
        return code.to(self.to).to(self.to.arithmetic)


def multiplies_codes(tensor: Tensor) -> bool:
    return isinstance(tensor.op, MatMul) and all(x.dtype.itemsize == 1 for x in tensor.inputs)


def widens_codes(tensor: Tensor) -> bool:
    """Whether it dequantises bytes that were computed, which are better stored than its result is."""
    codes = tensor.inputs[0] if isinstance(tensor.op, Dequantize) else None
    return codes is not None and codes.dtype.itemsize == 1 and bool(codes.inputs)
