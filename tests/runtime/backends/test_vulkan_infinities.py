"""Infinities on Vulkan: asked for where the device can preserve them, and not relied on where it can't."""

import itertools
import re
import subprocess

import numpy as np
import pytest

from tests.helpers import native
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import FP16_ERROR, FP32_ERROR, Case
from trivet.runtime.backends.vulkan import pipeline
from trivet.runtime.backends.vulkan.physical_device import PhysicalDevice
from trivet.runtime.backends.vulkan.spirv import ShaderModule

SPECIAL = np.float32([-np.inf, -2, -0.0, 0, 3, np.inf, np.nan])


def masked(*shape):
    """The first row is wholly -inf, the second is for more than half, and the others here and there."""
    rng = np.random.default_rng(1)
    values = np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape)).astype(np.float32)
    values[..., 0, :] = values[..., 1, : shape[-1] * 3 // 4] = -np.inf
    return values


ATTENTION = "s = MatMul(q, k); t = Mul(s, scale); m = {}; p = Softmax(m); {}"
HEADS = {"q": (2, 8, 16), "k": (2, 16, 150), "v": (2, 150, 16)}
CASES = {
    "softmax": Case("y = Softmax(x)", {"x": masked(4, 50)}),
    "log-softmax": Case("y = LogSoftmax(x)", {"x": masked(4, 50)[1:]}),
    "extremes": Case(
        "y0 = ReduceMax(x, last); n = Neg(x); y1 = ReduceMin(n, last); y2 = ArgMax<axis=1>(x)",
        {"x": masked(4, 50)},
        {"last": [1]},
    ),
    "padded pooling": Case("y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {"x": masked(1, 4, 6, 6)[:, :, 1:]}),
    "added mask": Case(
        ATTENTION.format("Add(t, mask)", "y = MatMul(p, v)"), HEADS | {"mask": masked(9, 150)[1:]}, {"scale": 0.25}
    ),
    "empty rows": Case(
        ATTENTION.format("Where(seen, t, lowest)", "n = IsNaN(p); w = Where(n, zero, p); y = MatMul(w, v)"),
        HEADS | {"seen": np.isfinite(masked(8, 150))},
        {"scale": 0.25, "lowest": -np.inf, "zero": 0.0},
    ),
}


def assuming_finite(assembly):
    """Imitate a driver that assumes finite floats: outside sums of products, a non-finite operand becomes 7."""
    serials, lines = itertools.count(), []
    products = set(re.findall(r"(%\w+) = OpFMul %float %\d+ %\d+$", assembly, re.MULTILINE))

    def spoil(operand):
        n = f"%spoilt{next(serials)}"
        lines.append(
            f"{n}a = OpBitcast %int {operand}\n{n}b = OpBitwiseAnd %int {n}a %top\n{n}c = OpIEqual %bool {n}b %top\n"
            f"{n}d = OpSelect %int {n}c %seven {n}a\n{n} = OpBitcast %float {n}d"
        )
        return n

    for line in assembly.splitlines():
        words = line.split()
        floats = r"Op(F(Add|Sub|Mul|Negate)|Select) %float|OpFOrd|OpIsNan|Exp2? |FAbs"
        if re.search(floats, line) and not products & set(words):
            first = {"OpSelect": 5, "OpExtInst": 6}.get(words[2], 4)
            line = " ".join([*words[:first], *map(spoil, words[first:])])
        elif "OpFunction" in words:
            lines.append("%top = OpConstant %int 2139095040\n%seven = OpConstant %int 1088421888")
        lines.append(line)
    return "\n".join(lines)


@pytest.fixture
def loaded(monkeypatch):
    """The assembly of each module that a driver gets. If the device preserves nothing, it assumes finite floats."""
    modules, keep = [], pipeline.keep_infinities

    def keep_and_spoil(module, preserved):
        keep(module, preserved)
        native.check_spirv(bytes(module))
        modules.append(assembly := subprocess.check_output([native.program("spirv-dis")], input=bytes(module)).decode())
        if not preserved:
            vars(module).update(vars(ShaderModule(native.assemble_spirv(assuming_finite(assembly)))))

    monkeypatch.setattr(pipeline, "keep_infinities", keep_and_spoil)
    return modules


def check(case, backend, precision=None):
    outputs, _ = BACKENDS[backend].run(case.model, case.feeds, precision)
    for name, expected in case.expected.items():
        # ONNX Runtime's pooling starts from the least finite number.
        expected = np.where(expected == np.finfo(np.float32).min, -np.inf, expected)
        np.testing.assert_allclose(outputs[name], expected, 0, 2 * (FP16_ERROR if precision else FP32_ERROR))


@pytest.mark.parametrize(
    ("backend", "dtype", "precision", "widths"),
    [
        ("lavapipe_plain", np.float32, None, {"32"}),
        ("lavapipe_plain", np.float64, None, {"64"}),
        ("lavapipe_cooperative", np.float32, "fp16", {"16", "32"}),
    ],
)
def test_a_module_asks_for_each_width_that_it_uses(loaded, backend, dtype, precision, widths):
    square = np.eye(16, dtype=dtype)
    check(Case("y = MatMul(x, w)", {"x": square}, {"w": square}), backend, precision)
    assert set(re.findall(r"ExecutionMode \S+ SignedZeroInfNanPreserve (\d+)", "".join(loaded))) == widths


@pytest.mark.parametrize("preserved", [[16, 32], []], ids=["preserved", "assumed away"])
@pytest.mark.parametrize("name", CASES)
def test_softmax_and_max(loaded, monkeypatch, name, preserved):
    monkeypatch.setattr(PhysicalDevice, "preserved_widths", preserved)
    check(CASES[name], "lavapipe_subgroups" if preserved else "lavapipe_plain")
    assert ("SignedZeroInfNanPreserve" in "".join(loaded)) == bool(preserved)


def test_the_bits_give_what_ieee_754_does(loaded, monkeypatch):
    monkeypatch.setattr(PhysicalDevice, "preserved_widths", [])
    results = ["Add(a, b)", "Sub(a, b)", "Mul(a, lowest)", "Mul(a, factor)", "Exp(a)", "Abs(a)", "Neg(a)"]
    tests = ["Less(a, b)", "LessOrEqual(a, b)", "Equal(a, b)", "IsNaN(a)"]
    nodes = [f"t{i} = {test}; r{i} = Cast<to=1>(t{i})" for i, test in enumerate(tests)]
    nodes += [f"r{i} = {result}" for i, result in enumerate(results, len(tests))]
    nodes += [f"c{i} = Where(wanted, r{i}, lowest)" for i in range(len(nodes))]  # Each kernel names an infinity.
    nodes += [f"y = Concat<axis=0>({', '.join(f'c{i}' for i in range(len(nodes) // 2))})"]
    a, b = np.meshgrid(SPECIAL, SPECIAL)
    feeds = {"a": a, "b": b, "wanted": np.ones(a.shape, bool)}
    check(Case(";".join(nodes), feeds, {"lowest": -np.inf, "factor": -0.5}), "lavapipe_plain")
