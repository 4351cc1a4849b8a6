"""A model as data. Its outline is kept in the cache, so that a warm load need not parse the model."""

from dataclasses import dataclass, field
from typing import Any

from trivet.compiler.frontend.large_files import Files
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


@dataclass(frozen=True, eq=False)
class Contents(Outline):
    name: str
    data: bytes = field(repr=False)
    files: Files = field(repr=False)
    digest: str  # The SHA-256 of the graph and all its weights, and of any selection or rounding.
    facts: dict[str, Any] = field(default_factory=dict, repr=False)  # What compiling has learnt: see `ops.Weight`.
    quantize: str | None = None  # The type of the codes that its large weights are rounded to.
