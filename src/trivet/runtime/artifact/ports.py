"""Inputs and outputs that are not tensors of numbers, and the tensors that stand for them in a plan."""

from dataclasses import dataclass
from typing import Literal

from trivet.runtime.artifact.plan import TensorSpec
from trivet.runtime.artifact.symbols import ANY_RANK

STRING = "string"


@dataclass(frozen=True)
class Port(TensorSpec):
    """An input or output as the caller sees it. `dtype` and `shape` are those of the tensors that it holds.

    | Port | Its tensors in a plan |
    |---|---|
    | Strings | Their numbers in `Ports.strings` |
    | A sequence | Its tensors, stacked and padded to the largest; and a row of sizes for each (-1: no such axis) |
    | A sequence of maps | A row for each map, and a column for each key |
    | An optional value | The same as the value, and whether it is present |
    """

    kind: Literal["tensor", "sequence", "maps"] = "tensor"
    optional: bool = False
    keys: tuple[int | str, ...] = ()  # Of maps.

    @property
    def type(self) -> str:
        inner = super().type
        if self.kind == "maps":
            inner = f"map({STRING if any(isinstance(key, str) for key in self.keys) else 'int64'},{inner})"
        inner = inner if self.kind == "tensor" else f"seq({inner})"
        return f"optional({inner})" if self.optional else inner

    @property
    def is_plain(self) -> bool:
        return self.kind == "tensor" and not self.optional and self.dtype != STRING

    @property
    def shapes_name(self) -> str:
        return f"{self.name}#shapes"

    @property
    def present_name(self) -> str:
        return f"{self.name}#present"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        shape, more = self.shape, []
        if self.kind == "maps":
            shape = "?", len(self.keys)
        if self.kind == "sequence":
            length, ranked = f"{self.name}#length", shape != ANY_RANK
            more.append(TensorSpec(self.shapes_name, "int64", (length, len(shape) if ranked else "?")))
            shape = (length, *(size if isinstance(size, int) else "?" for size in shape)) if ranked else shape
        if self.optional:
            more.append(TensorSpec(self.present_name, "bool", ()))
        return TensorSpec(self.name, "int32" if self.dtype == STRING else self.dtype, shape), *more


@dataclass(frozen=True)
class Ports:
    """All of a model's inputs and outputs. A model whose ports are all plain has no such record."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    strings: tuple[str, ...] = ()  # Every string in the model's data, if a port has strings.


def tensors_of(ports: tuple[Port, ...]) -> tuple[TensorSpec, ...]:
    return tuple(spec for port in ports for spec in port.tensors)
