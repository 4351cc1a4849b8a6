"""Random geometry against ONNX Runtime."""

import tracemalloc

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.folding import check_folded
from tests.helpers.oracle import Case
from trivet.compiler.frontend import read_model
from trivet.compiler.graph import build


def ints(rng, lo, hi, count):
    return rng.integers(lo, hi, count, endpoint=True).tolist()


def node(op, operands, results="y", **attributes):
    given = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in attributes.items())
    return f"{results} = {op}<{given}>({operands})"


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def window_geometry(rng, ranks=(1, 2, 3)):
    """An image, a window that fits it, and the attributes that say how it slides."""
    rank = pick(rng, *ranks)
    attributes = dict(strides=ints(rng, 1, 3, rank), dilations=ints(rng, 1, 2, rank), pads=ints(rng, 0, 1, 2 * rank))
    return ints(rng, 7, 9, rank), ints(rng, 2, 4, rank), attributes


def convolution(rng):
    (image, window, attributes), (groups, inputs, outputs) = window_geometry(rng), ints(rng, 1, 3, 3)
    weights = dict(x=(2, groups * inputs, *image), w=(groups * outputs, inputs, *window), b=(groups * outputs,))
    return node("Conv", "x, w, b", group=groups, **attributes), weights


def transposed_convolution(rng):
    (image, window, attributes), (groups, inputs, outputs) = window_geometry(rng), ints(rng, 1, 3, 3)
    attributes["output_padding"] = [int(rng.integers(stride)) for stride in attributes["strides"]]
    if rng.random() < 0.3:
        del attributes["pads"], attributes["output_padding"]
        attributes["auto_pad"] = pick(rng, "VALID", "SAME_UPPER", "SAME_LOWER")
    weights = dict(x=(2, groups * inputs, *image), w=(groups * inputs, outputs, *window), b=(groups * outputs,))
    return node("ConvTranspose", "x, w, b", group=groups, **attributes), weights


def pooling(rng):
    (image, window, attributes), flag = window_geometry(rng), pick(rng, 0, 1)
    op, results, own = pick(
        rng,
        ("MaxPool", "y, y1", dict(storage_order=flag)),
        ("AveragePool", "y", dict(count_include_pad=flag)),
        ("LpPool", "y", dict(p=2 + flag)),
    )
    attributes |= dict(kernel_shape=window, ceil_mode=pick(rng, 0, 1))
    if op == "AveragePool" and flag and attributes["ceil_mode"]:  # Refused if a dilated window hangs over.
        del attributes["dilations"]
    return node(op, "x", results, **own, **attributes), dict(x=(2, 3, *image))


def col2im(rng):
    image, window, attributes = window_geometry(rng, [2])  # At other ranks, ONNX Runtime differs from ONNX's reference.
    pads = np.reshape(attributes["pads"], (2, -1)).sum(0)
    room = image + pads - (np.array(window) - 1) * attributes["dilations"] - 1
    x = (2, 3 * np.prod(window), np.prod(room // attributes["strides"] + 1))
    return node("Col2Im", "x, image, window", **attributes), dict(x=x, image=image, window=window)


def resize(rng):
    mode, image = pick(rng, "nearest", "linear", "cubic"), ints(rng, 3, 12, 2)
    transformation = pick(
        rng, "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    )
    attributes = dict(mode=mode, coordinate_transformation_mode=transformation, axes=[2, 3])
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    else:
        attributes |= dict(antialias=pick(rng, 0, 1), exclude_outside=pick(rng, 0, int(mode == "cubic")))
    if rng.random() < 0.5:
        return node("Resize", "x, , s", **attributes), dict(x=(1, 2, *image), s=np.float32(rng.uniform(0.4, 3, 2)))
    attributes["keep_aspect_ratio_policy"] = pick(rng, "stretch", "not_larger", "not_smaller")
    return node("Resize", "x, , , s", **attributes), dict(x=(1, 2, *image), s=ints(rng, 3, 20, 2))


def grid_sample(rng):
    rank = pick(rng, 2, 3)
    attributes = dict(
        mode=pick(rng, "nearest", "linear", *["cubic"] * (rank == 2)),
        padding_mode=pick(rng, "zeros", "border", "reflection"),
        align_corners=pick(rng, 0, 1),
    )
    weights = dict(x=(2, 2, *ints(rng, 2, 5, rank)), grid=(2, *ints(rng, 1, 4, rank), rank))
    return node("GridSample", "x, grid", **attributes), weights


def padding(rng):
    weights = dict(x=(5, 6, 7), pads=ints(rng, -1, 2, 4), axes=rng.permutation([0, -2, 2])[:2])
    return node("Pad", "x, pads, , axes", mode=pick(rng, "constant", "edge", "reflect", "wrap")), weights


def einsum(rng):
    sizes = dict(zip("abcde", ints(rng, 1, 4, 5), strict=True))
    terms = ["".join(rng.permutation(list(sizes))[: pick(rng, 1, 2, 3, 4)]) for _ in range(pick(rng, 1, 2, 3))]
    result = "".join(rng.permutation(sorted(set("".join(terms))))[: pick(rng, 0, 1, 2, 3)])
    weights = {f"x{i}": tuple(map(sizes.get, term)) for i, term in enumerate(terms)}
    return node("Einsum", ", ".join(weights), equation=",".join(terms) + pick(rng, "", f"->{result}")), weights


@pytest.mark.parametrize(
    "draw", [convolution, transposed_convolution, pooling, col2im, resize, grid_sample, padding, einsum]
)
def test_random_attributes(draw):
    rng = np.random.default_rng(0)
    for _ in range(20):
        check_folded(*draw(rng))


def nearest(operands, coordinates="asymmetric", rounding="floor"):
    return node("Resize", operands, coordinate_transformation_mode=coordinates, nearest_mode=rounding)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"])
def test_scales_that_float32_rounds_pick_the_pixels_that_were_meant(coordinates, rounding):
    for scales in (1 / 3, 0.2), (0.8, 2 / 3), (1.2, 0.7), (1.02, 1.01):
        check_folded(nearest("x, , s", coordinates, rounding), dict(x=(15, 30), s=np.float32(scales)))


def test_old_opsets_and_regions_pick_the_pixels_that_were_meant():
    for op, opset in ("Upsample", 9), ("Resize", 10):
        check_folded(f"y = {op}(x, s)", dict(x=(20, 20), s=np.float32([1.2, 1.1])), opset=opset)
    weights = dict(x=(11, 21), region=np.float32([0.2, 0.1, 0.7, 0.9]), sizes=[6, 9])
    for rounding in "floor", "ceil":
        check_folded(nearest("x, region, , sizes", "tf_crop_and_resize", rounding), weights)


def test_sizes_give_an_exact_ratio():
    """As in PyTorch and ONNX's reference. ONNX Runtime divides by 2 / 14 in float32, and takes element 6."""
    model = Case(nearest("x, , , sizes"), {}, dict(x=np.arange(14, dtype="f"), sizes=[2])).model
    assert build.value_of(read_model(model).to_graph({}).outputs[0].tensor).tolist() == [0, 7]


def test_an_empty_auto_pad_is_the_default():
    check_folded(node("Conv", "x, w", auto_pad="", pads=[1, 2]), dict(x=(1, 2, 5), w=(3, 2, 3)))
    check_folded(node("MaxPool", "x", auto_pad="", kernel_shape=[2], pads=[1, 0]), dict(x=(1, 2, 5)))


def test_a_pooling_window_may_be_larger_than_the_image(backend):
    nodes = [
        node("MaxPool", "x", "y, y1", kernel_shape=[5, 2], strides=[2, 2]),
        node("AveragePool", "x", "y2", kernel_shape=[7, 7], strides=[7, 7]),
        node("LpPool", "x", "y3", kernel_shape=[2, 6], strides=[1, 3]),
        node("AveragePool", "x", "y4", kernel_shape=[5, 2]),  # A whole stride too large, which leaves no window.
    ]
    Case(";".join(nodes), dict(x=(2, 3, 4, 5))).check(backend)


def test_windows_are_added_back_into_an_image(backend):
    nodes = node("Col2Im", "x, image, window", strides=[2, 3], dilations=[2, 1], pads=[1, 0, 2, 1])
    Case(nodes, dict(x=(2, 2 * 3 * 4, 4 * 3)), dict(image=[9, 10], window=[3, 4])).check(backend)


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("y = AveragePool<kernel_shape=[400], pads=[9, 9]>(x)", (1, 1, 20_000)),
        ("y, y1 = MaxPool<kernel_shape=[400]>(x)", (1, 1, 20_000)),
        ("y = Col2Im<strides=[100, 1]>(x, image, window)", (1, 400, 197)),
    ],
)
def test_no_table_is_as_large_as_the_signal_times_the_window(nodes, shape):
    case = Case(nodes, dict(x=shape), dict(image=[20_000, 1], window=[400, 1]))
    case.check(BACKENDS["cpu"])
    tracemalloc.start()
    try:
        case.kernels()
        assert tracemalloc.get_traced_memory()[1] < 20_000 * 400
    finally:
        tracemalloc.stop()
