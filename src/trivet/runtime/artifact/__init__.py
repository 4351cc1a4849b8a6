"""The `.trivet` file: plans, binaries and weights."""

from trivet.runtime.artifact.artifact import Artifact
from trivet.runtime.artifact.manifest import tensor_bytes
from trivet.runtime.artifact.plan import ALIGNMENT, Argument, Assertion, Launch, Plan, TensorSpec

__all__ = ["ALIGNMENT", "Argument", "Artifact", "Assertion", "Launch", "Plan", "TensorSpec", "tensor_bytes"]
