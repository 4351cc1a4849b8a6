"""The ops of object detectors."""

import math

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import choice
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import as_expr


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
