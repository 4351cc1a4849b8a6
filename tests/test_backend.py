"""ONNX's backend API, and the runner that judges its node suite."""

import os
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.case.test_case import TestCase as OnnxCase

import trivet.backend
from tests.helpers.oracle import FP32_ERROR, Case, assert_close
from tests.helpers.text_models import text_model
from tools.node_suite.workers import judge_all
from trivet.errors import InputError


def test_a_model_takes_a_list_a_dict_or_one_array():
    case = Case("y1 = Relu(x); y = Neg(x)", dict(x=(2, 3)))
    prepared = trivet.backend.prepare(case.model, "CPU")
    for inputs in [case.feeds["x"]], case.feeds, case.feeds["x"]:
        outputs = prepared.run(inputs)
        assert_close(outputs[0], case.expected["y1"], FP32_ERROR)
        assert_close(outputs["y"], case.expected["y"], FP32_ERROR)
    with pytest.raises(InputError, match="Expected 1 inputs"):
        prepared.run([])


def test_one_node():
    x = np.arange(6, dtype=np.int32)
    (y,) = trivet.backend.run_node(helper.make_node("Reshape", ["x", "s"], ["y"]), [x, np.array([2, 3])])
    np.testing.assert_array_equal(y, x.reshape(2, 3), strict=True)


def test_what_is_supported():
    assert trivet.backend.supports_device("CPU")
    assert not trivet.backend.supports_device("CUDA:99")
    assert trivet.backend.is_compatible(text_model("(float[2] x) => (float[2] y)", "y = Relu(x)"))
    assert not trivet.backend.is_compatible(text_model("(float[2] x) => (int64[1,?] y)", "y = acme.Frob(x)"))


class Fatal:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def test_the_runner_gives_each_verdict_and_outlives_a_crash(tmp_path):
    case = Case("y = Neg(x)", dict(x=(3,)))
    inputs, outputs = [case.feeds["x"]], [case.expected["y"]]
    good = OnnxCase("test_neg", "", None, None, case.model, [(inputs, outputs)], "node", 1e-3, 1e-7)
    wrong, fatal = replace(good, data_sets=[(inputs, inputs)]), replace(good, data_sets=Fatal())
    refused = replace(good, model=text_model("(float[3] x) => (int64[1,?] y)", "y = acme.Frob(x)"))
    results = judge_all([fatal, good, wrong, refused], "cpu", 1, 600, tmp_path)
    assert [result.verdict for result in results] == ["crashed", "pass", "wrong", "refused"]
