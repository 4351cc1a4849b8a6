"""Convolution and pooling: both slide windows over a channels-last image, and then multiply or reduce them."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import arange, choice
from trivet.compiler.frontend.ops.reductions import p_norm
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.build import elementwise, pad_axis
from trivet.compiler.graph.indices import checked
from trivet.compiler.graph.ordering import scatter
from trivet.compiler.ir import I32, I64, ceil_div
from trivet.compiler.ir.semantics import Array


@dataclass(frozen=True)
class WindowAxis:
    """How windows slide along one axis of an image."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    positions: int

    def tap_pixels(self) -> Array:
        """Where on the image each tap of each window falls."""
        return np.arange(self.positions)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before

    def tap_counts(self, *, with_padding: bool) -> Array:
        """How many taps of each window fall on the image, or on it and its declared padding."""
        starts = np.arange(self.positions) * self.stride - self.before
        edges = (-self.before, self.size + self.after) if with_padding else (0, self.size)
        first, end = (np.clip(-((starts - edge) // self.dilation), 0, self.taps) for edge in edges)
        return np.asarray(end - first)


def _geometry(node: Node, image: Sequence[int], window: Sequence[int]) -> tuple[str, list[tuple[int, ...]]]:
    """How a node pads and, for each axis, its size, taps, stride, dilation and given padding."""
    rank, auto_pad = len(window), choice(node, "auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"], "NOTSET")
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (auto_pad == "NOTSET" and node.attribute("pads")) or [0] * 2 * rank
    build.require(
        0 < rank == len(image) == len(strides) == len(dilations) == len(pads) / 2, "its window has another rank"
    )
    build.require(min(*window, *strides, *dilations) > 0, "its window, strides and dilations must be positive")
    return auto_pad, list(zip(image, window, strides, dilations, pads[:rank], pads[rank:], strict=True))


def window_axes(node: Node, image: Sequence[int], window: Sequence[int], *, pools: bool = False) -> list[WindowAxis]:
    """A pooling window may be larger than the image. ONNX Runtime then rounds the number of strides towards zero."""
    auto_pad, geometry = _geometry(node, image, window)
    axes = []
    for size, taps, stride, dilation, before, after in geometry:
        span = (taps - 1) * dilation + 1
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = max(0, (ceil_div(size, stride) - 1) * stride + span - size)
            before = total // 2 if auto_pad == "SAME_UPPER" else ceil_div(total, 2)
            after = total - before
        room = before + size + after - span
        positions = room // stride + 1
        if (node.attribute("ceil_mode") and auto_pad == "NOTSET") or (pools and room < 0):
            positions = ceil_div(room, stride) + 1
            positions -= (positions - 1) * stride >= before + size  # No window starts in the padding at the end.
        build.require(positions >= (0 if pools else 1), f"its window of {span} is larger than the padded image")
        axes.append(WindowAxis(size, taps, stride, dilation, before, after, positions))
    return axes


def im2col(image: Tensor, axes: Sequence[WindowAxis], fill: float = 0) -> Tensor:
    """[batch, *image, channels] to [batch, *positions, *window, channels]."""
    strides, dilations, before = zip(*((a.stride, a.dilation, a.before) for a in axes), strict=True)
    shape = (image.shape[0], *(a.positions for a in axes), *(a.taps for a in axes), image.shape[-1])
    if image.size == 0:
        return build.full(shape, fill, image.dtype)
    return build.make(ops.Im2col(strides, dilations, before, fill), [image], shape)


def _reduce_windows(windows: Tensor, kind: ops.Combiner) -> Tensor:
    rank = windows.rank // 2 - 1
    result = build.reduce(windows, kind, range(1 + rank, 1 + 2 * rank), windows=True)
    return build.reshape(result, (*windows.shape[: 1 + rank], windows.shape[-1]))


def _convolve(image: Tensor, filters: Tensor, axes: Sequence[WindowAxis], groups: int) -> Tensor:
    """The image, the filters and the result are all channels-last."""
    outputs, *window, depth = filters.shape
    fits = image.shape[-1] == groups * depth and groups > 0 and outputs % groups == 0
    build.require(fits, f"its filters take {groups * depth} channels in {groups} groups, and it got {image.shape[-1]}")
    if depth > 1 or groups == 1:
        return multiply_windows(im2col(image, axes), filters, groups)
    image = build.repeat(image, (*image.shape[:-1], outputs))
    taps = build.move_axis(build.reshape(filters, (outputs, *window)), 0, -1)
    return _reduce_windows(build.mul(im2col(image, axes), taps), "sum")


def convolve(node: Node, image: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution with the node's attributes, in ONNX's channels-first order."""
    axes = window_axes(node, image.shape[2:], filters.shape[2:])
    result = _convolve(build.move_axis(image, 1, -1), build.move_axis(filters, 1, -1), axes, node.attribute("group"))
    return build.move_axis(result if bias is None else build.add(result, build.reshape(bias, filters.shape[:1])), -1, 1)


@lowers("Conv")
def _conv(node: Node) -> Tensor:
    return convolve(node, node[0], node[1], node.optional(2))


def multiply_windows(windows: Tensor, filters: Tensor, groups: int) -> Tensor:
    outputs, *window, depth = filters.shape
    positions, taps = windows.shape[: -1 - len(window)], math.prod(window)
    count = math.prod(positions)
    rows = build.move_axis(build.reshape(windows, (count, taps, groups, depth)), 2, 0) if groups > 1 else windows
    columns = build.reshape(filters, (groups, outputs // groups, taps * depth))
    product = build.matmul(build.reshape(rows, (groups, count, taps * depth)), columns)
    return build.reshape(build.move_axis(product, 0, 1), (*positions, outputs))


@lowers("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    """The outputs at each remainder of the stride, or *phase*, meet only their own share of the taps.

    So ordinary convolutions give the phases as channels, with no zeros put between the pixels, and a view interleaves
    them. Nor are zeros put among the taps, since a weight of zero would spread a NaN.
    """
    image, filters, groups = build.move_axis(node[0], 1, -1), node[1], node.attribute("group")
    (inputs, per_group, *window), rank, bias = filters.shape, filters.rank - 2, node.optional(2)
    build.require(groups > 0 and inputs % groups == 0, f"{inputs} channels do not make {groups} groups")
    geometry = _transposed_geometry(node, window)
    runs = [_phase_runs(taps, *axis) for taps, axis in zip(window, geometry, strict=True)]
    positions = [each[0].axis.positions for each in runs]

    def convolved(*chosen: _Phases) -> Tensor:
        """[batch, *positions, groups, *phases, channels], for the chosen phases of the first axes, and all others."""
        if len(chosen) < rank:
            return build.concat([convolved(*chosen, run) for run in runs[len(chosen)]], 2 + rank + len(chosen))
        shape = image.shape[0], *positions, groups, *(len(run.taps) for run in chosen), per_group
        if all(run.axis.taps for run in chosen):
            part = build.reshape(filters, (groups, inputs // groups, per_group, *window))
            for number, run in enumerate(chosen):
                part = build.index_select(part, 3 + 2 * number, build.constant(run.taps))
            part = build.transpose(part, (0, *range(3, part.rank, 2), 2, *range(4, part.rank, 2), 1))
            part = build.reshape(part, (math.prod(shape[1 + rank :]), *part.shape[2 + rank :]))
            y = build.reshape(_convolve(image, part, [run.axis for run in chosen], groups), shape)
        else:
            y = build.full(shape, 0, image.dtype)
        return build.add(y, build.reshape(bias, (groups, *[1] * rank, per_group))) if bias else y

    y = convolved()
    y = build.transpose(y, (0, *(a for i in range(rank) for a in (1 + i, 2 + rank + i)), 1 + rank, y.rank - 1))
    y = build.reshape(y, (y.shape[0], *map(operator.mul, positions, y.shape[2:-2:2]), groups * per_group))
    for axis, (_, stride, _, before, length) in enumerate(geometry, 1):
        y = build.take(y, axis, range(before % stride, before % stride + length))
    return build.move_axis(y, -1, 1)


@dataclass(frozen=True)
class _Phases:
    """Adjacent phases of a transposed convolution whose taps meet the same pixels, along one axis."""

    axis: WindowAxis  # The geometry of the ordinary convolution that computes them.
    taps: list[list[int]]  # For each phase, the tap of the filter that meets each pixel of a window.


def _phase_runs(taps: int, size: int, stride: int, dilation: int, before: int, length: int) -> list[_Phases]:
    def lags(phase: list[int]) -> list[int]:
        """How far behind an output's own pixel each tap reads."""
        return [tap * dilation // stride for tap in phase]

    phases = [[tap for tap in reversed(range(taps)) if tap * dilation % stride == phase] for phase in range(stride)]
    step, positions = dilation // math.gcd(stride, dilation), ceil_div(before % stride + length, stride)
    return [
        _Phases(WindowAxis(size, len(lag), 1, step, max(lag, default=0) - before // stride, 0, positions), list(run))
        for lag, run in itertools.groupby(phases, lags)
    ]


def _transposed_geometry(node: Node, window: Sequence[int]) -> list[tuple[int, ...]]:
    """For each axis: the input's size, the stride, the dilation, the padding before, and the output's size."""
    auto_pad, geometry = _geometry(node, node[0].shape[2:], window)
    extras = node.attribute("output_padding") or [0] * len(window)
    lengths = (node.attribute("output_shape") or [None] * len(window))[-len(window) :]
    result: list[tuple[int, ...]] = []
    for (size, taps, stride, dilation, before, after), extra, given in zip(geometry, extras, lengths, strict=True):
        whole = stride * (size - 1) + extra + (taps - 1) * dilation + 1
        length = whole - before - after
        if given or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            length = given or size * stride
            total = max(whole - length, 0) if auto_pad == "NOTSET" else whole - length
            before = total // 2 if auto_pad == "SAME_UPPER" else ceil_div(total, 2)
        build.require(length > 0, "its padding leaves no output")
        result.append((size, stride, dilation, before, length))
    return result


def _dilate(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with zeros between its elements, which then lie `step` apart."""
    head, size, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    padded = pad_axis(build.reshape(x, (*head, size, 1, *tail)), axis + 1, 0, step - 1)
    return build.take(build.reshape(padded, (*head, size * step, *tail)), axis, range((size - 1) * step + 1))


@lowers("Col2Im")
def _col2im(node: Node) -> Tensor:
    axes = window_axes(node, node.required_integers(1), node.required_integers(2))
    taps, positions = [a.taps for a in axes], [a.positions for a in axes]
    batch, rows, _ = node[0].shape
    x = build.reshape(node[0], (batch, rows // math.prod(taps), *taps, *positions))
    for done, axis in enumerate(axes):  # [batch, channels, *taps left, *positions left, *sizes done]
        x = build.move_axis(build.move_axis(x, 2 + len(axes) - done, -1), 2, -1)
        x = _overlap_add(x, axis)
    return x


def _overlap_add(windows: Tensor, axis: WindowAxis) -> Tensor:
    """[..., positions, taps] to [..., size]. Each window is cut into pieces of one stride, which are summed."""
    *head, positions, _ = windows.shape
    x, at = _dilate(windows, len(head) + 1, axis.dilation), len(head)
    pieces = ceil_div(x.shape[-1], axis.stride)
    x = pad_axis(x, -1, 0, pieces * axis.stride - x.shape[-1])
    x = build.move_axis(build.reshape(x, (*head, positions, pieces, axis.stride)), at + 1, at)
    # Piece n must be shifted by n strides. Reading rows of `length + 1` back as rows of `length` does that.
    length = positions + pieces - 1
    x = build.reshape(pad_axis(x, at + 1, 0, pieces), (*head, pieces * (length + 1), axis.stride))
    x = build.reshape(build.take(x, at, range(pieces * length)), (*head, pieces, length * axis.stride))
    x = build.reshape(build.reduce(x, "sum", [at]), (*head, length * axis.stride))
    return pad_axis(x, -1, -axis.before, axis.before + axis.size - x.shape[-1])


def _image_and_axes(node: Node) -> tuple[Tensor, list[WindowAxis]]:
    axes = window_axes(node, node[0].shape[2:], node.attribute("kernel_shape"), pools=True)
    return build.move_axis(node[0], 1, -1), axes


@lowers("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    image, axes = _image_and_axes(node)
    windows = im2col(image, axes, ops.neutral("max", image.dtype))
    results = [greatest := _reduce_windows(windows, "max")]
    if any(node.proto.output[1:]):
        results.append(_argmax_indices(greatest, windows, axes, column_major=bool(node.attribute("storage_order"))))
    return [build.move_axis(x, -1, 1) for x in results]


def _argmax_indices(greatest: Tensor, windows: Tensor, axes: Sequence[WindowAxis], *, column_major: bool) -> Tensor:
    """Where in the flattened input each window first holds its greatest element."""
    (batch, *positions, channels), image = greatest.shape, [axis.size for axis in axes]
    pixels = math.prod(image)
    indices = im2col(build.reshape(arange(pixels), (1, *image, 1)), axes, pixels - 1)
    found = elementwise("eq", windows, build.reshape(greatest, (batch, *positions, *[1] * len(axes), channels)))
    if windows.dtype.is_float:
        found = elementwise("or", found, elementwise("isnan", windows))
    first = _reduce_windows(elementwise("select", found, indices, pixels - 1), "min")
    if column_major:
        first = build.index_select(build.constant(np.arange(pixels).reshape(image, order="F").ravel(), I32), 0, first)
    planes = build.reshape(arange(batch * channels, I64), (batch, *[1] * len(axes), channels))
    return build.add(build.cast(first, I64), build.mul(planes, pixels))


@lowers("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x, (_, geometry) = node[0], _geometry(node, node[0].shape[2:], node.attribute("kernel_shape"))
    sizes = [(size - 1) * stride + taps - before - after for size, taps, stride, _, before, after in geometry]
    shape = node.integers(2) or [*x.shape[:2], *sizes]
    build.require(node[1].shape == x.shape, "it needs one index for each element")
    count = math.prod(shape)
    indices, values = (build.reshape(each, [x.size]) for each in (checked(node[1], count, from_end=False), x))
    return build.reshape(scatter(build.full([count], 0, x.dtype), 0, indices, values, None), shape)


@lowers("AveragePool")
def _average_pool(node: Node) -> Tensor:
    image, axes = _image_and_axes(node)
    padded = node.attribute("count_include_pad")
    each = [axis.tap_counts(with_padding=padded) for axis in axes]
    counts = functools.reduce(np.multiply.outer, each)[..., None]
    divisor = counts.max() if counts.size and counts.min() == counts.max() else counts
    mean = build.div(_reduce_windows(im2col(image, axes), "sum"), build.constant(divisor, image.dtype.arithmetic))
    return build.move_axis(mean, -1, 1)


@lowers("LpPool")
def _lp_pool(node: Node) -> Tensor:
    image, axes = _image_and_axes(node)
    return build.move_axis(p_norm(image, node.attribute("p"), lambda x: _reduce_windows(im2col(x, axes), "sum")), -1, 1)
