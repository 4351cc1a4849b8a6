"""A small set of tensor ops, the passes over them, fusion, and where tensors are stored."""

from trivet.compiler.graph.tensor import Graph, Origin, Output, Tensor

__all__ = ["Graph", "Origin", "Output", "Tensor"]
