"""ONNX Runtime's own ops, which its optimiser, its quantiser and its builder of language models write."""
