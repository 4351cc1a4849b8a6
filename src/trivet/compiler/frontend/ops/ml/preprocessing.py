"""The steps of a pipeline that scale, fill in and pick features."""

import math

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.ml.common import exact, samples, vector
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import elementwise
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import F32, F64, DType, equal, product


def _per_feature(node: Node, name: str, dtype: DType) -> Tensor:
    """An attribute that has one number for each feature, or one for all."""
    values, x = vector(node, name, dtype.numpy), node[0]
    build.require(x.rank > 0, "it takes no scalar")
    fits = len(values) == 1 or equal(x.shape[-1], len(values))
    build.require(fits, f"its {name} has {len(values)} values, and should have one for each feature")
    return build.constant(values)


@lowers("ai.onnx.ml.Scaler")
@exact
def _scaler(node: Node) -> Tensor:
    x = build.cast(node[0], F64 if node[0].dtype is F64 else F32)
    offset, scale = (_per_feature(node, name, x.dtype) for name in ("offset", "scale"))
    return build.cast(build.mul(build.sub(x, offset), scale), F32)


@lowers("ai.onnx.ml.Normalizer")
@exact
def _normalizer(node: Node) -> Tensor:
    x = samples(node[0])
    match node.attribute("norm"):
        case "MAX":
            norm = build.reduce(elementwise("select", elementwise("isnan", x), -math.inf, x), "max", [1])
        case "L1":
            norm = build.reduce(elementwise("abs", x), "sum", [1])
        case "L2":
            norm = elementwise("sqrt", build.reduce(build.mul(x, x), "sum", [1]))
        case other:
            raise build.ShapeError(f"its norm is {other!r}, which is none of MAX, L1, L2")
    return build.reshape(build.div(x, elementwise("select", elementwise("eq", norm, 0), 1, norm)), node[0].shape)


@lowers("ai.onnx.ml.Imputer")
@exact
def _imputer(node: Node) -> Tensor:
    x, kind = node[0], "float" if node[0].dtype.is_float else "int64"
    replaced = node.attribute(f"replaced_value_{kind}")
    missing = elementwise("isnan", x) if math.isnan(replaced) else elementwise("eq", x, replaced)
    return elementwise("select", missing, _per_feature(node, f"imputed_value_{kind}s", x.dtype), x)


@lowers("ai.onnx.ml.Binarizer")
@exact
def _binarizer(node: Node) -> Tensor:
    x = node[0] if node[0].dtype.is_float else build.cast(node[0], F32)
    return build.cast(elementwise("gt", x, node.attribute("threshold")), node[0].dtype)


@lowers("ai.onnx.ml.ArrayFeatureExtractor")
def _array_feature_extractor(node: Node) -> Tensor:
    x, indices = node[0], build.reshape(node[1], [node[1].size])
    build.require(x.rank > 0, "it takes no scalar")
    x = build.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return build.index_select(x, x.rank - 1, checked(indices, x.shape[-1], from_end=False))


@lowers("ai.onnx.ml.FeatureVectorizer")
@exact
def _feature_vectorizer(node: Node) -> Tensor:
    widths = vector(node, "inputdimensions", np.int64).tolist()
    build.require(len(widths) == len(node.inputs), f"it has {len(widths)} inputdimensions")
    pieces = [samples(build.reshape(x, (x.shape[0], product(x.shape[1:]))) if x.rank > 2 else x) for x in node.operands]
    return build.concat([build.pad_axis(x, 1, 0, n - x.shape[1]) for x, n in zip(pieces, widths, strict=True)], 1)
