"""Resize, one axis at a time. Where each output element comes from is worked out here, in tables."""

import math
from collections.abc import Callable

import numpy as np

from trivet.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.graph import Tensor, build
from trivet.ir import I32
from trivet.ir.semantics import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@lowers("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, mode = node[0], node.attribute("mode")
    if mode not in ("nearest", "linear") or (mode == "linear" and not x.dtype.is_float):
        raise UnsupportedNodeError(f"the mode {mode!r} on {x.dtype.value}")
    if node.attribute("antialias") or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedNodeError("antialiasing, or keeping the aspect ratio")
    axes = [build.axis_of(axis, x.rank) for axis in node.attribute("axes", range(x.rank))]
    if sizes := node.integers(3):
        scales = [new / x.shape[axis] for axis, new in zip(axes, sizes, strict=True)]
    else:
        given = np.asarray(node.known(1 if node.opset < 11 else 2, "scales"), np.float32)
        scales = given.tolist()
        sizes = [math.floor(np.float32(x.shape[axis]) * scale) for axis, scale in zip(axes, given, strict=True)]
    for axis, new, scale in zip(axes, sizes, scales, strict=True):
        old = x.shape[axis]
        if (new, scale) != (old, 1):
            source = _sources(node.attribute("coordinate_transformation_mode", "asymmetric"), old, new, scale)
            x = _nearest(node, x, axis, source, scale) if mode == "nearest" else _linear(x, axis, source)
    return x


def _sources(mode: str, old: int, new: int, scale: float) -> Array:
    """The position in the input of each element of the output."""
    i = np.arange(new)
    centres = (i + 0.5) / scale - 0.5
    modes = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centres * (new > 1),
        "tf_half_pixel_for_nn": centres + 0.5,
        "align_corners": i * (old - 1) / max(new - 1, 1),
        "asymmetric": i / scale,
    }
    if mode not in modes:
        raise UnsupportedNodeError(f"the coordinate transformation {mode!r}")
    return np.clip(modes[mode].round(9), 0, old - 1)  # Rounding keeps a position that is exactly whole so.


def _pick(x: Tensor, axis: int, positions: Array) -> Tensor:
    return build.index_select(x, axis, build.constant(positions, I32))


def _nearest(node: Node, x: Tensor, axis: int, source: Array, scale: float) -> Tensor:
    rounding = node.attribute("nearest_mode", "floor" if scale >= 1 else "ceil")
    build.require(rounding in _ROUNDINGS, f"there is no nearest mode {rounding!r}")
    return _pick(x, axis, _ROUNDINGS[rounding](source))


def _linear(x: Tensor, axis: int, source: Array) -> Tensor:
    fraction = (source - np.floor(source)).reshape(-1, *[1] * (x.rank - 1 - axis))
    below, above = (
        build.mul(_pick(x, axis, rounded(source)), build.constant(weight, x.dtype.arithmetic))
        for rounded, weight in ((np.floor, 1 - fraction), (np.ceil, fraction))
    )
    return build.add(below, above)
