"""Optional values, and Identity, which takes a value of any kind."""

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.values import Maybe, Value, absent, element_of
from trivet.compiler.graph import Tensor, build


@lowers("Identity")
def _identity(node: Node) -> Value:
    return node.value(0)


@lowers("Optional")
def _optional(node: Node) -> Value:
    return node.value(0) if any(node.inputs) else absent()


@lowers("OptionalHasElement")
def _optional_has_element(node: Node) -> Tensor:
    value = _optional(node)
    return value.present if isinstance(value, Maybe) else build.constant(True)


@lowers("OptionalGetElement")
def _optional_get_element(node: Node) -> Value:
    return element_of(node.value(0))
