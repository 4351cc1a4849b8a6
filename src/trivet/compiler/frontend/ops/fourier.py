"""Fourier transforms, as matmuls. A complex number is a last axis of size two."""

import math

import numpy as np

from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.ops.common import along, item, unsqueeze
from trivet.compiler.frontend.ops.windows import WindowAxis, im2col
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, mul, pad_axis
from trivet.compiler.ir import as_size, product, static
from trivet.compiler.ir.semantics import Array

_LONGEST_DIRECT = 512
"""A longer transform is made of shorter ones, if its length has factors."""

_LONGEST_PRIME = 4096

_TILT = 1e-18
"""Each root is turned clockwise by this angle, which is too small for any type to hold but in place of a zero.

Exporters write a phase as `atan(imag / real)`, plus pi only if `imag > 0`. With exact zeros, a negative number in a
real bin would then have the phase -pi where frameworks give pi, and a bin that cancels would be NaN.
"""


def _roots_of_unity(rows: int, columns: int, length: int, sign: int) -> Array:
    """Powers of a root of unity, each as the real matrix that multiplies by it: [rows, columns, 2, 2]."""
    angles = sign * 2 * np.pi / length * (np.outer(np.arange(rows), np.arange(columns)) % length)
    roots = np.exp(1j * angles).round(15) * (1 - 1j * _TILT)  # Rounding leaves only the tilt in their zeros.
    return np.stack([roots.real, -roots.imag, roots.imag, roots.real], -1).reshape(rows, columns, 2, 2)


def _transform(x: Tensor, sign: int, kept: int) -> Tensor:
    """The first `kept` frequencies of [*batch, length, 1 or 2]. A long transform is split as in Cooley-Tukey."""
    batch, (length, parts) = x.shape[:-2], map(static, x.shape[-2:])
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _LONGEST_DIRECT or factor == 1:
        if length > _LONGEST_PRIME:
            raise UnsupportedNodeError(f"a length with a prime factor as large as {length}")
        roots = _roots_of_unity(kept, length, length, sign)
        matrix = roots.swapaxes(1, 2)[..., :parts].reshape(kept * 2, length * parts)
        rows = build.reshape(x, (product(batch), length * parts))
        return build.reshape(build.matmul(rows, build.constant(matrix, x.dtype.arithmetic)), (*batch, kept, 2))
    rest = length // factor
    x = _transform(build.move_axis(build.reshape(x, (*batch, rest, factor, parts)), -2, -3), sign, rest)
    twiddles = build.constant(_roots_of_unity(factor, rest, length, sign), x.dtype.arithmetic)
    x = add(*(mul(unsqueeze(item(x, -1, part), -1), item(twiddles, -1, part)) for part in (0, 1)))
    x = build.move_axis(_transform(build.move_axis(x, -2, -3), sign, factor), -2, -3)
    return build.take(build.reshape(x, (*batch, length, 2)), len(batch), range(kept))


def _forward(node: Node, x: Tensor) -> Tensor:
    length = static(x.shape[-2])
    return _transform(x, -1, length // 2 + 1 if node.attribute("onesided") else length)


@lowers("DFT")
def _dft(node: Node) -> Tensor:
    x, inverse = node[0], node.attribute("inverse")
    (axis,) = node.integers(2, "axis") or [-2]
    axis = build.axis_of(axis, x.rank)
    build.require(
        axis < x.rank - 1 and static(x.shape[-1]) in (1, 2), "its last axis must hold real or complex numbers"
    )
    given, one_sided = x.shape[axis], inverse and node.attribute("onesided")
    x = build.move_axis(build.widen(x), axis, -2)
    (length,) = node.integers(1) or [static(2 * (given - 1) if one_sided else given)]
    build.require(length > 0, "its length must be positive")
    x = pad_axis(x, -2, 0, length - given)
    if one_sided:  # A frequency counts once more for its mirror image, and those beyond the middle not at all.
        counts = np.sign(np.arange(length)) + np.sign(length - 2 * np.arange(length))
        x = mul(x, along(build.constant(counts, x.dtype), 0, 2))
    y = build.div(_transform(x, 1, length), length) if inverse else _forward(node, x)
    return build.cast(build.move_axis(build.take(y, y.rank - 1, range(1)) if one_sided else y, -2, axis), node[0].dtype)


@lowers("STFT")
def _stft(node: Node) -> Tensor:
    x, window, (step,) = build.widen(node[0]), node.optional(2), node.required_integers(1)
    x = unsqueeze(x, -1) if x.rank == 2 else x
    _, size, parts = x.shape
    (length,) = node.integers(3) or [static(window.size if window else size)]
    build.require(
        step > 0 and length > 0 and static(parts) in (1, 2) and length <= size, "its frames do not fit its signal"
    )
    frames = im2col(x, [WindowAxis(size, length, step, 1, 0, 0, as_size((size - length) // step + 1))])
    return build.cast(_forward(node, mul(frames, along(window, 0, 2)) if window else frames), node[0].dtype)


@lowers("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Tensor:
    """Triangles whose corners lie on whole bins, evenly spaced on the mel scale."""
    bands, length, rate, lowest, highest = (np.asarray(node.known(position)).item() for position in range(5))
    build.require(min(length, rate) > 0, "its length and sample rate must be positive")
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    bins, left, peak, right = np.arange(length // 2 + 1)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, peak - left, right - peak)
    weights = np.maximum(1 - abs(bins - peak) / np.maximum(slopes, 1), 0)
    return build.constant(weights, dtype_of(node.attribute("output_datatype"), "The result of MelWeightMatrix"))
