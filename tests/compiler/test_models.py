"""Whole networks against ONNX Runtime: small ones on every kind of chip, and a trained one."""

import numpy as np
import onnx
import pytest

import trivet
from tests.helpers import native, networks
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import reference, relative_l2
from trivet.inputs import hub

BOUNDS = {None: 1e-4, "fp16": 1e-2}


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("network", [networks.detector, networks.encoder])
def test_small_network(chip, network, precision):
    plan = network().check(chip, precision)
    assert plan.arena_bytes <= 1.3 * plan.live_bytes


@pytest.fixture(scope="module")
def minilm():
    try:
        model = onnx.load_from_string(hub.read_model("hf://Xenova/all-MiniLM-L6-v2").data)
    except hub.HubError as error:
        native.missing("a model from the hub", f"but: {error}")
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


def test_our_assembler_agrees_with_khronos():
    cases = [(networks.encoder(), "vulkan-wave32-48k-16x16x16", "fp16"), (networks.detector(), "vulkan", None)]
    for case, target, precision in cases:
        artifact = trivet.compile(case.model, [target], precision=precision)
        for key, binary in artifact.binaries.items():
            native.check_spirv(binary)
            assert native.assemble_spirv(artifact.sources[key])[12:] == binary[12:]  # The rest names the tool.


def test_one_artifact_holds_every_vendor_and_shares_its_weights(tmp_path):
    case, targets = networks.encoder(), ["sm_75", "sm_90", "gfx942", "gfx1100", "vulkan", "cpu"]
    trivet.compile(case.model, targets, precision="fp16").save(tmp_path / "all.trivet")
    artifact = trivet.Artifact.open(tmp_path / "all.trivet")
    assert [plan.target for plan in artifact.plans] == targets
    weights = [
        {a.key for launch in p.launches for a in launch.arguments if a.space == "weight"} for p in artifact.plans
    ]
    assert all(keys == weights[0] for keys in weights[:5])
    for device in "cpu", native.lavapipe().name:
        with trivet.load(tmp_path / "all.trivet", device) as session:
            assert relative_l2(session.run(case.feeds)["y"], case.expected["y"]) <= BOUNDS["fp16"]
