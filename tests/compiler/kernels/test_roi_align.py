"""RoiAlign against ONNX Runtime."""

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import FP32_ERROR, Case, assert_close
from tests.helpers.ranged import check_at_sizes
from trivet.errors import InputError
from trivet.runtime.artifact import Axis

CPU = BACKENDS["cpu"]
BOXES = np.float32([[1, 2, 9, 7], [-6, -5, 20, 19], [4, 4, 4.5, 4], [-90, 3, 70, 41], [30, 1, 45, 9], [0, 0, 13, 11]])


def roi_align(attributes, opset=20, shape=(2, 3, 6, 7), boxes=BOXES):
    nodes = f"y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, boxes, images)"
    return Case(nodes, dict(x=shape, boxes=boxes, images=np.arange(len(boxes)) % shape[0]), opset=opset)


def check(backend, case):
    outputs, _ = backend.run(case.model, case.feeds)
    assert_close(outputs["y"], case.expected["y"], FP32_ERROR)


@pytest.mark.dealt(4)
@pytest.mark.parametrize(
    ("attributes", "opset", "channels"),
    [
        ('mode="avg"', 20, 64),
        ('mode="max"', 20, 19),
        ('coordinate_transformation_mode="output_half_pixel"', 20, 1),
        ('mode="avg", sampling_ratio=2', 10, 3),
        ('mode="max", sampling_ratio=2', 10, 8),
    ],
)
def test_regions_inside_and_beyond_the_image(backend, attributes, opset, channels):
    check(backend, roi_align(attributes, opset, (2, channels, 6, 7)))


@pytest.mark.parametrize("samples", [0, 3])
def test_samples_on_the_edge_of_an_image_fall_on_the_right_side(samples):
    boxes = np.sort(np.random.default_rng(0).integers(-6, 16, (200, 2, 2)), 1).reshape(-1, 4).astype("f")
    nodes = f"y = RoiAlign<output_height=3, output_width=7, sampling_ratio={samples}>(x, boxes, images)"
    check(CPU, Case(nodes, dict(x=(1, 1, 8, 8), boxes=boxes, images=[0] * 200)))


@pytest.mark.dealt(2)
def test_a_box_of_any_size_ends(backend):
    case = roi_align('mode="avg"')
    boxes = BOXES.copy()
    boxes[1:5] = [[-1e9, -1e9, 1e9, 1e9], [0, 0, np.inf, np.inf], [np.nan] * 4, [1e30, 1e30, 2e30, 2e30]]
    outputs, _ = backend.run(case.model, case.feeds | dict(boxes=boxes))
    assert_close(outputs["y"][::5], case.expected["y"][::5], FP32_ERROR)
    assert abs(outputs["y"][1]).max() < 1e-9


@pytest.mark.dealt(2)
def test_any_number_of_regions_in_an_image_of_any_size(backend):
    sizes = (6, 12), (1, 1), (4, 5)
    cases = [roi_align('mode="avg"', 20, (2, 4, height, 7), BOXES[:count]) for count, height in sizes]
    check_at_sizes(backend, cases, [Axis("n", (("boxes", 0), ("images", 0)), 0, 6), Axis("h", (("x", 2),), 1, 12)])


def test_a_wrong_batch_index_is_an_error():
    case = roi_align('mode="avg"')
    with pytest.raises(InputError, match=r"RoiAlign node .* got the index 2"):
        CPU.run(case.model, case.feeds | dict(images=np.full(6, 2)))
