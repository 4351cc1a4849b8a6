"""What a kernel finds wrong becomes an error on the host: an index out of range, or an overflow of fp16."""

import logging
from contextlib import closing

import numpy as np
import pytest

import trivet
from tests.helpers.oracle import FP16_ERROR, Case, assert_close, reference
from tests.helpers.small_models import command, saved
from trivet.errors import Fp16OverflowError, InputError
from trivet.runtime import Executable
from trivet.runtime.signature import Variant

TABLE = np.arange(10, 42, dtype=np.float32).reshape(4, 8)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def ints(*values):
    return np.array(values, np.int64)


# Each has the node `bad`, good inputs, a change to them, and the index that the node then gets.
INDEXING = {
    "input": (lambda: Case("[bad] y = Gather(t, x)", dict(x=ints(0, -4, 3)), dict(t=TABLE)), ints(0, 4, 3), 4),
    "negative": (lambda: Case("[bad] y = Gather(t, x)", dict(x=ints(0, -4, 3)), dict(t=TABLE)), ints(-5, 0, 3), -5),
    "sum": (
        lambda: Case("i = Add(x, one); [bad] y = Gather(t, i)", dict(x=ints(0, 2)), dict(t=TABLE, one=ints(1))),
        ints(0, 3),
        4,
    ),
    "column": (
        lambda: Case(
            "i = Gather<axis=1>(x, c); [bad] y = Gather(t, i)", dict(x=ints([1, 99], [2, 99])), dict(t=TABLE, c=0)
        ),
        ints([1, 0], [77, 0]),
        77,
    ),
    "cast": (
        lambda: Case("i = Cast<to=6>(x); [bad] y = Gather(t, i)", dict(x=np.float32([1, 3])), dict(t=TABLE)),
        np.float32([1, 999]),
        999,
    ),
    "positions": (
        lambda: Case("i = CumSum(x, c); [bad] y = Gather(t, i)", dict(x=ints(1, 1, 1, 0)), dict(t=TABLE, c=0)),
        ints(1, 1, 1, 1),
        4,
    ),
    "one_row": (lambda: Case("[bad] y = Gather(t, x)", dict(x=ints(0, -1)), dict(t=TABLE[:1])), ints(0, 1), 1),
    "one_number": (lambda: Case("[bad] y = Gather(t, x)", dict(x=ints(0, 0)), dict(t=TABLE[0, :1])), ints(1, 0), 1),
    "in_a_norm": (
        lambda: Case("[bad] e = Gather(t, x); y = Softmax(e)", dict(x=ints(0, 1, 2)), dict(t=TABLE)),
        ints(0, 1, 6),
        6,
    ),
    "in_an_epilogue": (
        lambda: Case(
            "[bad] e = Gather(t, x); p = MatMul(a, w); y = Add(p, e)",
            dict(x=ints(0, 1, 2), a=(3, 16)),
            dict(t=TABLE, w=(16, 8)),
        ),
        ints(0, 8, 2),
        8,
    ),
    "elements": (
        lambda: Case("[bad] y = GatherElements<axis=1>(t, x)", dict(x=ints([7], [-8])), dict(t=TABLE)),
        ints([7], [8]),
        8,
    ),
    "nd": (
        lambda: Case("[bad] y = GatherND(t, x)", dict(x=ints([3, 7], [0, 4])), dict(t=TABLE)),
        ints([3, 7], [4, 0]),
        4,
    ),
    "two_at_once": (lambda: Case("[bad] y = Gather(t, x)", dict(x=ints(0, 1)), dict(t=TABLE)), ints(8, 9), "[89]"),
    "scatter_elements": (
        lambda: Case("i = Neg(x); [bad] y = ScatterElements(t, i, u)", dict(x=ints([1, -3]), u=(1, 2)), dict(t=TABLE)),
        ints([1, -4]),
        4,
    ),
    "scatter_nd": (
        lambda: Case("i = Abs(x); [bad] y = ScatterND(t, i, u)", dict(x=ints([1], [-3]), u=(2, 8)), dict(t=TABLE)),
        ints([1], [-9]),
        9,
    ),
}


@pytest.mark.dealt(2)
@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_names_its_node_and_spoils_no_later_run(backend, name):
    make, wrong, index = INDEXING[name]
    case = make()
    with backend.open() as device:
        artifact = backend.compile(device, case.model, case.feeds)
        with closing(Executable(device, artifact, artifact.plans[0])) as executable:
            with pytest.raises(InputError, match=rf"node 'bad' got the index {index},"):
                executable.run(case.feeds | {"x": wrong})
            assert_close(executable.run(case.feeds)["y"], case.expected["y"], 2e-5)


def test_an_index_beyond_32_bits_does_not_wrap_into_range(backend):
    case = INDEXING["input"][0]()
    with pytest.raises(InputError, match="got the index 2147483647 or beyond, but takes only -4 to 3"):
        backend.run(case.model, {"x": ints(0, 2**32 + 1, 1)})


def test_lanes_past_the_end_and_under_padding_assert_nothing(backend):
    """There a load gives zero, from which this model would make the index -100."""
    nodes = "i = Sub(x, hundred); e = Gather(t, i); p = Pad(e, pads); r = MatMul(a, w); y = Add(r, p); y2 = Softmax(p)"
    weights = dict(t=TABLE[:, :5], hundred=ints(100), pads=ints(1, 0, 1, 0), w=(16, 5))
    Case(nodes, dict(x=ints(100, 103, 101), a=(5, 16)), weights).check(backend)


def test_a_timed_replay_leaves_no_fault_behind():
    case = Case("i = Sub(x, nine); y = Gather(t, i)", dict(x=ints(9, 10)), dict(t=TABLE, nine=ints(9)))
    with trivet.load(case.model, "cpu") as session:
        session.executable({}).time()  # On zeros.
        assert_close(session.run(case.feeds)["y"], case.expected["y"], 0)


def _conv_net():
    nodes = "[bad] c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w); y = Conv(c, v)"
    return Case(nodes, dict(x=(1, 3, 16, 16)), dict(w=(16, 3, 3, 3), v=(8, 16, 1, 1)))


# Each overflows at the node `bad` once its input is multiplied by the factor.
OVERFLOWING = {
    "operand": (lambda: Case("[bad] p = MatMul(x, w); y = Sigmoid(p)", dict(x=(3, 16)), dict(w=(16, 8))), 1e5),
    "result": (
        lambda: Case(
            "[bad] p = MatMul(x, w); y = MatMul(p, v)",
            dict(x=(40, 64)),
            dict(w=np.full((64, 64), 50, np.float32), v=(64, 8)),
        ),
        1e3,
    ),
    "piece": (
        lambda: Case(
            "p = MatMul(a, w); [bad] c = Concat<axis=1>(p, x); y = ReduceMax(c)",
            dict(x=(3, 8), a=(3, 16)),
            dict(w=(16, 8)),
        ),
        1e5,
    ),
    "after_a_norm": (
        lambda: Case(
            "n = LayerNormalization(x, g); [bad] p = MatMul(n, w); y = MatMul(p, v)",
            dict(x=np.float32([[1e-5] * 15 + [-1e-4]])),  # So small that epsilon keeps the norm's result small.
            dict(g=np.ones(16, np.float32), w=np.diag(np.full(16, 2e4, np.float32)), v=(16, 8)),
        ),
        1e5,
    ),
    "image": (_conv_net, 1e5),
}


@pytest.mark.dealt(2)
@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_overflow_names_nodes_that_cure_it(backend, name):
    make, factor = OVERFLOWING[name]
    case = make()
    large = case.feeds | {"x": case.feeds["x"] * np.float32(factor)}
    with backend.open() as device:
        artifact = backend.compile(device, case.model, case.feeds, "fp16")
        with closing(Executable(device, artifact, artifact.plans[0])) as executable:
            with pytest.raises(Fp16OverflowError, match=r"node 'bad' overflows fp16.*--keep-fp32 bad"):
                executable.run(large)
            assert_close(executable.run(case.feeds)["y"], case.expected["y"], FP16_ERROR)


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_session_with_its_model_recovers_and_says_so_once(name, caplog):
    make, factor = OVERFLOWING[name]
    case = make()
    large = case.feeds | {"x": case.feeds["x"] * np.float32(factor)}
    with trivet.load(case.model, "cpu", precision="fp16") as session:
        for feeds in case.feeds, large, large, case.feeds:
            assert_close(session.run(feeds)["y"], reference(case.model, feeds)[0], FP16_ERROR)
    (said,) = warnings(caplog)
    assert "--keep-fp32 bad" in said


def test_one_dry_run_finds_a_whole_chain_of_overflows(caplog):
    nodes = " ".join(f"[layer{i}] t{i + 1} = MatMul(t{i}, w{i})" for i in range(6)) + " y = Tanh(t6)"
    scales = [1e3, 1e3, 1, 1e-4, 1e-3, 1]
    weights = {f"w{i}": np.eye(8, dtype=np.float32) * np.float32(scale) for i, scale in enumerate(scales)}
    case = Case(nodes, dict(t0=(2, 8)), weights)
    with trivet.load(case.model, "cpu", precision="fp16") as session:
        assert_close(session.run(case.feeds)["y"], case.expected["y"], FP16_ERROR)
        assert session.executable({}).plan.keep_fp32 == ("layer1", "layer2", "layer3")
    assert len(warnings(caplog)) == 1


def test_what_a_norm_and_the_weights_keep_in_range_is_not_asserted():
    nodes = "n = LayerNormalization(x, g); p = MatMul(n, w); a = Gelu(p); q = MatMul(a, w); [sum] r = Add(q, x);"
    case = Case(f"{nodes} y = LayerNormalization(r, g)", dict(x=(8, 16)), dict(g=(16,), w=(16, 16)))
    (plan,) = trivet.compile(case.model, "cpu", precision="fp16").plans
    assert [assertion.node for assertion in plan.assertions] == ["sum"]


def test_one_dry_run_finds_the_pieces_of_a_concat_that_have_other_readers(caplog):
    nodes = "t1 = MatMul(x, big); t2 = MatMul(t1, big); t3 = MatMul(t2, one); t4 = MatMul(t3, one);"
    weights = dict(big=np.eye(8, dtype=np.float32) * np.float32(1e3), one=np.eye(8, dtype=np.float32), g=(32,))
    case = Case(f"{nodes} c = Concat<axis=1>(t1, t2, t3, t4); y = LayerNormalization(c, g)", dict(x=(2, 8)), weights)
    with trivet.load(case.model, "cpu", precision="fp16") as session:
        np.testing.assert_allclose(session.run(case.feeds)["y"], case.expected["y"], atol=4e-3)
    assert len(warnings(caplog)) == 1


def test_the_rows_that_fill_a_bucket_fail_no_assertion():
    case = Case("i = Sub(x, first); y = Gather(t, i)", dict(x=ints(1000, 1003, 1001)), dict(t=TABLE, first=ints(1000)))
    for value in case.model.graph.input[0], case.model.graph.output[0]:
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    with trivet.load(trivet.compile(case.model, "cpu", buckets={"rows": [8]}), "cpu") as session:
        np.testing.assert_array_equal(session.run(case.feeds)["y"], case.expected["y"])


def test_zeros_that_only_warm_a_plan_up_change_nothing(caplog):
    nodes = "s = Add(x, tiny); r = Reciprocal(s); y = MatMul(r, w)"
    case = Case(nodes, dict(x=np.ones((2, 8), np.float32)), dict(tiny=1e-6, w=(8, 8)))
    with trivet.load(case.model, "cpu", precision="fp16") as session:
        session.warm_up(Variant({"x": (2, 8)}))
        assert_close(session.run(case.feeds)["y"], case.expected["y"], FP16_ERROR)
        assert (session.executable({}).plan.keep_fp32, warnings(caplog)) == ((), [])


def test_bench_times_the_plan_that_survives_an_overflow(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trivet.cli.bench._ceilings", lambda *_: None)
    case = OVERFLOWING["operand"][0]()
    np.save(x := tmp_path / "x.npy", case.feeds["x"] * np.float32(1e5))
    model = saved(case.model, tmp_path / "m.onnx")
    status, _, err = command(capsys, "bench", model, "-i", x, "--precision=fp16", "--device=cpu", "--runs=1")
    assert (status, "--keep-fp32 bad" in err) == (0, True)


@pytest.mark.parametrize("length", [-1, 4])
def test_attention_checks_its_number_of_keys(length):
    inputs = dict(q=(1, 1, 2, 8), k=(1, 1, 3, 8), n=ints(3))
    case = Case("[bad] y = Attention(q, k, k, , , , n)", inputs, opset=24)
    with pytest.raises(InputError, match=f"'bad' got the index {length},"):
        trivet.load(case.model, "cpu").run(case.feeds | {"n": ints(length)})


def test_buckets_are_compiled_again_after_an_overflow():
    case = OVERFLOWING["operand"][0]()
    for value in case.model.graph.input[0], case.model.graph.output[0]:
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    large = {"x": case.feeds["x"] * np.float32(1e5)}
    with trivet.load(case.model, "cpu", precision="fp16", buckets={"rows": [2, 4]}) as session:
        assert_close(session.run(large)["y"], reference(case.model, large)[0], FP16_ERROR)
        assert session.executable({"x": (1, 16)}).plan.keep_fp32 == ("bad",)


def test_a_saved_artifact_raises(tmp_path):
    case = OVERFLOWING["operand"][0]()
    trivet.compile(case.model, "cpu", precision="fp16").save(tmp_path / "model.trivet")
    with trivet.load(tmp_path / "model.trivet", "cpu") as session, pytest.raises(trivet.TrivetError, match="'bad'"):
        session.run({"x": case.feeds["x"] * np.float32(1e5)})


@pytest.mark.parametrize(("value", "overflows"), [(65519.996, False), (65520, True), (-65520, True), (3e38, True)])
def test_the_limit_is_where_rounding_gives_infinity(backend, value, overflows):
    case = Case("y = MatMul(x, w)", dict(x=(2, 16)), dict(w=np.eye(16, dtype=np.float32)))
    case.feeds["x"][1, 15] = value
    if overflows:
        with pytest.raises(Fp16OverflowError):
            backend.run(case.model, case.feeds, "fp16")
    else:
        assert backend.run(case.model, case.feeds, "fp16")[0]["y"][1, 15] == 65504


def test_infinities_and_nans_are_no_overflow(backend):
    x = np.ones((3, 16), np.float32)
    x[0, 0], x[1, 0] = -np.inf, np.nan
    Case("p = MatMul(x, w); y = MatMul(p, w)", dict(x=x), dict(w=np.ones((16, 16), np.float32))).check(backend, "fp16")


MASKED = {
    "fused": "s = MatMul(q, k); m = Add(s, mask); p = Softmax(m); y = MatMul(p, v)",
    "apart": "s = MatMul(q, k); m = Add(s, mask); y = Softmax(m)",
    "biased": "b = Mul(v, v); c = MatMul(b, k); d = Add(c, mask); s = MatMul(q, k); m = Add(s, d); p = Softmax(m);"
    "y = MatMul(p, v)",
}


@pytest.mark.dealt(2)
@pytest.mark.parametrize("lowest", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("name", MASKED)
def test_a_mask_that_is_an_input_may_hide_a_whole_row(backend, name, lowest):
    mask = np.triu(np.full((24, 24), lowest, np.float32), 1)
    mask[5] = lowest
    q, k, v = (np.random.default_rng(n).normal(0, 0.4, (2, 24, 16)).astype(np.float32) for n in range(3))
    Case(MASKED[name], dict(q=q, k=k.swapaxes(1, 2).copy(), v=v, mask=mask)).check(backend, "fp16")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("nodes", "mask"),
    [
        ("f = Cast<to=1>(mask); h = Sub(one, f); m = Mul(h, far)", np.tri(8, k=-1, dtype=np.int64)),
        ("m = Where(mask, zero, far)", np.tri(8, k=-1, dtype=bool)),
        ("m = Cast<to=1>(mask)", np.triu(np.full((8, 8), -1e4, np.float16))),
        ("m = Identity(fixed)", np.zeros(1, bool)),
    ],
)
def test_a_row_that_a_moderate_mask_hides_keeps_its_scores(nodes, mask, precision):
    """-10,000 fits in a half, but leaves it no digits for the score."""
    weights = dict(one=1.0, zero=0.0, far=-1e4, fixed=np.triu(np.full((8, 8), -1e4, np.float32)))
    case = Case(
        f"{nodes}; s = MatMul(q, k); t = Add(s, m); y = Softmax(t)", dict(q=(8, 2), k=(2, 8), mask=mask), weights
    )
    y = trivet.load(case.model, "cpu", precision=precision).run(case.feeds)["y"]
    np.testing.assert_allclose(y, case.expected["y"], atol={"fp16": 2e-3, "bf16": 1.6e-2}[precision])


WINDOWS = {
    "stem_7": ("y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)", (16, 3, 7, 7)),
    "stem_3": ("y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)", (16, 3, 3, 3)),
    "stem_3_unpadded": ("y = Conv<strides=[2,2]>(x, w)", (16, 3, 3, 3)),
    "stem_4_odd": ("y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)", (16, 3, 4, 4)),
    "stem_computed": ("n = Neg(x); y = Conv<strides=[2,2], pads=[2,2,2,2]>(n, w)", (16, 3, 5, 5)),
    "transposed": ("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)", (3, 8, 3, 3)),
    "transposed_sparse": ("y = ConvTranspose<strides=[3,3]>(x, w)", (3, 8, 2, 2)),
    "transposed_dilated": ("y = ConvTranspose<strides=[2,3], dilations=[3,2], group=3>(x, w)", (3, 2, 3, 4)),
    "grouped": ("y = Conv<group=3, dilations=[2,2]>(x, w)", (6, 1, 3, 3)),
}


@pytest.mark.dealt(2)
@pytest.mark.parametrize("name", WINDOWS)
def test_a_nan_pixel_reaches_only_the_windows_that_hold_it(backend, name):
    nodes, filters = WINDOWS[name]
    x = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    x[0, 0, 8, 8] = x[0, 2, 21, 21] = np.nan
    Case(nodes, dict(x=x), dict(w=filters)).check(backend, "fp16")
