"""Whole networks against ONNX Runtime: small ones on every kind of chip, and a trained one."""

import numpy as np
import pytest

import networks
import trivet
from backends import BACKENDS
from oracle import reference, relative_l2
from trivet import hub

BOUNDS = {None: 1e-4, "fp16": 1e-2}


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("network", [networks.detector, networks.encoder])
def test_small_network(chip, network, precision):
    plan = network().check(chip, precision)
    assert plan.arena_bytes <= 1.3 * plan.live_bytes


@pytest.fixture(scope="module")
def minilm():
    model = hub.read_model("hf://Xenova/all-MiniLM-L6-v2")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 13))
    feeds = dict(input_ids=ids, attention_mask=(np.arange(13) < [[13], [7]]).astype(np.int64), token_type_ids=0 * ids)
    return model, feeds, reference(model, feeds)[0]


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    "name", ["cpu", "lavapipe_plain", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("cuda", "rocm", "vulkan"))]
)
def test_trained_minilm(minilm, name, precision):
    model, feeds, expected = minilm
    outputs, plan = BACKENDS[name].run(model, feeds, precision)
    assert relative_l2(outputs["last_hidden_state"], expected) <= BOUNDS[precision]
    assert sum(launch.template == "attention" for launch in plan.launches) == 6
    assert len(plan.launches) <= 6 * 10


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_nvrtc_builds_a_network_without_a_gpu(target):
    artifact = trivet.compile(networks.encoder().model, [target], precision="fp16")
    assert {launch.template for launch in artifact.plans[0].launches} == {"reduce", "contract", "attention"}
    assert all(binary.startswith(b"\x7fELF") for binary in artifact.binaries.values())
    sources = "".join(artifact.sources.values())
    assert "mma.sync" in sources
    assert ("cp.async" in sources) == (target != "sm_75")
