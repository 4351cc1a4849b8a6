"""The `.trivet` file: plans, binaries and weights."""

from trivet.runtime.artifact.artifact import Artifact
from trivet.runtime.artifact.manifest import tensor_bytes
from trivet.runtime.artifact.plan import ALIGNMENT, Argument, Assertion, Indices, Launch, Plan, TensorSpec, Value

__all__ = [
    "ALIGNMENT",
    "Argument",
    "Artifact",
    "Assertion",
    "Indices",
    "Launch",
    "Plan",
    "TensorSpec",
    "Value",
    "tensor_bytes",
]
