"""The proof that a batch's rows are independent, against ONNX Runtime on each row alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.oracle import reference
from tests.helpers.served import model
from trivet.compiler.frontend import read_model
from trivet.compiler.graph import rows

WEIGHTS = """
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus = {-1}, int64[1] far = {-99},
    int64[1] end = {99}, int64 i0 = {0}, int64 i1 = {1}, float limit = {1000}, int64[2] swap = {1, 0},
    int64[2] pairs = {-1, 2}, int64[2] fours = {-1, 4}, int64[2] tall = {4, -1}, int64[3] halves = {2, -1, 4},
    int64[4] image = {-1, 1, 2, 2}, int64[4] down = {1, 0, -1, 0}, int64[4] right = {0, 1, 0, -1},
    int64[2] twice = {2, 1}, float[4, 4] w = {1, 2, 3, 4, 0, 1, 0, 2, 5, 1, 1, 0, 2, 2, 0, 1},
    float[1, 1, 1, 1] k = {3}, int64[4] heads = {1, 3, 1, 1}, float[1, 2] row = {1, 2}
"""
COUNT = "s = Shape(x); n = Gather(s, i0)"
LESS = "s = Shape<end=1>(x); m = Sub(s, one)"
INDICES = f"{COUNT}; r = Range(i0, n, i1); p = Unsqueeze(r, one)"

INDEPENDENT = [
    "y = MatMul(x, w)",
    "y = Softmax<axis=1>(x)",
    "y = CumSum(x, i1)",
    "y, i = TopK<axis=1>(x, two)",
    "m = ReduceMean(x, one); y = Sub(x, m)",
    "t = Transpose(x); u = Softmax<axis=0>(t); y = Transpose(u)",
    "t = Reshape(x, pairs); u = Softmax(t); y = Reshape(u, fours)",
    "t = Reshape(x, image); u = Conv(t, k); y = Reshape(u, fours)",
    "t = Unsqueeze(x, two); u = Unsqueeze(x, one); v = MatMul(t, u); y = Flatten(v)",
    "y = Concat<axis=1>(x, x)",
    "y = Pad(x, right)",
    "y = Gather<axis=1>(x, swap)",
    "i = ArgMax<axis=1>(x); y = GatherElements<axis=1>(x, i)",
    "i = ArgMax<axis=1>(x); v = ReduceMin(x, one); y = ScatterElements<axis=1>(x, i, v)",
    "s = Shape(x); y = Expand(limit, s)",
    f"{INDICES}; y = GatherND(x, p)",
    "t = Transpose(x); u = Reshape(t, minus); v = Reshape(u, tall); y = Transpose(v)",
    "t = Reshape(x, image); u = Tile(t, heads); v = MatMul(u, t); y = Flatten(v)",  # One key for all heads.
    "s = Shape<end=1>(x); r = Concat<axis=0>(s, one); t = Tile(row, r); y = Concat<axis=1>(t, x)",
    "t = Unsqueeze(x, one); u = Transpose<perm=[1, 0, 2]>(t); y = Squeeze(u, zero)",
]
DEPENDENT = [
    "y = Softmax<axis=0>(x)",
    "m = ReduceMean(x, zero); y = Sub(x, m)",
    "y = CumSum(x, i0)",
    "s = Shape<end=1>(x); y, i = TopK<axis=0>(x, s)",
    "t = Reshape(x, tall); y = Transpose(t)",
    "t = Transpose(x); y = Reshape(t, fours)",
    "t = Reshape(x, halves); u = Softmax<axis=0>(t); y = Reshape(u, fours)",
    "y = ReduceSum(x, zero)",
    "y = Transpose(x)",
    "y = Slice(x, minus, far, zero, minus)",
    "t = Slice(x, zero, one, zero); y = Add(x, t)",
    "y = Pad(x, down)",
    "y = Tile(x, twice)",
    "t = Transpose(x); u = MatMul(x, t); y = MatMul(u, x)",
    "q, s, z = DynamicQuantizeLinear(x); y = DequantizeLinear(q, s, z)",
    "i = ArgMax<axis=1, keepdims=0>(x); y = Gather(x, i)",
    "m = ReduceMax(x); big = Greater(m, limit); t = Neg(x); y = Where(big, t, x)",  # Only past a threshold.
    "m = ReduceSum(x, zero); z = Sub(m, m); y = Add(x, z)",  # Only at an infinity or a NaN.
    f"{INDICES}; f = Cast<to=1>(p); y = Add(x, f)",
    f"{INDICES}; y = GatherElements<axis=1>(x, p)",
    f"{INDICES}; q = Concat<axis=1>(p, p); t = GatherND(x, q); y = Unsqueeze(t, one)",
    f"{COUNT}; f = Cast<to=1>(n); y = Div(x, f)",
    f"{COUNT}; f = Cast<to=1>(n); y = Expand(f, s)",
    "s = Shape<end=1>(x); y = Slice(x, s, end, one)",
    f"{LESS}; i = Concat<axis=0>(two, m, two); y = Gather<axis=1>(x, i)",
    f"{LESS}; i = Concat<axis=0>(two, m, one, two); f = Cast<to=1>(i); y = Mul(x, f)",
    f"{LESS}; i = Min(m, two); p = Concat<axis=0>(zero, i, zero, zero); t = Pad(x, p); y = Slice(t, zero, two, one)",
    f"{COUNT}; b = Greater(n, two); t = Sub(x, limit); u = Sub(limit, x); v = Where(b, t, u); y = Mul(v, t)",
    f"{COUNT}; b = Greater(n, two); t = Relu(x); u = Neg(t); v = Neg(x); z = Relu(v); y = Where(b, u, z)",
]


def of_rows(nodes):
    return model("(float[N, 4] x) => (float[?, ?] y)", nodes, WEIGHTS)


def fingerprint(proto, count):
    why_not, found = rows.analyse(read_model(proto).to_graph({"x": (count, 4)}), ["x"], count)
    assert bool(why_not) != bool(found)
    return found


def is_proved(proto):
    return fingerprint(proto, 2) == fingerprint(proto, 4) != ""


def assert_rows_are_independent(proto):
    x = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    alone = np.concatenate([reference(proto, dict(x=row[None]))[0] for row in x])
    np.testing.assert_allclose(reference(proto, dict(x=x))[0], alone, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("nodes", INDEPENDENT)
def test_independent_rows_are_proved_so(nodes):
    proto = of_rows(nodes)
    assert_rows_are_independent(proto)
    assert is_proved(proto)
    assert fingerprint(proto, 1) == fingerprint(proto, 4)


@pytest.mark.parametrize("nodes", DEPENDENT)
def test_dependent_rows_are_not_proved_independent(nodes):
    assert not is_proved(of_rows(nodes))


@pytest.mark.parametrize("nodes", ["y = Squeeze(x)", "t = ReduceSum(x, one); y = Squeeze(t)"])
def test_a_row_whose_shape_differs_in_a_batch_of_one_has_another_fingerprint(nodes):
    alone, *shared = (fingerprint(of_rows(nodes), size) for size in (1, 2, 3))
    assert alone != shared[0] == shared[1]


STEPS = [
    "Transpose(@)", "Reshape(@, pairs)", "Reshape(@, tall)", "Reshape(@, fours)", "Softmax<axis=0>(@)",
    "Softmax<axis=1>(@)", "CumSum(@, i0)", "CumSum(@, i1)", "Slice(@, minus, far, zero, minus)", "Pad(@, down)",
    "Slice(@, minus, far, one, minus)", "Pad(@, right)", "Mul(@, @)",
]  # fmt: skip


@settings(max_examples=80)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_whatever_is_proved_is_true(steps):
    nodes = [f"t{i + 1} = {step.replace('@', f't{i}')}" for i, step in enumerate(steps)]
    proto = of_rows(f"t0 = Neg(x); {';'.join(nodes)}; u = Reshape(t{len(steps)}, fours); y = Add(u, x)")
    if is_proved(proto):
        assert_rows_are_independent(proto)
