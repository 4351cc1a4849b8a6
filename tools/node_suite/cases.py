"""The cases, and the verdict on one."""

from __future__ import annotations

import pickle
import traceback
import warnings
from dataclasses import dataclass
from typing import Literal

import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import trivet.backend
from trivet.compiler.cache import Cache
from trivet.errors import DeviceError, ToolchainError, TrivetError
from trivet.runtime import Device

Verdict = Literal["pass", "refused", "wrong", "crashed"]


@dataclass(frozen=True)
class Result:
    name: str
    verdict: Verdict
    detail: str = ""


def load_cases() -> list[TestCase]:
    """ONNX takes a quarter of a minute to make them, so they are kept in the cache."""
    cache = Cache()
    if kept := cache.get("node-cases", onnx.__version__):
        return pickle.loads(kept)
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    cache.put("node-cases", onnx.__version__, pickle.dumps(cases))
    return cases


def arrays(values: list) -> list:
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def judge(case: TestCase, device: Device) -> Result:
    """ONNX's runner compares the results. That a device or a toolchain fails is no refusal, but a crash."""
    for inputs, expected in case.data_sets:
        try:
            outputs = trivet.backend.run_model(case.model, arrays(inputs), device)
        except Exception as error:
            if isinstance(error, TrivetError) and not isinstance(error, DeviceError | ToolchainError):
                return Result(case.name, "refused", str(error))
            return Result(case.name, "crashed", traceback.format_exc(limit=-4))
        try:
            Runner.assert_similar_outputs(arrays(expected), outputs, case.rtol, case.atol)
        except AssertionError as error:
            return Result(case.name, "wrong", str(error).strip())
    return Result(case.name, "pass")
