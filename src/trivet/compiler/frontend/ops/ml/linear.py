"""Linear models."""

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.ml.common import exact, parameters, samples, vector
from trivet.compiler.frontend.ops.ml.scores import Classes, best, both_classes, transform_of, transformed
from trivet.compiler.frontend.values import Value
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import static


def weighted_sums(node: Node, count: int) -> Tensor:
    """Each sample times that many rows of the node's coefficients."""
    x = samples(node[0])
    return build.matmul(x, build.constant(parameters(node, "coefficients", count, static(x.shape[1]))))


def _scores(node: Node, count: int) -> Tensor:
    sums = weighted_sums(node, count)
    return (
        build.add(sums, build.constant(parameters(node, "intercepts", count))) if node.attribute("intercepts") else sums
    )


@lowers("ai.onnx.ml.LinearRegressor")
@exact
def _linear_regressor(node: Node) -> Tensor:
    return transformed(_scores(node, node.attribute("targets")), transform_of(node))


@lowers("ai.onnx.ml.LinearClassifier")
@exact
def _linear_classifier(node: Node) -> tuple[Value, Tensor]:
    classes, transform = Classes(node), transform_of(node)
    scores = _scores(node, count := len(vector(node, "intercepts")) or classes.count)
    if (count, classes.count) == (1, 2):
        return classes.labels(build.elementwise("gt", scores, 0)), both_classes(scores, transform, is_probability=True)
    build.require(count == classes.count, f"it has {count} intercepts for {classes.count} classes")
    return classes.labels(best(scores)), transformed(scores, transform)
