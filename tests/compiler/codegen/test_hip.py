"""HIP source: the code objects that Clang makes of it, and what the simulator checks in it."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from onnx import parser

from tests.helpers import code_objects
from tests.helpers.backends import BACKENDS, Simulated
from tests.helpers.oracle import Case
from tests.helpers.template_cases import ATTENTION, CASES
from trivet.compiler.cache import Cache
from trivet.compiler.codegen import hip, source_for
from trivet.compiler.codegen.hip_clang import HipClang
from trivet.compiler.frontend import read_model
from trivet.compiler.pipeline import compile_plan
from trivet.errors import ToolchainError, UnsupportedError
from trivet.targets import amd, named
from trivet.tools.simulator import SimulationError

FAMILIES = ["gfx942", "gfx1030", "gfx1100", "gfx1201"]
SCALE = 'extern "C" __attribute__((global)) void scale(float *x) { x[__builtin_amdgcn_workitem_id_x()] *= 2; }'

LAYERS = {
    "large matmul": ("y = MatMul(a, b)", {"a": [4096, 4096], "b": [4096, 4096]}),
    "feed-forward": ("t = Gemm<transB=1>(a, b, c); y = Gelu(t)", {"a": [128, 768], "b": [3072, 768], "c": [3072]}),
    "ragged projection": ("y = Gemm<transB=1>(a, b)", {"a": [16384, 24], "b": [72, 24]}),
    "deep convolution": ("y = Conv<pads=[1,1,1,1]>(a, b)", {"a": [1, 512, 7, 7], "b": [512, 512, 3, 3]}),
    "attention": (ATTENTION, {**dict.fromkeys("qkv", (1, 12, 512, 64)), "mask": [512], "scale": []}),
    "norm": ("y = LayerNormalization(a, b)", {"a": [128, 4096], "b": [4096]}),
}


def build(model, target, precision=None):
    model = read_model(model)
    shapes = {spec.name: spec.shape for spec in model.inputs}
    return compile_plan(model, named(target), shapes, precision=precision, cache=Cache())


@pytest.mark.parametrize("name", amd.AMD)
def test_every_target_has_a_code_object_that_suits_any_setting_of_its_features(name):
    code = HipClang().build(SCALE, named(name))
    assert code_objects.metadata(code)["amdhsa.target"] == f"amdgcn-amd-amdhsa--{name}"
    assert code_objects.kernel(code)["wavefront_size"] == named(name).subgroup
    assert amd.rocm_targets(f"{name}:xnack-") == (named(name),)


def test_builds_repeat():
    assert HipClang().build(SCALE, named("gfx942")) == HipClang().build(SCALE, named("gfx942"))


def test_toolchain_errors(monkeypatch):
    with pytest.raises(ToolchainError, match=r"(?s)failed.*absent"):
        HipClang().build(SCALE.replace("2", "absent"), named("gfx942"))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ToolchainError, match=r"needs the `ziglang` wheel.*pip install"):
        HipClang()


@pytest.mark.parametrize(
    ("target", "precision"),
    [*((name, "fp16") for name in FAMILIES), ("gfx942", None), ("gfx942", "tf32"), ("gfx1100", None)],
)
@pytest.mark.parametrize("layer", LAYERS)
def test_default_schedules_do_not_spill(layer, target, precision):
    nodes, shapes = LAYERS[layer]
    inputs = ", ".join(f"float{list(shape) or ''} {name}" for name, shape in shapes.items())
    rank = "?," * (max(map(len, shapes.values())) - 1)
    header = '<ir_version: 10, opset_import: ["": 20]>'
    model = parser.parse_model(f"{header} layer ({inputs}) => (float[{rank}?] y) {{ {nodes.replace(';', ' ')} }}")
    artifact = build(model, target, precision)
    for launch in artifact.plans[0].launches:
        code = artifact.binaries[launch.binary]
        assert not code_objects.spills(code), launch.schedule
        assert code_objects.kernel(code)["group_segment_fixed_size"] + launch.shared_bytes <= named(target).shared_bytes


def test_a_spill_would_show():
    source = SCALE.replace("{", "{ float a[999]; for (int i = 0; i < 999; i++) a[i] = x[i];")
    assert code_objects.spills(HipClang().build(source.replace("2;", "a[(int)*x];"), named("gfx1100")))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_functions_need_no_device_library(target):
    nodes = "y0 = Sin(x); y1 = Cos(x); y2 = Pow(b, n); y3 = Mod<fmod=1>(x, b); a = Abs(x); y4 = Log(a); y5 = Exp(b)"
    x, powers = np.linspace(-9e4, 9e4, 64, dtype=np.float32), np.arange(64, dtype=np.float32) % 5
    case = Case(f"{nodes}; y6 = Sqrt(wide)", {"x": x, "b": (64,), "n": powers, "wide": np.arange(9.0)})
    case.check(BACKENDS[target])
    assert build(case.model, target).binaries


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_sums_and_shuffles_of_other_types(dtype):
    a = np.arange(24 * 80).reshape(24, 80).astype(dtype) % 97
    case = Case("y0 = MatMul(a, b); y1 = ReduceSum(a)", {"a": a, "b": a.T.copy()})
    case.check(BACKENDS["gfx942"])
    assert build(case.model, "gfx942").binaries


def test_fp64_functions_are_refused():
    with pytest.raises(UnsupportedError, match=r"`exp` in float64.*gfx942.*float32"):
        build(Case("y = Exp(x)", {"x": np.ones(4)}).model, "gfx942")


def test_the_simulator_has_its_own_lane_layouts(monkeypatch):
    confused = replace(amd.WMMA_RDNA4, layouts=replace(amd.WMMA_RDNA4.layouts, c=amd.WMMA_RDNA3.layouts.c))
    monkeypatch.setitem(hip._MMA_BUILTINS, confused, hip._MMA_BUILTINS[amd.WMMA_RDNA4])
    with pytest.raises(AssertionError, match="Mismatched"):
        CASES["matmul with an epilogue"]().check(Simulated(replace(named("gfx1201"), units=(confused,))), "fp16")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('RELEASE, "workgroup"', 'RELEASE, "wavefront"', "s_barrier on line .* without a release fence"),
        ('RELEASE, "wavefront"', 'ACQUIRE, "wavefront"', "wave_barrier on line .* without a release fence"),
        ("*(Sums *)c =", "a[0] = __builtin_amdgcn_workitem_id_x(); *(Sums *)c =", "differ between lanes 0 and 16"),
    ],
)
def test_planted_fault(right, wrong, message, monkeypatch):
    monkeypatch.setattr("trivet.compiler.binaries.source_for", lambda *given: source_for(*given).replace(right, wrong))
    with pytest.raises(SimulationError, match=message):
        CASES["attention"]().check(BACKENDS["gfx1100"], "fp16")
