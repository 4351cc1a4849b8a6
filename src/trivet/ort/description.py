"""What ONNX Runtime tells of a model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Self

from trivet.runtime.artifact import TensorSpec
from trivet.runtime.artifact.symbols import ANY_RANK


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since programs fill in its symbols."""
        return list(self._shape)

    @classmethod
    def _of(cls, spec: TensorSpec) -> Self:
        shape = tuple(None if size == "?" else size for size in spec.shape if spec.shape != ANY_RANK)
        return cls(spec.name, spec.type, shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Description:
    inputs: tuple[NodeArg, ...]
    outputs: tuple[NodeArg, ...]
    overridable: tuple[NodeArg, ...] = ()  # The initializers that are inputs too.
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
