"""Ensembles of decision trees: what each op makes of their scores."""

import math

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import choice
from trivet.compiler.frontend.ops.ml.common import exact
from trivet.compiler.frontend.ops.ml.leaves import Leaves
from trivet.compiler.frontend.ops.ml.scores import TRANSFORMS, Classes, best, both_classes, transform_of, transformed
from trivet.compiler.frontend.ops.ml.tree_formats import floats, read_ensemble, read_trees
from trivet.compiler.frontend.values import Value
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import elementwise
from trivet.compiler.ir import F32, I64
from trivet.compiler.ir.semantics import Array

_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"


@lowers("ai.onnx.ml.TreeEnsembleRegressor")
@exact
def _regressor(node: Node) -> Tensor:
    leaves = read_trees(node, "target", node.attribute("n_targets", 0))
    scores = _aggregated(leaves, choice(node, "aggregate_function", _AGGREGATES))
    scores = _plus(scores, floats(node, "base_values", scores.dtype))
    # Of several targets, ONNX Runtime leaves one that no leaf counts for at zero, without its base value.
    return transformed(
        elementwise("select", leaves.scored(), scores, 0) if leaves.count > 1 else scores, transform_of(node)
    )


@lowers("ai.onnx.ml.TreeEnsemble")
@exact
def _ensemble(node: Node) -> Tensor:
    aggregate, transform = node.attribute("aggregate_function"), node.attribute("post_transform")
    build.require(aggregate in range(len(_AGGREGATES)), f"it has no aggregate_function {aggregate}")
    build.require(transform in range(len(TRANSFORMS)), f"it has no post_transform {transform}")
    scores = _aggregated(read_ensemble(node), _AGGREGATES[aggregate])
    scores = transformed(build.cast(scores, F32), TRANSFORMS[transform]) if transform else scores
    return build.cast(scores, node[0].dtype)


@lowers("ai.onnx.ml.TreeEnsembleClassifier")
@exact
def _classifier(node: Node) -> tuple[Value, Tensor]:
    classes, transform = Classes(node, "classlabels_int64s"), transform_of(node)
    leaves = read_trees(node, "class", classes.count)
    sums = leaves.combine("sum")
    base = floats(node, "base_values", sums.dtype)
    if classes.count == 2:
        return _binary(leaves, sums, base, classes, transform)
    scores = _plus(sums, base)
    if classes.count == 1:
        return _signs(classes, elementwise("gt", scores, 0)), transformed(scores, transform)
    ranked = scores if base.size else elementwise("select", leaves.scored(), scores, -math.inf)
    return classes.labels(best(ranked)), transformed(scores, transform)


def _binary(leaves: Leaves, sums: Tensor, base: Array, classes: Classes, transform: str) -> tuple[Value, Tensor]:
    """Converters give weights to the first class only, and mean them for the second.

    What becomes of two base values, or of a sample that has a score for the second class, is ONNX Runtime's own.
    """
    build.require(base.size <= 2, f"it has {base.size} base values for 2 classes")
    one_sided = bool(leaves.targets.all() or not leaves.targets.any())
    is_probability = one_sided and bool((leaves.weights >= 0).all())
    first, second, has_second = (build.narrow(x, 1, i, 1) for x, i in ((sums, 0), (sums, 1), (leaves.scored(), 1)))
    alone = _plus(first, base[:1])
    if base.size == 2:
        second = _plus(first, base[1:])
        single = transformed(build.pad_axis(alone, 1, 0, 1), transform)
        paired = build.concat([elementwise("neg", second), second], 1)
    else:
        second = build.cast(second, F32)
        single = both_classes(alone, transform, is_probability=is_probability)
        paired = build.concat([alone, second], 1)
    positive = elementwise("gt", elementwise("select", has_second, second, alone), 0.5 if is_probability else 0)
    labels = classes.labels(positive) if one_sided else _signs(classes, positive)
    return labels, elementwise("select", has_second, transformed(paired, transform), single)


def _signs(classes: Classes, positive: Tensor) -> Value:
    """Where ONNX Runtime passes over a model's integer labels, it gives 1 or 0."""
    return (
        classes.labels(positive)
        if classes.are_strings
        else build.reshape(build.cast(positive, I64), positive.shape[:1])
    )


def _aggregated(leaves: Leaves, aggregate: str) -> Tensor:
    if aggregate in ("MIN", "MAX"):
        return elementwise("select", leaves.scored(), leaves.combine("min" if aggregate == "MIN" else "max"), 0)
    sums = leaves.combine("sum")
    return sums if aggregate == "SUM" else build.div(sums, len(leaves.forest.roots))


def _plus(scores: Tensor, base: Array) -> Tensor:
    """The scores with their base values, if there are any, in fp32."""
    build.require(base.size in (0, scores.shape[1]), f"it has {base.size} base values for {scores.shape[1]} scores")
    return build.cast(build.add(scores, build.constant(base)) if base.size else scores, F32)
