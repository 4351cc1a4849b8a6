"""From ONNX to the graph."""

from trivet.frontend.model import Model, read_model

__all__ = ["Model", "read_model"]
