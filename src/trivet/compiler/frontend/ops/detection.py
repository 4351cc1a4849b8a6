"""The ops of object detectors."""

import math

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import choice
from trivet.compiler.graph import Tensor, build, control, ops
from trivet.compiler.graph.indices import checked
from trivet.compiler.graph.selection import coordinates_of, suppress
from trivet.compiler.ir import F32, I64, as_expr, equal


@lowers("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Tensor:
    boxes, scores, form = node[0], node[1], node.attribute("center_point_box")
    build.require(form in (0, 1), f"its center_point_box is {form}, which is neither 0 nor 1")
    build.require(scores.rank == 3, "its scores are not of the shape [batch, classes, boxes]")
    boxes = build.relabel(boxes, (scores.shape[0], scores.shape[2], 4), "it needs a box of 4 numbers for each score")
    limit, overlap, least_score = (_number(node, position) for position in (2, 3, 4))
    limit, overlap = limit or build.scalar(0, I64), overlap or build.scalar(0, F32)
    is_ratio = build.elementwise("eq", overlap, build.elementwise("clip", overlap, 0, 1))
    build.require(control.truth(is_ratio, "device"), "its iou_threshold is not from 0 to 1")
    return coordinates_of(suppress(boxes, scores, limit, overlap, least_score, centred=bool(form)), scores.shape)


def _number(node: Node, position: int) -> Tensor | None:
    if (x := node.optional(position)) is None:
        return None
    build.require(equal(x.size, 1), f"its input {position} is not one number")
    return build.reshape(x, ())


@lowers("RoiAlign")
def _roi_align(node: Node) -> Tensor:
    x, samples, kind = node[0], node.attribute("sampling_ratio"), choice(node, "mode", ["avg", "max"])
    build.require(x.rank == 4, "its images are not of the shape [batch, channels, height, width]")
    build.require((as_expr(x.shape[2]) > 0) & (as_expr(x.shape[3]) > 0), "its images have no pixels")
    build.require(samples >= 0, f"its sampling_ratio is {samples}, and must not be negative")
    centred = node.attribute("coordinate_transformation_mode") == "half_pixel"
    boxes = build.relabel(node[1], (*node[1].shape[:1], 4), "each region needs four coordinates")
    boxes = build.sub(build.mul(build.widen(boxes), node.attribute("spatial_scale")), 0.5 * centred)
    image_of_box = build.relabel(node[2], boxes.shape[:1], "it needs a batch index for each region")
    operands = build.pack(build.move_axis(x, 1, -1)), boxes, checked(image_of_box, x.shape[0], from_end=False)
    shape = boxes.shape[0], node.attribute("output_height"), node.attribute("output_width"), x.shape[1]
    return build.move_axis(build.make(ops.RoiAlign(kind, samples, -math.inf if centred else 1), operands, shape), -1, 1)
