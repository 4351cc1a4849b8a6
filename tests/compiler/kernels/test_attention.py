"""Attention's masks and biases: the tiles that it skips, what it loads, and that its results stay the model's."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.mainloop_cases import heads
from tests.helpers.oracle import Case
from tests.helpers.ranged import RangedCase
from trivet.compiler.codegen import source_for
from trivet.compiler.codegen.nvrtc import Nvrtc
from trivet.compiler.ir import ZERO, Const, loads
from trivet.compiler.kernels import Problem
from trivet.compiler.kernels.attention import MultistageAttention, Tf32x3MultistageAttention, WarpSpecializedAttention
from trivet.targets import named

LOWEST = np.finfo(np.float32).min
QUERIES, KEYS = 150, 170
DISTANCE = np.arange(KEYS) - np.arange(QUERIES)[:, None]
CAUSAL, WINDOW = DISTANCE <= 20, abs(DISTANCE - 3) <= 24
PADDING = np.stack([np.arange(KEYS) >= 95, np.arange(KEYS) < 60])[:, None, None]  # On the left, and on the right.


def attention(nodes, inputs=None, zero_nans=False, **weights):
    """`nodes` make `u` of the scores `t`."""
    softmax = "r = Softmax(u); n = IsNaN(r); p = Where(n, zero, r)" if zero_nans else "p = Softmax(u)"
    weights = dict(zero=0.0, one=1.0, lowest=LOWEST, infinite=np.float32(-np.inf), **weights)
    return heads(QUERIES, KEYS, 32, 32, f"{nodes}; {softmax}", weights=weights, **inputs or {})


def added(seen, fill, bias=0):
    return attention("u = Add(t, m)", m=np.where(seen, bias, fill).astype(np.float32))


def relative(rows):
    return np.random.default_rng(2).standard_normal((rows, QUERIES + KEYS), np.float32)[:, DISTANCE + QUERIES]


def padded(fill, seen=CAUSAL, **options):
    nodes = f"both = And(seen, real); m = Where(both, zero, {fill}); u = Add(t, m)"
    return attention(nodes, dict(real=PADDING), seen=seen, **options)


def gathered(**positions):
    """As DeBERTa picks, for each query and key, from their products with every relative position."""
    nodes = """
        i = Expand(near, by_query); a = GatherElements<axis=3>(c2p, i); j = Expand(far, by_key)
        b = GatherElements<axis=3>(p2c, j); bt = Transpose<perm=[0,1,3,2]>(b); m = Add(a, bt); d = Div(m, three)
        u = Add(t, d)"""
    tables = dict(c2p=(2, 2, QUERIES, 24), p2c=(2, 2, KEYS, 24), **positions)
    constants = dict(near=(DISTANCE // 5).clip(-24, 23), far=(12 - DISTANCE.T).clip(0, 23))
    constants = {name: x for name, x in constants.items() if name not in positions}
    sizes = dict(by_query=[2, 2, QUERIES, KEYS], by_key=[2, 2, KEYS, QUERIES])
    return attention(nodes, tables, three=3.0, **sizes, **constants)


# Each with the band that it has, and the most elements that any operand of its score may have for one head.
MASKS = {
    "infinite": (lambda: added(CAUSAL, -np.inf), (None, 20), 0),
    "lowest": (lambda: added(CAUSAL, LOWEST), (None, 20), 0),
    "chosen": (lambda: attention("u = Where(seen, t, lowest)", seen=CAUSAL), (None, 20), 0),
    "window": (lambda: added(WINDOW, -1e9), (-21, 27), 0),
    "ahead": (lambda: added(DISTANCE > 0, -np.inf), (1, None), 0),
    "rows that see nothing": (lambda: added(DISTANCE <= -70, -np.inf), (None, -70), 0),
    "rows that see all alike": (lambda: added(DISTANCE <= -70, LOWEST), (None, -70), 0),
    "with a relative bias": (lambda: added(CAUSAL, LOWEST, relative(2)), (None, 20), QUERIES + KEYS),
    "padded": (lambda: padded("lowest"), (None, 20), KEYS),
    "padded window": (lambda: padded("lowest", WINDOW), (-21, 27), KEYS),
    "padded, for zeros": (lambda: padded("infinite", zero_nans=True), (None, 20), KEYS),
    "multiplied": (
        lambda: attention(
            "both = Mul(seen, real); hidden = Sub(one, both); m = Mul(hidden, lowest); u = Add(t, m)",
            dict(real=PADDING.astype(np.float32)),
            seen=CAUSAL.astype(np.float32),
        ),
        (None, 20),
        KEYS,
    ),
    "too mild to mask": (lambda: added(CAUSAL, -3), (None, None), 0),
    "undone": (lambda: attention("w = Where(seen, t, lowest); u = Tanh(w)", seen=CAUSAL), (None, None), 0),
    "relative bias": (lambda: added(True, 0, relative(2)), (None, None), QUERIES + KEYS),
    "any bias": (lambda: added(CAUSAL, LOWEST, np.sin(np.indices((2, *CAUSAL.shape)).prod(0))), (None, 20), 152 * 176),
    "over a grid of keys": (
        lambda: attention(
            "g = Reshape(t, grid); a = Add(g, rows); b = Add(a, columns); u = Reshape(b, flat)",
            dict(rows=(2, 2, QUERIES, 10, 1), columns=(2, 2, QUERIES, 1, 17)),
            grid=[2, 2, QUERIES, 10, 17],
            flat=[2, 2, QUERIES, KEYS],
        ),
        (None, None),
        QUERIES * 17,
    ),
    "gathered": (gathered, (None, None), KEYS * 24),
    "gathered by an input": (lambda: gathered(near=DISTANCE**2 % 48 - 24), (None, None), KEYS * 24),
}


def problem_of(case, precision="fp16"):
    (problem,) = (x.problem for x in case.tasks(named("sm_90"), precision) if x.problem.template == "attention")
    return problem


def draw_schedules(monkeypatch, seed, loop):
    """Tiles are small, so that some are skipped."""
    default = Problem.schedules

    def schedules(problem, target):
        space = [s for s in problem.space(target) if type(s) is loop]
        small = [s for s in space if s.block_n <= 64]
        return [random.Random(seed).choice(small or space)] if space else default(problem, target)

    monkeypatch.setattr(Problem, "schedules", schedules)


@pytest.mark.parametrize("name", MASKS)
def test_the_band_is_found_and_no_matrix_is_loaded_for_it(name):
    build, band, most = MASKS[name]
    problem = problem_of(build())
    assert (problem.band.lower, problem.band.upper) == band
    assert all(load.buffer.size <= 4 * most for load in loads(problem.score.value))


def test_tiles_outside_the_band_are_skipped_and_those_inside_have_no_mask():
    problem = problem_of(MASKS["window"][0]())
    assert [int(x) for x in problem.steps(ZERO, Const(64), 16, 16)] == [2, 7]
    edges = [bool(problem.is_edge(Const(64), Const(16 * step), 16, 16)) for step in range(2, 7)]
    assert edges == [True, True, False, True, True]


def test_the_longest_tiles_come_first():
    problem = problem_of(MASKS["infinite"][0]())
    tiles = [tuple(map(int, problem.tile_at(Const(number), 64))) for number in range(12)]
    assert tiles == [(head, first) for first in (128, 64, 0) for head in range(4)]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.dealt(4)
def test_masks_and_biases(backend, name, monkeypatch):
    draw_schedules(monkeypatch, name, MultistageAttention)
    MASKS[name][0]().check(backend, "fp16" if backend.gpu or backend.emulated else None)


HOPPERS = ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("name", ["lowest", "window", "rows that see nothing", "padded", "padded window", "gathered"])
@pytest.mark.parametrize("hopper", HOPPERS)
def test_masks_and_biases_in_the_warp_specialized_loop(hopper, name, monkeypatch):
    draw_schedules(monkeypatch, name, WarpSpecializedAttention)
    MASKS[name][0]().check(BACKENDS[hopper].with_processors(3), "fp16")


@pytest.mark.dealt(4)
def test_a_hidden_key_reaches_no_query_and_a_hidden_value_only_those_of_its_tiles(backend, monkeypatch):
    draw_schedules(monkeypatch, 0, MultistageAttention)
    case = Case("y = Attention<is_causal=1>(q, k, v)", dict.fromkeys("qkv", (1, 1, 600, 8)), opset=23)
    case.feeds["k"][0, 0, 200], case.feeds["v"][0, 0, -1] = np.nan, np.inf
    found, expected = backend.run(case.model, case.feeds)[0]["y"][0, 0], case.expected["y"][0, 0]
    np.testing.assert_allclose(found[:200], expected[:200], atol=1e-5)
    assert np.isnan(found[200:]).all()


def generated(nodes, **inputs):
    """The queries are the last of the keys, as after a past. `d` is the distance from a query to a key."""
    nodes = f"""
        kh = Concat<axis=2>(old, k); kt = Transpose<perm=[0,1,3,2]>(kh); s = MatMul(q, kt); t = Mul(s, scale)
        ks = Shape(kh); keys = Gather(ks, two); ps = Shape(old); past = Gather(ps, two)
        key = Range(first, keys, step); row = Range(past, keys, step); query = Unsqueeze(row, last); d = Sub(key, query)
        {nodes}; p = Softmax(u); y = MatMul(p, kh)"""
    shapes = dict(q=("n", 2, "s", 32), k=("n", 2, "s", 32), old=("n", 2, "p", 32), **inputs)
    weights = dict(scale=0.17, two=2, first=0, step=1, last=[1], reach=-40, zero=0.0, lowest=LOWEST)
    return RangedCase(nodes, shapes, dict(n=(1, 2), s=(1, 140), p=(0, 90)), weights)


GENERATED = {
    "causal": generated("hidden = Greater(d, first); m = Where(hidden, lowest, zero); u = Add(t, m)"),
    "window": generated(
        "a = LessOrEqual(d, first); b = Greater(d, reach); seen = And(a, b); u = Where(seen, t, lowest)"
    ),
    "padded": generated(
        """all = Concat<axis=3>(before, now); real = Greater(all, zero); a = LessOrEqual(d, first); seen = And(a, real)
        m = Where(seen, zero, lowest); u = Add(t, m)""",
        before=("n", 1, 1, "p"),
        now=("n", 1, 1, "s"),
    ),
}


@pytest.mark.parametrize("name", GENERATED)
@pytest.mark.parametrize("chip", ["cpu", *HOPPERS])
def test_masks_that_are_generated_for_run_time_axes(chip, name, monkeypatch):
    draw_schedules(monkeypatch, name, WarpSpecializedAttention)
    built, build = [], WarpSpecializedAttention.build
    monkeypatch.setattr(WarpSpecializedAttention, "build", lambda s, *args: built.append(args[0]) or build(s, *args))
    sizes = [dict(n=2, s=140, p=90), dict(n=2, s=131, p=0), dict(n=1, s=1, p=77), dict(n=2, s=70, p=1)]
    backend = BACKENDS[chip] if chip == "cpu" else BACKENDS[chip].with_processors(3)
    GENERATED[name].check(backend, sizes, None if chip == "cpu" else "fp16")
    assert bool(built) == (chip != "cpu")
    for problem in built:
        assert str(problem.band.upper) == "p"
        assert all(load.buffer.size <= 2 * 230 for load in loads(problem.score.value))


@pytest.mark.parametrize("chip", ["cpu", *HOPPERS])
def test_very_wide_heads_are_fused_only_where_their_scores_would_be_huge(chip, monkeypatch):
    case = heads(70, 80, 512, 512, "u = Add(t, mask); p = Softmax(u)", mask=(2, 1, 1, 80))
    assert "attention" not in [template for template, *_ in case.kernels()]
    monkeypatch.setattr("trivet.compiler.graph.passes.attention._MOST_STORED_SCORES", 0)
    assert "attention" in [launch.template for launch in case.check(BACKENDS[chip], "fp16").launches]


@pytest.mark.parametrize("name", ["padded", "with a relative bias"])
@pytest.mark.parametrize("hopper", HOPPERS)
def test_three_tf32_products_keep_the_accuracy_of_floats(hopper, name, monkeypatch):
    draw_schedules(monkeypatch, name, Tf32x3MultistageAttention)
    (launch,) = (x for x in MASKS[name][0]().check(BACKENDS[hopper]).launches if x.template == "attention")
    assert "products=3" in launch.schedule


@pytest.mark.dealt(2)
def test_huge_scores_pick_one_value(backend):
    """Whole numbers keep the products exact. The greatest of each row is about 4e9."""
    rng = np.random.default_rng(0)
    q, v = np.full((1, 20, 16), 2.0**15, np.float32), rng.integers(-9, 9, (1, 90, 16)).astype(np.float32)
    k = (rng.permutation(90) * 80 + np.zeros((1, 16, 1))).astype(np.float32)
    case = Case("s = MatMul(q, k); t = Mul(s, c); p = Softmax(t); y = MatMul(p, v)", dict(q=q, k=k, v=v), dict(c=0.3))
    np.testing.assert_array_equal(backend.run(case.model, case.feeds, "fp16")[0]["y"], case.expected["y"])


@pytest.mark.parametrize("keys", [197, 600])
def test_ptxas_does_not_serialise_the_warp_specialized_loop(keys, caplog):
    target, problem = replace(named("sm_90"), processors=2), problem_of(heads(197, keys, 64, 64))
    schedules = (s for s in problem.space(target) if type(s) is WarpSpecializedAttention and s.warpgroups == 2)
    schedule = next(s for s in schedules if s.block_n == 128 and s.overlaps(problem))
    Nvrtc().build(source_for(problem.build(target, schedule), target), target)
    assert not caplog.records
