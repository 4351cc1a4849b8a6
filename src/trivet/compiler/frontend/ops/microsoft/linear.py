"""Matrix products and convolutions, with the transposes before them or the activation after."""

from collections.abc import Mapping, Sequence
from typing import Any

from trivet.compiler.frontend.node import Node, UnsupportedNodeError
from trivet.compiler.frontend.ops.linear import numpy_matmul, scaled
from trivet.compiler.frontend.ops.microsoft.common import in_layout
from trivet.compiler.frontend.ops.microsoft.schemas import Flag, Floats, defines, standard
from trivet.compiler.graph import Tensor, build

_ACTIVATIONS: dict[str, Sequence[str]] = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Each with the names of its parameters."""


def _activated(node: Node, x: Tensor, activation: str, parameters: Mapping[str, float]) -> Tensor:
    if not activation:
        return x
    if activation not in _ACTIVATIONS:
        raise UnsupportedNodeError(f"the activation {activation!r}")
    if activation == "Clip":
        return standard(node, "Clip", x, *(build.constant(end, x.dtype.arithmetic) for end in parameters.values()))
    return standard(node, activation, x, **parameters)


@defines("FusedConv")
def _fused_conv(
    node: Node,
    x: Floats,
    filters: Floats,
    bias: Floats | None,
    residual: Floats | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    y, names = standard(node, "Conv", x, filters, bias, **geometry), _ACTIVATIONS.get(activation, ())
    build.require(len(activation_params) >= len(names), f"its activation needs {len(names)} parameters")
    y = build.add(y, build.relabel(residual, y.shape)) if residual else y
    return _activated(node, y, activation, dict(zip(names, activation_params, strict=False)))


@defines("NhwcConv")
def _channels_last_conv(node: Node, x: Floats, filters: Floats, bias: Floats | None, **geometry: Any) -> Tensor:
    return in_layout(x, 1, lambda x: standard(node, "Conv", x, build.move_axis(filters, -1, 1), bias, **geometry))


@defines("FusedGemm")
def _fused_gemm(node: Node, a: Floats, b: Floats, c: Floats | None, *, activation: str = "", **others: Any) -> Tensor:
    prefix = "activation_"
    parameters = {name.removeprefix(prefix): others.pop(name) for name in list(others) if name.startswith(prefix)}
    build.require(activation != "Clip", "it has no attributes for the ends of a Clip")
    return _activated(node, standard(node, "Gemm", a, b, c, **others), activation, parameters)


def transposed(x: Tensor, matrix: int, batch: int = 0) -> Tensor:
    """`batch` moves the first axis to just before the last. `matrix` then swaps the last two."""
    x = build.move_axis(x, 0, -2) if batch else x
    return build.move_axis(x, -1, -2) if matrix and x.rank > 1 else x


@defines("FusedMatMul", "TransposeMatMul")
def _fused_matmul(
    node: Node,
    a: Floats,
    b: Floats,
    *,
    alpha: float = 1,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Tensor:
    return scaled(numpy_matmul(transposed(a, transA, transBatchA), transposed(b, transB, transBatchB)), alpha)
