"""Which plan a session compiles when, if no option names its shapes."""

import io
import logging
import threading
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import trivet
from tests.helpers.small_models import assert_matches_onnxruntime, dense, rows, steps, transform
from trivet.compiler import pipeline, progress
from trivet.errors import ModelError, OutOfMemoryError, UnsupportedError
from trivet.runtime.backends.cpu import CpuDevice

pytestmark = pytest.mark.usefixtures("compilations")


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')


def ranges(session, model, **shapes):
    """Check a run of these shapes, and give the ranges of the plan that it took."""
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    assert_matches_onnxruntime(session.run(feeds), model, feeds)
    return [(axis.least, axis.most) for axis in session.executable(shapes).plan.axes]


def test_a_changing_axis_gets_headroom_and_a_run_takes_the_oldest_plan(compilations):
    session = trivet.load(dense(), "cpu")
    expected = {3: [], 5: [(1, 64)], 64: [(1, 64)], 65: [(1, 512)], 1: [(1, 64)], 0: [(0, 512)]}
    for _ in range(2):
        assert {n: ranges(session, dense(), x=(n, 16)) for n in expected} == expected
    assert len(compilations) == 4


def test_axes_of_one_name_are_one_until_they_differ():
    model = parse("(float[b, n] x, float[b, n] z) => (float[b, m] y) { y = Concat<axis = 1>(x, z) }")
    session = trivet.load(model, "cpu")
    sizes = (2, 2), (3, 3), (3, 20)
    assert [ranges(session, model, x=(2, n), z=(2, m)) for n, m in sizes] == [[], [(1, 64)], [(1, 64), (1, 128)]]


def test_each_rank_has_ranges_of_its_own():
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }")
    session = trivet.load(model, "cpu")
    assert [ranges(session, model, x=shape) for shape in [(2,), (2, 3), (5,), (2, 4)]] == [[], [], [(1, 64)], [(1, 64)]]


def test_a_refused_input_teaches_nothing():
    model = parse("(float[a] x, float[b] z) => (float[c] y) { y = Add(x, z) }")
    session = trivet.load(model, "cpu")
    for n, expected in (2, set()), (3, {(1, 64)}):
        with pytest.raises(ModelError, match="Add"):
            session.run({"x": np.ones(500, np.float32), "z": np.ones(7, np.float32)})
        assert set(ranges(session, model, x=(n,), z=(n,))) == expected


def test_the_next_session_starts_from_the_cache(compilations, tmp_path, caplog):
    def run(*sizes, **options):
        session = trivet.load(dense(), "cpu", **options)
        return [ranges(session, dense(), x=(n, 16)) for n in sizes]

    assert run(3) == run(4) == [[]]  # Neither saw a size change.
    run(3, 5, 100)
    compilations.clear()
    assert (run(3, 7, 400), run(9), compilations) == ([[], [(1, 512)], [(1, 512)]], [[(1, 512)]], [])
    assert run(9, shapes={"x": (9, 16)}) == [[]]
    (stored,) = tmp_path.glob("cache/ranges/*")
    stored.write_bytes(stored.read_bytes()[:-3])
    assert (run(10), "damaged" in caplog.text) == ([[]], True)


def test_a_fixed_axis_is_asked_for_once_and_its_plans_are_evicted(compilations, monkeypatch):
    monkeypatch.setattr("trivet.runtime.loaded.MAX_LOADED_PLANS", 2)
    for _ in range(2):
        session = trivet.load(transform(), "cpu")
        found = [ranges(session, transform(), x=steps(n)["x"].shape) for n in (2, 3, 4, 2, 3)]
        assert (found, len(compilations)) == ([[], [(3, 3)], [], [], [(3, 3)]], 3)


def test_ranges_outlive_an_overflow():
    session, large = trivet.load(dense(), "cpu", precision="fp16"), {"x": rows(7) * np.float32(1e5)}
    for n in 2, 3:
        session.run({"x": rows(n)})
    assert_matches_onnxruntime(session.run(large), dense(), large, 1e-2)
    plan = session.executable({"x": (9, 16)}).plan
    assert (bool(plan.keep_fp32), plan.axes[0].most) == (True, 64)


def test_headroom_stays_within_the_devices_memory():
    model, device = parse("(float[h, w] x) => (float[h, w] y) { y = Neg(x) }"), CpuDevice()
    device.info = replace(device.info, memory_bytes=1 << 20)
    session = trivet.load(model, device)
    ranges(session, model, x=(100, 90))
    assert ranges(session, model, x=(90, 100)) == [(1, 128), (1, 256)]


@pytest.mark.parametrize(("error", "room", "expected"), [(OutOfMemoryError, 20, [(1, 16)]), (UnsupportedError, 0, [])])
def test_a_plan_that_fails_gives_way_to_smaller_ones(monkeypatch, caplog, error, room, expected):
    failures, compile_plan = [], pipeline.compile_plan

    def limited(*arguments, axes, **options):
        if any(axis.most > room for axis in axes):
            failures.append(axes)
            raise error("Too large.")
        return compile_plan(*arguments, axes=axes, **options)

    monkeypatch.setattr(pipeline, "compile_plan", limited)
    caplog.set_level(logging.INFO, "trivet")
    session = trivet.load(dense(), "cpu")
    ranges(session, dense(), x=(2, 16))
    assert (ranges(session, dense(), x=(3, 16)), "Trying smaller ranges" in caplog.text) == (expected, True)
    failures.clear()
    ranges(session, dense(), x=(4, 16))
    assert failures == []


def test_loaded_plans_run_while_another_is_prepared(monkeypatch, compilations):
    session, compile_plan, results = trivet.load(dense(), "cpu", shapes={"x": (2, 16)}), pipeline.compile_plan, []

    def run_meanwhile(*arguments, **options):
        thread = threading.Thread(target=lambda: results.append(session.run({"x": rows(2)})), daemon=True)
        thread.start()
        thread.join(60)
        assert results
        return compile_plan(*arguments, **options)

    monkeypatch.setattr(pipeline, "compile_plan", run_meanwhile)
    assert (session.uncompiled({"x": (2, 16)}), str(session.uncompiled({"x": (3, 16)}))) == (None, "'x' [1..64, 16]")
    assert session.prepare({"x": (3, 16)}) is session.executable({"x": (9, 16)})
    assert (session.uncompiled({"x": (40, 16)}), len(compilations)) == (None, 2)


@pytest.mark.parametrize(("terminal", "seconds", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)])
def test_only_a_long_compile_on_a_terminal_shows_progress(monkeypatch, terminal, seconds, shown):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", seconds)
    trivet.load(dense(2), "cpu")
    assert "2 of 2 kernels" in stderr.getvalue() if shown else not stderr.getvalue()
