"""The proof that a batch's rows are independent, against ONNX Runtime on each row alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.oracle import reference
from tests.helpers.served import model
from trivet.compiler.batching import with_batching_facts
from trivet.compiler.frontend import read_model
from trivet.compiler.frontend.axes import lower_ranges
from trivet.runtime.artifact import Axis, Plan, TensorSpec

WEIGHTS = """
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus = {-1}, int64[1] far = {-99},
    int64[1] end = {99}, int64[1] four = {4},
    int64 i0 = {0}, int64 i1 = {1}, float limit = {1000}, int64[2] swap = {1, 0},
    int64[2] pairs = {-1, 2}, int64[2] fours = {-1, 4}, int64[2] tall = {4, -1}, int64[3] halves = {2, -1, 4},
    int64[4] image = {-1, 1, 2, 2}, int64[4] down = {1, 0, -1, 0}, int64[4] right = {0, 1, 0, -1},
    int64[2] twice = {2, 1}, float[4, 4] w = {1, 2, 3, 4, 0, 1, 0, 2, 5, 1, 1, 0, 2, 2, 0, 1},
    float[1, 1, 1, 1] k = {3}, int64[4] heads = {1, 3, 1, 1}, float[1, 2] row = {1, 2}
"""
COUNT = "s = Shape(x); n = Gather(s, i0)"
LESS = "s = Shape<end=1>(x); m = Sub(s, one)"
INDICES = f"{COUNT}; r = Range(i0, n, i1); p = Unsqueeze(r, one)"
SPOTS = f"{INDICES}; flat = Reshape(x, minus); first = Mul(p, four); i = Add(first, swap)"
BATCH, LENGTH = Axis("N", (("x", 0),), 1, 8), Axis("T", (("x", 1),), 1, 16)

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
    f"{SPOTS}; y = Gather(flat, i)",
    f"{INDICES}; o = Shape(p); c = Expand(two, o); q = Concat<axis=1>(p, c); t = GatherND(x, q); y = Unsqueeze(t, one)",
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
    f"{INDICES}; q = Add(p, p); r2 = Min(q, zero); y = GatherND(x, r2)",
    f"{SPOTS}; j = Add(i, one); k2 = Min(j, zero); y = Gather(flat, k2)",
    f"{INDICES}; flat = Reshape(x, minus); j = Mul(p, two); i = Add(j, swap); y = Gather(flat, i)",
]
SIZE_DEPENDENT = [
    "y = Squeeze(x)",
    "t = ReduceSum(x, one); y = Squeeze(t)",
    f"{COUNT}; b = Greater(n, end); t = Neg(x); y = Where(b, t, x)",  # Only in a batch larger than the plan's.
    f"{COUNT}; f = Cast<to=1>(n); y = Div(x, f)",
    f"{COUNT}; f = Cast<to=1>(n); y = Expand(f, s)",
    "s = Shape<end=1>(x); y = Slice(x, s, end, one)",
    f"{LESS}; i = Concat<axis=0>(two, m, two); y = Gather<axis=1>(x, i)",
    f"{LESS}; i = Concat<axis=0>(two, m, one, two); f = Cast<to=1>(i); y = Mul(x, f)",
    f"{LESS}; i = Min(m, two); p = Concat<axis=0>(zero, i, zero, zero); t = Pad(x, p); y = Slice(t, zero, two, one)",
    f"{COUNT}; b = Greater(n, two); t = Sub(x, limit); u = Sub(limit, x); v = Where(b, t, u); y = Mul(v, t)",
    f"{COUNT}; b = Greater(n, two); t = Relu(x); u = Neg(t); v = Neg(x); z = Relu(v); y = Where(b, u, z)",
]


def of_rows(nodes, rows="N"):
    return model(f"(float[{rows}, 4] x) => (float[?, ?] y)", nodes, WEIGHTS)


def why_unbatchable(proto, shape=(4, 4), axes=()):
    source = read_model(proto)
    ranged = next(lower_ranges(source.lowerer(), {"x": shape}, axes, exhaustive=False))
    plan = Plan("cpu", "", None, (), (TensorSpec("y", "float32", shape),), (), 0, 0, 0)
    return with_batching_facts(plan, source, ranged, None).why_unbatchable


def proofs(nodes):
    """Whether it is proved for an exact plan, for one with a batch axis, and for a model that fixes its batch."""
    cases = (of_rows(nodes), ()), (of_rows(nodes), [BATCH]), (of_rows(nodes, 4), ())
    return [not why_unbatchable(proto, axes=axes) for proto, axes in cases]


def assert_rows_are_independent(proto, shape=(4, 4), copies=1):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    alone = np.concatenate([reference(proto, dict(x=row[None].repeat(copies, 0)))[0][:1] for row in x])
    np.testing.assert_allclose(reference(proto, dict(x=x))[0], alone, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("nodes", INDEPENDENT)
def test_independent_rows_are_proved_so(nodes):
    assert_rows_are_independent(of_rows(nodes))
    assert proofs(nodes) == [True] * 3


@pytest.mark.parametrize("nodes", DEPENDENT)
def test_dependent_rows_are_not_proved_independent(nodes):
    assert proofs(nodes) == [False] * 3


@pytest.mark.parametrize("nodes", SIZE_DEPENDENT)
def test_nothing_may_depend_on_the_size_of_an_open_batch(nodes):
    assert proofs(nodes)[:2] == [False] * 2


STEPS = [
    "Transpose(@)", "Reshape(@, pairs)", "Reshape(@, tall)", "Reshape(@, fours)", "Softmax<axis=0>(@)",
    "Softmax<axis=1>(@)", "CumSum(@, i0)", "CumSum(@, i1)", "Slice(@, minus, far, zero, minus)", "Pad(@, down)",
    "Slice(@, minus, far, one, minus)", "Pad(@, right)", "Mul(@, @)",
]  # fmt: skip


@settings(max_examples=80)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_whatever_is_proved_is_true(steps):
    nodes = [f"t{i + 1} = {step.replace('@', f't{i}')}" for i, step in enumerate(steps)]
    nodes = f"t0 = Neg(x); {';'.join(nodes)}; u = Reshape(t{len(steps)}, fours); y = Add(u, x)"
    *open_batch, fixed_batch = proofs(nodes)
    if any(open_batch):
        assert_rows_are_independent(of_rows(nodes))
    if fixed_batch:
        assert_rows_are_independent(of_rows(nodes, 4), copies=4)


RANGED_STEPS = [
    "Transpose(@)", "Reshape(@, s)", "Reshape(@, turned)", "Reshape(@, pairs)", "Softmax<axis=0>(@)",
    "Softmax<axis=1>(@)", "CumSum(@, i0)", "CumSum(@, i1)", "Slice(@, minus, far, zero, minus)", "Pad(@, down)",
    "Slice(@, minus, far, one, minus)", "Pad(@, right)", "Div(@, length)", "Div(@, size)",
]  # fmt: skip


def of_lengths(steps):
    nodes = [f"t{i + 1} = {step.replace('@', f't{i}')}" for i, step in enumerate(steps)]
    sizes = "s = Shape(x); turned = Gather(s, swap); n = Size(x); size = Cast<to=1>(n); l = Gather(s, i1)"
    text = f"{sizes}; length = Cast<to=1>(l); t0 = Neg(x); {';'.join(nodes)}; y = Reshape(t{len(steps)}, s)"
    return model("(float[N, T] x) => (float[?, ?] y)", text, WEIGHTS)


def test_the_proof_holds_for_a_range_of_lengths():
    proto = of_lengths(["Reshape(@, pairs)", "Softmax<axis=1>(@)", "Reshape(@, s)", "Div(@, length)"])
    assert why_unbatchable(proto, (4, 6), [LENGTH])  # With an odd length, a pair may span two rows.
    assert not why_unbatchable(proto, (4, 6), [BATCH])
    proto = of_lengths(["Transpose(@)", "CumSum(@, i0)", "Transpose(@)", "Div(@, length)"])
    assert not any(why_unbatchable(proto, (4, 6), axes) for axes in ([LENGTH], [BATCH, LENGTH]))


@settings(max_examples=60)
@given(st.lists(st.sampled_from(RANGED_STEPS), min_size=1, max_size=4))
def test_whatever_is_proved_for_ranges_is_true_at_other_sizes(steps):
    if not why_unbatchable(proto := of_lengths(steps), (4, 4), [BATCH, LENGTH]):
        for shape in (2, 3), (4, 4), (6, 1):
            assert_rows_are_independent(proto, shape)


@pytest.mark.parametrize("rows", ["N", 4])
@pytest.mark.parametrize(("mixing", "independent"), [("Tanh(t)", True), ("Softmax<axis = 0>(t)", False)])
def test_a_loop_is_proved_by_induction(rows, mixing, independent):
    nodes = f"""start = ReduceMax<keepdims = 0>(x, last)
        y, unused = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = b (float[] s, float[] item)
            => (float[] next, float[] out) {{ t = Add(s, item) next = {mixing} out = Neg(s) }}>(start, x)"""
    proto = model(f"(float[{rows}, 40] x) => (float[?] y)", nodes, "int64[1] last = {1}")
    assert (not why_unbatchable(proto, (4, 40))) == independent


@pytest.mark.parametrize("rows", ["N", 4])
def test_a_long_recurrence_may_be_batched(rows):
    nodes = """t = Transpose<perm = [1, 0, 2]>(x) all = LSTM<hidden_size = 3, direction = "bidirectional">(t, w, r)
        y = Transpose<perm = [2, 0, 1, 3]>(all)"""
    weights = f"float[2, 12, 2] w = {{{'1, ' * 47}1}}, float[2, 12, 3] r = {{{'1, ' * 71}1}}"
    assert not why_unbatchable(model(f"(float[{rows}, 37, 2] x) => (float[?, ?, ?, ?] y)", nodes, weights), (4, 37, 2))
