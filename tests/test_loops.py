"""The main loops that only some problems have, under each of their features."""

import random
from dataclasses import replace

import numpy as np
import pytest

from backends import BACKENDS
from oracle import Case
from trivet.codegen import source_for
from trivet.codegen.nvrtc import Nvrtc
from trivet.kernels import Problem
from trivet.kernels.attention import pipelined as attention
from trivet.kernels.contract.patched import Patched
from trivet.kernels.contract.pipelined import Pipelined
from trivet.targets import named


def weights(*shape):
    return np.random.default_rng(1).normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)


def convolution(image, filters, attributes, tail="y = Relu(t)", **inputs):
    nodes = f"t = Conv<{attributes}>(x, w, b); {tail}"
    return Case(nodes, dict(x=image, **inputs), dict(w=weights(*filters), b=filters[:1]))


def layer(m, n, k, tail="u = Add(t, r); y = Relu(u)"):
    return Case(f"t = Gemm<transB=1>(a, w, b); {tail}", dict(a=(m, k), r=(m, n)), dict(w=weights(n, k), b=(n,)))


CASES = {
    "layer": lambda: layer(530, 128, 256),
    "bias alone": lambda: layer(1200, 256, 512, "y = Softmax(t)"),
    "late residual": lambda: layer(200, 80, 384, "u = Tanh(t); y = Add(u, r)"),
    "ragged": lambda: layer(131, 43, 200),
    "two outputs": lambda: layer(70, 64, 512, "y1 = Add(t, r); y2 = Relu(y1); y3 = Mul(t, t)"),
    "batch": lambda: Case("t = Transpose<perm=[0,2,1]>(b); y = MatMul(a, t)", dict(a=(3, 70, 96), b=(3, 40, 96))),
    "3x3": lambda: convolution((2, 64, 9, 20), (32, 64, 3, 3), "pads=[1,1,1,1]"),
    "strided": lambda: convolution((3, 16, 13, 35), (48, 16, 3, 3), "pads=[1,0,0,1], strides=[2,2]"),
    "dilated": lambda: convolution((1, 48, 12, 19), (24, 48, 2, 3), "pads=[2,3,1,3], dilations=[2,3], strides=[1,3]"),
    "1-D": lambda: convolution((2, 24, 150), (16, 24, 5), "pads=[2,2]"),
    "3-D": lambda: convolution((2, 32, 4, 5, 6), (16, 32, 3, 1, 2), "pads=[1,0,0,1,0,1], strides=[2,1,1]"),
    "stem": lambda: convolution((2, 3, 21, 37), (16, 3, 3, 3), "pads=[1,1,1,1], strides=[2,2]"),
    "even stem": lambda: convolution((1, 3, 18, 40), (16, 3, 4, 4), "pads=[2,2,2,2], strides=[2,2]"),
    "wide stem": lambda: convolution((1, 3, 18, 40), (32, 3, 7, 7), "pads=[3,3,3,3], strides=[2,2]"),
}


def heads(queries, keys, depth, width, tail="p = Softmax(t)", groups=2, **inputs):
    """Heads lie side by side, as projections leave them."""
    nodes = f"""
        qh = Transpose<perm=[0,2,1,3]>(q); kh = Transpose<perm=[0,2,3,1]>(k); vh = Transpose<perm=[0,2,1,3]>(v)
        s = MatMul(qh, kh); t = Mul(s, scale); {tail}; y = MatMul(p, vh)"""
    shapes = dict(q=(2, queries, 2, depth), k=(2, keys, groups, depth), v=(2, keys, groups, width))
    return Case(nodes, shapes | inputs, dict(scale=depth**-0.5))


HEADS = {
    "plain": lambda: heads(150, 197, 64, 64),
    "masked": lambda: heads(70, 77, 32, 32, "u = Add(t, mask); p = Softmax(u)", mask=(2, 1, 70, 77)),
    "wide": lambda: heads(40, 100, 128, 80),
    "shared keys": lambda: heads(65, 20, 24, 48, groups=1),
}

FEATURES = {
    "one team": lambda s: s.teams == s.cluster == 1 and not s.resident,
    "two teams": lambda s: s.teams == 2,
    "several groups": lambda s: s.groups > 1,
    "several slabs": lambda s: s.slabs > 1,
    "moved registers": lambda s: s.crew.moves_registers,
    "resident": lambda s: s.resident,
    "multicast": lambda s: s.multicast > 1,
    "split": lambda s: s.split > 1,
}


@pytest.fixture(params=["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    """Takes a number of processors. With few, even a small problem gives each workgroup several tiles."""
    return BACKENDS[request.param].with_processors


def check(case, backend, monkeypatch, loop, seed, wanted=lambda schedule: True):
    """Check a case under a schedule of this loop, drawn from those that are wanted."""
    default, drawn = Problem.schedules, []

    def schedules(problem, target):
        if loop not in getattr(problem, "loops", ()):
            return default(problem, target)
        schedule = random.Random(seed).choice([s for s in problem.space(target) if type(s) is loop and wanted(s)])
        drawn.append((problem, schedule))
        return [schedule]

    monkeypatch.setattr(Problem, "schedules", schedules)
    (CASES | HEADS)[case]().check(backend, "fp16")
    return drawn[0]


@pytest.mark.parametrize("processors", [3, 132])
@pytest.mark.parametrize("case", [name for name in CASES if "stem" not in name and name != "bias alone"])
def test_pipelined_operands_and_epilogues(hopper, case, processors, monkeypatch):
    check(case, hopper(processors), monkeypatch, Pipelined, f"{case} {processors}")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("feature", FEATURES)
def test_pipelined_features(hopper, feature, seed, monkeypatch):
    backend = hopper(132 if feature == "split" else 3)
    check("layer", backend, monkeypatch, Pipelined, f"{feature} {seed}", FEATURES[feature])


@pytest.mark.parametrize("case", ["late residual", "two outputs", "3x3"])
def test_split_sums_reach_any_epilogue(hopper, case, monkeypatch):
    check(case, hopper(132), monkeypatch, Pipelined, case, FEATURES["split"])


@pytest.mark.parametrize("feature", ["one team", "moved registers"])
def test_sums_are_rounded_only_once_they_are_whole(hopper, feature, monkeypatch, caplog):
    """ptxas can move the rounding of a bare sum ahead of the wait for it. It warns of that, unless a wait fools it."""
    backend = hopper(3)
    problem, schedule = check("bias alone", backend, monkeypatch, Pipelined, feature, FEATURES[feature])
    target = replace(named("sm_90"), processors=3)
    source = source_for(problem.build(target, schedule), target)
    assert source.rpartition("wgmma.commit_group")[2].count("wgmma.wait_group") == 1
    Nvrtc().build(source, target)
    assert not caplog.records


@pytest.mark.parametrize("processors", [1, 3, 132])
@pytest.mark.parametrize("case", HEADS)
def test_pipelined_attention(hopper, case, processors, monkeypatch):
    check(case, hopper(processors), monkeypatch, attention.Pipelined, f"{case} {processors}")


KNOWN_LAYOUTS = ["sm_90", "sm_75", "gfx942", "gfx1100", pytest.param("cuda", marks=pytest.mark.gpu)]
OPAQUE = ["opaque32", "lavapipe_cooperative", pytest.param("vulkan", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("case", ["3x3", "strided", "dilated", "even stem"])
@pytest.mark.parametrize("chip", KNOWN_LAYOUTS + OPAQUE)
def test_patches(chip, case, monkeypatch):
    check(case, BACKENDS[chip], monkeypatch, Patched, f"{case} {chip}")


@pytest.mark.parametrize("case", ["stem", "wide stem"])
@pytest.mark.parametrize("chip", KNOWN_LAYOUTS)
def test_patches_with_margins(chip, case, monkeypatch):
    check(case, BACKENDS[chip], monkeypatch, Patched, f"{case} {chip}")
