"""The compiler itself: its agreement with ONNX Runtime, its scaling, and its cost model."""
