"""Resize, one axis at a time. Where each output element comes from is worked out here, in tables."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along, choice, item
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import elementwise
from trivet.compiler.ir import F32, F64, I32
from trivet.compiler.ir.semantics import Array

_TIE = 1e-6
"""A position this near to halfway between two elements is a tie, as in ONNX Runtime."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"
_MOST_TERMS = 4
"""A filter with more taps than this becomes a Reduce, where a shorter one is a sum of products."""


@lowers("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, mode = node[0], choice(node, "mode", ["nearest", "linear", "cubic"])
    axes = [build.axis_of(axis, x.rank) for axis in node.attribute("axes", range(x.rank))]
    sizes, scales = _sizes_and_scales(node, [x.shape[axis] for axis in axes])
    crops = node.attribute("coordinate_transformation_mode") == _CROP
    if not crops and sizes == [x.shape[axis] for axis in axes]:  # Frameworks copy then, whatever the scales.
        return x
    given = node.known(1) if crops else None
    regions = [(0, 1)] * len(axes) if given is None or not given.size else given.reshape(2, -1).T.tolist()
    if mode != "nearest" and not x.dtype.is_float:
        x = build.cast(x, F32 if x.dtype.itemsize <= 2 else F64)
    outside = []
    for axis, new, scale, region in zip(axes, sizes, scales, regions, strict=True):
        old = x.shape[axis]
        if (new, scale, *region) == (old, 1, 0, 1):
            continue
        source = _source_positions(node, old, new, scale, region)
        x = _nearest(node, x, axis, source, scale) if mode == "nearest" else _filter(node, x, axis, source, scale)
        if crops:
            outside.append(along(build.constant((source < 0) | (source > old - 1)), axis, x.rank))
    for beyond in outside:
        x = elementwise("select", beyond, node.attribute("extrapolation_value"), x)
    if x.dtype is not node[0].dtype:
        x = build.cast(elementwise("clip", elementwise("round", x), *node[0].dtype.limits), node[0].dtype)
    return x


def _sizes_and_scales(node: Node, old: Sequence[int]) -> tuple[list[int], list[float]]:
    if sizes := node.integers(3):
        pairs = list(zip(old, sizes, strict=True))
        build.require(all(size or not new for size, new in pairs), "it can't stretch an empty axis")
        scales = [new / size if new else 1 for size, new in pairs]
        policy = choice(node, "keep_aspect_ratio_policy", ["stretch", "not_larger", "not_smaller"], "stretch")
        if policy == "stretch":
            return sizes, scales
        scale = min(scales) if policy == "not_larger" else max(scales)
        return [math.floor(size * scale + 0.5) for size in old], [scale] * len(old)
    given = np.asarray(node.known(1 if node.opset < 11 else 2, "scales"), np.float32).reshape(-1)
    build.require(
        len(given) == len(old) and bool((given > 0).all()), "it needs a size or a positive scale for each axis"
    )
    return [math.floor(np.float32(size) * scale) for size, scale in zip(old, given, strict=True)], given.tolist()


def _source_positions(node: Node, old: int, new: int, scale: float, region: Sequence[float]) -> Array:
    """The position in the input of each element of the output."""
    # A ratio of sizes is exact. A scale or a region was rounded to float32, and only arithmetic in float32 rounds that
    # away again: in float64, 1 / 0.2f falls short of 5, and so picks the element before.
    real: type[np.floating] = np.float64 if node.integers(3) else np.float32
    i, j, (start, end) = np.arange(new, dtype=real), np.arange(new, dtype=np.float32), np.array(region, np.float32)
    centres, last, margin = (i + 0.5) / scale - 0.5, old - 1, old / 2 * (1 - new / (real(scale) * max(old, 1)))
    modes: dict[str, Array] = {
        "half_pixel": centres,
        "half_pixel_symmetric": (margin + (np.arange(new) + 0.5) / scale - 0.5).astype(real),
        "pytorch_half_pixel": centres * (new > 1),
        "tf_half_pixel_for_nn": (i + 0.5) / scale,
        "align_corners": np.arange(new) * last / max(new - 1, 1),
        "asymmetric": i / scale,
        _CROP: start * last + j * (end - start) * last / (new - 1) if new > 1 else (j + start + end) / 2 * last,
    }
    mode = choice(node, "coordinate_transformation_mode", list(modes), "asymmetric")
    return modes[mode].astype(np.float64).round(9)  # Rounding restores positions that should be whole.


def _pick(x: Tensor, axis: int, positions: Array) -> Tensor:
    return build.index_select(x, axis, build.constant(np.clip(positions, 0, x.shape[axis] - 1), I32))


def _nearest(node: Node, x: Tensor, axis: int, source: Array, scale: float) -> Tensor:
    rounding = choice(node, "nearest_mode", list(_ROUNDINGS), "floor" if scale >= 1 else "ceil")
    return _pick(x, axis, _ROUNDINGS[rounding](source))


def _filter(node: Node, x: Tensor, axis: int, source: Array, scale: float) -> Tensor:
    """A weighted sum of the elements near each source. Antialiasing widens the filter as the axis shrinks."""
    cubic, narrowing = node.attribute("mode") == "cubic", min(scale, 1) if node.attribute("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / narrowing)
    taps = np.floor(source)[:, None] + np.arange(1 - reach, 1 + reach)
    d, a = abs(taps - source[:, None]) * narrowing, node.attribute("cubic_coeff_a")
    if cubic:
        weights = np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2])
    else:
        weights = np.maximum(1 - d, 0)
    if node.attribute("exclude_outside"):
        weights *= (taps >= 0) & (taps < x.shape[axis])
    totals = weights.sum(1, keepdims=True)
    table = build.constant(weights / np.where(totals, totals, 1), x.dtype.arithmetic)
    if 2 * reach > _MOST_TERMS:
        terms = build.mul(_pick(x, axis, taps), along(table, axis, x.rank + 1))
        return item(build.reduce(terms, "sum", [axis + 1]), axis + 1, 0)
    products = (build.mul(_pick(x, axis, taps[:, i]), along(item(table, 1, i), axis, x.rank)) for i in range(2 * reach))
    return functools.reduce(build.add, products)
