"""What is recognised and what shares a kernel. Each case is also run, since a fusion that is wrong is no gain."""

import numpy as np
import pytest

from tests.helpers import networks
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import Case

NUMBERS = dict(half=0.5, one=1.0, two=2.0, three=3.0, root2=2**0.5, inverse_root2=0.5**0.5, epsilon=1e-5, axes=[-1])
NUMBERS |= dict(cubic=0.044715, slope=0.7978845608, minus_half=-0.5, zero=0.0, lowest=networks.LOWEST)
VARIANCE = "m = ReduceMean(x, axes); d = Sub(x, m); s = Mul(d, d); v = ReduceMean(s, axes); e = Add(epsilon, v);"
CUBIC = "p = Pow(x, three); c = Mul(p, cubic); s = Add(x, c); i = Mul(s, slope);"
MEAN_SQUARE = "s = Pow(x, two); v = ReduceMean(s, axes); e = Add(v, epsilon);"

PATTERNS = [
    ("SiLU", "s = Sigmoid(x); y = Mul(s, x)"),
    ("Gelu", "d = Div(x, root2); e = Erf(d); a = Add(e, one); m = Mul(x, a); y = Mul(m, half)"),
    ("Gelu", "d = Mul(x, inverse_root2); e = Erf(d); a = Add(one, e); h = Mul(half, x); y = Mul(h, a)"),
    ("Gelu", "d = Div(x, root2); e = Erf(d); a = Add(e, one); h = Mul(half, a); y = Mul(x, h)"),
    ("Gelu", CUBIC + "t = Tanh(i); a = Add(t, one); h = Mul(x, half); y = Mul(h, a)"),
    ("LayerNormalization", VARIANCE + "r = Sqrt(e); y = Div(d, r)"),
    ("LayerNormalization", VARIANCE + "r = Pow(e, minus_half); y = Mul(r, d)"),
    ("RMSNormalization", MEAN_SQUARE + "r = Sqrt(e); i = Div(one, r); y = Mul(x, i)"),
    ("RMSNormalization", MEAN_SQUARE + "r = Sqrt(e); i = Reciprocal(r); y = Mul(x, i)"),
    ("Softmax", "m = ReduceMax(x, axes); d = Sub(x, m); e = Exp(d); s = ReduceSum(e, axes); y = Div(e, s)"),
    (
        "LogSoftmax",
        "m = ReduceMax(x, axes); d = Sub(x, m); e = Exp(d); s = ReduceSum(e, axes); l = Log(s); y = Sub(d, l)",
    ),
]  # fmt: skip
NEAR_MISSES = [
    "d = Div(x, two); e = Erf(d); a = Add(e, one); m = Mul(x, a); y = Mul(m, half)",
    "d = Div(x, root2); e = Erf(d); a = Add(e, two); m = Mul(x, a); y = Mul(m, half)",
    "n = Neg(x); s = Sigmoid(n); y = Mul(s, x)",
    VARIANCE + "r = Sqrt(e); y = Div(x, r)",
    "m = ReduceMax(x, axes); d = Sub(x, m); e = Exp(d); s = ReduceSum(e); y = Div(e, s)",
]


def kernels(case):
    case.check(BACKENDS["cpu"])
    return case.kernels()


@pytest.mark.parametrize(("name", "nodes"), PATTERNS)
def test_pattern_is_recognised(name, nodes):
    assert [ops for _, *ops in kernels(Case(nodes, dict(x=(5, 24)), NUMBERS))] == [[name]]


@pytest.mark.parametrize("nodes", NEAR_MISSES)
def test_near_miss_is_left_alone(nodes):
    found = {op for _, *ops in kernels(Case(nodes, dict(x=(5, 24)), NUMBERS)) for op in ops}
    assert found.isdisjoint(name for name, _ in PATTERNS)


def test_an_encoder_layer_is_seven_launches():
    templates = [template for template, *_ in networks.encoder().kernels("fp16")]
    assert sorted(templates) == sorted(["reduce"] + ["contract"] * 4 + ["attention"] + ["reduce"] * 2)


def test_causal_attention_with_grouped_heads_is_one_kernel(backend):
    nodes = """
        k5 = Expand(k, grouped); k4 = Reshape(k5, heads); v5 = Expand(v, grouped); v4 = Reshape(v5, heads)
        kt = Transpose<perm=[0,1,3,2]>(k4); s = MatMul(q, kt); t = Div(s, three); c = Where(causal, t, lowest)
        p = Softmax(c); y = MatMul(p, v4)"""
    weights = NUMBERS | dict(grouped=[1, 2, 3, 20, 8], heads=[1, 6, 20, 8], causal=np.tri(20, dtype=bool))
    case = Case(nodes, dict(q=(1, 6, 20, 8), k=(1, 2, 1, 20, 8), v=(1, 2, 1, 20, 8)), weights)
    assert [launch.template for launch in case.check(backend).launches] == ["attention"]
    case.check(backend, "fp16")


FOLDED_HEADS = {
    "mask between reshapes": "s4 = Reshape(s, heads); m = Add(s4, mask); m3 = Reshape(m, folded); p = Softmax(m3)",
    "softmax between reshapes": """s4 = Reshape(s, heads); m = Add(s4, mask); c = Where(causal, m, lowest)
        p4 = Softmax(c); p = Reshape(p4, folded)""",
    "softmax of a matrix": "c = Where(causal, s, lowest); r = Reshape(c, rows); w = Softmax(r); p = Reshape(w, folded)",
    "quantised scores": """i = QuantizeLinear(s, half, offset); f = DequantizeLinear(i, half, offset)
        t = Div(f, three); c = Where(causal, t, lowest); p = Softmax(c)""",
}
NOT_ATTENTION = {
    "rows are cut": "r = Reshape(s, halves); p2 = Softmax(r); p = Reshape(p2, folded)",
    "weights are quantised": "w = Softmax(s); i = QuantizeLinear(w, step); p = DequantizeLinear(i, step)",
}


def folded_heads(between):
    """Q and K are whole numbers, so that no score is rounded differently."""
    q, k = np.random.default_rng(0).integers(-2, 3, (2, 6, 10, 8)).astype(np.float32)
    weights = NUMBERS | dict(heads=[2, 3, 10, 10], folded=[6, 10, 10], rows=[60, 10], halves=[120, 5])
    weights |= dict(causal=np.tri(10, dtype=bool), offset=np.int8(3), step=1 / 255)
    nodes = f"kt = Transpose<perm=[0,2,1]>(k); s = MatMul(q, kt); {between}; y = MatMul(p, v)"
    return Case(nodes, dict(q=q, k=k, v=(6, 10, 8), mask=(2, 1, 1, 10)), weights)


@pytest.mark.parametrize("name", FOLDED_HEADS)
def test_attention_is_recognised_through_reshapes_and_quantisation(name):
    assert [template for template, *_ in kernels(folded_heads(FOLDED_HEADS[name]))] == ["attention"]


def test_attention_with_heads_in_the_batch(backend):
    folded_heads(FOLDED_HEADS["softmax between reshapes"]).check(backend, "fp16")


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_online_softmax_cannot_compute_is_left_alone(name):
    assert "attention" not in [template for template, *_ in kernels(folded_heads(NOT_ATTENTION[name]))]


def test_views_and_concat_cost_no_kernel():
    nodes = """
        a = MatMul(x, w); t = Transpose(a); b = Relu(t); low, high = Split<axis=0, num_outputs=2>(b)
        p = Pad(low, pads); c = MatMul(p, z); ct = Transpose(c); r = Reshape(ct, shape); y = Concat<axis=0>(r, b)"""
    case = Case(nodes, dict(x=(8, 16)), dict(w=(16, 12), z=(10, 4), pads=[0, 1, 0, 1], shape=[3, 8]))
    assert kernels(case) == [("contract", "MatMul", "Relu"), ("contract", "MatMul")]


def test_a_residual_block_has_a_kernel_for_each_convolution_and_one_to_lay_out_its_input():
    nodes = """
        c = Conv<pads=[1,1,1,1]>(x, w, b); n = BatchNormalization(c, b, b, b, variance); r = Relu(n)
        d = Conv<pads=[1,1,1,1]>(r, w); s = Add(d, r); y = Relu(s)"""
    case = Case(nodes, dict(x=(1, 8, 5, 5)), dict(w=(8, 8, 3, 3), b=(8,), variance=np.full(8, 9, np.float32)))
    expected = [("map",), ("contract", "Conv", "BatchNormalization", "Relu"), ("contract", "Conv", "Add", "Relu")]
    assert kernels(case) == expected


def test_shape_arithmetic_and_an_if_on_it_fold_away():
    nodes = """
        s = Shape(x); n = Gather(s, first); big = Greater(n, first)
        y = If<then_branch = a () => (float[?,?] p) { p = Relu(x) },
               else_branch = b () => (float[?,?] q) { q = Neg(x) }>(big)"""
    assert kernels(Case(nodes, dict(x=(3, 4)), dict(first=0))) == [("map", "Relu")]


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax", "ReduceMean", "Softmax", "LogSoftmax"])
def test_a_long_row_is_spread_over_workgroups(backend, op):
    plan = Case(f"y = {op}(x)", dict(x=np.random.default_rng(0).random(70001, np.float32))).check(backend)
    assert plan.launches[0].summary == "18x4096"


def test_a_chain_of_any_length_compiles():
    steps = (f"t{i + 1} = {('Transpose', 'Neg', 'Abs', 'Neg')[i % 4]}(t{i})" for i in range(2000))
    assert len(kernels(Case("\n".join(steps) + " y = Relu(t2000)", dict(t0=(3, 5))))) < 100


@pytest.mark.dealt(2)
@pytest.mark.parametrize("ending", ["y = Concat<axis=0>({})", "c = Concat<axis=0>({}); y = Softmax<axis=0>(c)"])
def test_the_pieces_of_a_wide_concat_share_kernels(backend, ending):
    rng, nodes, weights = np.random.default_rng(0), ["s = Softmax(x)"], {}
    for i in range(12):
        weights |= {f"row{i}": [int(rng.integers(9))], f"rows{i}": rng.integers(9, size=3), f"table{i}": (5, 4)}
        nodes += [
            f"a{i} = Gather(x, row{i}); b{i} = Gather(s, rows{i}); t{i} = Gather(table{i}, ids); d{i} = Neg(t{i})"
        ]
    pieces = [f"{kind}{i}" for i in range(12) for kind in "abd"] + ["s", "x", "a0", "table0"]
    case = Case(";".join([*nodes, ending.format(", ".join(pieces))]), dict(x=(9, 4), ids=[4, -1, 0]), weights)
    assert len(case.check(backend).launches) < len(pieces) / 3


@pytest.mark.parametrize("need", ["y1 = Identity(d)", "y1 = Concat<axis=0>(d, y)"], ids=["output", "concat"])
def test_shared_codes_whose_numbers_must_be_stored_are_stored_before_any_reader(need):
    nodes = "q = QuantizeLinear(x, s, z); c = Slice(q, start, end); d = DequantizeLinear(c, s, z); y = Softmax(d)"
    weights = {"s": 0.05, "z": np.uint8(120), "start": [8], "end": [16]}
    Case(f"{nodes}; {need}", {"x": (16, 8)}, weights).check(BACKENDS["sm_90"])


@pytest.mark.parametrize("first", ["p = LayerNormalization(x, s)", "t = MatMul(x, w); p = Softmax(t)"])
def test_a_rounding_to_fp8_before_a_product_is_kept(first):
    nodes = f"{first}; c = Cast<to=17, saturate=0>(p); r = Cast<to=1>(c); y = MatMul(r, w)"
    Case(nodes, {"x": (2, 16)}, {"s": (16,), "w": np.eye(16, dtype=np.float32)}).check(BACKENDS["sm_90"])
