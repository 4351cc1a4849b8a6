"""Convolution and pooling: both slide windows over a channels-last image, and then multiply or reduce them."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along, choice, quotient
from trivet.compiler.frontend.ops.reductions import p_norm
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.assumptions import always
from trivet.compiler.graph.build import arange, elementwise, pad_axis
from trivet.compiler.graph.indices import checked
from trivet.compiler.graph.ordering import scatter
from trivet.compiler.ir import I32, I64, Size, as_expr, as_size, ceil_div, larger, product, smaller, static


@dataclass(frozen=True)
class WindowAxis:
    """How windows slide along one axis of an image."""

    size: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    positions: Size

    def starts(self) -> Tensor:
        """Where on the image the first tap of each window falls."""
        return build.sub(build.mul(arange(self.positions, I64), self.stride), self.before)

    def tap_counts(self, *, with_padding: bool) -> Tensor:
        """How many taps of each window fall on the image, or on it and its declared padding."""

        def taps_before(edge: Size) -> Tensor:
            distance = build.sub(edge + self.dilation - 1, self.starts())
            return elementwise("clip", build.div(distance, self.dilation), 0, self.taps)

        first, end = (-self.before, self.size + self.after) if with_padding else (0, self.size)
        last_tap = (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        if as_size(first + self.before) == 0 and always(last_tap < end):
            return build.constant([self.taps], I64)
        return build.pack(build.sub(taps_before(end), taps_before(first)))


def _geometry(node: Node, window: Sequence[Size], rank: int) -> tuple[str, list[tuple[int, ...]]]:
    """How a node pads and, for each axis of an image, its taps, stride, dilation and given padding."""
    auto_pad = choice(node, "auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"], "NOTSET")
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads, taps = (auto_pad == "NOTSET" and node.attribute("pads")) or [0] * 2 * rank, list(map(static, window))
    build.require(
        0 < rank == len(taps) == len(strides) == len(dilations) == len(pads) / 2, "its window has another rank"
    )
    build.require(min(*taps, *strides, *dilations) > 0, "its window, strides and dilations must be positive")
    return auto_pad, list(zip(taps, strides, dilations, pads[:rank], pads[rank:], strict=True))


def window_axes(node: Node, image: Sequence[Size], window: Sequence[Size], *, pools: bool = False) -> list[WindowAxis]:
    """A pooling window may be larger than the image. ONNX Runtime then rounds the number of strides towards zero."""
    auto_pad, geometry = _geometry(node, window, len(image))
    axes = []
    for size, (taps, stride, dilation, before, after) in zip(image, geometry, strict=True):
        span = (taps - 1) * dilation + 1
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            positions = ceil_div(size, stride)
            total = larger(span - 1 - (size - 1) % stride, 0)
            first = as_size(total // 2) if auto_pad == "SAME_UPPER" else ceil_div(total, 2)
            axis = WindowAxis(size, taps, stride, dilation, first, as_size(total - first), positions)
        else:
            room = before + size + after - span
            positions, rounded_up = as_size(room // stride + 1), ceil_div(room, stride) + 1
            if after + stride > span:  # No window starts in the padding at the end.
                rounded_up = larger(rounded_up - 1, smaller(rounded_up, ceil_div(before + size, stride)))
            if node.attribute("ceil_mode") and auto_pad == "NOTSET":
                positions = rounded_up
            elif pools and positions != rounded_up and not always(room >= 0):
                build.require(rounded_up >= 0, f"its window of {span} is larger than the padded image")
                positions = larger(positions, smaller(rounded_up, 1))
            axis = WindowAxis(size, taps, stride, dilation, before, after, positions)
        build.require(positions >= (0 if pools else 1), f"its window of {span} is larger than the padded image")
        axes.append(axis)
    return axes


def im2col(image: Tensor, axes: Sequence[WindowAxis], fill: float = 0) -> Tensor:
    """[batch, *image, channels] to [batch, *positions, *window, channels]."""
    strides, dilations, before = zip(*((a.stride, a.dilation, a.before) for a in axes), strict=True)
    shape = (image.shape[0], *(a.positions for a in axes), *(a.taps for a in axes), image.shape[-1])
    if image.size == 0:
        return build.full(shape, fill, image.dtype)
    image, border = _without_border(image, fill)
    before = tuple(map(as_size, map(operator.add, before, border)))
    return build.make(ops.Im2col(strides, dilations, before, fill), [image], shape)


def _without_border(image: Tensor, fill: float) -> tuple[Tensor, Sequence[Size]]:
    """An image without the border that a Pad gave it, which windows can add themselves, and its size at the start."""
    axes = image.op.axes if isinstance(image.op, ops.Transpose) else range(image.rank)
    padded = ops.base_of(image, ops.Transpose)
    if isinstance(op := padded.op, ops.Pad) and op.fill == fill and set(op.padded_axes(padded)) <= set(axes[1:-1]):
        inner, before = build.transpose(padded.inputs[0], axes), [op.before[axis] for axis in axes[1:-1]]
        after = (new - old - first for new, old, first in zip(image.shape[1:], inner.shape[1:], before, strict=False))
        if all(as_expr(amount).lo >= 0 for amount in (*before, *after)):
            return inner, before
    return image, [0] * (image.rank - 2)


def _reduce_windows(windows: Tensor, kind: ops.Combiner) -> Tensor:
    rank = windows.rank // 2 - 1
    result = build.reduce(windows, kind, range(1 + rank, 1 + 2 * rank), windows=True)
    return build.reshape(result, (*windows.shape[: 1 + rank], windows.shape[-1]))


def _convolve(image: Tensor, filters: Tensor, axes: Sequence[WindowAxis], groups: int) -> Tensor:
    """The image, the filters and the result are all channels-last."""
    outputs, *window, depth = filters.shape
    problem = f"its filters take {groups * depth} channels in {groups} groups, and it got {image.shape[-1]}"
    quotient(outputs, groups, problem)
    image = build.relabel_axis(image, -1, groups * depth, problem)
    if depth != 1 or groups == 1:
        return build.multiply_windows(im2col(image, axes), filters, groups)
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


@lowers("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    """The outputs at each remainder of the stride, or *phase*, meet only their own share of the taps.

    So ordinary convolutions give the phases as channels, with no zeros put between the pixels, and a view interleaves
    them. Nor are zeros put among the taps, since a weight of zero would spread a NaN.
    """
    image, filters, groups = build.move_axis(node[0], 1, -1), node[1], node.attribute("group")
    (inputs, per_group), window = filters.shape[:2], list(map(static, filters.shape[2:]))
    depth = quotient(inputs, groups, f"{inputs} channels do not make {groups} groups")
    rank, bias = len(window), node.optional(2)
    geometry = _transposed_geometry(node, window)
    runs = [_phase_runs(taps, *axis) for taps, axis in zip(window, geometry, strict=True)]
    positions = [each[0].axis.positions for each in runs]

    def convolved(*chosen: _Phases) -> Tensor:
        """[batch, *positions, groups, *phases, channels], for the chosen phases of the first axes, and all others."""
        if len(chosen) < rank:
            return build.concat([convolved(*chosen, run) for run in runs[len(chosen)]], 2 + rank + len(chosen))
        shape = image.shape[0], *positions, groups, *(len(run.taps) for run in chosen), per_group
        if all(run.axis.taps for run in chosen):
            part = build.reshape(filters, (groups, depth, per_group, *window))
            for number, run in enumerate(chosen):
                part = build.index_select(part, 3 + 2 * number, build.constant(run.taps))
            part = build.transpose(part, (0, *range(3, part.rank, 2), 2, *range(4, part.rank, 2), 1))
            part = build.reshape(part, (product(shape[1 + rank :]), *part.shape[2 + rank :]))
            y = build.reshape(_convolve(image, part, [run.axis for run in chosen], groups), shape)
        else:
            y = build.full(shape, 0, image.dtype)
        return build.add(y, build.reshape(bias, (groups, *[1] * rank, per_group))) if bias else y

    y = convolved()
    y = build.transpose(y, (0, *(a for i in range(rank) for a in (1 + i, 2 + rank + i)), 1 + rank, y.rank - 1))
    y = build.reshape(y, (y.shape[0], *map(operator.mul, positions, y.shape[2:-2:2]), groups * per_group))
    for axis, (_, stride, _, before, length) in enumerate(geometry, 1):
        y = build.narrow(y, axis, before % stride, length)
    return build.move_axis(y, -1, 1)


@dataclass(frozen=True)
class _Phases:
    """Adjacent phases of a transposed convolution whose taps meet the same pixels, along one axis."""

    axis: WindowAxis  # The geometry of the ordinary convolution that computes them.
    taps: list[list[int]]  # For each phase, the tap of the filter that meets each pixel of a window.


def _phase_runs(taps: int, size: Size, stride: int, dilation: int, before: Size, length: Size) -> list[_Phases]:
    def lags(phase: list[int]) -> list[int]:
        """How far behind an output's own pixel each tap reads."""
        return [tap * dilation // stride for tap in phase]

    phases = [[tap for tap in reversed(range(taps)) if tap * dilation % stride == phase] for phase in range(stride)]
    step, skipped = dilation // math.gcd(stride, dilation), before // stride
    positions = ceil_div(before % stride + length, stride)
    return [
        _Phases(WindowAxis(size, len(lag), 1, step, as_size(max(lag, default=0) - skipped), 0, positions), list(run))
        for lag, run in itertools.groupby(phases, lags)
    ]


def _transposed_geometry(node: Node, window: Sequence[int]) -> list[tuple[Size, int, int, Size, Size]]:
    """For each axis: the input's size, the stride, the dilation, the padding before, and the output's size."""
    image = node[0].shape[2:]
    auto_pad, geometry = _geometry(node, window, len(image))
    extras = node.attribute("output_padding") or [0] * len(window)
    lengths = (node.attribute("output_shape") or [None] * len(window))[-len(window) :]
    result = []
    for size, (taps, stride, dilation, *pads), extra, given in zip(image, geometry, extras, lengths, strict=True):
        whole = stride * (size - 1) + extra + (taps - 1) * dilation + 1
        before: Size = pads[0]
        length = whole - sum(pads)
        if given or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            length = given or size * stride
            total = larger(whole - length, 0) if auto_pad == "NOTSET" else whole - length
            before = total // 2 if auto_pad == "SAME_UPPER" else ceil_div(total, 2)
        build.require(length > 0, "its padding leaves no output")
        result.append((size, stride, dilation, as_size(before), as_size(length)))
    return result


def _dilate(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with zeros between its elements, which then lie `step` apart."""
    head, size, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    padded = pad_axis(build.reshape(x, (*head, size, 1, *tail)), axis + 1, 0, step - 1)
    return build.narrow(build.reshape(padded, (*head, size * step, *tail)), axis, 0, (size - 1) * step + 1)


@lowers("Col2Im")
def _col2im(node: Node) -> Tensor:
    axes = window_axes(node, node.required_sizes(1), node.required_sizes(2))
    taps, positions = [a.taps for a in axes], [a.positions for a in axes]
    batch, rows, _ = node[0].shape
    channels = quotient(rows, product(taps), f"{rows} rows do not make windows of {taps}")
    x = build.reshape(node[0], (batch, channels, *taps, *positions))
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
    x = build.reshape(build.narrow(x, at, 0, pieces * length), (*head, pieces, length * axis.stride))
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
    pixels = product(image)
    indices = im2col(build.reshape(arange(pixels), (1, *image, 1)), axes, I32.limits[1])
    found = elementwise("eq", windows, build.reshape(greatest, (batch, *positions, *[1] * len(axes), channels)))
    if windows.dtype.is_float:
        found = elementwise("or", found, elementwise("isnan", windows))
    first = _reduce_windows(elementwise("select", found, elementwise("min", indices, pixels - 1), pixels - 1), "min")
    if column_major:
        places = build.transpose(build.reshape(arange(pixels), image[::-1]), range(len(image))[::-1])
        first = build.index_select(build.reshape(places, [pixels]), 0, first)
    planes = build.reshape(arange(batch * channels, I64), (batch, *[1] * len(axes), channels))
    return build.add(build.cast(first, I64), build.mul(planes, pixels))


@lowers("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x, (_, geometry) = node[0], _geometry(node, node.attribute("kernel_shape"), node[0].rank - 2)
    axes = zip(x.shape[2:], geometry, strict=True)
    sizes = [(size - 1) * stride + taps - before - after for size, (taps, stride, _, before, after) in axes]
    shape = node.sizes(2) or [*x.shape[:2], *sizes]
    indices, count = build.relabel(node[1], x.shape, "it needs one index for each element"), product(shape)
    indices, values = (build.reshape(each, [x.size]) for each in (checked(indices, count, from_end=False), x))
    return build.reshape(scatter(build.full([count], 0, x.dtype), 0, indices, values, None), shape)


@lowers("AveragePool")
def _average_pool(node: Node) -> Tensor:
    image, axes = _image_and_axes(node)
    counts = (axis.tap_counts(with_padding=node.attribute("count_include_pad")) for axis in axes)
    each = (along(build.cast(x, image.dtype.arithmetic), i, len(axes) + 1) for i, x in enumerate(counts))
    divisor = functools.reduce(build.mul, each)
    return build.move_axis(build.div(_reduce_windows(im2col(image, axes), "sum"), divisor), -1, 1)


@lowers("LpPool")
def _lp_pool(node: Node) -> Tensor:
    image, axes = _image_and_axes(node)
    return build.move_axis(p_norm(image, node.attribute("p"), lambda x: _reduce_windows(im2col(x, axes), "sum")), -1, 1)
