"""Real applications of ONNX Runtime, with and without `trivet exec`."""
