"""Normalisation layers. Their scale and bias are ordinary arithmetic, which fusion puts in the same kernel."""

import functools

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along, quotient
from trivet.compiler.frontend.ops.reductions import p_norm
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, div, elementwise, mul, pad_axis, reduce, sub, widen
from trivet.compiler.ir import F32, equal


@lowers("BatchNormalization")
def _batch_norm(node: Node) -> list[Tensor]:
    x, running = node[0], []
    scale, bias, mean, variance = (build.cast(along(node[i], 1, x.rank), x.dtype.arithmetic) for i in range(1, 5))
    if node.attribute("training_mode"):
        others, momentum, before = [0, *range(2, x.rank)], node.attribute("momentum"), (mean, variance)
        mean = reduce(widen(x), "mean", others)
        variance = reduce(mul(deviation := sub(widen(x), mean), deviation), "mean", others)
        blends = (
            add(mul(old, momentum), mul(new, 1 - momentum)) for old, new in zip(before, (mean, variance), strict=True)
        )
        running = [build.cast(build.reshape(blend, node[3].shape), node[3].dtype) for blend in blends]
    factor = div(scale, elementwise("sqrt", add(variance, node.attribute("epsilon"))))
    return [add(mul(sub(x, mean), factor), bias), *running]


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
    depth = quotient(channels, groups, f"{channels} channels do not make {groups} groups")
    grouped = build.reshape(x, (batch, groups, depth, *image))
    y = build.reshape(build.normalize(grouped, range(2, grouped.rank), node.attribute("epsilon")), x.shape)
    # Before opset 21, GroupNormalization has one scale and one bias for each group.
    problem, count = "it needs a scale and a bias for each channel", node[1].size
    build.require(equal(count, groups) | equal(count, channels), problem)
    scale, bias = (along(build.repeat(build.relabel(node[i], [count], problem), [channels]), 1, x.rank) for i in (1, 2))
    # PyTorch exports GroupNorm as an InstanceNorm with ones and zeros, between reshapes that cancel without those.
    y = y if build.scalar_of(build.unrepeated(scale)) == 1 else mul(y, scale)
    return y if build.scalar_of(build.unrepeated(bias)) == 0 else add(y, bias)


@lowers("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    x = widen(node[0])
    norm = p_norm(x, node.attribute("p"), lambda powers: reduce(powers, "sum", [node.axis(x.rank)]))
    return build.cast(elementwise("select", elementwise("eq", norm, 0), 0, div(x, norm)), node[0].dtype)


@lowers("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = widen(node[0]), node.attribute("size")
    build.require(size > 0, "its size must be positive")
    padded = pad_axis(x, 1, (size - 1) // 2, size // 2)
    neighbours = (build.narrow(padded, 1, i, x.shape[1]) for i in range(size))
    energy = mul(functools.reduce(add, (mul(each, each) for each in neighbours)), node.attribute("alpha") / size)
    return mul(node[0], elementwise("pow", add(energy, node.attribute("bias")), -node.attribute("beta")))
