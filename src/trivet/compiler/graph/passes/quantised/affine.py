"""A tensor as an affine function of one or two others, with a factor and a shift for each channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.quantised.codes import moved_parameter
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import F32, F64, I32
from trivet.compiler.ir.semantics import Array


@dataclass(frozen=True)
class Affine:
    """`shift` plus each tensor times its factor. The tensors have one shape, and the arrays broadcast to that."""

    terms: tuple[tuple[Tensor, Array], ...]
    shift: Array

    @staticmethod
    def of(x: Tensor) -> Affine:
        return Affine(((x, np.ones(())),), np.zeros(()))

    def __mul__(self, factor: Array | float) -> Affine:
        return Affine(tuple((x, each * factor) for x, each in self.terms), self.shift * factor)

    def __add__(self, other: Affine) -> Affine:
        return Affine(self.terms + other.terms, self.shift + other.shift)

    def through(self, view: Tensor) -> Affine | None:
        arrays = []
        for array in (self.shift, *(factor for _, factor in self.terms)):
            ranked = build.constant(array.reshape((1,) * (view.inputs[0].rank - array.ndim) + array.shape), F64)
            if (moved := moved_parameter(ranked, view)) is None or not isinstance(moved.op, ops.Constant):
                return None
            arrays.append(moved.op.compact)
        terms = (build.make(view.op, [x], view.shape) for x, _ in self.terms)
        return Affine(tuple(zip(terms, arrays[1:], strict=True)), arrays[0])


def as_affine(x: Tensor, depth: int, *, corrections: bool) -> Affine:
    """As far as `depth` ops back. With `corrections`, it takes in the integers that are added to a product's total.

    A second term must be codes, so that no more is stored than would be anyway.
    """
    if (value := vector_of(x)) is not None:
        return Affine((), value)
    is_total = corrections and x.dtype is I32 and x.op == ops.Elementwise("add") and ops.multiplies_codes(x.inputs[0])
    if not depth or not (x.dtype is F32 or x.dtype.is_half or is_total):
        return Affine.of(x)

    def operand(number: int) -> Affine | None:
        found = as_affine(x.inputs[number], depth - 1, corrections=corrections)
        return found if isinstance(x.op, ops.View) or all(term.shape == x.shape for term, _ in found.terms) else None

    match x.op:
        case ops.Dequantize(blocks=()):
            scale, zero = map(vector_of, x.inputs[1:])
            if scale is not None and zero is not None and (codes := operand(0)):
                return (codes + Affine((), -zero)) * scale
        case ops.Bijection() if (a := operand(0)) and a.terms and a.terms[0][0] is not x.inputs[0]:
            return a.through(x) or Affine.of(x)
        case ops.Elementwise("add" | "sub" as function) if (a := operand(0)) and (b := operand(1)):
            total = a + (b if function == "add" else b * -1)
            if 0 < len(total.terms) <= 2 and sum(term.dtype.itemsize > 1 for term, _ in total.terms) <= 1:
                return total
        case ops.Elementwise("mul") if (a := operand(0)) and (b := operand(1)) and bool(a.terms) != bool(b.terms):
            return a * b.shift if a.terms else b * a.shift
        case ops.Elementwise("div") if (a := operand(0)) and (b := operand(1)) and not b.terms and b.shift.all():
            return a * (1 / b.shift)
    return Affine.of(x)


def vector_of(x: Tensor) -> Array | None:
    """Its elements, if it is a finite constant that varies along one axis at most."""
    op = build.unrepeated(x).op if isinstance(x.op, ops.Repeat) else x.op
    if not isinstance(op, ops.Constant) or op.count != max(op.stored, default=1):
        return None
    return values if np.isfinite(values := op.compact.astype(np.float64)).all() else None
