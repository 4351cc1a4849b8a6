"""Convolution and pooling: both slide windows over a channels-last image, and then multiply or reduce them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trivet.frontend.node import Node, lowers
from trivet.graph import Tensor, build, ops
from trivet.ir import ceil_div
from trivet.ir.semantics import Array


@dataclass(frozen=True)
class _Axis:
    """How windows slide along one axis of an image."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    positions: int

    def counts(self, *, with_padding: bool) -> Array:
        """How many taps of each window fall on the image, or on it and its declared padding."""
        at = np.arange(self.positions)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before
        lo, hi = (-self.before, self.size + self.after) if with_padding else (0, self.size)
        return np.asarray(((at >= lo) & (at < hi)).sum(1))


def _axes(node: Node, window: Sequence[int]) -> list[_Axis]:
    image, rank, auto_pad = node[0].shape[2:], len(window), node.attribute("auto_pad")
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (auto_pad == "NOTSET" and node.attribute("pads")) or [0] * 2 * rank
    build.require(
        0 < rank == len(image) == len(strides) == len(dilations) == len(pads) / 2, "its window has another rank"
    )
    build.require(min(*window, *strides, *dilations) > 0, "its window, strides and dilations must be positive")
    axes = []
    for size, taps, stride, dilation, before, after in zip(
        image, window, strides, dilations, pads, pads[rank:], strict=False
    ):
        span = (taps - 1) * dilation + 1
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = max(0, (ceil_div(size, stride) - 1) * stride + span - size)
            before = total // 2 if auto_pad == "SAME_UPPER" else ceil_div(total, 2)
            after = total - before
        room = before + size + after - span
        positions = room // stride + 1
        if node.attribute("ceil_mode") and auto_pad == "NOTSET":
            positions = ceil_div(room, stride) + 1
            positions -= (positions - 1) * stride >= before + size  # No window starts in the padding at the end.
        build.require(positions > 0, f"its window of {span} is larger than the padded image")
        axes.append(_Axis(size, taps, stride, dilation, before, after, positions))
    return axes


def _unfold(image: Tensor, axes: list[_Axis], fill: float = 0) -> Tensor:
    """[batch, *image, channels] to [batch, *positions, *window, channels]."""
    strides, dilations, before = zip(*((a.stride, a.dilation, a.before) for a in axes), strict=True)
    shape = (image.shape[0], *(a.positions for a in axes), *(a.taps for a in axes), image.shape[-1])
    return build.make(ops.Unfold(strides, dilations, before, fill), [image], shape)


def _reduce_windows(windows: Tensor, kind: ops.Combiner) -> Tensor:
    rank = windows.rank // 2 - 1
    result = build.reduce(windows, kind, range(1 + rank, 1 + 2 * rank), windows=True)
    return build.reshape(result, (*windows.shape[: 1 + rank], windows.shape[-1]))


@lowers("Conv")
def _conv(node: Node) -> Tensor:
    image, filters, groups = build.move_axis(node[0], 1, -1), build.move_axis(node[1], 1, -1), node.attribute("group")
    outputs, *window, depth = filters.shape
    fits = image.shape[-1] == groups * depth and groups > 0 and outputs % groups == 0
    build.require(fits, f"its filters take {groups * depth} channels in {groups} groups, and it got {image.shape[-1]}")
    axes = _axes(node, window)
    if depth == 1 and groups == outputs > 1:
        taps = build.move_axis(build.reshape(filters, (outputs, *window)), 0, -1)
        result = _reduce_windows(build.mul(_unfold(image, axes), taps), "sum")
    else:
        result = _multiply_windows(_unfold(image, axes), filters, groups)
    bias = node.optional(2)
    return build.move_axis(result if bias is None else build.add(result, build.reshape(bias, [outputs])), -1, 1)


def _multiply_windows(windows: Tensor, filters: Tensor, groups: int) -> Tensor:
    outputs, *window, depth = filters.shape
    positions, taps = windows.shape[: -1 - len(window)], math.prod(window)
    count = math.prod(positions)
    rows = build.move_axis(build.reshape(windows, (count, taps, groups, depth)), 2, 0) if groups > 1 else windows
    columns = build.reshape(filters, (groups, outputs // groups, taps * depth))
    product = build.matmul(build.reshape(rows, (groups, count, taps * depth)), columns)
    return build.reshape(build.move_axis(product, 0, 1), (*positions, outputs))


@lowers("MaxPool")
def _max_pool(node: Node) -> Tensor:
    image, axes = build.move_axis(node[0], 1, -1), _axes(node, node.attribute("kernel_shape"))
    return build.move_axis(_reduce_windows(_unfold(image, axes, ops.neutral("max", image.dtype)), "max"), -1, 1)


@lowers("AveragePool")
def _average_pool(node: Node) -> Tensor:
    image, axes = build.move_axis(node[0], 1, -1), _axes(node, node.attribute("kernel_shape"))
    along = [axis.counts(with_padding=node.attribute("count_include_pad")) for axis in axes]
    counts = functools.reduce(np.multiply.outer, along)[..., None]
    divisor = counts.max() if counts.min() == counts.max() else counts
    mean = build.div(_reduce_windows(_unfold(image, axes), "sum"), build.constant(divisor, image.dtype.arithmetic))
    return build.move_axis(mean, -1, 1)
