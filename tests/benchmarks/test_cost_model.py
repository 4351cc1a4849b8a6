"""The script that fits the cost models. Nothing here depends on how long a kernel really takes."""

import itertools
import json
import math
import random
import re
from dataclasses import asdict, replace

import pytest

from benchmarks.compiler import cost_model
from tests.helpers.backends import BACKENDS
from trivet.targets import named


def imagined_times(name, truth, count, wanted=lambda layer: True):
    """What measuring would write for a 1 GHz chip whose true costs are the tables `truth`."""
    target = named(name)
    document = {"device": "An imagined chip", "target": name, "isa": target.isa, "processors": target.processors}
    document["layers"] = []
    for layer in itertools.islice(filter(wanted, cost_model.layers(0, 1 << 35)), count):
        problem, times = layer.task(target).problem, []
        for schedule in layer.schedules(problem, target, 12):
            if costs := truth.get(schedule.costs(target)):
                seconds = schedule.estimate(problem, target, costs) / 1e9
                times.append({"loop": type(schedule).__name__, "schedule": vars(schedule), "seconds": seconds})
        document["layers"] += [{"layer": asdict(layer), "times": times}] * bool(times)
    return json.loads(json.dumps(document))


def disturbed(table):
    rng = random.Random(0)
    return replace(table, **{key: value * math.exp(rng.uniform(-0.5, 0.5)) for key, value in vars(table).items()})


@pytest.mark.parametrize(
    ("target", "name"), [("sm_90", "WARP_SPECIALIZED"), ("sm_80", "MULTISTAGE_WITH_ASYNC_COPY"), ("sm_80", "PATCH")]
)
def test_the_fit_recovers_known_coefficients(target, name):
    current = cost_model.CURRENT[name]
    truth = disturbed(current)
    wanted = lambda layer: name != "PATCH" or (layer.taps == 3 and layer.channels <= 32 and layer.precision)
    samples = cost_model.samples_of(imagined_times(target, {current: truth}, 32, wanted))
    fitted = cost_model.fit(samples, 1e9, prior_weight=0)

    def matters(key):
        """A floor that no schedule reaches leaves no trace in the times."""
        changed = replace(truth, **{key: 1.01 * getattr(truth, key)})
        return any((sample.cycles({name: changed}) != sample.cycles({name: truth})).any() for sample in samples)

    known = {key: value for key, value in vars(truth).items() if matters(key)}
    assert len(known) >= len(vars(truth)) - 1
    assert {key: getattr(fitted[name], key) for key in known} == pytest.approx(known, rel=0.01)
    assert cost_model.Score.of(samples, fitted, 1e9).error < 1e-4 < 0.02 < cost_model.Score.of(samples, {}, 1e9).error


def test_regret_is_how_much_slower_the_default_is_than_the_best():
    current = cost_model.CURRENT["MULTISTAGE_WITH_ASYNC_COPY"]
    document = imagined_times("sm_80", {current: current}, 2)
    default, *_, last = document["layers"][0]["times"]
    last["seconds"] = default["seconds"] / 1.21
    score = cost_model.Score.of(cost_model.samples_of(document), {}, 1e9)
    assert (score.regret, score.worst_regret) == pytest.approx((0.1, 0.21))


@pytest.mark.parametrize("name", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "vulkan"))])
def test_what_is_measured_can_be_fitted(name, tmp_path, capsys, monkeypatch):
    with BACKENDS[name].open() as device:
        name = device.info.name
    monkeypatch.setattr(cost_model.host, "cores", lambda: 1)
    cost_model.main(["measure", str(tmp_path / "times.json"), "--device", name, "--seconds", "0", "--schedules", "2"])
    (layer,) = json.loads((tmp_path / "times.json").read_text())["layers"]
    assert [each["seconds"] > 0 for each in layer["times"]] == [True, True]
    cost_model.main(["fit", str(tmp_path / "times.json")])
    assert sum(map(int, re.findall(r"From (\d+) times", capsys.readouterr().out))) == 2
