"""Kinds of input on which inference compilers have given wrong answers."""

import numpy as np
import pytest

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.networks import LOWEST
from tests.helpers.oracle import Case, assert_close

CPU = BACKENDS["cpu"]
ATTENTION = "kt = Transpose<perm=[0,2,1]>(k); s = MatMul(q, kt); m = Add(s, mask); p = Softmax(m);"


def test_half_of_a_split_is_both_a_residual_and_a_piece_of_a_concat(backend):
    nodes = """
        c = Conv(x, w0); a, b = Split<axis=1, num_outputs=2>(c); d = Conv<pads=[1,1,1,1]>(b, w1); r = Relu(d)
        s = Add(r, b); j = Concat<axis=1>(b, a, s); y = Conv(j, w2)"""
    Case(nodes, dict(x=(1, 8, 6, 5)), dict(w0=(16, 8, 1, 1), w1=(8, 8, 3, 3), w2=(8, 24, 1, 1))).check(backend, "fp16")


@pytest.mark.parametrize(
    ("attributes", "image", "filters"),
    [
        ('auto_pad="SAME_UPPER", strides=[2,2]', (1, 4, 8, 7), (6, 4, 3, 2)),
        ('auto_pad="SAME_LOWER", strides=[2,3]', (1, 4, 8, 7), (6, 4, 3, 2)),
        ('auto_pad="VALID", strides=[14,14]', (1, 3, 48, 48), (8, 3, 14, 14)),
        ("dilations=[2,3], pads=[0,3,2,1]", (2, 5, 9, 9), (7, 5, 2, 3)),
        ("group=3, pads=[1,1,1,1]", (1, 6, 5, 5), (9, 2, 3, 3)),
        ("group=4, strides=[2,2]", (1, 4, 7, 7), (8, 1, 3, 3)),
        ("pads=[2,1]", (2, 9, 13), (4, 9, 4)),
        ("pads=[1,0,1,0,1,1]", (1, 2, 4, 5, 3), (3, 2, 2, 3, 2)),
    ],
)
@pytest.mark.dealt(2)
def test_convolution_geometry(backend, attributes, image, filters):
    Case(f"y = Conv<{attributes}>(x, w)", dict(x=image), dict(w=filters)).check(backend)


def test_patches_that_leave_a_margin():
    """384 is not a multiple of 14. Only the filters are fewer than in the report."""
    case = Case('y = Conv<auto_pad="VALID", strides=[14,14]>(x, w)', dict(x=(1, 3, 384, 384)), dict(w=(16, 3, 14, 14)))
    case.check(CPU)
    assert case.expected["y"].shape == (1, 16, 27, 27)


def test_pooling_geometry(backend):
    """With `ceil_mode`, the last window may overhang, but may not start in the padding."""
    nodes = """
        y0 = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        y1 = AveragePool<kernel_shape=[3,3], strides=[2,3], pads=[1,0,0,1], ceil_mode=1>(x)
        y2 = AveragePool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_UPPER", count_include_pad=1>(x)"""
    Case(nodes, dict(x=-np.random.default_rng(0).random((1, 2, 6, 5), np.float32))).check(backend)


def test_negative_indices_count_from_the_end(backend):
    Case("y0 = Gather<axis=1>(x, i); y1 = Gather<axis=2>(x, j)", dict(x=(1, 3, 3), j=[-1, 0, -3]), dict(i=-2)).check(
        backend
    )


def test_indices_widen_only_past_32_bits():
    model = Case("y = Softmax(x)", dict(x=np.zeros((1, 1024), np.float16))).model
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    for rows, wide in (1 << 20, False), ((1 << 21) + 1, True):
        (source,) = trivet.compile(model, ["sm_90"], shapes=dict(x=(rows, 1024))).sources.values()
        assert ("long long" in source) == wide


@pytest.mark.parametrize("last", ["y = Div(d, r)", "y = Div(x, r)"], ids=["recognised", "not recognised"])
def test_statistics_stay_in_fp32(backend, last):
    nodes = (
        "x = MatMul(a, w); m = ReduceMean(x, axes); d = Sub(x, m); s = Mul(d, d); v = ReduceMean(s, axes); r = Sqrt(v);"
    )
    Case(nodes + last, dict(a=(4, 16)), dict(w=np.eye(16, dtype=np.float32) * 900, axes=[-1])).check(backend, "fp16")


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
def test_a_fully_masked_row(backend, fill, precision):
    """The lowest float swamps the scores, so that the weights are even. Minus infinity gives NaN, or zero if asked."""
    keep = np.tri(6, 40, 30, bool) & (np.arange(6) != 2)[:, None] & (np.arange(40) > 17)
    nodes = f"""mask = Where(keep, zero, fill); {ATTENTION} y0 = MatMul(p, v)
        n = IsNaN(p); c = Where(n, zero, p); y1 = MatMul(c, v)"""
    case = Case(nodes, dict(q=(2, 6, 8), k=(2, 40, 8), v=(2, 40, 8), keep=keep), dict(zero=0.0, fill=fill))
    case.check(backend, precision)
    assert (case.expected["y1"][:, 2] == 0).all() == (fill == -np.inf)


def test_the_attention_op_parts_heads_of_3d_operands_and_gives_zeros_for_a_masked_row(backend):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 5, 24), np.float32)
    keep = np.tri(5, dtype=bool) & (np.arange(5) != 2)[:, None]
    nodes = "y = Attention<q_num_heads=3, kv_num_heads=3>(q, k, v, keep)"
    case = Case(nodes, dict(q=q, k=k, v=v, keep=keep), opset=23)
    q, k, v = (x.reshape(2, 5, 3, 8) for x in (q, k, v))
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5) * keep
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    case.expected["y"] = np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(2, 5, 24)
    assert "attention" in [launch.template for launch in case.check(backend).launches]


def test_batch_normalization_uses_the_given_statistics(backend):
    nodes = "y = BatchNormalization<training_mode=0, epsilon=0.1>(x, scale, bias, mean, variance)"
    statistics = dict(mean=np.float32([5, -3, 0]), variance=np.float32([9, 0.25, 0]))
    Case(nodes, dict(x=(4, 3, 2, 5), **statistics), dict(scale=(3,), bias=(3,))).check(backend)


def test_activations_do_not_overflow_inside(backend):
    x = np.float32([-3e38, -1e4, -104, -89, -20, 0, 20, 89, 104, 1e4, 3e38])
    ops = ["Sigmoid", "Tanh", "Softplus", "Erf", 'Gelu<approximate="tanh">', "Gelu"]
    case = Case("\n".join(f"y{i} = {op}(x)" for i, op in enumerate(ops)), dict(x=x))
    outputs, _ = backend.run(case.model, case.feeds)
    step, ramp = (np.sign(x) + 1) / 2, np.maximum(x, 0)
    limits = step, np.sign(x), ramp + np.log(2) * (x == 0), np.sign(x), ramp, ramp
    np.testing.assert_allclose(list(outputs.values()), limits, rtol=1e-6, atol=1e-6)


def test_wide_integers_never_pass_through_floats():
    nodes = """y0 = CumSum(i, axis); y1, y2 = TopK(i, k); y3 = ArgMax(i); y4 = Div(i, three)
        y5 = ScatterElements<reduction="add">(i, y2, y1)"""
    Case(nodes, dict(i=2**55 + np.array([1, 4, 2, 3, 0])), dict(axis=0, k=[3], three=3)).check(CPU, "fp16")


def test_a_mask_constant_survives_fp16_outside_attention(backend):
    nodes = "off = Sub(one, keep); mask = Mul(off, lowest); y0 = Mul(mask, keep); m = Add(x, mask); y1 = Softmax(m)"
    keep = np.float32([[1, 1, 0, 0], [0, 0, 0, 0]])
    Case(nodes, dict(x=(2, 4), keep=keep), dict(one=1.0, lowest=LOWEST)).check(backend, "fp16")


def test_integers_that_pass_through_floats_keep_their_digits_in_fp16(backend):
    nodes = "f = Cast<to=1>(i); g = Add(f, one); m = ReduceMax(g); d = Sub(g, m); y = Cast<to=7>(d)"
    Case(nodes, dict(i=np.arange(70001, 70017)), dict(one=1.0)).check(backend, "fp16")


def test_rotary_angles_keep_their_digits_in_fp16(backend):
    nodes = "f = Cast<to=1>(i); a = MatMul(f, rates); y0 = Sin(a); b = MatMul(fixed, rates); y1 = Cos(b)"
    positions = np.arange(3001, 3009)[:, None]
    weights = dict(rates=np.float32([[1, 0.31, 0.1, 0.031]]), fixed=positions.astype(np.float32))
    Case(nodes, dict(i=positions), weights).check(backend, "fp16")


def test_axes_as_an_attribute_of_an_older_opset(backend):
    Case("y = ReduceMean<axes=[2], keepdims=0>(x)", dict(x=(1, 68, 4, 18)), opset=13).check(backend)


def test_gemm_of_one_row(backend):
    Case("y = Gemm<alpha=0.5, beta=3.0>(a, b, c)", dict(a=(1, 7)), dict(b=(7, 5), c=(5,))).check(backend)


def test_outputs_that_are_inputs_constants_or_each_other(backend):
    nodes = "y0 = Identity(x); y1 = Relu(x); y2 = Identity(y1); y3 = Neg(w); y4 = Concat<axis=0>(y1, x, y1, w)"
    Case(nodes, dict(x=(3, 5)), dict(w=(2, 5))).check(backend)


def test_empty_tensors(backend):
    nodes = "y0 = Relu(e); y1 = Concat<axis=0>(e, x); y2 = ReduceSum(e, axes); y3 = Gemm<transA=1>(e, e)"
    Case(nodes, dict(e=(0, 3), x=(2, 3)), dict(axes=[0])).check(backend)


def test_a_nan_is_not_swallowed(backend):
    x = np.float32([[1, np.nan, 3], [4, 5, 6]])
    model = Case("y0 = ReduceMax(x, axes); y1 = Max(one, x)", dict(x=x), dict(axes=[1], one=1.0)).model
    outputs, _ = backend.run(model, dict(x=x))
    assert_close(outputs["y0"], x.max(1, keepdims=True), 0)
    assert_close(outputs["y1"], x, 0)
