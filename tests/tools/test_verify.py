"""`trivet verify`, on models with planted overflows and on a compiler with planted faults."""

import json
import shlex
import sys
from dataclasses import replace

import ml_dtypes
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
from trivet.compiler.pipeline import optimise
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


def test_a_node_whose_first_output_is_left_out_is_checked_alone(finding, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "tanh", FUNCTIONS["sigmoid"])
    case = Case("t, y = RNN<hidden_size=4>(x, w, r)", dict(x=(2, 1, 4)), dict(w=(1, 4, 4), r=(1, 4, 4)))
    case.model.graph.node[0].output[0] = ""
    assert kind_and_node(finding(case)) == ("fault", "y")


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


def codes(*shape, dtype=np.int8):
    return np.random.default_rng(1).integers(-128, 128, shape).astype(dtype)


def in_qdq(zero):
    nodes = "q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z); v = DequantizeLinear(w, ws); t = MatMul(d, v)"
    nodes += "; h = Tanh(t); r = QuantizeLinear(h, hs, z); e = DequantizeLinear(r, hs, z); y = MatMul(e, v)"
    weights = dict(s=0.03, z=zero, w=codes(32, 32), ws=0.002, hs=0.008)
    return Case(nodes, dict(x=(256, 32)), weights, opset=21)


def in_qoperators():
    nodes = "q = QuantizeLinear(x, s, z); h = QLinearMatMul(q, s, z, w, ws, wz, s, z)"
    nodes += "; r = QLinearMatMul(h, s, z, w, ws, wz, s, z); y = DequantizeLinear(r, s, z)"
    weights = dict(s=0.03, z=np.uint8(128), w=codes(32, 32), ws=0.0021, wz=np.int8(0))
    return Case(nodes, dict(x=(256, 32)), weights)


def dynamically(fused):
    nodes = "q, s, z = DynamicQuantizeLinear(h); p = MatMulInteger(q, w, z); f = Cast<to=1>(p); y = Mul(f, s)"
    nodes = "y = com.microsoft.DynamicQuantizeMatMul(h, w, ws)" if fused else nodes
    return Case(f"h = Tanh(x); {nodes}", dict(x=(256, 32)), dict(w=codes(32, 32), ws=0.002))


QUANTISED = {
    "qdq": (lambda: in_qdq(np.uint8(128)), "Tanh", "r"),
    "qdq in fp8": (lambda: in_qdq(ml_dtypes.float8_e4m3fn(0)), "Tanh", "r"),
    "qoperator": (in_qoperators, "QLinearMatMul", "h"),
    "dynamic": (lambda: dynamically(fused=False), "Tanh", "q"),
    "dynamic and fused": (lambda: dynamically(fused=True), "Tanh", "y/quantiser"),
}
"""Each has a model, the op of its node `h`, and the first quantiser that an error there reaches."""


def skew(monkeypatch, op, error):
    """Put a relative error in the first float that an op takes."""
    lowering = LOWERINGS[op]

    def skewed(node):
        first = next(x for x in node.inputs if x.dtype.is_float)
        position, inputs = node.inputs.index(first), list(node.inputs)
        inputs[position] = build.mul(first, 1 + error)
        return lowering(replace(node, inputs=tuple(inputs)))

    monkeypatch.setitem(LOWERINGS, op, skewed)


@pytest.mark.parametrize("name", QUANTISED)
def test_flipped_roundings_are_no_fault(verify, monkeypatch, name):
    case, op, quantiser = QUANTISED[name]
    skew(monkeypatch, op, 8e-5)
    outcome = verify(case(), "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["reference"]) == (0, "onnxruntime")
    assert kind_and_node(report["finding"]) == ("flip", quantiser)
    assert report["outputs"][0]["error"] > 10 * report["tolerance"]


@pytest.mark.parametrize("name", QUANTISED)
def test_a_fault_that_moves_codes_by_one_step_is_no_flip(finding, monkeypatch, name):
    case, op, _ = QUANTISED[name]
    skew(monkeypatch, op, 2e-3)
    assert kind_and_node(finding(case())) == ("fault", "h")


def test_in_halves_a_fault_is_no_flip_either(finding, monkeypatch):
    skew(monkeypatch, "Tanh", 0.2)
    assert kind_and_node(finding(in_qdq(np.uint8(128)), "--precision", "fp16")) == ("fault", "h")


def test_an_overflow_is_no_flip(finding):
    nodes = f"{OVERFLOW.replace('y =', 'n =')}; q, s, z = DynamicQuantizeLinear(n); y = DequantizeLinear(q, s, z)"
    found = finding(Case(nodes, X, dict(**W, factor=3e4, g=(16,))), "--precision", "fp16")
    assert (*kind_and_node(found), found["keep_fp32"]) == ("overflow", "big", ["big", "u"])


def test_a_fault_is_found_behind_flips(finding, monkeypatch):
    skew(monkeypatch, "Tanh", 8e-5)
    skew(monkeypatch, "Mul", 1e-3)
    assert kind_and_node(finding(dynamically(fused=False))) == ("fault", "y")


def test_a_fault_that_showing_the_codes_hides(finding, monkeypatch):
    def faulty_unless_shown(graph, *options):
        doubled = tuple(replace(x, tensor=build.add(x.tensor, x.tensor)) for x in graph.outputs)
        return optimise(replace(graph, outputs=doubled) if len(doubled) < 3 else graph, *options)

    monkeypatch.setattr("trivet.compiler.pipeline.optimise", faulty_unless_shown)
    assert kind_and_node(finding(in_qdq(np.uint8(128)))) == ("fault", "r")


def test_flips_in_a_branch_are_judged_by_their_size(finding, monkeypatch):
    arm = "{ q, s, z = DynamicQuantizeLinear(h) d = DequantizeLinear(q, s, z) a = Neg(d) }"
    arms = f"then_branch = yes () => (float[256,32] a) {arm}, else_branch = no () => (float[256,32] b) {{ b = Abs(h) }}"
    case = Case(f"h = Tanh(x); y = If<{arms}>(flag)", dict(x=(256, 32)), dict(flag=np.array(True)))
    skew(monkeypatch, "Tanh", 5e-5)
    assert kind_and_node(finding(case)) == ("rounding", None)
    skew(monkeypatch, "Neg", 1e-2)
    case.model.producer_name = "so that it is compiled again"
    assert kind_and_node(finding(case)) == ("fault", "y")


def test_the_reference_rounds_no_activation_of_packed_weights(verify):
    node = "y = com.microsoft.MatMulNBits<K=64, N=16, bits=4, block_size=32, accuracy_level=4>(x, w, scales)"
    outcome = verify(Case(node, dict(x=(8, 64)), dict(w=codes(16, 2, 16, dtype=np.uint8), scales=(32,))), "--json")
    assert (outcome.status, json.loads(outcome.out)["finding"]) == (0, None)


@pytest.mark.parametrize("saving", [{}, dict(save_as_external_data=True, location="m.data")], ids=["inside", "beside"])
def test_the_reference_gets_the_weights_that_quantize_rounds(verify, saving):
    outcome = verify(
        Case("y = MatMul(x, w)", dict(x=(3, 128)), dict(w=(128, 128))), "--quantize=int4", "--json", **saving
    )
    (output,) = json.loads(outcome.out)["outputs"]
    assert (outcome.status, 0.02 < output["quantize_error"] < 0.3) == (0, True)


def test_a_fault_is_found_behind_rounded_weights(finding, monkeypatch):
    case = Case("v = Transpose(w); t = MatMul(x, v); y = Tanh(t)", dict(x=(3, 128)), dict(w=(128, 128)))
    skew(monkeypatch, "Tanh", 0.1)
    assert kind_and_node(finding(case, "--quantize=int4", "--precision=fp16")) == ("fault", "y")


@pytest.mark.parametrize("nodes", ["y = MatMulInteger(x, w, z)", "t = Transpose(x); y = MatMulInteger(t, w)"])
def test_the_reference_saturates_no_pair_of_products(verify, nodes):
    """ONNX Runtime does on x86 without VNNI, where the weights are signed."""
    x, weights = np.full((64, 64), 255, np.uint8), dict(w=codes(64, 16), z=np.uint8(1))
    assert verify(Case(nodes, dict(x=x), weights)).status == 0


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
