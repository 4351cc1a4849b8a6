"""Support vector machines, as LIBSVM has them."""

import functools

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import choice, unsqueeze
from trivet.compiler.frontend.ops.ml.common import exact, keep_fp32, parameters, samples, vector
from trivet.compiler.frontend.ops.ml.linear import weighted_sums
from trivet.compiler.frontend.ops.ml.scores import Classes, best, both_classes, transform_of, transformed
from trivet.compiler.frontend.values import Value
from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.graph.build import add, constant, div, elementwise, mul, sub
from trivet.compiler.ir import BOOL, F32, I32, Size, equal, static

_LEAST_PROBABILITY = 1e-7
_VECTOR = 16  # A multiple of this many support vectors can be loaded whole registers at a time.
_MOST_SWEEPS, _TOLERANCE = 100, 0.005


@lowers("ai.onnx.ml.SVMRegressor")
@exact
def _svm_regressor(node: Node) -> Tensor:
    if count := node.attribute("n_supports"):
        sums = build.matmul(_kernel(node, count), constant(parameters(node, "coefficients", 1, count)))
    else:
        sums = weighted_sums(node, 1)
    scores = add(sums, _first_rho(node))
    return sub(mul(build.cast(elementwise("gt", scores, 0), F32), 2), 1) if node.attribute("one_class") else scores


@lowers("ai.onnx.ml.SVMClassifier")
@exact
def _svm_classifier(node: Node) -> tuple[Value, Tensor]:
    """Each pair of classes has a machine, which votes for the first if its score is positive."""
    classes, transform, sizes = Classes(node), transform_of(node), vector(node, "vectors_per_class", np.int64)
    if not sizes.any():
        return _linear_classifier(node, classes, transform)
    build.require(len(sizes) == classes.count > 1, f"it has vectors for {len(sizes)} of {classes.count} classes")
    kernel, (first, second) = _kernel(node, int(sizes.sum())), np.triu_indices(classes.count, 1)
    # A vector has a coefficient against each class but its own.
    owners = np.repeat(np.arange(classes.count), sizes)
    coefficients = parameters(node, "coefficients", classes.count - 1, len(owners))
    weights = np.where(owners == first[:, None], coefficients[second - 1], coefficients[first])
    weights[(owners != first[:, None]) & (owners != second[:, None])] = 0
    scores = add(build.matmul(kernel, constant(weights)), constant(parameters(node, "rho", len(first))))
    wins = _against(build.cast(elementwise("gt", scores, 0), F32), classes.count)
    labels = classes.labels(best(_sum(wins, 2)))
    if node.attribute("prob_a"):
        slope, offset = (constant(parameters(node, name, len(first))) for name in ("prob_a", "prob_b"))
        platt = elementwise("sigmoid", elementwise("neg", add(mul(scores, slope), offset)))
        platt = elementwise("clip", platt, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return labels, transformed(_coupled(_against(platt, classes.count)), transform)
    if classes.count == 2:
        return labels, both_classes(scores, transform, is_probability=transform != "NONE")
    return labels, transformed(scores, transform)


def _linear_classifier(node: Node, classes: Classes, transform: str) -> tuple[Value, Tensor]:
    scores = add(weighted_sums(node, classes.count), _first_rho(node))
    winners = best(scores)
    if classes.count == 2 and not node.attribute("prob_a"):  # ONNX Runtime takes any high score for the second's.
        highest = build.reduce(scores, "max", [1])
        high = ("ge", highest, 0.5) if (vector(node, "coefficients") >= 0).all() else ("gt", highest, 0)
        winners = elementwise("select", elementwise(*high), 1, winners)
    return classes.labels(winners), transformed(scores, transform)


def _first_rho(node: Node) -> Tensor:
    build.require(bool(node.attribute("rho")), "its attribute 'rho' is missing")
    return constant(vector(node, "rho")[:1])


def _kernel(node: Node, count: int) -> Tensor:
    """The kernel of each sample and each of that many support vectors."""
    x = samples(node[0])
    vectors = parameters(node, "support_vectors", count, static(x.shape[1]))
    gamma, offset, degree = (
        parameters(node, "kernel_params", 3).tolist() if node.attribute("kernel_params") else (0, 0, 0)
    )
    kind = choice(node, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if kind == "RBF":  # As a matmul, the distances would cancel for features that are far from zero.
        padded = np.pad(vectors.T, [(0, 0), (0, -count % _VECTOR)])
        differences = sub(unsqueeze(x, 2), constant(padded))
        return build.narrow(elementwise("exp", mul(_sum(mul(differences, differences), 1), -gamma)), 1, 0, count)
    products = build.matmul(x, constant(vectors))
    if kind == "LINEAR":
        return products
    products = add(mul(products, gamma), offset)
    if kind == "SIGMOID":
        return elementwise("tanh", products)
    return (
        functools.reduce(mul, [products] * int(degree))
        if degree in range(1, 9)
        else elementwise("pow", products, degree)
    )


def _sum(x: Tensor, axis: int) -> Tensor:
    return build.reshape(build.reduce(x, "sum", [axis]), x.shape[:axis] + x.shape[axis + 1 :])


def _against(shares: Tensor, count: int) -> Tensor:
    """The share of each class against each other, from that of the first in each pair. Against itself it has none."""
    pairs, upper = np.zeros((count, count), np.int32), np.triu(np.ones((count, count), np.float32), 1)
    pairs[np.triu_indices(count, 1)] = range(static(shares.shape[1]))
    spread = build.index_select(shares, 1, constant(pairs + pairs.T))
    return add(mul(spread, constant(upper - upper.T)), constant(upper.T))


def _coupled(shares: Tensor) -> Tensor:
    """The classes' probabilities, by the second method of Wu, Lin and Weng: they minimise p·Qp, one class at a step.

    LIBSVM stops a sample's sweeps at only three digits, so they must be the very same steps.
    """
    count, opposite = static(shares.shape[1]), build.transpose(shares, [0, 2, 1])
    diagonal = _sum(mul(opposite, opposite), 2)
    q = sub(mul(unsqueeze(diagonal, 2), constant(np.eye(count), F32)), mul(shares, opposite))

    def step(counter: Size, _: Tensor, p: Tensor, unsettled: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        turn = counter % count
        qp = _sum(mul(q, unsqueeze(p, 1)), 2)
        errors = sub(build.reduce(mul(p, qp), "sum", [1]), qp)
        large = elementwise("ge", build.reduce(elementwise("abs", errors), "max", [1]), _TOLERANCE / count)
        unsettled = elementwise("select", build.scalar(equal(turn, 0), BOOL), build.cast(large, I32), unsettled)
        change = div(*(build.narrow(x, 1, turn, 1) for x in (errors, diagonal)))
        change = elementwise("select", build.cast(unsettled, BOOL), change, 0)
        p = div(add(p, elementwise("select", elementwise("eq", build.arange(count), turn), change, 0)), add(change, 1))
        going = elementwise("gt", build.reshape(build.reduce(unsettled, "max", [0]), ()), 0)
        keep_fp32(p, going)
        return going, [p, unsettled], []

    keep_fp32(q)
    start = [build.full(diagonal.shape, 1 / count, F32), build.full((shares.shape[0], 1), 1, I32)]
    (p, _), _ = control.loop(_MOST_SWEEPS * count, None, start, step)
    return p
