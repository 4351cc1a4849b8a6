"""From ONNX to the graph."""

from trivet.compiler.frontend.model import Model, read_model

__all__ = ["Model", "read_model"]
