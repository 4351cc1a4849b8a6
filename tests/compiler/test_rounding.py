"""`quantize` rounds a float model's large weights."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import trivet
from tests.helpers.microsoft import floats
from tests.helpers.oracle import FP32_ERROR, Case, assert_close, reference, relative_l2
from trivet.compiler.frontend import read_model
from trivet.compiler.frontend.rounding import rounded_initializers
from trivet.errors import UsageError

TABLE, IDS = floats(640, 72), np.arange(0, 640, 64)


def rounded(case, scheme="int4"):
    return dict(rounded_initializers(read_model(case.model).quantised(scheme)))


def language_model(output="t = Transpose(table); y = MatMul(h, t)", **weights):
    nodes = f"e = Gather(table, ids); u = MatMul(e, up); r = Relu(u); h = Gemm<transB=1>(r, down); {output}"
    return Case(nodes, dict(ids=IDS), dict(table=TABLE, up=(72, 256), down=(72, 256)) | weights)


@pytest.mark.parametrize(("scheme", "most"), [("int4", 0.2), ("int8", 0.02)])
def test_kernels_compute_with_the_rounded_weights(scheme, most):
    case = language_model()
    with trivet.load(case.model, "cpu", quantize=scheme) as session:
        y = session.run(case.feeds)["y"]
    assert 0 < relative_l2(y, case.expected["y"]) < most
    weights = rounded(case, scheme)
    assert weights.keys() == {"table", "up", "down"}
    for tensor in case.model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    assert_close(y, reference(case.model, case.feeds)[0], FP32_ERROR)


@pytest.mark.parametrize(("scheme", "least", "most", "share"), [("int4", -8, 7, 0.95), ("int8", -127, 127, 1.001)])
@pytest.mark.parametrize("size", [1, 1e-7, 1e7])
def test_it_is_as_close_as_llama_cpps_rounding(scheme, least, most, share, size):
    """That is Q4_0 or Q8_0, here with exact scales."""
    weight = (np.random.default_rng(0).standard_t(5, (128, 128)) * size).astype(np.float32)
    weight[0, :32] = 0
    blocks = weight.reshape(-1, 32)[1:]
    scales = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / least
    theirs = np.rint(blocks / scales).clip(least, most) * scales
    ours = rounded(Case("y = Gemm<transB=1>(x, w)", dict(x=(1, 128)), dict(w=weight)), scheme)["w"].reshape(-1, 32)
    assert not ours[0].any()
    assert relative_l2(ours[1:], blocks) < share * relative_l2(theirs, blocks)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_an_embedding_that_is_stored_twice_keeps_one_copy_of_8_bits(target):
    case = language_model("y = MatMul(h, head)", head=TABLE.T)
    artifact = trivet.compile(case.model, target, quantize="int4")
    bits = 640 * 72 * 8.5 + (256 * 72 + 72 * 256) * 4.75
    assert bits <= 8 * sum(x.nbytes for x in artifact.weights.values()) < 1.2 * bits  # Its short rows are padded.


def test_other_weights_stay_as_they_are():
    nodes = """a = MatMul(x, small); b = MatMul(x, added); c = ReduceSum(added); d = Gather(positions, ids)
        e = MatMul(x, infinite); y0 = Add(b, c); y1 = Add(d, x); y2 = Neg(a); y3 = Neg(e); y4 = MatMul(x, w)"""
    infinite = floats(128, 128)
    infinite[5, 7] = np.inf
    weights = dict(small=(128, 8), added=(128, 128), positions=(128, 128), infinite=infinite, w=(128, 128))
    assert rounded(Case(nodes, dict(x=(3, 128), ids=np.arange(3)), weights)).keys() == {"w"}


def test_weights_in_bf16_inside_a_branch():
    weight = floats(128, 128).astype(ml_dtypes.bfloat16)
    arms = """then_branch = a () => (float[2, 128] t) { f = Cast<to=1>(w) t = MatMul(x, f) },
        else_branch = b () => (float[2, 128] e) { e = Neg(x) }"""
    nodes = f"s = ReduceSum<keepdims=0>(x); z = Constant<value_float=0.0>(); c = Greater(s, z); y = If<{arms}>(c)"
    case = Case(nodes, dict(x=abs(floats(2, 128))), dict(w=weight))
    with trivet.load(case.model, "cpu", quantize="int4") as session:
        assert 0.02 < relative_l2(session.run(case.feeds)["y"], case.expected["y"]) < 0.12


def test_a_plan_says_how_it_was_rounded(tmp_path):
    model = Case("y = MatMul(x, w)", dict(x=(1, 128)), dict(w=(128, 128))).model
    sizes = {}
    for scheme in None, "int8", "int4":  # They share the cache.
        trivet.compile(model, "cpu", quantize=scheme).save(path := tmp_path / f"{scheme}.trivet")
        (plan,) = trivet.Artifact.open(path).plans
        sizes[plan.quantize] = 8 * sum(plan.weights.values()) / 128**2
    assert sizes == {None: 32, "int8": 8.5, "int4": 4.75}
    trivet.load(path, "cpu", quantize="int4").close()
    with pytest.raises(UsageError, match="not rounded to int8"):
        trivet.load(path, "cpu", quantize="int8")
    with pytest.raises(UsageError, match="Choose int4 or int8"):
        trivet.load(model, "cpu", quantize="int3")


def test_a_model_with_nothing_to_round_says_so(caplog):
    trivet.compile(Case("y = Relu(x)", dict(x=(3,))).model, "cpu", quantize="int4")
    assert "`quantize` changes nothing" in caplog.text
