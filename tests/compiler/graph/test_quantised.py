"""Quantised graphs are computed on their codes, and give ONNX Runtime's."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from tests.helpers.backends import BACKENDS, Cpu, Simulated
from tests.helpers.oracle import Case, assert_close
from tests.helpers.qdq import Qdq
from tests.helpers.ranged import RangedCase, check_at_sizes
from trivet.errors import ModelError
from trivet.targets import named

U8, I8 = np.uint8, np.int8
IMAGE = dict(x=(2, 16, 6, 5))
PADDED = "pads=[1,1,1,1]"

ATTENTION = """
    q1~ = MatMul(x, wqt); q2 = Add(q1, bq); q3 = Reshape(q2, heads); q4 = Transpose<perm=[0,2,1,3]>(q3); q~ = Mul(q4, c)
    k1~ = MatMul(x, wkt); k2 = Add(k1, bk); k3 = Reshape(k2, heads); k~ = Transpose<perm=[0,2,3,1]>(k3)
    v1~ = MatMul(x, wvt); v2 = Add(v1, bv); v3 = Reshape(v2, heads); v~ = Transpose<perm=[0,2,1,3]>(v3)
    s~ = MatMul(q, k); m = Add(s, mask); p~ = Softmax(m); o~ = MatMul(p, v); y = Transpose<perm=[0,2,1,3]>(o)"""

GRAPHS = {
    "residual block": (
        f"""a = Conv(x, w1, b); r~ = Relu(a); c~ = Conv<{PADDED}>(r, w2, b); s = Add(c, x); y = Relu(s)""",
        IMAGE,
        dict(w1=(16, 16, 1, 1), w2=(16, 16, 3, 3), b=(16,)),
    ),
    "stem": (
        f"""a = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w, b); r~ = Relu(a)
        y = MaxPool<kernel_shape=[3,3], strides=[2,2], {PADDED}>(r)""",
        dict(x=(1, 3, 13, 10)),
        dict(w=(16, 3, 7, 7), b=(16,)),
    ),
    "borders": (
        """y1 = Conv<pads=[2,0,1,3], strides=[2,1], dilations=[1,2]>(x, w1); y2 = Conv<pads=[4,4,4,4]>(x, w2)""",
        IMAGE,
        dict(w1=(8, 16, 3, 3), w2=(8, 16, 1, 8)),
    ),
    "groups": (f"y = Conv<group=4, {PADDED}>(x, w, b)", IMAGE, dict(w=(16, 4, 3, 3), b=(16,))),
    "depthwise": (
        f"e~ = Conv(x, w0); a = Conv<group=20, {PADDED}>(e, w1, b); r~ = Clip(a, low, high); y = Conv(r, w2)",
        IMAGE,
        dict(w0=(20, 16, 1, 1), w1=(20, 1, 3, 3), w2=(8, 20, 1, 1), b=(20,), low=-0.2, high=0.6),
    ),
    "concat": (
        f"""a~ = Conv(x, w1); b~ = AveragePool<kernel_shape=[3,3], {PADDED}>(x); c~ = Concat<axis=1>(a, b)
        g~ = Sigmoid(c); h~ = Mul(c, g); y = Conv(h, w2)""",
        IMAGE,
        dict(w1=(8, 16, 1, 1), w2=(8, 24, 1, 1)),
    ),
    "split": (
        """a~ = Conv(x, w1); p, q = Split<axis=1, num_outputs=2>(a); b~ = Conv(q, w2); c~ = Concat<axis=1>(p, q, b)
        y = Conv(c, w3)""",
        IMAGE,
        dict(w1=(32, 16, 1, 1), w2=(16, 16, 1, 1), w3=(8, 48, 1, 1)),
    ),
    "transposed": (
        f"y1 = ConvTranspose<strides=[2,2]>(x, w1t, b); y2 = ConvTranspose<strides=[2,2], {PADDED}>(x, w2t)",
        IMAGE,
        dict(w1t=(16, 8, 2, 2), w2t=(16, 8, 3, 3), b=(8,)),
    ),
    "dense": (
        "a~ = MatMul(x, w1t); g = Add(a, b); h~ = Gelu(g); f~ = Flatten<axis=2>(h); y = Gemm<transB=1>(f, w2)",
        dict(x=(2, 9, 20)),
        dict(w1t=(20, 40), b=(40,), w2=(7, 40)),
    ),
    "attention": (
        ATTENTION,
        dict(x=(2, 12, 32), mask=(2, 1, 1, 12)),
        {f"w{name}t": (32, 32) for name in "qkv"} | dict(bq=(32,), bk=(32,), bv=(32,), heads=[0, 0, 2, 16], c=0.25),
    ),
}

STYLES = {
    "zero points": {},
    "symmetric": dict(symmetric=True),
    "zero points in weights": dict(dtype=U8, weight_type=U8),
}


@functools.cache
def graph(name, style="zero points"):
    return Qdq(*GRAPHS[name], **STYLES[style])


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.dealt(4)
def test_every_back_end(backend, name):
    graph(name).case().check(backend)


@pytest.mark.parametrize("name", ["residual block", "stem", "groups", "depthwise", "dense"])
@pytest.mark.parametrize("style", list(STYLES)[1:])
def test_other_zero_points(name, style):
    graph(name, style).case().check(BACKENDS["sm_75"] if name == "stem" else Cpu())


@pytest.mark.parametrize("name", ["residual block", "stem", "depthwise", "concat", "transposed", "dense"])
@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942"])
def test_only_bytes_pass_between_kernels(name, target):
    case = graph(name).case()
    tasks = case.tasks(named(target))
    assert {block.dtype.itemsize for task in tasks for block in task.blocks if block.space == "arena"} == {1}
    assert {task.problem.dtype.itemsize for task in tasks if task.problem.template == "contract"} == {1}


@pytest.mark.parametrize(("name", "layers"), [("residual block", 2), ("split", 3), ("depthwise", 3), ("stem", 2)])
def test_only_the_input_takes_a_kernel_to_quantise(name, layers):
    templates = [template for template, *_ in graph(name).case().kernels()]
    assert (templates.count("map"), len(templates)) == (1, 1 + layers)


@pytest.mark.parametrize("chip", ["sm_90", "sm_86"])
def test_attention_is_fused_and_its_projections_merge(chip):
    plan = graph("attention").case().check(Simulated(named(chip)))
    assert [launch.template for launch in plan.launches] == ["map", "contract", "attention"]


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_weights_keep_their_width(target):
    weights = dict(w1=(256, 128, 3, 3), w2=(64, 256, 1, 1))
    case = Qdq("a~ = Conv<pads=[1,1,1,1]>(x, w1); y = Conv(a, w2)", dict(x=(1, 128, 4, 4)), weights).case()
    blocks = {block for task in case.tasks(named(target)) for block in task.blocks if block.space == "weight"}
    assert sum(block.nbytes for block in blocks) < 1.05 * sum(x.nbytes for x in case.weights.values())


@pytest.mark.parametrize(("name", "backend"), [("borders", "cpu"), ("stem", "sm_75")])
def test_run_time_axes(name, backend):
    qdq, channels = graph(name), GRAPHS[name][1]["x"][1]
    axes = RangedCase("", dict(x=("n", channels, "h", "w")), dict(n=(1, 2), h=(3, 9), w=(3, 9))).axes
    cases = [qdq.case(x=(n, channels, h, w)) for n, h, w in [(2, 9, 9), (1, 3, 4), (2, 8, 3)]]
    check_at_sizes(BACKENDS[backend], cases, axes)


def test_layers_that_repeat_share_their_kernels():
    nodes = "; ".join(f"a{i}~ = MatMul(h{i}, w{i}t); h{i + 1}~ = Add(a{i}, h{i})" for i in range(9))
    weights = {f"w{i}t": (16, 16) for i in range(9)}
    plan = Qdq(f"h0~ = Relu(x); {nodes}; y = Neg(h9)", dict(x=(3, 16)), weights).case().check(Cpu())
    assert len({launch.binary for launch in plan.launches}) <= 5 < len(plan.launches)


@pytest.mark.parametrize("zero", [3, 4])
def test_ties_go_to_even_before_the_zero_point_is_added(zero):
    nodes = "d = DequantizeLinear(x, one); s = Add(d, d); y = QuantizeLinear(s, four, zero)"
    Case(nodes, dict(x=np.arange(-20, 20, dtype=I8)), dict(one=1.0, four=4.0, zero=I8(zero))).check(Cpu())


def test_a_shift_that_cancels_is_not_folded():
    x = np.float32(1e5 + np.arange(256) / 128)
    nodes = "r = Relu(x); d = Sub(r, large); y = QuantizeLinear(d, scale)"
    Case(nodes, dict(x=x), dict(large=1e5, scale=0.00917)).check(Cpu())


def test_codes_of_sixteen_bits():
    nodes = "r = Neg(x); y0 = QuantizeLinear(r, scale, zero); y1 = DequantizeLinear(y0, scale, zero)"
    Case(nodes, dict(x=(300,)), dict(scale=2.0**-14, zero=np.uint16(30001)), 21).check(Cpu())


def test_zero_points_that_fit_no_weight_are_refused():
    case = Case(
        'y = MatMulInteger(x, w, "", z)', dict(x=np.ones((2, 4), U8)), dict(w=np.ones((4, 3), U8), z=U8([1, 2, 3]))
    )
    case.model.graph.initializer[1].CopyFrom(numpy_helper.from_array(U8([1, 2]), "z"))
    with pytest.raises(ModelError, match="does not broadcast"):
        case.tasks(named("cpu"))


def test_a_sum_past_the_digits_of_a_float_is_exact():
    x, w = np.full((2, 2051), 255, U8), np.full((2051, 3), 255, U8)
    Case("y = MatMulInteger(x, w, zero, zero)", dict(x=x), dict(w=w, zero=U8(2))).check(Cpu())


@pytest.mark.dealt(4)
@pytest.mark.parametrize(
    ("node", "x", "w"), [("Gemm<transB=1>", (20, 64), (24, 64)), (f"Conv<{PADDED}>", (1, 3, 6, 5), (24, 3, 3, 3))]
)
def test_fp8_products(backend, node, x, w):
    rng, fp8 = np.random.default_rng(0), ml_dtypes.float8_e4m3fn
    codes, scales = rng.normal(0, 60, w).astype(fp8), rng.uniform(0.01, 0.02, 24).astype(np.float32)
    nodes = f"""r = Relu(x); q = QuantizeLinear(r, scale, zero); a = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis=0>(codes, scales); y = {node}(a, w)"""
    case = Case(nodes, dict(x=x), dict(codes=codes, scales=scales, scale=2.0**-8, zero=np.zeros((), fp8)))
    outputs, _ = backend.run(case.model, case.feeds)
    assert_close(outputs["y"], case.expected["y"], 2e-4)  # NVIDIA's units sum in about 14 bits.
    assert case.tasks(named("sm_90"))[-1].problem.dtype.itemsize == 1


def random_convolution(seed):
    """Its zero points are weights or inputs, and its image may be smaller than its window."""
    rng = np.random.default_rng(seed)

    def codes(dtype, *shape):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)

    rank, groups, depth = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2]), rng.choice([1, 3, 16, 20])
    taps, strides, dilations = rng.integers(1, [[4], [4], [3]], (3, rank))
    pads = rng.integers(0, 4, (2, rank))
    image = np.maximum(rng.integers(1, 7, rank), (taps - 1) * dilations + 1 - pads.sum(0))
    given = dict(x=codes(U8, 2, groups * depth, *image), w=codes(U8, groups * 5, depth, *taps))
    given |= dict(xz=codes(U8), wz=rng.choice([U8(128), codes(U8)]))
    inputs = {name: given.pop(name) for name in ["x", *(name for name in ("w", "xz") if rng.random() < 0.25)]}
    geometry = f"strides={strides.tolist()}, dilations={dilations.tolist()}, pads={pads.ravel().tolist()}"
    return Case(f"y = ConvInteger<group={groups}, {geometry}>(x, w, xz, wz)", inputs, given)


@pytest.mark.parametrize("seed", range(8))
def test_random_convolutions_are_exact(seed):
    random_convolution(seed).check(BACKENDS["sm_90"] if seed % 2 else Cpu())


VIEWS = {
    "flattened": "r = Reshape(d, flat); t = Transpose(r)",
    "split": "r = Reshape(d, split); t = Transpose<perm=[2,0,3,1]>(r)",
    "across blocks": "t = Reshape(d, across)",
    "sliced": "t = Slice(d, starts, ends)",
    "gathered": "t = Gather<axis=1>(d, picks)",
    "padded": "t = Pad(d, pads)",
}


@pytest.mark.parametrize("view", VIEWS)
def test_scales_follow_their_codes_through_views(view):
    rng, nodes = np.random.default_rng(0), []
    weights = dict(flat=[24, 6], split=[2, 2, 6, 6], across=[9, 16], starts=[1, 2], ends=[4, 6], picks=[5, 0, 2])
    weights |= dict(pads=[0, 1, 0, 0, 0, 2], w=rng.integers(-99, 99, (4, 6, 6), I8))
    kinds = [("", ()), ("<axis=0>", (4,)), ("<axis=1>", (6,)), ("<axis=1, block_size=4>", (4, 2, 6))]
    for i, (attributes, shape) in enumerate(kinds):
        weights |= {f"s{i}": np.asarray(rng.random(shape, np.float32)), f"z{i}": rng.integers(-9, 9, shape, I8)}
        line = f"d = DequantizeLinear{attributes}(w, s{i}, z{i}); {VIEWS[view]}; y{i} = Add(t, x)"
        nodes.append(re.sub(r"\b([drt])\b", rf"\g<1>{i}", line))
    Case("; ".join(nodes), dict(x=(1,)), weights, 21).check(Cpu())


def test_codes_that_are_an_output_are_those_that_their_readers_get():
    nodes = "h = Tanh(x); y0 = QuantizeLinear(h, s, z); y1 = DequantizeLinear(y0, s, z)"
    case = Case(nodes, dict(x=(1 << 20,)), dict(s=0.0079, z=I8(3)))
    outputs, _ = Cpu().run(case.model, case.feeds)
    np.testing.assert_array_equal(np.rint(outputs["y1"] / 0.0079) + 3, outputs["y0"])
