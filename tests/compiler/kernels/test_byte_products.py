"""Products of 8-bit operands, in each mainloop and on each unit.

The models are of floats that bytes can hold, so ONNX Runtime's sums are exact. Their products are lowered as bytes.
"""

import itertools
import random

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS, Lavapipe, Simulated
from tests.helpers.mainloop_cases import FEATURES
from tests.helpers.oracle import Case, relative_l2
from tests.helpers.ranged import RangedCase
from trivet.compiler.codegen import toolchain_for
from trivet.compiler.frontend.node import LOWERINGS
from trivet.compiler.frontend.ops.linear import numpy_matmul
from trivet.compiler.frontend.ops.windows import convolve
from trivet.compiler.graph import build
from trivet.compiler.ir import F32, DType
from trivet.compiler.kernels import Problem
from trivet.compiler.kernels.contract import ContractProblem, MultistageGemm, PatchConv, WarpSpecializedGemm
from trivet.targets import named

I8, U8, E4M3, E5M2 = DType.I8, DType.U8, DType.E4M3, DType.E5M2
REQUANTISE = """
    scaled = Mul(t, scale); biased = Add(scaled, bias); skipped = DequantizeLinear(skip, half, three)
    total = Add(biased, skipped); active = Relu(total); y = QuantizeLinear(active, one, zero)"""
LAYERS = {  # The product, and the shapes of its operands and its result.
    "layer": ("MatMul", (490, 512), (512, 128), (490, 128)),
    "small layer": ("MatMul", (40, 160), (160, 64), (40, 64)),
    "ragged": ("MatMul", (2, 19, 37), (2, 37, 21), (2, 19, 21)),
    "3x3": ("Conv<pads=[1,1,1,1], strides=[2,1]>", (2, 32, 9, 6), (64, 32, 3, 3), (2, 64, 5, 6)),
}


def numbers(rng, shape, dtype):
    """Any integers of the type. Of fp8, small ones, whose sums need no more bits than any unit keeps."""
    least, most = (-4, 4) if dtype.is_float else dtype.limits
    return rng.integers(least, most, shape, endpoint=True).astype(np.float32)


def layer(name, lhs, rhs, zero=None):
    """With a zero point it is requantised, by powers of two, so that every step is exact and many results are ties."""
    (op, left, right, result), rng = LAYERS[name], np.random.default_rng(0)
    inputs, weights = dict(a=numbers(rng, left, lhs)), dict(w=numbers(rng, right, rhs))
    if name == "ragged":
        inputs, weights = inputs | weights, {}
    if zero is None:
        return Case(f"y = {op}(a, w)", inputs, weights)
    columns = (result[-1],) if op == "MatMul" else (result[1], 1, 1)
    scale = 2.0 ** (rng.integers(-2, 2, columns) - (0 if lhs.is_float else 11))
    weights |= dict(scale=scale.astype(np.float32), bias=numbers(rng, columns, I8), half=0.5, one=1.0, zero=zero)
    inputs["skip"], weights["three"] = numbers(rng, result, DType(zero.dtype.name)).astype(zero.dtype), zero * 0 + 3
    return Case(f"t = {op}(a, w); {REQUANTISE}", inputs, weights)


@pytest.fixture
def run(monkeypatch):
    """Runs a case with its product in these types, under a schedule that is drawn from those that are wanted."""

    def run(case, backend, lhs, rhs, wanted=lambda schedule: True):
        def operands(node):
            return build.pack(build.cast(node[0], lhs)), build.cast(node[1], rhs)

        def schedules(problem, target):
            if not isinstance(problem, ContractProblem):
                return default(problem, target)
            native = target.unit_for_pair(lhs.value, rhs.value)
            assert (problem.operand_types == (lhs, rhs)) == bool(native)
            return [random.Random(f"{lhs} {rhs} {target.name}").choice(list(filter(wanted, problem.space(target))))]

        default = Problem.schedules
        with monkeypatch.context() as patch:
            patch.setitem(LOWERINGS, "MatMul", lambda node: build.cast(numpy_matmul(*operands(node)), F32))
            patch.setitem(LOWERINGS, "Conv", lambda node: build.cast(convolve(node, *operands(node)), F32))
            patch.setattr(Problem, "schedules", schedules)
            return backend.run(case.model, case.feeds)[0]["y"]

    return run


def of_loop(loop):
    return lambda schedule: isinstance(schedule, loop)


@pytest.fixture(params=["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    return BACKENDS[request.param].with_processors


@pytest.mark.parametrize("name", ["small layer", "ragged", "3x3"])
@pytest.mark.parametrize("types", [(I8, I8), (U8, I8), (E4M3, E5M2)], ids=str)
@pytest.mark.dealt(11)
def test_any_chip_multiplies_bytes_exactly(chip, name, types, run):
    case = layer(name, *types, zero=np.int8(-5) if name == "small layer" else None)
    np.testing.assert_array_equal(run(case, chip, *types), case.expected["y"])


class AlsoBuiltNatively(Simulated):
    """The vendor's own compiler must accept the product's instructions too."""

    def compile(self, device, *arguments, **options):
        artifact = super().compile(device, *arguments, **options)
        toolchain_for(self.target).build(artifact.sources[artifact.plans[0].launches[-1].binary], self.target)
        return artifact


UNITS = [
    ("sm_75", U8, I8),
    ("sm_90", I8, U8),
    ("sm_90", E5M2, E4M3),
    ("gfx90a", I8, I8),
    ("gfx942", I8, I8),
    ("gfx942", DType.E4M3FNUZ, DType.E5M2FNUZ),
    ("gfx950", E5M2, E4M3),
    ("gfx1030", I8, I8),
    ("gfx1100", U8, I8),
    ("gfx1201", I8, U8),
    ("gfx1201", E4M3, E5M2),
]


@pytest.mark.parametrize(("name", "lhs", "rhs"), UNITS, ids=str)
def test_each_unit(name, lhs, rhs, run):
    case, chip = layer("small layer", lhs, rhs), AlsoBuiltNatively(named(name))
    assert chip.target.unit_for_pair(lhs.value, rhs.value)
    np.testing.assert_array_equal(run(case, chip, lhs, rhs, of_loop(MultistageGemm)), case.expected["y"])


@pytest.mark.parametrize("name", ["ragged", "3x3"])
@pytest.mark.parametrize("profile", ["vulkan+dot", "vulkan-wave8-32k-8x8x8+8x8x8"])
def test_vulkans_extensions(profile, name, run):
    case = layer(name, I8, I8, zero=np.int8(-5))
    np.testing.assert_array_equal(run(case, Lavapipe(profile), I8, I8), case.expected["y"])


@pytest.mark.parametrize("loop", [WarpSpecializedGemm, PatchConv, MultistageGemm])
@pytest.mark.parametrize("types", [(U8, I8), (E4M3, E4M3)], ids=str)
def test_requantised_convolution(hopper, loop, types, run):
    case = layer("3x3", *types, zero=np.uint8(0))
    np.testing.assert_array_equal(run(case, hopper(132), *types, of_loop(loop)), case.expected["y"])


TYPES = itertools.cycle([(I8, I8), (E4M3, E5M2), (U8, I8)])


@pytest.mark.parametrize(("feature", "types"), [*zip(FEATURES, TYPES, strict=False), ("split-K", (U8, U8))], ids=str)
def test_warp_specialized_features(hopper, feature, types, run, monkeypatch):
    monkeypatch.setattr("trivet.compiler.kernels.contract.int8._CACHED_BYTES", 0)
    case, backend = layer("layer", *types, zero=np.int8(0)), hopper(132 if feature == "split-K" else 3)
    found = run(case, backend, *types, lambda s: isinstance(s, WarpSpecializedGemm) and FEATURES[feature](s))
    np.testing.assert_array_equal(found, case.expected["y"])


def test_scales_stay_in_registers_for_any_number_of_rows(hopper, monkeypatch):
    monkeypatch.setattr("trivet.compiler.kernels.contract.problem._SMALL_FLOPS", 0)
    monkeypatch.setattr("trivet.compiler.kernels.contract.int8._CACHED_BYTES", 0)
    rng = np.random.default_rng(0)
    weights = dict(w=numbers(rng, (64, 256), I8).astype(np.int8), scale=np.float32(2.0 ** rng.integers(-9, -5, 256)))
    nodes = """
        a = QuantizeLinear(x, step, zero); t = MatMulInteger(a, w); sums = Cast<to=1>(t); scaled = Mul(sums, scale)
        rounded = Floor(skip); total = Add(scaled, rounded); y = QuantizeLinear(total, one, zero)"""
    inputs = dict(x=("m", 64), skip=("m", 256))
    case = RangedCase(nodes, inputs, dict(m=(1, 900)), weights | dict(step=2.0**-4, one=1.0, zero=np.int8(0)))
    plans = case.check(hopper(4), [dict(m=m) for m in (900, 1, 333)])
    assert any("operand_registers" in launch.schedule for plan in plans for launch in plan.launches)


@pytest.mark.parametrize("loop", [WarpSpecializedGemm, MultistageGemm])
def test_a_long_sum_of_fp8_is_as_precise_as_a_short_one(hopper, loop, run):
    """Left in the unit's own accumulators, these sums would lose 4e-3 of their size."""
    a, w = (np.random.default_rng(0).random(shape).astype(E4M3.numpy) for shape in [(16, 4096), (4096, 32)])
    case = Case("y = MatMul(a, w)", dict(a=a.astype(np.float32)), dict(w=w.astype(np.float32)))
    found = run(case, hopper(132), E4M3, E4M3, lambda s: isinstance(s, loop) and s.split_k == 1)
    assert relative_l2(found, case.expected["y"]) < 5e-4


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-3), np.uint8(131)], ids=str)
@pytest.mark.parametrize("chip", ["sm_75", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cudas_quick_roundings_break_ties_and_saturate_as_the_slow_ones_do(chip, zero):
    """Some add a large number in place of rounding, so those near it are tried too."""
    far = np.float32([2**22 - 0.5, 2**22 + 1, 1.5 * 2**23, 2**24, 2**31, 1e38, np.inf, 0.49999997])
    x = np.concatenate([np.arange(-300, 300, 0.25, np.float32), far, -far])
    nodes = "y0 = QuantizeLinear(x, one, zero); y1 = DequantizeLinear(y0, one, zero); y2 = QuantizeLinear(t, one, zero)"
    case = Case(nodes, dict(x=x, t=x[1:]), dict(one=1.0, zero=zero))
    outputs, _ = BACKENDS[chip].run(case.model, case.feeds)
    codes = np.clip(np.rint(x.astype(np.float64)) + zero, np.iinfo(zero).min, np.iinfo(zero).max)
    for found, expected in zip(outputs.values(), [codes, codes - zero, codes[1:]], strict=True):
        np.testing.assert_array_equal(found, expected)
