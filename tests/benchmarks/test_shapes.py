"""The benchmarks of run-time shapes, as far as they need no PyTorch and no downloaded model."""

import logging
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from benchmarks.harness.timing import Latency
from benchmarks.models.cases import parse_case
from benchmarks.models.files import Files
from benchmarks.shapes import grid, workloads
from benchmarks.shapes.applications import APPLICATIONS, Application
from benchmarks.shapes.sweep import PlanCost, Point, Sweep


def test_a_pass_counts_the_compiles_that_the_cache_does_not_save(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRIVET_CACHE", str(tmp_path))  # A pass sets this and the level. Restore them after.
    caplog.set_level(logging.INFO, "trivet")
    text = '<ir_version: 9, opset_import: ["": 20]> g (float[n] x) => (float[n] y) { y = Exp(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "exp.onnx")

    def drive(run, folder, steps):
        for _ in range(steps):
            np.testing.assert_allclose(run("exp.onnx", {"x": np.ones(3, np.float32)})["y"], np.e, rtol=1e-6)

    application = Application(drive, 2, {"exp.onnx": {"x": (8,)}})
    for compiles in 1, 0:
        (tally,) = workloads.measure(application, tmp_path, "cpu", 2, str(tmp_path), ahead=False).values()
        assert (tally.load.compiles, tally.runs.compiles, tally.shapes) == (0, compiles, [((3,),)] * 2)


@pytest.mark.parametrize(("name", "distinct"), [("minilm", 190), ("yolov8n", 10)])
def test_an_application_varies_its_shapes_within_their_maximum(name, distinct):
    application, shapes = APPLICATIONS[name], set()

    def run(model, feeds):
        shapes.update(array.shape for array in feeds.values())
        assert all(np.less_equal(x.shape, application.max_shapes[model][key]).all() for key, x in feeds.items())

    application.drive(run, Path(), application.steps)
    assert len(shapes) >= distinct


def test_a_grid_ends_at_its_capacity_and_is_checked_at_a_size_of_its_own():
    grids = grid.parse_grids(["bert", "resnet50", "yolov8n"])
    sweeps = [Sweep(tuple(cases), "cpu", "fp16", Path()) for cases in grids.values()]
    assert [s.capacity for s in sweeps] == list(map(parse_case, ["bert-32@512", "resnet50-32", "yolov8n-4@1280x1280"]))
    assert all(s.capacity == s.cases[-1] and s.checked not in s.cases for s in sweeps)
    with pytest.raises(ValueError, match="vit has no grid"):
        grid.parse_grids(["vit-1"])


@pytest.mark.parametrize(
    ("cases", "axes", "shape"),
    [("bert-2@5 bert-3@7", "n, length", (2, 5)), ("yolov8n-1@2x4 yolov8n-2@4x6", "n, 3, h, w", (1, 3, 2, 4))],
)
def test_a_sweep_loads_an_exact_plan_and_one_for_all_sizes(tmp_path, monkeypatch, cases, axes, shape):
    sweep = Sweep(tuple(map(parse_case, cases.split())), "cpu", "fp32", tmp_path)
    text = f'<ir_version: 9, opset_import: ["": 20]> g (float[{axes}] x) => (float[{axes}] y) {{ y = Neg(x) }}'
    monkeypatch.setattr(Sweep, "files", Files(tmp_path))  # Their own folder is named after PyTorch's version.
    onnx.save(onnx.parser.parse_model(text), sweep.files.model)
    for case in sweep.cases[0], None:
        with sweep.load(case) as session:
            assert bool(session.executable({"x": shape}).plan.axes) == (case is None)


def test_a_grid_is_summed_up_by_its_mean_and_its_worst():
    def point(case, exact, ranged, extra):
        times = {"exact": Latency(exact, 0, 9), "one plan": Latency(ranged, 0, 9)}
        return Point(case, {"one plan": PlanCost(extra, [])}, {}, device_ms=times)

    text = grid.summary([point("bert-1", 1, 4, 0.5), point("bert-2", 3, 3, 1.5)])
    assert all(part in text for part in ("mean is 2.00", "worst 4.00, for bert-1", "at most 1.50 ms"))
