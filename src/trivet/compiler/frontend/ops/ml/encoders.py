"""The encoders of categories."""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import unsqueeze
from trivet.compiler.frontend.ops.ml.common import exact, vector
from trivet.compiler.frontend.ops.ml.search import search
from trivet.compiler.frontend.values import Labels, Value
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import constant, elementwise, index_select
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import F32, I32, DType
from trivet.compiler.ir.semantics import Array


def _position(keys: Array, x: Tensor, *, finds_nan: bool = False) -> Tensor:
    """Where each element first is among the keys. If it is not there, that is their count."""
    is_nan = keys != keys
    ascending, first = np.unique(keys[~is_nan], return_index=True)
    result = build.full(x.shape, len(keys), I32)
    if ascending.size:
        found = search(ascending, x)
        there = elementwise("eq", index_select(constant(ascending), 0, found), x)
        result = elementwise(
            "select", there, index_select(constant(np.flatnonzero(~is_nan)[first], I32), 0, found), len(keys)
        )
    if finds_nan and is_nan.any():
        result = elementwise("select", elementwise("isnan", x), int(is_nan.argmax()), result)
    return result


def _categories(node: Node) -> tuple[Tensor, bool]:
    """The input, and whether it is strings. An encoder then works on their numbers."""
    x = node.value(0)
    return (x.numbers, True) if isinstance(x, Labels) else (node[0], False)


def _numbers(node: Node, strings: ArrayLike) -> Array:
    return np.reshape(cast(Array, build.value_of(node.labels(strings).numbers)), -1)


@lowers("ai.onnx.ml.OneHotEncoder")
@exact
def _one_hot_encoder(node: Node) -> Tensor:
    x, of_strings = _categories(node)
    keys = _numbers(node, node.attribute("cats_strings", [])) if of_strings else vector(node, "cats_int64s", np.int64)
    build.require(len(keys) > 0, "it has no categories of its input's type")
    if x.dtype.is_float:  # Devices differ in what they cast a NaN to.
        x = elementwise("select", elementwise("lt", elementwise("abs", x), 2.0**63), x, -(2.0**63))
    x = build.cast(x, DType(keys.dtype.name))
    if not node.attribute("zeros"):
        x, keys = checked(_position(keys, x), len(keys), from_end=False), np.arange(len(keys), dtype=np.int32)
    return build.cast(elementwise("eq", unsqueeze(x, -1), constant(keys)), F32)


@lowers("ai.onnx.ml.CategoryMapper")
def _category_mapper(node: Node) -> Value:
    return _between(node, node.attribute("cats_strings", []), vector(node, "cats_int64s", np.int64))


@lowers("ai.onnx.ml.LabelEncoder")
@exact
def _label_encoder(node: Node) -> Value:
    if node.opset < 2:
        strings = node.attribute("classes_strings", [])
        return _between(node, strings, np.arange(len(strings)))
    (keys, _), (values, kind) = _listed(node, "keys"), _listed(node, "values")
    default = node.attribute("default_tensor", node.attribute(f"default_{kind}"))
    result = _mapped(node, keys, values, _numbers(node, default) if kind == "string" else default)
    return Labels(result) if kind == "string" else result


def _listed(node: Node, name: str) -> tuple[Array, str]:
    """The keys or the values, from whichever attribute has them, and their kind."""
    tensor = node.attribute(f"{name}_tensor")
    if strings := node.attribute(f"{name}_strings") or (
        tensor is not None and tensor.dtype == object and tensor.tolist()
    ):
        return _numbers(node, strings), "string"
    if tensor is None:
        floats = vector(node, f"{name}_floats")
        tensor = floats if floats.size else vector(node, f"{name}_int64s", np.int64)
    return tensor.reshape(-1), "float" if tensor.dtype.kind == "f" else "int64"


def _between(node: Node, strings: list[bytes], integers: Array) -> Value:
    """From the strings to the integers or the reverse, as the input's type says. The last of equal keys counts."""
    numbers, integers = _numbers(node, strings)[::-1], integers[::-1]
    if isinstance(node.value(0), Labels):
        return _mapped(node, numbers, integers, node.attribute("default_int64"))
    return Labels(_mapped(node, integers, numbers, _numbers(node, node.attribute("default_string"))))


def _mapped(node: Node, keys: Array, values: Array, default: ArrayLike) -> Tensor:
    x, _ = _categories(node)
    build.require(keys.dtype == x.dtype.numpy, "its keys are not of its input's type")
    build.require(len(keys) == len(values), f"it has {len(keys)} keys and {len(values)} values")
    table = np.append(values, np.asarray(default, values.dtype).reshape(1))
    return index_select(constant(table), 0, _position(keys, x, finds_nan=node.opset >= 4))
