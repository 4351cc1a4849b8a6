"""Weight-only quantisation: the weights of float matmuls, and embedding tables, stay packed in their own width.

A target has one layout for all its mainloops and its gathers, so plans for any number of rows share one copy.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.graph.weights import constants_of, derived_by_rows, narrowed_scales
from trivet.compiler.ir import F32, I32, U32, DType, ceil_div, product, round_up, static
from trivet.compiler.ir.semantics import Array
from trivet.targets import Target

_MOST_PADDING = 1.03
_ALIGNED_K = 8  # A GPU copies the other operand in vectors of up to this many elements.


class QuantisedMatrix(NamedTuple):
    """Constant codes, with a scale and a zero point for each tile of `blocks`. Those two may broadcast."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    blocks: tuple[int, ...]

    @classmethod
    def under(cls, x: Tensor) -> Self | None:
        """What `x` is, if it is a Dequantize of constants, or one that was transposed or cast."""
        match x.op:
            case ops.Dequantize(blocks) if constants_of(x.inputs) and x.inputs[0].dtype.bits in (2, 4, 8):
                codes, scales, zeros = x.inputs
                return cls(codes, scales, zeros, blocks or (1,) * x.rank) if scales.dtype.is_float else None
            case ops.Cast() if x.dtype.is_half or x.dtype is F32:
                return cls.under(x.inputs[0])
            case ops.Transpose(axes) if inner := cls.under(x.inputs[0]):
                codes, scales, zeros = (build.transpose(each, axes) for each in inner[:3])
                return cls(codes, scales, zeros, tuple(inner.blocks[axis] for axis in axes))
        return None

    def stacked(self) -> Self | None:
        """A batch of matrices as one, if its blocks lie along its rows."""
        *batch, k = self.codes.shape
        if len(batch) < 2 or max(self.blocks[:-1]) > 1:
            return self if len(batch) == 1 else None
        rows, widths = product(batch), [(x, x.shape[-1]) for x in self[1:3]]
        scales, zeros = (build.reshape(build.broadcast(x, (*batch, width)), (rows, width)) for x, width in widths)
        return type(self)(build.reshape(self.codes, (rows, k)), scales, zeros, (1, self.blocks[-1]))


def pack_weights(graph: Graph, target: Target, half: DType | None) -> Graph:
    """`half` is the type in which the precision stores floats, if it has one."""

    def packed(x: Tensor, user: Tensor) -> Tensor | None:
        found = QuantisedMatrix.under(x) if x.dtype.arithmetic is F32 else None
        matrix = found and found.stacked()
        weights = matrix and _packed(matrix, target, x.dtype, None if user.keep_fp32 else half)
        return weights and build.reshape(weights, x.shape)

    def rule(tensor: Tensor) -> Tensor | None:
        match tensor.op, tensor.inputs:
            case ops.Gather((*_, int())), (table, *indices) if weights := packed(table, tensor):
                return tensor.with_inputs(weights, *indices)
            case ops.MatMul(), (rows, x) if ops.windows_under(rows):
                # Filters are small beside their work, so each run expands them for the mainloops of floats.
                narrow = (found := QuantisedMatrix.under(x)) and found.codes.dtype.bits < 8 and packed(x, tensor)
                return tensor.with_inputs(rows, build.pack(narrow)) if narrow else None
            case ops.MatMul(), (rows, x) if weights := packed(x, tensor):
                if not target.is_cpu and x.rank == 2 and (padding := -static(x.shape[1]) % _ALIGNED_K):
                    rows = build.pack(build.pad_axis(rows, -1, 0, padding))
                    weights = replace(weights, shape=(x.shape[0], rows.shape[-1]))
                return tensor.with_inputs(rows, weights)
        return None

    return graph.rewrite(rule) if any(isinstance(x.op, ops.Dequantize) for x in graph.tensors()) else graph


def layout_for(target: Target, bits: int, k: int) -> ops.CodeLayout:
    """For `mma.sync` and `wgmma`, a lane's words are its fragments. It has fewer at a time if that spares padding."""
    if target.is_cpu:
        return ops.CodeLayout(bits)
    if target.backend != "cuda":
        return ops.CodeLayout(bits, run=2)
    *wide, narrowest = (ops.CodeLayout(bits, run=2, lanes=4, vector=words) for words in (4, 2, 1))
    return next((x for x in wide if round_up(k, x.span) <= _MOST_PADDING * round_up(k, narrowest.span)), narrowest)


def join_rows(matrices: Sequence[Tensor]) -> Tensor:
    """Constant matrices one below the other. Any packed ones must agree in `how_packed`."""
    first = matrices[0]
    if not isinstance(first.op, ops.Unpack):
        return build.concat(matrices, first.rank - 2)
    rows = sum(static(x.shape[0]) for x in matrices)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        value, *others = {build.scalar_of(x) for x in parts}
        same = value is not None and not others
        return build.full((rows, parts[0].shape[1]), value or 0, parts[0].dtype) if same else build.concat(parts, 0)

    inputs = tuple(map(joined, zip(*(x.inputs for x in matrices), strict=True)))
    return replace(first, inputs=inputs, shape=(rows, first.shape[1]))


def how_packed(matrix: Tensor) -> tuple[object, ...]:
    return (matrix.op, *(x.dtype for x in matrix.inputs)) if isinstance(matrix.op, ops.Unpack) else ()


def _packed(matrix: QuantisedMatrix, target: Target, dtype: DType, half: DType | None) -> Tensor | None:
    (codes, scales, zeros, (height, block)), kind = matrix, matrix.codes.dtype
    n, k = map(static, codes.shape)
    layout = layout_for(target, kind.bits, k)
    padded = round_up(k, layout.span)
    block = padded if scales.shape[1] == zeros.shape[1] == 1 else block
    if height > 1 and block < layout.per_word and max(map(static, (scales.shape[0], zeros.shape[0]))) > 1:
        return None  # The blocks run down the columns, so every few codes would need a scale of their own.
    bias = 0 if kind.is_float else -kind.limits[0]

    def words(rows: Array) -> Array:
        unsigned = np.zeros((len(rows), padded), np.uint8)
        unsigned[:, :k] = (rows.view(np.uint8) ^ bias) & (1 << kind.bits) - 1 if bias else rows.view(np.uint8)
        return layout.pack(unsigned)

    def for_blocks(x: Tensor) -> Tensor:
        blocks = ceil_div(padded, block)
        if x.shape[0] != 1:
            x = build.narrow(build.repeat(x, (x.shape[0] * height, x.shape[1])), 0, 0, n)
        if x.shape[1] != 1:
            x = build.pad_axis(x, 1, 0, blocks - static(x.shape[1]), 1)  # A scale of e8m0 can't be zero.
        return build.broadcast(x, (n, blocks))

    if not zeros.dtype.is_float:
        zeros = build.cast(build.add(build.cast(zeros, I32), bias), DType.U8) if bias else build.cast(zeros, DType.U8)
    inputs = (
        derived_by_rows(("pack", layout), [codes], (n, padded // layout.per_word), U32, words),
        for_blocks(narrowed_scales(scales, dtype if dtype.is_half else half)),
        for_blocks(_one_if_all_equal(zeros)),
    )
    return Tensor(ops.Unpack(layout, block, kind if kind.is_float else None), inputs, (n, k), dtype)


def _one_if_all_equal(zeros: Tensor) -> Tensor:
    """Some quantisers write every zero point of a symmetric matrix."""
    (op,) = constants_of([zeros])

    def only_value() -> float | None:
        values = op.compact
        return float(values.flat[0]) if (values == values.flat[0]).all() else None

    return zeros if (value := op.fact("only value", only_value)) is None else build.full((1, 1), value, zeros.dtype)
