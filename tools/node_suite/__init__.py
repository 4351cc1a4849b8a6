"""ONNX's own cases for single ops, run through `trivet.backend`: `python -m tools.node_suite --help`."""
