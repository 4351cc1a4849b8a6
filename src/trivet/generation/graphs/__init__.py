"""The graphs of the steps. Only compiling needs them."""

from trivet.generation.graphs.model import StepModel

__all__ = ["StepModel"]
