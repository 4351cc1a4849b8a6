"""Normalisation layers. Their scale and bias are ordinary arithmetic, which fusion puts in the same kernel."""

from trivet.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.graph import Tensor, build
from trivet.graph.build import add, div, elementwise, mul, reduce, sub, widen
from trivet.ir import F32


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return build.reshape(parameter, parameter.shape + (1,) * (x.rank - 1 - parameter.rank))


@lowers("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    if node.attribute("training_mode"):
        raise UnsupportedNodeError("training mode")
    x = node[0]
    scale, bias, mean, variance = (build.cast(_per_channel(node[i], x), x.dtype.arithmetic) for i in range(1, 5))
    factor = div(scale, elementwise("sqrt", add(variance, node.attribute("epsilon"))))
    return add(mul(sub(x, mean), factor), bias)


@lowers("LayerNormalization")
def _layer_norm(node: Node) -> list[Tensor]:
    x, bias, epsilon = node[0], node.optional(2), node.attribute("epsilon")
    axes = range(node.axis(x.rank), x.rank)
    y = mul(build.normalize(x, axes, epsilon), node[1])
    mean = reduce(widen(x), "mean", axes)
    deviation = sub(widen(x), mean)
    inverse = div(1, elementwise("sqrt", add(reduce(mul(deviation, deviation), "mean", axes), epsilon)))
    return [y if bias is None else add(y, bias), build.cast(mean, F32), build.cast(inverse, F32)]


@lowers("RMSNormalization")
def _rms_norm(node: Node) -> Tensor:
    x = node[0]
    y = build.normalize(x, range(node.axis(x.rank), x.rank), node.attribute("epsilon"), centre=False)
    return mul(build.cast(y, node[1].dtype), node[1])


@lowers("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    x = node[0]
    batch, channels, *image = x.shape
    groups = node.attribute("num_groups", channels)
    build.require(groups > 0 and channels % groups == 0, f"{channels} channels do not make {groups} groups")
    grouped = build.reshape(x, (batch, groups, channels // groups, *image))
    y = build.reshape(build.normalize(grouped, range(2, grouped.rank), node.attribute("epsilon")), x.shape)
    # Before opset 21, GroupNormalization has one scale and one bias for each group.
    build.require(
        node[1].shape == node[2].shape and node[1].shape in ((groups,), (channels,)),
        "it needs a scale and a bias for each channel",
    )
    scale, bias = (_per_channel(build.repeat(node[i], (channels,)), x) for i in (1, 2))
    return add(mul(y, scale), bias)
