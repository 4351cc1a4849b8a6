"""Rounding a float matrix to the nearest codes, with a scale for each block of a row.

Codes of 4 bits also have a zero point, so that all 16 lie within their block's range. Codes of 8 bits need none.
"""

import numpy as np

from trivet.compiler.graph import build
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.graph.weights import constants_of, derived_by_rows, narrowed_scales
from trivet.compiler.ir import F16, F32, DType, ceil_div, static
from trivet.compiler.ir.semantics import Array

BLOCK = 32

_CODES = {4: DType.U4, 8: DType.I8}


def rounded(matrix: Tensor, bits: int) -> Tensor:
    """A constant matrix as a Dequantize of such codes. If it has an infinity or a NaN, it stays as it is."""
    (n, k), dtype = map(static, matrix.shape), _CODES[bits]
    grid, (least, most) = (n, ceil_div(k, BLOCK)), dtype.limits

    def steps(ends: Array) -> Array:
        low, high = ends.astype(np.float32).transpose(2, 0, 1) / np.float32(most)
        return np.asarray(np.maximum(-low, high) if least else high - low)

    def zero_points(ends: Array) -> Array:
        return np.rint(-ends[..., 0].astype(np.float32) / _divisors(steps(ends))).astype(np.uint8).view(dtype.numpy)

    def nearest(rows: Array, scales: Array, *zeros: Array) -> Array:
        codes = _blocks(rows)
        np.rint(np.divide(codes, _divisors(scales)[..., None], out=codes), out=codes)
        for zero in zeros:
            codes += zero.view(np.uint8).astype(np.float32)[..., None]
        return codes.clip(least, most, out=codes).astype(np.int8).view(dtype.numpy).reshape(len(rows), -1)[:, :k]

    ends = derived_by_rows("ends", [matrix], (*grid, 2), matrix.dtype, _ends, transient=False)
    (found,) = constants_of([ends])
    if not found.fact("finite", lambda: bool(np.isfinite(found.array).all())):
        return matrix
    scales = narrowed_scales(derived_by_rows(("scales", bits), [ends], grid, F32, steps, transient=False), F16)
    zeros = None if least else derived_by_rows("zero points", [ends], grid, dtype, zero_points, transient=False)
    codes = derived_by_rows(("codes", bits), [matrix, scales, *filter(None, [zeros])], (n, k), dtype, nearest)
    return build.dequantize(codes, scales, zeros, matrix.dtype, blocks=(1, BLOCK))


def _blocks(rows: Array) -> Array:
    floats = np.zeros((len(rows), ceil_div(rows.shape[1], BLOCK) * BLOCK), np.float32)
    floats[:, : rows.shape[1]] = rows
    return floats.reshape(len(rows), -1, BLOCK)


def _ends(rows: Array) -> Array:
    """The least and the greatest of zero and each block, found pair by pair: NumPy reduces short axes slowly."""
    low = high = _blocks(rows).ravel()
    for _ in range(BLOCK.bit_length() - 1):
        low, high = np.minimum(low[::2], low[1::2]), np.maximum(high[::2], high[1::2])
    return np.stack([np.minimum(low, 0), np.maximum(high, 0)], -1).reshape(len(rows), -1, 2)


def _divisors(scales: Array) -> Array:
    """A block of zeros has the scale zero."""
    return np.where(scales == 0, np.inf, scales.astype(np.float32))
