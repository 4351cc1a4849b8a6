"""Reading models: external data, symbolic dimensions, and a clear refusal of what can't be compiled."""

import numpy as np
import onnx
import pytest
from onnx import parser

import trivet
from oracle import FP32_ERROR, Case, assert_close
from tools.node_suite import report
from trivet.errors import ModelError, UnsupportedError
from trivet.frontend import read_model
from trivet.frontend.ops import LOWERINGS


def text_model(signature, body, opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "acme" : 1]>'
    return parser.parse_model(f"{header} g {signature} {{ {body} }}")


@pytest.fixture
def external(tmp_path):
    case, path = Case("y = MatMul(x, w)", dict(x=(2, 40)), dict(w=(40, 30))), tmp_path / "model.onnx"
    onnx.save(case.model, path, save_as_external_data=True, location="weights.data")
    return case, path, tmp_path / "weights.data"


def test_external_data_is_read_and_is_part_of_the_cache_key(external):
    case, path, data = external
    assert_close(trivet.load(path, "cpu").run(case.feeds)["y"], case.expected["y"], FP32_ERROR)
    (-np.fromfile(data, np.float32)).tofile(data)
    assert_close(trivet.load(path, "cpu").run(case.feeds)["y"], -case.expected["y"], FP32_ERROR)


def test_external_data_that_is_cut_short_or_missing(external):
    _, path, data = external
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(ModelError, match=r"'w' is cut short"):
        trivet.load(path, "cpu")
    with pytest.raises(ModelError, match="Give its path"):
        read_model(path.read_bytes())
    data.unlink()
    with pytest.raises(ModelError, match=r"weights\.data.*beside the model"):
        read_model(path)


@pytest.mark.parametrize("location", ["../weights.data", "/weights.data", "a/../../weights.data", ""])
def test_external_data_must_lie_in_the_models_folder(external, location):
    _, path, _ = external
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_model(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\x08\x08\x3a\xff\x7f", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 checkpoint", "PyTorch checkpoint"),
    ],
)
def test_files_that_are_not_models(data, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(data)


def test_all_unsupported_ops_are_listed_at_once_before_any_compiling():
    body = """
        a = NonZero(x) b = NonZero(x) c = acme.Frobnicate(x)
        y = If<then_branch = t () => (float[2] p) { p = Unique(x) },
               else_branch = e () => (float[2] q) { q = Neg(x) }>(f)"""
    listed = r"acme.Frobnicate \(1 node\): not implemented; NonZero \(2 nodes\), Unique \(1 node\): .*depends on the data"
    with pytest.raises(UnsupportedError, match=listed):
        read_model(text_model("(float[2] x, bool f) => (float[2] y)", body))


@pytest.mark.parametrize(
    ("signature", "body", "error", "cause"),
    [
        (
            "(float[2,3] x, float[4] z)",
            "y = Add(x, z)",
            ModelError,
            r"Add node 'y'.*\[2, 3\] and \[4\] do not broadcast",
        ),
        ("(float[2,3] x)", "y = MatMul(x, x)", ModelError, "rows of length 3 by columns of length 2"),
        ("(float[2] x, int32[2] z)", "y = Mul(x, z)", ModelError, "float32, int32"),
        ("(float[2] x)", "y = Softmax<axis=3>(x)", ModelError, "axis 3 does not exist"),
        ("(float[2] x)", "y = Add(x)", ModelError, "Add node 'y'.*2 inputs"),
        ("(int32[2] x)", "s = Sqrt(x) y = Cast<to=1>(s)", ModelError, "Sqrt node 's'.*takes no int32"),
        ("(float[2] x)", "a = Add(x, y) y = Relu(a)", ModelError, "cycle"),
        ("(float[2] x)", "y = Add(x, nowhere)", ModelError, "'nowhere', which nothing computes"),
        ("(int32[2] x)", "y = Neg(x)", ModelError, "declared as float32.*computes it as int32"),
        (
            "(float[6] x, int64[2,2] z)",
            "s = ReduceMax<axes=[0], keepdims=0>(z) y = Reshape(x, s)",
            UnsupportedError,
            "input 's' depending on the data",
        ),
        ("(float[] x)", "y = Relu(x)", UnsupportedError, "declares no rank"),
        ("(string[2] x)", "y = Cast<to=1>(x)", UnsupportedError, "has the type string"),
    ],
)
def test_a_faulty_graph_is_refused_with_its_cause(signature, body, error, cause):
    with pytest.raises(error, match=cause):
        trivet.load(text_model(f"{signature} => (float[2] y)", body), "cpu")


def test_nodes_out_of_order_symbolic_dimensions_and_local_functions():
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[n, ?] x) => (float[n, ?] y) { y = local.Twice(t) t = Relu(x) }
        <domain: "local", opset_import: ["" : 17]>
        Twice (a) => (b) { b = Add(a, a) }""")
    session = trivet.load(model, "cpu")
    assert session.inputs[0].shape == ("n", "?")
    for shape in (3, 2), (1, 9):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_array_equal(session.run({"x": x})["y"], 2 * np.maximum(x, 0))


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942", "vulkan"])
def test_no_name_from_a_model_reaches_generated_source(target):
    model = Case("y = Relu(x)", dict(x=(4,))).model
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = 'zebra"; */ \n#猫'
    (source,) = trivet.compile(model, [target]).sources.values()
    assert "zebra" not in source


def test_the_manual_lists_exactly_the_supported_ops():
    """`python -m tools.node_suite --match test_abs --write-table` mends it."""
    rows = [row.strip("| ").split(" | ") for row in report.rows_of(report.OPS_HEADER)]
    assert {op for family, ops in rows if not family.startswith("*") for op in ops.split(", ")} == set(LOWERINGS)
