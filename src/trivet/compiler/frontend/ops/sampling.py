"""Ops that read an image between its pixels, at positions that another tensor gives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.ops.common import along, choice, item, quotient, unsqueeze
from trivet.compiler.frontend.ops.windows import window_axes
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, arange, div, elementwise, mul, pack, sub, widen
from trivet.compiler.ir import I32, I64, Const, Expr, as_expr, maximum, product

_CUBIC = -0.75
"""The slope of the cubic filter where it crosses zero."""


@dataclass(frozen=True)
class _Taps:
    """The pixels that each sample reads along one axis, and their weights, both as [*samples, taps]."""

    pixels: Tensor
    weights: Tensor

    @staticmethod
    def around(position: Tensor, mode: str = "linear") -> _Taps:
        position = unsqueeze(position, -1)
        if mode == "nearest":
            return _Taps(elementwise("round", position), build.full(position.shape, 1, position.dtype))
        offsets = [0, 1] if mode == "linear" else [-1, 0, 1, 2]
        pixels = add(elementwise("floor", position), build.constant(offsets, position.dtype))
        d = elementwise("abs", sub(pixels, position))
        return _Taps(pixels, sub(1, d) if mode == "linear" else cubic_weights(d, _CUBIC))


def cubic_weights(d: Tensor, slope: float) -> Tensor:
    """The cubic filter at distances of up to 2. It has this slope where it crosses zero."""
    near = add(mul(sub(mul(d, slope + 2), slope + 3), mul(d, d)), 1)
    far = mul(mul(sub(d, 1), slope), mul(beyond := sub(d, 2), beyond))
    return elementwise("select", elementwise("le", d, 1), near, far)


def _sample(images: Tensor, image_index: Tensor, taps: Sequence[_Taps]) -> Tensor:
    """Weighted sums of the pixels of [images, channels, *sizes] as [*samples, channels]; zeros beyond the edges.

    `image_index` names the image of each sample.
    """
    rank = len(taps)

    def on_own_axis(x: Tensor, axis: int) -> Tensor:
        return build.reshape(x, (*x.shape[:-1], 1, *(x.shape[-1] if i == axis else 1 for i in range(rank))))

    pixels = (
        elementwise("clip", add(t.pixels, 1), 0, size + 1) for t, size in zip(taps, images.shape[2:], strict=True)
    )
    tables = [on_own_axis(pack(build.cast(x, I32)), axis) for axis, x in enumerate(pixels)]
    weights = pack(functools.reduce(mul, (on_own_axis(t.weights, axis) for axis, t in enumerate(taps))))
    samples, window = weights.shape[: -1 - rank], weights.shape[-rank:]
    margin, shape = [0, 0, *[1] * rank], (*samples, images.shape[1], *window)
    axes = [None, len(samples), *[None] * rank]
    values = build.gather(build.pad(images, margin, margin), axes, [along(image_index, 0, len(shape)), *tables], shape)
    terms = build.reshape(mul(values, weights), (*shape[:-rank], product(window)))
    return item(build.reduce(terms, "sum", [-1]), -1, 0)


def _reflected(x: Tensor, lo: Expr, hi: Expr) -> Tensor:
    period = maximum(2 * (hi - lo), 1)
    offset = sub(x, lo)
    return add(elementwise("abs", sub(offset, mul(elementwise("round", div(offset, period)), period))), lo)


@lowers("GridSample")
def _grid_sample(node: Node) -> Tensor:
    x, grid, aligned = node[0], widen(node[1]), node.attribute("align_corners")
    mode = choice(node, "mode", ["nearest", "linear", "cubic", "bilinear", "bicubic"]).removeprefix("bi")
    padding = choice(node, "padding_mode", ["zeros", "border", "reflection"])
    if not x.dtype.is_float and mode != "nearest":
        raise UnsupportedNodeError(f"interpolating {x.dtype.value}")
    build.require(x.rank == grid.rank > 2, "its grid does not fit its image")
    grid = build.relabel(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "its grid does not fit its image")
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        lo = Const(0 if aligned else -0.5, grid.dtype)
        hi = as_expr(size - 1, grid.dtype) - lo
        position = add(mul(add(item(grid, -1, x.rank - 3 - axis), 1), (hi - lo) / 2), lo)
        found = _Taps.around(position, mode)
        pixels = _reflected(found.pixels, lo, hi) if padding == "reflection" else found.pixels
        pixels = pixels if padding == "zeros" else elementwise("clip", pixels, 0, size - 1)
        taps.append(_Taps(pixels, build.cast(found.weights, x.dtype.arithmetic)))
    return build.move_axis(_sample(x, arange(x.shape[0]), taps), -1, 1)


@lowers("DeformConv")
def _deform_conv(node: Node) -> Tensor:
    """Its windows are sampled and stored, and then multiplied as any convolution's."""
    x, filters, groups, offset_groups = node[0], node[1], node.attribute("group"), node.attribute("offset_group")
    (batch, channels, *image), window = x.shape, filters.shape[2:]
    build.require(min(groups, offset_groups) > 0, "it needs at least one group")
    axes, rank = window_axes(node, image, window), len(window)
    positions = [axis.positions for axis in axes]
    offsets = build.reshape(widen(node[2]), (batch * offset_groups, *window, rank, *positions))
    taps = []
    for number, axis in enumerate(axes):
        shape = [size if i % rank == number else 1 for i, size in enumerate((*window, *positions))]
        regular = add(along(mul(arange(axis.taps, I64), axis.dilation), 0, 2), axis.starts())
        regular = build.reshape(build.cast(regular, offsets.dtype), shape)
        found = _Taps.around(item(offsets, 1 + rank, number))  # Before the sum, so that fp16 keeps the fraction.
        taps.append(_Taps(add(found.pixels, unsqueeze(regular, -1)), found.weights))
    depth = quotient(channels, offset_groups, f"{channels} channels do not make {offset_groups} groups")
    images = build.reshape(x, (batch * offset_groups, depth, *image))
    windows = _sample(images, arange(images.shape[0]), taps)
    if mask := node.optional(4):
        windows = mul(windows, build.reshape(mask, (*windows.shape[:-1], 1)))
    windows = build.reshape(windows, (batch, offset_groups, product(window), product(positions), images.shape[1]))
    windows = build.reshape(build.transpose(windows, (0, 3, 2, 1, 4)), (batch, *positions, *window, channels))
    y = build.multiply_windows(windows, build.move_axis(filters, 1, -1), groups)
    return build.move_axis(add(y, node[3]) if node.optional(3) else y, -1, 1)
