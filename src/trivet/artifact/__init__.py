"""The `.trivet` file: plans, binaries and weights."""

from trivet.artifact.artifact import Artifact
from trivet.artifact.manifest import tensor_bytes
from trivet.artifact.plan import ALIGNMENT, Argument, Indices, Launch, Plan, TensorSpec, Value

__all__ = ["ALIGNMENT", "Argument", "Artifact", "Indices", "Launch", "Plan", "TensorSpec", "Value", "tensor_bytes"]
