"""A model's signature. It is kept in the cache, so that a warm load need not parse the model."""

from dataclasses import dataclass

from trivet.runtime.artifact.plan import TensorSpec


@dataclass(frozen=True, eq=False)
class Outline:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    deciding: tuple[str, ...]  # The inputs whose values, and not only their shapes, a plan is compiled for.
    locations: tuple[str, ...]  # The files that hold its external data.
