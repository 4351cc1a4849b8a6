"""`keep_fp32`: the named nodes stay in fp32, whatever the passes make of them."""

import pytest

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import FP16_ERROR, FP32_ERROR, Case, assert_close
from trivet.compiler.frontend import read_model
from trivet.compiler.ir import F16, F32
from trivet.compiler.pipeline import tasks_of
from trivet.errors import UsageError
from trivet.targets import named

PROJECTIONS = """q = MatMul(x, a); k = MatMul(x, b); v = MatMul(x, c); t = Transpose(k)
    s = MatMul(q, t); scaled = Mul(s, tenth); p = Softmax(scaled); y = MatMul(p, v)"""
NORM = """u = Exp(x); mean = ReduceMean(u, last); d = Sub(u, mean); square = Mul(d, d); var = ReduceMean(square, last)
    spread = Sqrt(var); n = Div(d, spread); y = Softmax(n)"""


def stored(case, keep_fp32):
    """For each kernel, its template and the types of its arguments."""
    graph = read_model(case.model).to_graph({name: array.shape for name, array in case.feeds.items()})
    tasks = tasks_of(graph, named("sm_90"), "fp16", keep_fp32)
    return [(task.problem.template, *(block.dtype for block in task.blocks)) for task in tasks]


def projections():
    return Case(PROJECTIONS, dict(x=(24, 16)), dict(a=(16, 16), b=(16, 16), c=(16, 16), tenth=0.1))


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_kept_result_does_not_overflow(name):
    backend = BACKENDS[name]
    nodes = "t = MatMul(x, w); [grow] big = Mul(t, factor); y = LayerNormalization(big, g)"
    case = Case(nodes, dict(x=(8, 16)), dict(w=(16, 16), factor=6e4, g=(16,)))
    with pytest.raises(trivet.TrivetError, match="--keep-fp32 grow"):
        backend.run(case.model, case.feeds, "fp16")
    outputs, plan = backend.run(case.model, case.feeds, "fp16", keep_fp32=["grow"])
    assert_close(outputs["y"], case.expected["y"], FP16_ERROR)
    assert plan.keep_fp32 == ("grow",)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("nodes", "x", "w"),
    [
        ("y = MatMul(x, w)", (9, 300), (300, 260)),
        ("y = Conv<strides=[2,2],pads=[1,1,1,1]>(x, w)", (1, 3, 16, 16), (16, 3, 3, 3)),
    ],
)
def test_a_kept_product_takes_its_operands_in_fp32(nodes, x, w, precision):
    case = Case(nodes, dict(x=x), dict(w=w))
    outputs, _ = BACKENDS["sm_90"].run(case.model, case.feeds, precision, keep_fp32=["y"])
    assert_close(outputs["y"], case.expected["y"], FP32_ERROR)


def test_other_nodes_stay_in_halves():
    nodes = "a = MatMul(x, w); b = MatMul(a, w); c = MatMul(b, w); y = MatMul(c, w)"
    case = Case(nodes, dict(x=(8, 16)), dict(w=(16, 16)))
    products = [types for template, *types in stored(case, ["b"]) if template == "contract"]
    assert products == [[F16, F16, F32], [F32, F32, F16], [F16, F16, F16], [F16, F16, F32]]


@pytest.mark.parametrize("node", ["mean", "d", "square", "spread", "n"])
def test_a_name_survives_recognition(node):
    case = Case(NORM, dict(x=(8, 16)), dict(last=[-1]))
    assert any(F16 in kernel for kernel in stored(case, []))
    assert all(F16 not in kernel for kernel in stored(case, [node]))


@pytest.mark.parametrize("node", ["s", "scaled", "p", "y"])
def test_any_part_of_attention_keeps_it(node):
    assert stored(projections(), [node])[-1] == ("attention", F32, F32)


@pytest.mark.parametrize("node", ["q", "k", "v"])
def test_a_name_survives_the_merging_of_siblings(node):
    assert stored(projections(), [node])[0][:3] == ("contract", F32, F32)


def test_a_name_survives_the_merging_of_equal_nodes():
    case = Case("a = MatMul(x, w); b = MatMul(x, w); y = Mul(a, b)", dict(x=(8, 12), w=(12, 12)))
    assert stored(case, ["a"]) == stored(case, ["b"]) == [("contract", F32, F32, F32)]


@pytest.mark.parametrize(
    ("name", "hint"),
    [("/layer/Rleu", "Did you mean '/layer/Relu'"), ("t", "Did you mean '/layer/Relu'"), ("zzz", "first output")],
)
def test_an_unknown_name_is_refused_with_near_ones(name, hint):
    case = Case("t = Relu(x); y = Neg(t)", dict(x=(4,)))
    case.model.graph.node[0].name = "/layer/Relu"
    with pytest.raises(UsageError, match=f"no node {name!r}.*{hint}"):
        trivet.load(case.model, "cpu", precision="fp16", keep_fp32=[name])
