"""Checking a lowering without building a kernel: if all its operands are constants, it folds to its result."""

from tests.helpers.oracle import FP32_ERROR, Case, assert_close
from trivet.compiler.frontend import read_model
from trivet.compiler.graph import build


def check_folded(nodes, inputs, weights=None, opset=20):
    case = Case(nodes, {}, inputs | (weights or {}), opset)
    for output in read_model(case.model).to_graph({}).outputs:
        assert_close(build.value_of(output.tensor), case.expected[output.name], FP32_ERROR)
