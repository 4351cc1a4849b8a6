"""A model's signature. It is kept in the cache, so that a warm load need not parse the model."""

from dataclasses import dataclass

from trivet.runtime.artifact.plan import TensorSpec
from trivet.runtime.artifact.ports import Ports


@dataclass(frozen=True, eq=False)
class Outline:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    deciding: tuple[str, ...]  # The inputs whose values, and not only their shapes, a plan is compiled for.
    locations: tuple[str, ...]  # The files that hold its external data.
    ports: Ports | None  # What its inputs and outputs stand for, unless all are tensors of numbers.
    selection: tuple[str, ...]  # The outputs that were asked for. Empty for all.
    refused: bool  # Whatever its inputs are, it needs an op or a type that is not supported.
