"""The place from which programs take ONNX Runtime's exceptions."""

from trivet.ort.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
