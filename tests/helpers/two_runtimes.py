"""Making the same calls on Trivet's `onnxruntime` and on the real one."""

import onnx.parser
import onnxruntime
import pytest

import trivet.ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

on_both = pytest.mark.parametrize("ort", [trivet.ort, onnxruntime], ids=["trivet", "onnxruntime"])
"""The test's assertions hold of the real package too, so they state its behaviour."""


def model(text, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["": 17, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(f"{header} g{text}").SerializeToString()


TWO_WAYS = model("(float[n, 3] x) => (float[n, 3] y, float[n, 3] z) {y = Relu(x) z = Neg(x)}")
