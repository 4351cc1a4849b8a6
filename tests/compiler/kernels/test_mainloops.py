"""The mainloops that only some problems have, under each of their features."""

import random
from dataclasses import replace

import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.mainloop_cases import CASES, FEATURES, HEADS
from trivet.compiler.codegen import source_for
from trivet.compiler.codegen.nvrtc import Nvrtc
from trivet.compiler.kernels import Problem
from trivet.compiler.kernels.attention import WarpSpecializedAttention
from trivet.compiler.kernels.contract import PatchConv, WarpSpecializedGemm
from trivet.targets import named


@pytest.fixture(params=["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    """Takes a number of processors. With few, even a small problem gives each workgroup several tiles."""
    return BACKENDS[request.param].with_processors


def check(case, backend, monkeypatch, loop, seed, wanted=lambda schedule: True):
    """Check a case under a schedule of this loop, drawn from those that are wanted."""
    default, drawn = Problem.schedules, []

    def schedules(problem, target):
        if loop not in getattr(problem, "mainloops", ()):
            return default(problem, target)
        schedule = random.Random(seed).choice([s for s in problem.space(target) if type(s) is loop and wanted(s)])
        drawn.append((problem, schedule))
        return [schedule]

    monkeypatch.setattr(Problem, "schedules", schedules)
    (CASES | HEADS)[case]().check(backend, "fp16")
    return drawn[0]


@pytest.mark.parametrize("processors", [3, 132])
@pytest.mark.parametrize("case", [name for name in CASES if "stem" not in name and name != "bias alone"])
def test_warp_specialized_operands_and_epilogues(hopper, case, processors, monkeypatch):
    check(case, hopper(processors), monkeypatch, WarpSpecializedGemm, f"{case} {processors}")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("feature", FEATURES)
def test_warp_specialized_features(hopper, feature, seed, monkeypatch):
    backend = hopper(132 if feature == "split-K" else 3)
    check("layer", backend, monkeypatch, WarpSpecializedGemm, f"{feature} {seed}", FEATURES[feature])


@pytest.mark.parametrize("case", ["late residual", "two outputs", "3x3"])
def test_split_k_reaches_any_epilogue(hopper, case, monkeypatch):
    check(case, hopper(132), monkeypatch, WarpSpecializedGemm, case, FEATURES["split-K"])


@pytest.mark.parametrize("feature", ["plain", "setmaxnreg"])
def test_accumulators_are_converted_only_after_the_last_wait(hopper, feature, monkeypatch, caplog):
    """ptxas can hoist a conversion above the wait. It warns of that only if no other wait follows the last `wgmma`."""
    backend = hopper(3)
    problem, schedule = check("bias alone", backend, monkeypatch, WarpSpecializedGemm, feature, FEATURES[feature])
    target = replace(named("sm_90"), processors=3)
    source = source_for(problem.build(target, schedule), target)
    assert source.rpartition("wgmma.commit_group")[2].count("wgmma.wait_group") == 1
    Nvrtc().build(source, target)
    assert not caplog.records


@pytest.mark.parametrize("processors", [1, 3, 132])
@pytest.mark.parametrize("case", HEADS)
def test_warp_specialized_attention(hopper, case, processors, monkeypatch):
    check(case, hopper(processors), monkeypatch, WarpSpecializedAttention, f"{case} {processors}")


KNOWN_LAYOUTS = ["sm_90", "sm_75", "gfx942", "gfx1100", pytest.param("cuda", marks=pytest.mark.gpu)]
OPAQUE = ["opaque32", "lavapipe_cooperative", pytest.param("vulkan", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("case", ["3x3", "strided", "dilated", "grouped", "even stem"])
@pytest.mark.parametrize("chip", KNOWN_LAYOUTS + OPAQUE)
def test_patches(chip, case, monkeypatch):
    check(case, BACKENDS[chip], monkeypatch, PatchConv, f"{case} {chip}")


@pytest.mark.parametrize("case", ["stem", "wide stem"])
@pytest.mark.parametrize("chip", KNOWN_LAYOUTS)
def test_patches_with_margins(chip, case, monkeypatch):
    check(case, BACKENDS[chip], monkeypatch, PatchConv, f"{case} {chip}")
