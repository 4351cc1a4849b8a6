"""The parts of the benchmark that need no PyTorch: cases, verdicts, the report, the chart and its processes."""

import json
import math
import os
import time
from functools import partial
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest

from benchmarks.harness.processes import Worker, WorkerError
from benchmarks.harness.results import PINNED_COPY, Entry, Result
from benchmarks.harness.timing import Latency, race
from benchmarks.models import check
from benchmarks.models.cases import SUITES, Case, parse_case
from benchmarks.models.graphs import write_graph
from benchmarks.reports import baseline, chart, report
from benchmarks.reports.summary import read_summaries, summarize
from trivet.runtime import DeviceInfo

CARD = DeviceInfo("cuda:0", "cuda", "Made-up <Card> 9", 0, ())
MIB = 2**20


def entry(name, ms, host_ms=None, **fields):
    device_ms, host_ms = (value and Latency(value, value, value) for value in (ms, host_ms))
    return Entry(CARD.name, name, "fp16", {"y": 1e-3}, device_ms, host_ms, **fields)


def result(case, untuned, tuned, peer, memory=10 * MIB):
    ours = dict(target="sm_90", repeats=True, memory_bytes=memory)
    entries = [
        entry("Trivet", untuned, **ours),
        entry("PyTorch eager", 3 * peer, memory_bytes=50 * MIB),
        entry("torch.compile", peer, memory_bytes=30 * MIB),
        entry("torch.compile, never timed", None),
        entry(PINNED_COPY, None, 0.2),
    ]
    if tuned:
        entries.append(entry("Trivet, tuned", tuned, tuned + 0.25, tuned_seconds=17, **ours))
    return Result(parse_case(case), entries)


RESULTS = [
    result("resnet50-1", 1.5, 1, 2),
    result("bert-1", 1, 0.5, 4),
    result("bert-32", 2, None, 3),
    result("minilm-5@77", 1, 1, 100),
    result("matmul@1000", 0.01, 0.004, 0.002),
    result("softmax@1000x1000", 0.002, None, 0.001),
]


def written(path, results, device=CARD):
    report.write_json(path, {}, results, [summarize(device, {}, results)], {})
    return str(path)


def test_a_case_is_named_by_model_batch_and_size():
    assert parse_case("resnet18-8@320x256") == Case("resnet18", 8, (320, 256))
    assert parse_case("bert", batch=4) == parse_case("bert-4@128") == Case("bert", 4, (128,))
    assert parse_case("bert-32:tf32").precisions == ("tf32",)
    for suite in SUITES.values():
        assert tuple(parse_case(name).name for name in suite) == suite


def test_the_unseen_architectures_are_in_no_other_suite():
    others = {parse_case(name).model for suite, names in SUITES.items() if suite != "unseen" for name in names}
    assert others.isdisjoint(parse_case(name).model for name in SUITES["unseen"])


@pytest.mark.parametrize("name", ["", "alexnet", "bert-0", "bert@3x4", "vit@224", "matmul-2", "bert-1@", "bert-1:fp8"])
def test_a_bad_case_is_refused_by_name(name):
    with pytest.raises(ValueError, match=name.partition("-")[0] or "no case"):
        parse_case(name)


@pytest.mark.parametrize("name", ["matmul@48", "elementwise@5x24", "layernorm@5x24", "softmax@5x24"])
def test_a_kernels_reference_is_what_its_graph_computes(name, tmp_path):
    feeds, expected = write_graph(parse_case(name), tmp_path / "model.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    np.testing.assert_allclose(y, expected["y"], rtol=5e-3, atol=5e-3)


def test_bits_are_compared_and_not_values():
    assert check.same_bits({"y": np.float32([np.nan, 1])}, {"y": np.float32([np.nan, 1])})
    assert not check.same_bits({"y": np.float32([0.0])}, {"y": np.float32([-0.0])})


def test_the_report_sets_trivet_against_the_fastest_peer():
    text = report.markdown({}, RESULTS, [summarize(CARD, {}, RESULTS)], {"timing": 3})
    assert (
        "| resnet50-1 | 1.000 | 2.000 | 2.00 | 1.50 | 17 | 1.250 | 0.200 | 1.25 | 10.0 | 30.0 | torch.compile |" in text
    )
    assert "Batch 1: geometric mean **4.00** over 2 of 2 cases; the least is 2.00, for resnet50-1." in text
    assert "Batch 32: geometric mean **1.50**" in text
    assert "Batch 5" not in text
    assert "| minilm-5@77 | 1.000 | 100.000 | 100.00 |" in text.partition("| Held out |")[2]
    assert "| matmul@1000 | 500 TFLOP/s | 1000 TFLOP/s | 50.0% | 2.50 |" in text
    assert "| softmax@1000x1000 | 2 TB/s | 4 TB/s | 50.0% |" in text


def test_the_report_shows_what_a_mean_lacks():
    results = [RESULTS[0], Result(parse_case("vit-1"), failures=["export: it broke"])]
    text = report.markdown({}, results, [summarize(CARD, {}, results)], {})
    assert "over 1 of 2 cases" in text
    assert "**Failed:** vit-1, export: it broke" in text


@pytest.mark.parametrize(
    ("now", "options", "status", "words"),
    [
        (result("resnet50-1", 1.6, 1.09, 9), [], 0, "0 of 3 figures"),
        (result("resnet50-1", 1.5, 1.11, 2), [], 1, "resnet50-1, tuned_ms: 1.0, and now 1.11 (+11.0%)"),
        (result("resnet50-1", 1.5, 1.11, 2), ["--margin", "12"], 0, "over 12% worse"),
        (result("resnet50-1", 1.5, None, 2), [], 0, "0 of 1 figures"),  # Untuned is not held to the tuned time.
        (result("resnet50-1", 1.7, None, 2), [], 1, "untuned_ms"),
        (result("resnet50-1", 1.5, 1, 2, memory=12 * MIB), [], 1, "memory_bytes"),
        (Result(parse_case("resnet50-1")), [], 1, "no result"),
        (result("vit-1", 1, 1, 1), [], 2, "no baseline"),
    ],
)
def test_a_run_is_judged_against_its_baseline(now, options, status, words, tmp_path, capsys):
    folder = ["--folder", str(tmp_path / "baselines")]
    assert baseline.main(["record", written(tmp_path / "before.json", RESULTS), *folder]) == 0
    assert baseline.main(["check", written(tmp_path / "now.json", [now]), *folder, *options]) == status
    assert words in capsys.readouterr().out


def test_each_back_end_and_card_has_its_own_baseline(tmp_path, capsys):
    folder = ["--folder", str(tmp_path / "baselines")]
    baseline.main(["record", written(tmp_path / "run.json", RESULTS), *folder])
    assert [path.name for path in (tmp_path / "baselines").iterdir()] == ["cuda-made-up-card-9.json"]
    other = DeviceInfo(CARD.name, "cuda", "Another", 0, ())
    assert baseline.main(["check", written(tmp_path / "run.json", RESULTS, other), *folder]) == 2
    assert "no baseline for these cases on Another under cuda" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps({"summaries": []}), json.dumps({"summaries": [{}]})])
def test_a_file_without_figures_is_refused(text, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match="is no baseline"):
        read_summaries(tmp_path / "run.json")


def test_the_chart_draws_speedups_to_scale_and_the_same_from_a_baseline(tmp_path):
    run = written(tmp_path / "run.json", RESULTS)
    baseline.main(["record", run, "--folder", str(tmp_path)])
    chart.main([run, str(tmp_path / "run.svg")])
    chart.main([str(tmp_path / "cuda-made-up-card-9.json"), str(tmp_path / "baseline.svg")])
    assert (tmp_path / "run.svg").read_bytes() == (tmp_path / "baseline.svg").read_bytes()

    svg = ElementTree.parse(tmp_path / "run.svg").getroot()
    bars, (line, _) = ([s for s in svg if s.get("class") == kind] for kind in ("ours", "peer"))
    unit = float(line.get("x")) - float(bars[0].get("x"))
    assert [float(bar.get("width")) / unit for bar in bars] == pytest.approx([8, 2, 1.5], rel=0.01)
    words = " ".join(svg.itertext())
    assert all(part in words for part in (CARD.description, "over torch.compile", "0.500 ms", "Batch 32"))
    assert "MiniLM" not in words


def test_the_chart_joins_runs_and_shows_the_slow_and_the_failed(tmp_path):
    wide = written(tmp_path / "wide.json", [result("vae-1", 4, None, 1), Result(parse_case("unet-8"))])
    chart.main([written(tmp_path / "run.json", RESULTS), wide, str(tmp_path / "chart.svg")])
    words = " ".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert all(part in words for part in ("Batch 1, tuned", "Wide set, untuned", "0.25", "U-Net", "failed"))


def test_a_contender_that_drops_out_costs_the_others_nothing():
    steady, failing = iter([3, 1, 2]), iter([5, None])
    assert race([partial(next, steady), partial(next, failing)], rounds=3) == [Latency(2, 1, 3), None]


def test_a_worker_keeps_its_objects_through_an_error_and_dies_of_a_timeout():
    worker = Worker("test")
    try:
        numbers = worker.keep(partial(list, [1, 2]))
        with pytest.raises(WorkerError, match="ValueError"):
            worker.run(partial(math.sqrt, -1))
        assert numbers.call("pop") == 2
        with pytest.raises(WorkerError, match="no result within"):
            worker.run(partial(time.sleep, 600), seconds=0.05)
        with pytest.raises(WorkerError, match="ended with status -9"):
            worker.run(os.getpid)
    finally:
        worker.close()
