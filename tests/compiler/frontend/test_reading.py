"""Reading models: symbolic dimensions, deciding inputs, functions, loops, and clear refusals."""

import numpy as np
import pytest
from onnx import parser

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import Case, reference
from tests.helpers.text_models import text_model
from tools.node_suite import report
from trivet.compiler.cache import Cache
from trivet.compiler.frontend import read_model
from trivet.compiler.frontend.ops import LOWERINGS
from trivet.errors import ModelError, UnsupportedError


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
            "s = ReduceMax<axes=[0], keepdims=0>(z) y = Unsqueeze(x, s)",
            UnsupportedError,
            "input 's' depending on the data",
        ),
        ("(string[2] x)", "y = Cast<to=1>(x)", UnsupportedError, "converting strings to numbers"),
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


def test_local_functions_nest_take_attributes_and_pass_on_deciding_inputs():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[6] x, int64[2] s) => (float[?, ?] y) {
            a = local.Leak(x) t = local.Fold(a, s) y = local.Fold<rate=0.25>(t, s) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Fold <rate> (a, shape) => (b) { t = local.Leak<slope: float = @rate>(a) b = Reshape(t, shape) }
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    x = np.arange(-3, 3, dtype=np.float32)
    y = trivet.load(model, "cpu").run({"x": x, "s": np.array([3, 2])})["y"]
    np.testing.assert_array_equal(y, np.where(x < 0, x / 16, x).reshape(3, 2))


def test_functions_with_branches_missing_inputs_and_results_that_are_arguments():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[3] x, bool c) => (float[3] y, float[3] z) { y, z = local.Pick(x, c) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Pick (z, x, low) => (y, z) { y = If<then_branch = t () => (float[3] c) { c = local.Flip(z) },
                                            else_branch = e () => (float[3] c) { c = Clip(z, low) }>(x) }
        <domain: "local", opset_import: ["" : 17]>
        Flip (y) => (x) { x = Neg(y) }""")
    x, session = np.arange(3, dtype=np.float32), trivet.load(model, "cpu")
    for c in True, False:
        np.testing.assert_array_equal(list(session.run({"x": x, "c": np.array(c)}).values()), [-x if c else x, x])


@pytest.mark.parametrize(
    ("last", "opset", "cause"),
    [("local.F0(a)", 18, "recursive"), ("Neg(a)", 18, "over 1,000,000 nodes"), ("Softmax(a)", 12, "differ on Softmax")],
)
def test_functions_that_cannot_be_inlined(last, opset, cause):
    header = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]>'
    doubling = (f"{header} F{i} (a) => (b) {{ t = local.F{i + 1}(a) b = local.F{i + 1}(t) }}" for i in range(40))
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[6] x) => (float[6] y) {{ y = local.F0(x) }}
        {" ".join(doubling)} {header} F40 (a) => (b) {{ b = {last} }}""")
    with pytest.raises(ModelError, match=cause):
        read_model(model)


@pytest.mark.parametrize("size", [dict(dim_value=-1), dict(), dict(dim_param="-1"), dict(dim_param="None")])
def test_unnamed_sizes_need_not_be_equal_and_may_be_zero(size):
    model = text_model("(float[1,1] x) => (float[?,?] y, float[1,?] z)", "y = Neg(x) z = ReduceSum<axes=[0]>(x)", 12)
    for dimension in model.graph.input[0].type.tensor_type.shape.dim:
        dimension.CopyFrom(type(dimension)(**size))
    session = trivet.load(model, "cpu")
    for shape in (2, 3), (0, 3), (2, 0):
        y, z = session.run({"x": (x := np.ones(shape, np.float32))}).values()
        np.testing.assert_array_equal(y, -x, strict=True)
        np.testing.assert_array_equal(z, x.sum(0, keepdims=True), strict=True)


def test_empty_inputs_and_outputs(backend):
    inputs = dict(past=(2, 0, 4), x=(2, 3, 4))
    Case("y = Concat<axis=1>(past, x); y1 = Relu(past); y2 = MatMul(past, w)", inputs, dict(w=(4, 5))).check(backend)
    Case("y = Relu(past)", inputs).check(backend)


BRANCH = """y = If<then_branch = t () => (float[?] p) { p = Slice(x, n, e) },
                   else_branch = f () => (float[?] q) { q = Mul(x, k) }>(c)"""
COUNTDOWN = """last, y = Loop<body = b (int64 i, bool go, float[2] v) => (bool more, float[2] w, float[2] s) {
                   more = Less(i, n) w = Add(v, v) s = Mul(v, k) }>("", c, x)"""


@pytest.mark.parametrize(
    ("inputs", "body", "deciding"),
    [
        ("float[6] x, int64[2] s", "t = Abs(s) y = Reshape(x, t)", ("s",)),
        ("float[6] x, float[6] z", "s = Shape(z) y = Reshape(x, s)", ()),
        ("float[6] x, float[1] f, int64[1] like", "s = CastLike(f, like) y = Reshape(x, s)", ("f",)),
        ("float[6] x, int64[1] i", "y = Gather(x, i)", ()),
        ("float[N] x, float speed", "t = ReduceSum(x) u = Div(t, speed) s = Cast<to=7>(u) y = Expand(t, s)", ()),
        ("float[6] x, bool c, int64[1] n, int64[1] e, float k", BRANCH, ("c", "n", "e")),
        ("float[2] x, bool c, int64 n, float k", COUNTDOWN, ("c", "n")),
        ("float[] x, bool[] c, int64[] n, float[] k", COUNTDOWN, ("c", "n")),
        ("float[2] x, bool c, int64 n, float k, int64 i, int64 more", COUNTDOWN, ("c", "n")),
    ],
)
def test_only_inputs_whose_values_reach_a_shape_or_a_branch_are_deciding(inputs, body, deciding):
    model = text_model(f"({inputs}) => (float[?] y)", body)
    assert read_model(model).deciding == deciding
    assert read_model(model, Cache()).deciding == read_model(model, Cache()).deciding == deciding


def test_a_session_follows_the_values_of_deciding_inputs():
    model = text_model("(float[6] x, bool c, int64[1] n, int64[1] e, float k) => (float[?] y)", BRANCH)
    session = trivet.load(model, "cpu")
    for c, n, k in (True, 1, 2), (False, 1, 2), (True, 3, 2), (False, 1, 5), (True, 5, 5), (True, 1, 2):
        feeds = dict(x=np.arange(6, dtype="f"), c=np.array(c), n=np.array([n]), e=np.array([5]), k=np.array(k, "f"))
        np.testing.assert_array_equal(session.run(feeds)["y"], reference(model, feeds)[0], strict=True)


def test_a_name_in_a_branch_or_a_body_is_its_own():
    """As in a merged decoder, the branches name their results as the graph does, and as each other do."""

    def model(a, b, c, d):
        loop = f"""Loop<body = b (int64 i, bool go, float[3] {c}) => (bool on, float[3] {d}) {{
            on = Identity(go) {d} = Mul({c}, {a}) }}>(two, "", {a})"""
        return text_model(
            "(float[3] x, bool c) => (float[3] y, float[3] z)",
            f"""two = Constant<value_int=2>()
            y = If<then_branch = t () => (float[3] {b}) {{ {a} = Neg(x) {b} = {loop} }},
                   else_branch = e () => (float[3] {b}) {{ {a} = Abs(x) {b} = Add({a}, x) }}>(c)
            z = Sub(y, x)""",
        )

    for names in ("z", "y", "v", "w"), ("a", "y", "x", "y"):
        session = trivet.load(model(*names), "cpu")
        for c in True, False:
            feeds = dict(x=np.float32([-1, 2, 3]), c=np.array(c))
            np.testing.assert_array_equal(list(session.run(feeds).values()), reference(model(*"abvw"), feeds))


def test_layer_normalization_before_onnx_adopted_it():
    nodes = "y = LayerNormalization<epsilon=0.1, axis=1>(x, w, b)"
    Case(nodes, dict(x=(2, 3, 4)), dict(w=(3, 4), b=(3, 4)), opset=12).check(BACKENDS["cpu"])


def test_short_loops(backend):
    scan = """y1, y2 = Scan<num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1], scan_output_axes=[1],
        scan_output_directions=[1], body = b (float[2] v, float[2] u) => (float[2] w, float[2] s) {
            w = Add(v, u) s = Mul(w, v) }>(x, z)"""
    Case(f"{COUNTDOWN} {scan}", dict(x=(2,), z=(2, 5), k=3.0), dict(c=True, n=3)).check(backend)


def test_an_op_without_a_lowering_is_compiled_from_its_definition(monkeypatch):
    monkeypatch.delitem(LOWERINGS, "LeakyRelu")
    monkeypatch.delitem(LOWERINGS, "LayerNormalization")  # Its body depends on the node.
    nodes = 'a = LeakyRelu(x); b = LeakyRelu<alpha=0.3>(a); y, "", y1 = LayerNormalization<epsilon=0.5>(b, w)'
    case = Case(nodes, dict(x=(3, 5)), dict(w=(5,)))
    case.check(BACKENDS["cpu"])
    assert {kind for _, *kinds in case.kernels() for kind in kinds} == {"LeakyRelu", "LayerNormalization"}


def test_an_old_opset_serves_only_for_ops_that_have_not_changed_since():
    assert read_model(text_model("(float[2] x) => (float[2] y)", "y = Relu(x)", 6)).inputs
    for opset in 6, 1000:
        with pytest.raises(UnsupportedError, match=f"uses opset {opset}"):
            read_model(text_model("(float[2] x) => (float[2] y)", "y = Add(x, x)", opset))


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942", "vulkan"])
def test_no_name_from_a_model_reaches_generated_source(target):
    model = Case("y = Relu(x)", dict(x=(4,))).model
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = 'zebra"; */ \n#猫'
    (source,) = trivet.compile(model, [target]).sources.values()
    assert "zebra" not in source


def test_the_manual_lists_exactly_the_supported_ops():
    """`python -m tools.node_suite --match test_abs --write-table` mends it."""
    rows = [row.strip("| ").split(" | ") for row in report.rows_of(report.OPS_HEADER)]
    prefixes = {family: f"{family.strip('`')}." * family.startswith("`") for family, _ in rows}
    assert {prefixes[family] + op for family, ops in rows if family[0] != "*" for op in ops.split(", ")} == set(
        LOWERINGS
    )
