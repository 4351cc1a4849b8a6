"""One ONNX node as its lowering sees it, and the table of lowerings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsInt, TypeAlias, cast

import numpy as np
import onnx
from numpy.typing import ArrayLike

from trivet.compiler.frontend.protos import domain_of
from trivet.compiler.frontend.values import Labels, Maybe, Value, Zipped, type_of
from trivet.compiler.graph import Tensor, build, control, ops, symbolic
from trivet.compiler.ir import I32, Const, DType, Expr, NotStaticError, Size
from trivet.compiler.ir.semantics import Array

Lowering: TypeAlias = "Callable[[Node], Value | Sequence[Value]]"

_ADOPTED_IN = {"LayerNormalization": 17}
"""The opset in which ONNX adopted each of these ops. ONNX Runtime's optimiser writes them into older models too."""

LOWERINGS: dict[str, Lowering] = {}
"""By the op's full name, which outside the standard domain is like "com.microsoft.Attention"."""


def lowers(*op_types: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(op_types, lowering))
        return lowering

    return register


class UnsupportedNodeError(Exception):
    """A valid use of an op that its lowering does not cover. The message completes "Trivet does not support"."""


@functools.cache
def schema_of(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    """None for a vendor's op, which ONNX does not define. ONNX Runtime has a few in the standard domain."""
    if (domain and not domain.startswith("ai.onnx.")) or not onnx.defs.has(op_type, domain):
        return None
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        raise build.ShapeError(f"opset {opset} has no such op") from None


def intern(strings: ArrayLike, numbers: Mapping[str, int]) -> Labels:
    array = np.array(strings, object)
    texts = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in array.flat)
    return Labels(build.constant(np.reshape([numbers[text] for text in texts], array.shape), I32))


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    inputs: Sequence[Value | None]
    opset: int
    array_of: Callable[[onnx.TensorProto], Array]
    call: Callable[..., list[Any]]  # `call(body, *inputs)` lowers a body in this node's scope, and gives its values.
    strings: Callable[[], Mapping[str, int]]  # The number of each of the model's strings.

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return schema_of(self.op_type, max(self.opset, _ADOPTED_IN.get(self.op_type, 0)), domain_of(self.proto))

    @property
    def operands(self) -> list[Tensor]:
        """All the inputs that were given, which must be tensors of numbers."""
        return [self[position] for position, x in enumerate(self.inputs) if x is not None]

    def __getitem__(self, position: int) -> Tensor:
        x = self.optional(position)
        if x is None:
            raise build.ShapeError(f"its input {position} is missing")
        return x

    def value(self, position: int) -> Value:
        """An input of any kind: see `values.py`."""
        return (self.inputs[position] if position < len(self.inputs) else None) or self[position]

    def labels(self, strings: ArrayLike) -> Labels:
        """A constant of strings that come from the model's attributes or tensors."""
        return intern(strings, self.strings())

    def check_inputs(self) -> None:
        """Refuse a number or a type of inputs that the specification does not allow."""
        if not (schema := self.schema):
            return
        least, most = schema.min_input, schema.max_input
        build.require(least <= len(self.inputs) <= most, f"it takes {least}{' or more' * (most > least)} inputs")
        for position, x in enumerate(self.inputs):
            allowed = schema.inputs[min(position, len(schema.inputs) - 1)].types
            if x and not isinstance(x, Maybe | Zipped) and {type_of(x), f"optional({type_of(x)})"}.isdisjoint(allowed):
                given = x.dtype.value if isinstance(x, Tensor) else type_of(x)
                raise build.ShapeError(f"in opset {self.opset} it takes no {given} as input {position}")

    def optional(self, position: int) -> Tensor | None:
        x = self.inputs[position] if position < len(self.inputs) else None
        if x is not None and not isinstance(x, Tensor):
            raise UnsupportedNodeError(f"a {type_of(x)} as its input {position}")
        return x

    def attribute(self, name: str, default: object = None) -> Any:
        """The attribute as given, else as the specification defaults it in this opset, else `default`."""
        given = next((a for a in self.proto.attribute if a.name == name), None)
        if not (schema := self.schema):
            given = given or onnx.AttributeProto()
        elif (declared := schema.attributes.get(name)) is None:
            return default
        elif given is None:
            build.require(not declared.required, f"its attribute {name!r} is missing")
            given = declared.default_value
        elif given.type != int(cast(SupportsInt, declared.type)):
            raise build.ShapeError(f"its attribute {name!r} has the wrong type")
        value = onnx.helper.get_attribute_value(given) if given.type else default
        if isinstance(value, onnx.TensorProto):
            return self.array_of(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def known(self, position: int, attribute: str = "") -> Array | None:
        """An input that must be known when compiling, such as a shape. Older opsets may have it as an attribute.

        List its position in `deciding.KNOWN_INPUTS`, so that it may also come from one of the model's inputs.
        """
        if attribute and (value := self.attribute(attribute)) is not None:
            return build.value_of(build.constant(value))
        x = self.optional(position)
        if x and isinstance(x.op, ops.Symbolic):
            raise NotStaticError(next(value for value in x.op.values if not isinstance(value, Const)))
        if x is not None and build.value_of(x) is None:
            raise UnsupportedNodeError(f"its input {self.proto.input[position]!r} depending on the data")
        return build.value_of(x) if x else None

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        value = self.known(position, attribute)
        return None if value is None else [int(item) for item in value.reshape(-1)]

    def sizes(
        self, position: int, attribute: str = "", most: Size | None = None, least: int | None = 0
    ) -> Sequence[Size] | None:
        """The same, for a lowering that can take extents too. Those that come from data are measured."""
        if (x := self.optional(position)) and not isinstance(x.op, ops.Constant):
            return [control.measure(element, most, least) for element in symbolic.scalars_of(x)]
        return self.integers(position, attribute)

    def scalars(self, position: int, attribute: str = "") -> Sequence[Expr]:
        """The same for numbers of any type, as expressions. There are none if the input is missing."""
        if (x := self.optional(position)) and isinstance(x.op, ops.Symbolic):
            return x.op.values
        value = self.known(position, attribute)
        return [] if value is None else [Const(item, DType(value.dtype.name)) for item in value.flat]

    def scalar(self, position: int) -> Expr:
        values = self.scalars(position)
        build.require(len(values) == 1, f"its input {position} is not one number")
        return values[0]

    def required_sizes(
        self, position: int, attribute: str = "", most: Size | None = None, least: int | None = 0
    ) -> Sequence[Size]:
        value = self.sizes(position, attribute, most, least)
        if value is None:
            raise build.ShapeError(f"its input {position} is missing")
        return value

    def required_integers(self, position: int, attribute: str = "") -> list[int]:
        value = self.integers(position, attribute)
        if value is None:
            raise build.ShapeError(f"its input {position} is missing")
        return value

    def axis(self, rank: int) -> int:
        return build.axis_of(self.attribute("axis"), rank)
