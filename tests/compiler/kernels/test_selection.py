"""NonZero, Compress, Unique and NonMaxSuppression against ONNX Runtime. One plan serves all the data of a test."""

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.folding import check_folded
from tests.helpers.oracle import Case
from tests.helpers.poison import poison
from trivet.compiler.graph import selection
from trivet.errors import InputError, ModelError
from trivet.runtime import Executable
from trivet.runtime.artifact import Axis

CPU = BACKENDS["cpu"]


def check(backend, nodes, *inputs, weights=None, axes=(), precision=None):
    """The outputs must be exactly the oracle's, whatever the unused memory holds. The largest inputs come first."""
    cases = [Case(nodes, each, weights or {}) for each in inputs]
    for output in cases[0].model.graph.output:
        output.type.tensor_type.ClearField("shape")
    with backend.open() as device:
        artifact = backend.compile(device, cases[0].model, cases[0].feeds, precision, axes=axes, exhaustive=True)
        (plan,) = artifact.plans
        with Executable(device, artifact, plan) as executable:
            for case in cases:
                poison(executable)
                outputs = executable.run(case.feeds)
                for name, expected in case.expected.items():
                    np.testing.assert_array_equal(outputs[name], expected, strict=True)
    return plan


def flags(shape, share, seed=0):
    return np.random.default_rng(seed).random(shape) < share


def numbers(shape, most, dtype=np.float32, seed=0):
    """Few enough that there are ties."""
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(dtype)


def boxes(*shape, seed=0):
    """Whole numbers, so that some overlaps are exactly a threshold. The corners come in any order, or coincide."""
    corners = numbers((*shape, 2), 12, seed=seed)
    return np.concatenate([corners, corners + numbers((*shape, 2), 9, seed=seed + 1)], -1)


# ---- NonZero and Compress ----


@pytest.mark.dealt(4)
@pytest.mark.parametrize("shape", [(2100,), (3, 5, 37)])
def test_nonzero_of_none_some_and_all(backend, shape):
    check(backend, "y = NonZero(x)", *(dict(x=flags(shape, share)) for share in (0.3, 0, 1, 0.01)))


def test_what_counts_as_nonzero():
    check(CPU, "y = NonZero(x)", dict(x=np.float32([0, -0.0, np.nan, 1e-30, -np.inf, 0, 2])))
    check(CPU, "y = NonZero(x)", dict(x=np.int64([[0, 2**32], [-1, 0]])))
    check(CPU, "y = NonZero(x)", dict(x=np.array(3.0, np.float32)), dict(x=np.array(0.0, np.float32)))


def test_a_long_mask_is_spread_over_workgroups():
    plan = check(CPU, "y = NonZero(x)", dict(x=flags((2, 40_001), 0.1)))
    assert [launch.template for launch in plan.launches].count("scan") == 2


def test_nonzero_with_a_run_time_axis():
    inputs = (dict(x=flags((3, width), 0.5)) for width in (50, 0, 1, 17))
    check(CPU, "y = NonZero(x)", *inputs, axes=[Axis("n", (("x", 1),), 0, 50)])


def test_a_mask_that_is_used_twice_is_compacted_once():
    nodes = """m = Greater(a, zero); i = NonZero(m); j = NonZero(m); it = Transpose(i); jt = Transpose(j)
        p = GatherND(a, it); q = GatherND(b, jt); y = Add(p, q)"""
    inputs = (dict(a=numbers((6, 7), 3) + shift, b=numbers((6, 7), 50, seed=1)) for shift in (0, -9, 9))
    plan = check(CPU, nodes, *inputs, weights=dict(zero=0.0))
    assert [launch.template for launch in plan.launches].count("scan") == 1


def test_nonzero_of_a_shape_needs_no_compaction():
    nodes = "s = Shape(x); ones = ConstantOfShape<value = int64[1] {1}>(s); y = NonZero(ones); y1 = NonZero(s)"
    plan = check(CPU, nodes, dict(x=(9,)), dict(x=(1,)), axes=[Axis("n", (("x", 0),), 1, 9)])
    assert {launch.template for launch in plan.launches} == {"map"}


@pytest.mark.dealt(4)
@pytest.mark.parametrize(("axis", "length"), [("<axis=-2>", 9), ("", 100)])
def test_compress_with_a_condition_of_any_length(backend, axis, length):
    inputs = (dict(x=(4, 6, 7), c=flags(length, share)) for share in (0.5, 0, 1))
    check(backend, f"y = Compress{axis}(x, c)", *inputs)


# ---- Unique ----

UNIQUE = "y, y1, y2, y3 = Unique"


@pytest.mark.dealt(4)
@pytest.mark.parametrize(
    ("attributes", "shape", "dtype"),
    [("<sorted=0>", (3, 20), np.int64), ("<axis=-1>", (2, 2, 70), np.float32)],
)
def test_unique(backend, attributes, shape, dtype):
    check(backend, f"{UNIQUE}{attributes}(x)", *(dict(x=numbers(shape, most, dtype)) for most in (1, 0, 100)))


def test_unique_with_run_time_axes():
    inputs = (dict(x=numbers(shape, 1, np.int8)) for shape in [(60, 3), (1, 1), (0, 2), (30, 2)])
    axes = [Axis("n", (("x", 0),), 0, 60), Axis("m", (("x", 1),), 1, 3)]
    check(CPU, f"{UNIQUE}<axis=0>(x)", *inputs, axes=axes)


def test_unique_takes_all_nans_as_one_value_as_numpy_does():
    x = np.float32([np.nan, 1, -0.0, np.nan, np.inf, 0, 1])
    case = Case(f"{UNIQUE}(x)", dict(x=np.arange(7, dtype=np.float32) % 4))
    outputs, _ = CPU.run(case.model, dict(x=x))
    for actual, expected in zip(outputs.values(), np.unique(x, True, True, True), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "nodes", ["y = NonZero(x)", "y = Compress<axis=1>(x, c)", f"{UNIQUE}(x)", f"{UNIQUE}<axis=0, sorted=0>(x)"]
)
def test_constants_fold(nodes):
    check_folded(nodes, dict(x=numbers((12, 2), 1), c=[False, True]))


# ---- NonMaxSuppression ----


@pytest.mark.dealt(2)
def test_suppression_of_one_class(backend):
    inputs = (dict(b=boxes(1, count), s=numbers((1, 1, count), 20)) for count in (150, 0, 1, 32, 33))
    axes = [Axis("n", (("b", 1), ("s", 2)), 0, 150)]
    check(
        backend, "y = NonMaxSuppression(b, s, most, iou)", *inputs, weights=dict(most=[2**63 - 1], iou=0.25), axes=axes
    )


@pytest.mark.dealt(2)
def test_suppression_in_several_rounds_with_run_time_thresholds(backend, monkeypatch):
    monkeypatch.setattr(selection, "_WIDEST_PANEL", 64)
    scene = dict(b=boxes(2, 140), s=numbers((2, 3, 140), 20) / 2)
    settings = [(1000, 0.5, -7.0), (9, 0.0, 0.0), (70, 1.0, -np.inf), (0, 0.5, 0.0), (-1, 0.5, 0.0), (5, 0.5, 10.0)]
    inputs = (scene | dict(most=[most], iou=iou, least=least) for most, iou, least in settings)
    check(backend, "y = NonMaxSuppression<center_point_box=1>(b, s, most, iou, least)", *inputs)


@pytest.mark.parametrize("optional", ["", ", most", ", most, , least", ", , iou, least"])
def test_suppression_without_its_optional_inputs(optional):
    scene, weights = dict(b=boxes(2, 40), s=numbers((2, 2, 40), 9)), dict(most=[12], iou=0.2, least=3.0)
    check(CPU, f"y = NonMaxSuppression(b, s{optional})", scene, weights=weights)


@pytest.mark.parametrize("name", ["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "rocm", "vulkan"))])
def test_suppression_of_more_boxes_than_a_round_takes(name):
    backend = BACKENDS[name]
    scene = dict(b=boxes(1, 9000) + numbers((1, 9000, 1), 40, seed=5), s=(1, 1, 9000))
    check(backend, "y = NonMaxSuppression(b, s, most, iou)", scene, weights=dict(most=[9000], iou=0.5))


def test_a_box_that_is_not_finite_overlaps_nothing():
    b = boxes(1, 60)
    b[0, ::3].flat[::5], b[0, 1::9, 2] = np.nan, np.inf
    check(CPU, "y = NonMaxSuppression(b, s, most, iou)", dict(b=b, s=(1, 1, 60)), weights=dict(most=[60], iou=0.1))


def test_boxes_stay_in_fp32():
    nodes = "t = MatMul(b, eye); far = Add(t, offset); y = NonMaxSuppression(far, s, most, iou)"
    weights = dict(eye=np.eye(4, dtype=np.float32), offset=30000.0, most=[60], iou=0.3)
    check(CPU, nodes, dict(b=boxes(1, 60), s=(1, 1, 60)), weights=weights, precision="fp16")


def test_a_threshold_that_is_no_ratio_is_refused():
    nodes, scene = "y = NonMaxSuppression(b, s, most, iou)", dict(b=boxes(1, 5), s=(1, 1, 5))
    fixed, given = Case(nodes, scene, dict(iou=0.5, most=[5])), Case(nodes, scene | dict(iou=0.5), dict(most=[5]))
    fixed.model.graph.initializer[0].raw_data = np.float32(50).tobytes()
    with pytest.raises(ModelError, match="iou_threshold is not from 0 to 1"):
        CPU.run(fixed.model, fixed.feeds)
    with pytest.raises(InputError, match="iou_threshold is not from 0 to 1"):
        CPU.run(given.model, given.feeds | dict(iou=np.array(-1, np.float32)))


def test_the_classes_of_a_detector_share_their_kernels():
    classes = range(10)
    each = """m{0} = Greater(x, t{0}); p{0} = Compress(x, m{0}); s{0} = Shape(p{0})
        c{0} = ConstantOfShape<value = int64[1] {{{0}}}>(s{0}) """
    joined = (", ".join(f"{kind}{n}" for n in classes) for kind in "pc")
    nodes = "".join(map(each.format, classes)) + "y = Concat<axis=0>({}); y1 = Concat<axis=0>({})".format(*joined)
    inputs = (dict(x=numbers(40, 9) + shift) for shift in (0, -20, 20))
    plan = check(CPU, nodes, *inputs, weights={f"t{n}": float(n) for n in classes})
    assert len({launch.binary for launch in plan.launches if launch.ops == ("Compress",)}) <= 4
