"""The random ops: their generator against its published answers, and their distributions against the exact ones."""

import math

import numpy as np
import pytest

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.served import model
from trivet.compiler.ir import U32, Const
from trivet.compiler.ir.philox import philox
from trivet.errors import ModelError

COUNT = 1 << 16
KOLMOGOROV = 1.95  # One sample in a thousand is further from its own distribution. The seeds are fixed.


@pytest.mark.parametrize(
    ("counter_and_key", "answer"),
    [
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_the_known_answers(counter_and_key, answer):
    words = [Const(int(word, 16), U32) for word in counter_and_key.split()]
    assert " ".join(f"{word.value:08x}" for word in philox(words[:4], words[4:])) == answer


def runs(proto, count=1, **feeds):
    """The outputs of a new session's first runs."""
    with trivet.load(proto, "cpu") as session:
        return [list(session.run(feeds).values()) for _ in range(count)]


def assert_distributed(sample, cdf):
    """The Kolmogorov-Smirnov test."""
    expected = np.vectorize(cdf)(np.sort(sample.astype(np.float64), None))
    assert abs(expected - (np.arange(sample.size) + 0.5) / sample.size).max() < KOLMOGOROV / math.sqrt(sample.size)


def assert_frequencies(events, probabilities, axis):
    deviations = np.sqrt(probabilities * (1 - probabilities) / events.shape[axis])
    assert (abs(events.mean(axis) - probabilities) <= 4 * deviations).all()


def assert_independent(*samples):
    """Each also of its own neighbours."""
    rows = [shifted for x in samples for shifted in (x.ravel()[1:], x.ravel()[:-1])]
    assert abs(np.triu(np.corrcoef(rows), 1)).max() < 5 / math.sqrt(len(rows[0]))


@pytest.mark.parametrize(("name", "code"), [("float", 1), ("double", 11)])
def test_uniform_and_normal_numbers(name, code):
    nodes = f"""
        u = RandomUniform<shape=[{COUNT}], low=-2.0, high=6.0, dtype={code}, seed=1.0>()
        n = RandomNormalLike<mean=3.0, scale=0.5, seed=1.0>(u)
    """
    ((uniform, normal),) = runs(model(f"() => ({name}[{COUNT}] u, {name}[{COUNT}] n)", nodes))
    assert_distributed(uniform, lambda x: (x + 2) / 8)
    assert_distributed(normal, lambda x: math.erfc((3 - x) / 0.5 / math.sqrt(2)) / 2)
    assert_independent(uniform, normal)
    assert (uniform != np.float32(uniform)).any() == (name == "double")


def test_rounding_never_reaches_the_upper_limit():
    ((y,),) = runs(model(f"() => (float16[{COUNT}] y)", f"y = RandomUniform<shape=[{COUNT}], dtype=10, seed=1.0>()"))
    assert y.min() >= 0
    assert y.max() == 1 - 2**-11


def test_bernoulli():
    chances = np.float32([0, 0.01, 0.3, 0.9, 1])
    proto = model("(float[n, 5] x) => (bool[n, 5] y)", "y = Bernoulli<dtype=9, seed=1.0>(x)")
    ((y,),) = runs(proto, x=np.tile(chances, (COUNT, 1)))
    assert_frequencies(y, chances, 0)


def test_multinomial():
    chances = np.array([[0.1, 0.2, 0.3, 0.4, 0], [0, 0.999, 0, 0.001, 0], [0, 0, 0, 0, 1]])
    proto = model("(float[3, 5] x) => (int32[3, ?] y)", f"y = Multinomial<sample_size={COUNT}, seed=1.0>(x)")
    with np.errstate(divide="ignore"):
        ((y,),) = runs(proto, x=np.float32(np.log(chances) + np.array([[0], [500], [-500]])))
    assert_frequencies(y[..., None] == np.arange(5), chances, 1)


def test_dropout_in_training():
    proto = model(
        "(float[n] x, float ratio, bool on) => (float[n] y, bool[n] m)", "y, m = Dropout<seed=1>(x, ratio, on)"
    )
    x = np.random.default_rng(0).standard_normal(COUNT, np.float32)
    with trivet.load(proto, "cpu") as session:
        y, kept = session.run(dict(x=x, ratio=np.array(0.2, np.float32), on=np.array(True))).values()
        same, everything = session.run(dict(x=x, ratio=np.array(0.2, np.float32), on=np.array(False))).values()
    assert_frequencies(kept, np.array(0.8), 0)
    np.testing.assert_allclose(y, x * kept / 0.8, rtol=1e-6)
    np.testing.assert_array_equal(same, x)
    assert everything.all()


def twins(seed):
    node = f"RandomUniform<shape=[4096]{seed}>()"
    return model("() => (float[4096] a, float[4096] b)", f"a = {node}; b = {node}")


def test_a_seed_repeats_a_session_whose_runs_and_nodes_all_differ():
    first, second, other = (np.concatenate(runs(twins(f", seed={seed}.0"), 2)) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, second)
    assert_independent(*first, *other)


def test_sessions_differ_without_a_seed():
    draws = np.concatenate([*runs(twins(""), 2), *runs(twins(""), 2)])
    assert len(np.unique(draws, axis=0)) == 8


@pytest.mark.parametrize("trips", [3, 20], ids=["unrolled", "rolled"])
def test_each_iteration_of_nested_loops_draws_afresh(trips):
    def loop(result, count, body, each):
        return (
            f"{result} = Loop<body = g (int64 i, bool go) => (bool on, float[] {each}) "
            f"{{ on = Identity(go); {body} }}>({count}, yes)"
        )

    nodes = loop("y", "trips", loop("row", "two", "r = RandomNormal<shape=[1024], seed=1.0>()", "r"), "row")
    constants = f"int64 trips = {{{trips}}}, int64 two = {{2}}, bool yes = {{1}}"
    ((y,),) = runs(model("() => (float[?, 2, 1024] y)", nodes, constants))
    assert_independent(*y.reshape(2 * trips, 1024))


EVERY_OP = model(
    "(float[40, 50] x) => (float[40, 50] u, float[40, 50] b, int32[40, 3] m, float[40, 50] n, float[40, 1] total)",
    """
    u = RandomUniformLike<seed=1.0>(x); b = Bernoulli<seed=2.0>(x); m = Multinomial<sample_size=3, seed=3.0>(x)
    n = RandomNormalLike<seed=4.0>(x); total = ReduceSum(n, last)
    """,
    "int64[1] last = {1}",
)


def test_every_back_end_draws_the_same(backend):
    feeds = dict(x=np.random.default_rng(0).random((40, 50), np.float32))
    (found, _), (expected, _) = (each.run(EVERY_OP, feeds) for each in (backend, BACKENDS["cpu"]))
    for name in "ubm":
        np.testing.assert_array_equal(found[name], expected[name])
    np.testing.assert_allclose(found["n"], expected["n"], rtol=2e-6, atol=2e-6)
    np.testing.assert_allclose(found["total"][:, 0], found["n"].sum(1), atol=2e-5)


def test_a_plan_for_many_sizes_draws_as_an_exact_one_does():
    proto, x = model("(float[n, t] x) => (float[n, t] y)", "y = RandomUniformLike<seed=1.0>(x)"), np.zeros((3, 7), "f")
    with trivet.load(proto, "cpu", max_shapes=dict(x=(8, 64))) as session:
        np.testing.assert_array_equal(session.run(dict(x=x))["y"], runs(proto, x=x)[0][0])
        assert session.run(dict(x=x[:0]))["y"].shape == (0, 7)


@pytest.mark.parametrize("noise", ["RandomNormalLike(x)", "RandomNormal<shape=[1, 4]>()"])
@pytest.mark.parametrize("rows", ["n", 4])
def test_callers_never_share_a_draw_in_a_batch(noise, rows):
    proto = model(f"(float[{rows}, 4] x) => (float[{rows}, 4] y)", f"noise = {noise}; y = Add(x, noise)")
    (plan,) = trivet.compile(proto, "cpu", shapes=dict(x=(4, 4))).plans
    assert "random" in plan.why_unbatchable


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("RandomNormal<shape=[-1]>()", "shape"),
        ("RandomUniformLike<dtype=7>(x)", "must be of floats"),
        ("Multinomial(x)", r"\[batch, classes\]"),
        ("Dropout(x, one, yes)", "ratio"),
    ],
)
def test_invalid_nodes_are_explained(node, problem):
    with pytest.raises(ModelError, match=problem):
        trivet.load(model("(float[4] x) => (float[4] y)", f"y = {node}", "float one = {1}, bool yes = {1}"), "cpu")
