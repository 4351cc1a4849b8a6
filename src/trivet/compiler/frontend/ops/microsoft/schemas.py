"""ONNX has no schemas for these ops, so the signature of each lowering is its op's schema.

After the node, the positional parameters are the inputs and the keywords are the attributes. Whatever the signature
leaves out is refused, as is an input that it declares as None and a value that an attribute's type does not allow.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, cast, get_args, get_origin

import msgspec
import onnx

from trivet.compiler.frontend.node import LOWERINGS, Node, UnsupportedNodeError, lowers
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import BF16, BOOL, F16, F32, F64, I32, I64, DType

Floats: TypeAlias = Annotated[Tensor, F16, BF16, F32, F64]
Bytes: TypeAlias = Annotated[Tensor, DType.I8, DType.U8]
Integers: TypeAlias = Annotated[Tensor, I32, I64]
Booleans: TypeAlias = Annotated[Tensor, BOOL]

Flag: TypeAlias = Literal[0, 1]
Positive: TypeAlias = Annotated[int, msgspec.Meta(gt=0)]

_Typed = TypeVar("_Typed", bound=Callable[..., Tensor | Sequence[Tensor]])
_OPSET = 22  # The one that `standard` takes its ops from.


def defines(*op_types: str, domain: str = "com.microsoft") -> Callable[[_Typed], _Typed]:
    def register(lowering: _Typed) -> _Typed:
        signature = functools.cache(lambda: list(inspect.signature(lowering, eval_str=True).parameters.values())[1:])

        @lowers(*(f"{domain}.{op_type}" if domain else op_type for op_type in op_types))
        @functools.wraps(lowering)
        def bound(node: Node) -> Tensor | Sequence[Tensor]:
            return lowering(node, *_inputs(node, signature()), **_attributes(node, signature()))

        return lowering

    return register


def _inputs(node: Node, signature: Sequence[inspect.Parameter]) -> Iterator[Tensor | None]:
    declared = [each for each in signature if each.kind is each.POSITIONAL_OR_KEYWORD]
    declared += [each for each in signature if each.kind is each.VAR_POSITIONAL] * (len(node.inputs) - len(declared))
    if any(node.inputs[len(declared) :]):
        raise UnsupportedNodeError(f"more than {len(declared)} inputs")
    for position, parameter in enumerate(declared):
        x, kind, subject = node.optional(position), parameter.annotation, f"input {position} ({parameter.name})"
        optional = get_origin(kind) in (Union, UnionType)
        if x is None:
            build.require(optional or kind is None, f"its {subject} is missing")
        elif kind is None:
            raise UnsupportedNodeError(f"its {subject}")
        else:
            dtypes = get_args(get_args(kind)[0] if optional else kind)[1:]
            build.require(x.dtype in (dtypes or DType), f"it takes no {x.dtype.value} as {subject}")
        yield x


def _attributes(node: Node, signature: Sequence[inspect.Parameter]) -> dict[str, Any]:
    values = {attribute.name: node.attribute(attribute.name) for attribute in node.proto.attribute}
    declared = {each.name: each for each in signature if each.kind is each.KEYWORD_ONLY}
    for name, parameter in declared.items():
        build.require(name in values or parameter.default is not parameter.empty, f"its attribute {name!r} is missing")
    for name, value in values.items():
        if name in declared:
            try:
                msgspec.convert(value, declared[name].annotation)
            except msgspec.ValidationError as error:
                raise UnsupportedNodeError(f"{value!r:.40} as its attribute {name!r}") from error
        elif signature[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            raise UnsupportedNodeError(f"its attribute {name!r}")
    return values


def as_standard(node: Node, op_type: str, /, *inputs: Tensor | None, **attributes: Any) -> Node:
    """The node as one of ONNX's own ops, which checks these inputs and attributes by its schema."""
    given = {name: value for name, value in attributes.items() if value != []}
    proto = onnx.helper.make_node(op_type, [], node.proto.output[:1], node.proto.name)
    proto.attribute.extend(onnx.helper.make_attribute(*pair) for pair in given.items() if pair[1] is not None)
    standard = replace(node, proto=proto, inputs=inputs, opset=_OPSET)
    assert standard.schema
    for name in given.keys() - standard.schema.attributes.keys():
        raise UnsupportedNodeError(f"its attribute {name!r}")
    standard.check_inputs()
    return standard


def standard_outputs(node: Node, op_type: str, /, *inputs: Tensor | None, **attributes: Any) -> Sequence[Tensor]:
    result = LOWERINGS[op_type](as_standard(node, op_type, *inputs, **attributes))
    return [result] if isinstance(result, Tensor) else cast(Sequence[Tensor], result)


def standard(node: Node, op_type: str, /, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """The first output of one of ONNX's own ops."""
    return standard_outputs(node, op_type, *inputs, **attributes)[0]
