"""The commands, on a model whose sizes, branches and loops the data decides."""

import json

import numpy as np
import pytest

from tests.helpers.oracle import reference
from tests.helpers.served import Running, body_of, model, outputs_of
from tests.helpers.small_models import command, saved
from trivet.compiler.frontend.ops import LOWERINGS
from trivet.compiler.graph import build

RANGE = model(
    "(float[1,4] x) => (float[?] y)",
    "s = ReduceSum<keepdims=0>(x); r = Range(zero, s, one); y = Sqrt(r)",
    "float zero = {0}, float one = {1}",
)
DOUBLING = model(  # On zeros, it never ends.
    "(float[1,4] x) => (float[1,4] y)",
    """big = Loop<body = b (int64 i, bool go, float[1,4] v) => (bool on, float[1,4] w) {
        w = Add(v, v); top = ReduceMax<keepdims=0>(w); on = Less(top, limit) }>("", yes, x);
    least = ReduceMin<keepdims=0>(big); c = Less(least, limit);
    y = If<then_branch = t () => (float[1,4] p) { p = Neg(big) },
           else_branch = e () => (float[1,4] q) { q = Sqrt(big) }>(c)""",
    "float limit = {100}, bool yes = {1}",
)


def row(total):
    return np.float32([[1, 1, 1, total - 3]])


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    def run(name, proto, total, *options):
        np.save("x.npy", row(total))
        inputs = ["-i", "x.npy"] * (name != "inspect")
        return command(capsys, name, saved(proto, "m.onnx"), "--device", "cpu", *inputs, *options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trivet.cli.bench._ceilings", lambda *_: None)
    monkeypatch.setattr("trivet.cli.bench._WARM_UP_SECONDS", 1e-9)
    return run


def test_inspect_shows_the_sizes_and_the_stages(cli):
    assert "--max-size r=N" in cli("inspect", RANGE, 0).out
    assert "goes on at stage" in cli("inspect", DOUBLING, 0).out
    (plan,) = json.loads(cli("inspect", RANGE, 0, "--json").out)["plans"]
    assert [measure["node"] for measure in plan["measures"]] == ["r"]


def test_bench_counts_what_the_data_made_it_do(cli):
    *_, root = json.loads(cli("bench", RANGE, 10, "--json", "--runs", "1").out)["kernels"]
    assert root["traffic_bytes"] == 4 * 10
    kernels = json.loads(cli("bench", DOUBLING, 10, "--json", "--runs", "1").out)["kernels"]
    rates = {op: kernel["bytes_per_second"] for kernel in kernels for op in kernel["ops"]}
    assert (rates["Add"], "Neg" in rates, "Sqrt" in rates) == (None, True, False)


def test_verify_makes_room_and_finds_a_fault(cli, monkeypatch):
    outcome = cli("verify", RANGE, 5000)
    assert (outcome.status, "the size 5,000" in outcome.err) == (0, True)
    monkeypatch.setitem(LOWERINGS, "Sqrt", lambda node: build.elementwise("neg", node[0]))
    monkeypatch.setenv("TRIVET_CACHE", "faulty")
    finding = json.loads(cli("verify", RANGE, 5000, "--json").out)["finding"]
    assert (finding["kind"], finding["node"]) == ("fault", "y")


def test_verify_says_that_random_numbers_differ(cli):
    noisy = model("(float[1,4] x) => (float[1,4] y)", "y = RandomUniformLike(x)")
    assert json.loads(cli("verify", noisy, 0, "--json").out)["finding"]["kind"] == "randomness"


def test_a_server_bounds_what_data_may_make_it_compile():
    with Running(RANGE, max_compiles=1) as server:
        for total, cause in (10, ""), (1e9, "too much memory"), (5000, ""), (1e5, "no compiles left"), (10, ""):
            status, answer = server.post(body_of(x=row(total)))
            if cause:
                assert (status, cause in answer["error"]) == (400, True)
            else:
                np.testing.assert_allclose(outputs_of(answer)["y"], np.sqrt(np.arange(total)), rtol=1e-6)


def test_a_server_starts_without_running_a_loop_on_zeros():
    with Running(DOUBLING) as server:
        (expected,) = reference(DOUBLING, {"x": row(10)})
        np.testing.assert_array_equal(outputs_of(server.post(body_of(x=row(10)))[1])["y"], expected)
