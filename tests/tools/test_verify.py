"""`trivet verify`, on models with planted overflows and on a compiler with planted faults."""

import json
import shlex
import sys

import numpy as np
import onnx
import pytest

from tests.helpers.backends import gpu
from tests.helpers.oracle import Case
from tests.helpers.small_models import command
from trivet.compiler.codegen import source_for
from trivet.compiler.frontend.node import LOWERINGS
from trivet.compiler.graph import build
from trivet.compiler.graph.functions import FUNCTIONS
from trivet.tools.verify.report import error_of

X, W = dict(x=(8, 16)), dict(w=(16, 16))
LAYERS = "t = MatMul(x, w); r = Relu(t); u = MatMul(r, w); h = Tanh(u); y = MatMul(h, w)"
OVERFLOW = "t = MatMul(x, w); big = Mul(t, factor); u = MatMul(big, w); y = LayerNormalization(u, g)"


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys, request):
    """Verifies a case on the CPU."""
    monkeypatch.chdir(tmp_path)

    def run(case, *options, **saving):
        case.model.doc_string = request.node.name  # No other test may find a plan with a planted fault in the cache.
        onnx.save(case.model, "m.onnx", **saving)
        np.savez("x.npz", **case.feeds)
        return command(capsys, "verify", "m.onnx", "-i", "x.npz", "--device", "cpu", *options)

    return run


@pytest.fixture
def finding(verify):
    def run(case, *options):
        outcome = verify(case, "--json", *options)
        report = json.loads(outcome.out)
        assert (outcome.status, report["agrees"]) == (1, False)
        return report["finding"]

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param if request.param == "cpu" else gpu(request.param).name


def kind_and_node(finding):
    return finding["kind"], finding["node"]


@pytest.mark.parametrize(("choice", "name"), [("auto", "onnxruntime"), ("onnx", "onnx.reference")])
def test_agreement_names_the_reference(verify, choice, name):
    external = dict(save_as_external_data=True, location="m.data", size_threshold=0)
    outcome = verify(Case(LAYERS, X, W), "--reference", choice, **external)
    assert outcome.status == 0
    assert f"Trivet on cpu agrees with {name}, at a tolerance of 0.0001" in outcome.out


def test_without_onnx_runtime(verify, monkeypatch):
    case = Case(LAYERS, X, W)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    outcome = verify(case, "--json")
    assert (outcome.status, json.loads(outcome.out)["reference"]) == (0, "onnx.reference")
    assert "onnxruntime can't run the model" in outcome.err
    assert verify(case, "--reference", "onnxruntime").status == 2


@pytest.mark.parametrize("option", [("--reference", "torch"), ("--tolerance", "nan"), ("--precision", "fp8")])
def test_bad_options(verify, option):
    outcome = verify(Case("y = Neg(x)", X), *option)
    assert outcome.status == 2
    assert option[1] in outcome.err


def test_the_printed_flags_cure_an_overflow(verify):
    case = Case(OVERFLOW, X, dict(**W, factor=3e4, g=(16,)))
    case.model.graph.node[1].name = "it's 大"
    outcome = verify(case, "--precision", "fp16")
    assert outcome.status == 1
    assert """Overflow at the Mul node "it's 大". The result reaches""" in outcome.out
    remedies = [shlex.split(line.partition("with: ")[2]) for line in outcome.out.splitlines() if "with: " in line]
    assert remedies == [["--precision", "fp16", "--keep-fp32", "it's 大", "--keep-fp32", "u"], ["--precision", "bf16"]]
    assert [verify(case, *flags).status for flags in remedies] == [0, 0]


def test_a_large_value_that_is_never_stored_is_not_blamed(finding, device):
    nodes = "t = MatMul(x, w); a = Mul(t, factor); b = Div(a, factor); c = MatMul(b, w); big = Mul(c, factor)"
    case = Case(f"{nodes}; y = LayerNormalization(big, g)", X, dict(**W, factor=5e4, g=(16,)))
    found = finding(case, "--precision", "fp16", "--device", device)
    assert (*kind_and_node(found), found["keep_fp32"]) == ("overflow", "big", ["big"])


def test_a_harmless_overflow_is_not_blamed(finding):
    nodes = (
        "t = MatMul(x, w); a = Mul(t, factor); m = ReduceMax(a); y0 = Tanh(m); u = MatMul(t, w); big = Mul(u, factor)"
    )
    case = Case(f"{nodes}; y1 = LayerNormalization(big, g)", X, dict(**W, factor=5e4, g=(16,)))
    assert kind_and_node(finding(case, "--precision", "fp16")) == ("overflow", "big")


def test_an_input_beyond_the_range(finding):
    case = Case("t = Transpose(x); y = MatMul(t, w)", dict(x=np.full((16, 8), 1e6, np.float32)), W)
    found = finding(case, "--precision", "fp16")
    assert (*kind_and_node(found), found["keep_fp32"]) == ("overflow", "y", ["y"])
    assert found["detail"].startswith("An operand reaches 1e+06")


def test_underflow(finding):
    case = Case("t = MatMul(x, w); tiny = Mul(t, factor); y = MatMul(tiny, w)", X, dict(**W, factor=1e-8))
    found = finding(case, "--precision", "fp16")
    assert (*kind_and_node(found), found["keep_fp32"]) == ("underflow", "tiny", ["tiny", "y"])


def test_rounding_is_not_a_fault(finding, device):
    nodes = "t = MatMul(x, w); far = Add(t, offset); n = LayerNormalization(far, g); y = MatMul(n, w)"
    found = finding(Case(nodes, X, dict(**W, offset=3000.0, g=(16,))), "--precision", "fp16", "--device", device)
    assert kind_and_node(found) == ("rounding", "n")
    assert "far" in found["keep_fp32"]


def test_a_model_that_overflows_its_own_halves(verify):
    """Trivet stores the product, as the model says. ONNX Runtime's CPU build keeps it in fp32."""
    halves = dict(x=np.full((8, 16), 100, np.float16)), dict(w=np.eye(16, dtype=np.float16) * 1000)
    outcome = verify(Case("t = MatMul(x, w); y = Softmax(t)", *halves))
    assert "Overflow at the MatMul node 't'" in outcome.out
    assert "Export the model with this node in a wider type." in outcome.out


@pytest.mark.parametrize("options", [(), ("--precision", "fp16"), ("--reference", "onnx")])
def test_a_faulty_lowering(finding, monkeypatch, options):
    monkeypatch.setitem(LOWERINGS, "Tanh", lambda node: build.elementwise("sigmoid", node[0]))
    found = finding(Case(LAYERS, X, W), *options)
    assert (*kind_and_node(found), found["op"]) == ("fault", "h", "Tanh")


def test_a_difference_that_reaches_no_output_is_passed_over(finding, monkeypatch):
    for op in ("Abs", "Tanh"):
        monkeypatch.setitem(LOWERINGS, op, lambda node: build.elementwise("neg", node[0]))
    assert kind_and_node(finding(Case("a = Abs(x); b = Mul(a, a); y = Tanh(b)", X))) == ("fault", "y")


def test_a_fault_that_only_fusion_has(finding, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "silu", FUNCTIONS["relu"])
    case = Case("t = MatMul(x, w); s = Sigmoid(t); a = Mul(t, s); y = MatMul(a, w)", X, W)
    assert kind_and_node(finding(case)) == ("fault", "a")


def test_a_fault_that_more_outputs_hide(finding, monkeypatch):
    """Projections merge only while nothing else reads them."""
    monkeypatch.setattr(
        "trivet.compiler.graph.passes.siblings._joined", lambda parts: build.constant(np.concatenate(parts[::-1]))
    )
    nodes = "a = MatMul(x, w); q = Add(a, b); c = MatMul(x, v); k = Add(c, d); t = Transpose(k); y = MatMul(q, t)"
    found = finding(Case(nodes, X, dict(**W, v=(16, 16), b=(16,), d=(16,))))
    assert kind_and_node(found) == ("fault", "a")
    assert "fused or rewritten wrongly" in found["detail"]


def test_a_fault_in_the_kernels_for_halves_is_not_rounding(finding, monkeypatch):
    def without_sign(kernel, target):
        return source_for(kernel, target).replace("(bits_to_int(x) >> 16 & 0x8000)", "0")

    monkeypatch.setattr("trivet.compiler.binaries.source_for", without_sign)
    positive = dict(x=np.ones((8, 16), np.float32))
    case = Case("t = MatMul(x, w); y = Softmax(t)", positive, W)
    assert kind_and_node(finding(case, "--precision", "fp16")) == ("fault", "t")


def test_a_model_that_magnifies_rounding_is_not_a_fault(finding):
    nodes = "e = Erf(x); s = Mul(e, factor); y = Sin(s)"
    assert kind_and_node(finding(Case(nodes, X, dict(factor=5e4)))) == ("rounding", "y")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1, 2.5], [1, 2.0], 0.25),
        ([np.nan, np.inf, 0], [np.nan, np.inf, 0], 0),
        ([np.nan, 1], [1.0, 1], np.inf),
        ([1.0, 1], [np.nan, 1], np.inf),
        ([np.inf, 1], [-np.inf, 1], np.inf),
        ([[1.0]], [1.0], np.inf),
        ([2**62], [2**62 + 1], np.inf),
        (3.0, 2.0, 0.5),
        ([], [], 0),
    ],
)
def test_the_measure_of_error(actual, expected, error):
    assert error_of(np.array(actual), np.array(expected)) == error
