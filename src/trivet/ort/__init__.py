"""ONNX Runtime's inference API."""
