"""From an estimator's scores, as [samples, classes], to its probabilities and its labels."""

import math

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import choice
from trivet.compiler.frontend.ops.ml.common import samples
from trivet.compiler.frontend.values import Labels, Value, Zipped
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, div, elementwise, mul, sub
from trivet.compiler.ir import F32, I64, static

TRANSFORMS = "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"
"""As ONNX Runtime numbers them for TreeEnsemble. The specification has SOFTMAX before LOGISTIC."""

_WINITZKI = 0.147
_ZERO = 1e-7


def transform_of(node: Node) -> str:
    return str(choice(node, "post_transform", TRANSFORMS, "NONE"))


def transformed(scores: Tensor, transform: str) -> Tensor:
    """A score that stands alone takes no transform but the probit."""
    match transform:
        case "PROBIT":
            return _probit(scores)
        case _ if scores.shape[1] == 1:
            return scores
        case "LOGISTIC":
            return elementwise("sigmoid", scores)
        case "SOFTMAX":
            return build.softmax(scores, [1])
        case "SOFTMAX_ZERO":
            zero = elementwise("le", elementwise("abs", scores), _ZERO)
            return build.softmax(elementwise("select", zero, -math.inf, scores), [1])
    return scores


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse error function, as ONNX Runtime has it. It is good to three digits."""
    x = sub(mul(p, 2), 1)
    log = elementwise("log", mul(sub(1, x), add(1, x)))
    v = add(mul(log, 0.5), 2 / (math.pi * _WINITZKI))
    square = sub(elementwise("sqrt", sub(mul(v, v), div(log, _WINITZKI))), v)
    return mul(elementwise("sign", x), elementwise("sqrt", mul(elementwise("relu", square), 2)))


def both_classes(score: Tensor, transform: str, *, is_probability: bool) -> Tensor:
    """The scores of two classes, from the second's alone. That is a probability or else a margin."""
    if is_probability and transform != "LOGISTIC":
        scores = add(mul(score, build.constant([-1, 1], F32)), build.constant([1, 0], F32))
    else:
        scores = mul(score, build.constant([-1, 1], F32))
    return transformed(scores, transform) if transform in ("LOGISTIC", "PROBIT") else scores


def best(scores: Tensor) -> Tensor:
    """The first class that has the highest score."""
    return build.arg_reduce(scores, "max", 1, last=False)


class Classes:
    """The labels of a classifier's classes, which are integers or strings."""

    def __init__(self, node: Node, integers: str = "classlabels_ints") -> None:
        strings = node.attribute("classlabels_strings")
        self.are_strings = bool(strings)
        self._labels = node.labels(strings).numbers if strings else build.constant(node.attribute(integers, []), I64)
        self.count = static(self._labels.size)
        build.require(self.count > 0, "it has no class labels")

    def labels(self, classes: Tensor) -> Value:
        """The label of each sample, from the numbers of their classes as [samples, 1]."""
        labels = build.index_select(self._labels, 0, build.reshape(build.cast(classes, I64), classes.shape[:1]))
        return Labels(labels) if self.are_strings else labels


@lowers("ai.onnx.ml.ZipMap")
def _zip_map(node: Node) -> Zipped:
    count = Classes(node, "classlabels_int64s").count
    return Zipped(build.relabel_axis(samples(node[0]), 1, count, f"it has {count} class labels"))
