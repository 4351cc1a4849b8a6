"""Arithmetic, logic, activations and casts."""

import functools

import numpy as np

from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.ops.common import choice
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.build import add, div, elementwise, mul
from trivet.compiler.ir import BOOL, F32, I32, DType
from trivet.compiler.ir.narrow import code_of

_DIRECT = {
    **{name: name.lower() for name in ["Abs", "Add", "And", "Ceil", "Cos", "Div", "Erf", "Exp", "Floor", "IsNaN"]},
    **{name: name.lower() for name in ["Log", "Mul", "Neg", "Not", "Or", "Reciprocal", "Relu", "Round", "Sigmoid"]},
    **{name: name.lower() for name in ["Sign", "Sin", "Softplus", "Sqrt", "Sub", "Tanh", "Xor"]},
    **{name: name.lower() for name in ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh"]},
    **{name: name.lower() for name in ["Expm1", "Log1p"]},
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Equal": "eq",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "BitwiseNot": "not",
    "Where": "select",
    "PRelu": "leaky_relu",
}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "max", "Min": "min"}
_CARRIES = {"up": (0x3FFFFF, 0x7FFFFF), "nearest": (0x200000, 0x400000), "down": (0, 0)}
"""What each `round_mode` adds to the bits of a subnormal float, and of a normal one, before it drops the fraction."""


@lowers(*_DIRECT)
def _direct(node: Node) -> Tensor:
    return elementwise(_DIRECT[node.op_type], *node.operands)


@lowers(*_VARIADIC)
def _variadic(node: Node) -> Tensor:
    total = functools.reduce(functools.partial(elementwise, _VARIADIC[node.op_type]), node.operands)
    return div(total, len(node.operands)) if node.op_type == "Mean" else total


@lowers("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    like, x, saturate = node.optional(1), node[0], node.attribute("saturate", 1)
    to = like.dtype if like else dtype_of(node.attribute("to"), f"The result of Cast {node.proto.name!r}")
    if to is DType.E8M0 and x.dtype is not to:
        mode = choice(node, "round_mode", [*_CARRIES]) if node.attribute("round_mode") else "up"
        x = _power_of_two(build.cast(x, F32), mode, saturate=saturate)
    elif to.is_float and to.bits == 8 and saturate and (x.dtype is not to or to is DType.E5M2):
        x = elementwise("clip", build.cast(x, F32), -to.largest, to.largest)
    return build.cast(x, to)


def _power_of_two(x: Tensor, mode: str, *, saturate: bool) -> Tensor:
    """|x| rounded to one that E8M0 holds, or NaN. The least is subnormal, which a GPU may flush, so this uses bits."""
    least, most, infinity = (code_of(end, F32) for end in (2.0**-127, DType.E8M0.largest, np.inf))
    bits = elementwise("and", elementwise("to_bits", x), I32.limits[1])
    within = elementwise("clip", bits, least, most)
    carry = elementwise("select", elementwise("lt", within, 2 * least), *(build.scalar(n, I32) for n in _CARRIES[mode]))
    power = elementwise("max", elementwise("and", add(within, carry), infinity), least)
    valid = elementwise("le", bits, infinity) if saturate else elementwise("eq", bits, within)
    return elementwise("from_bits", elementwise("select", valid, power, code_of(np.nan, F32)))


@lowers("BitCast")
def _bit_cast(node: Node) -> Tensor:
    x, to = node[0], dtype_of(node.attribute("to"), f"The result of BitCast {node.proto.name!r}")
    build.require(x.dtype.bits == to.bits, f"{to.value} has another width")
    if x.dtype is to or not (x.dtype.is_float or to.is_float):
        return build.cast(x, to)
    if F32 not in (x.dtype, to):
        raise UnsupportedNodeError("the bits of a float other than float32")
    return elementwise("from_bits", build.cast(x, I32)) if to is F32 else build.cast(elementwise("to_bits", x), to)


@lowers("BitShift")
def _bit_shift(node: Node) -> Tensor:
    return elementwise("shl" if choice(node, "direction", ["LEFT", "RIGHT"]) == "LEFT" else "shr", node[0], node[1])


@lowers("Pow")
def _pow(node: Node) -> Tensor:
    """Small powers become products and roots, which are faster, exact for integers, and what patterns look for."""
    x, exponent = node[0], build.scalar_of(node[1])
    x = build.broadcast(x, build.broadcast_shapes(x.shape, node[1].shape))
    if exponent in (1, 2, 3, 4):
        return functools.reduce(mul, [x] * int(exponent))
    if exponent in (0.5, -0.5, -1) and x.dtype.is_float:
        x = x if exponent == -1 else _half_power(x)
        return x if exponent > 0 else elementwise("reciprocal", x)
    return elementwise("pow", x, node[1])


def _half_power(x: Tensor) -> Tensor:
    """pow(x, 0.5) differs from sqrt(x) at -0 and -inf. A norm's variance is neither, so it keeps a plain sqrt."""
    if _is_non_negative(x):
        return elementwise("sqrt", x)
    negative = elementwise("and", elementwise("lt", x, 0), elementwise("gt", x, -np.inf))
    return elementwise("select", negative, np.nan, elementwise("sqrt", elementwise("abs", x)))


def _is_non_negative(x: Tensor, depth: int = 4) -> bool:
    """Whether `x` is plainly made of sums of squares and positive constants."""
    if x.op == ops.Elementwise("mul"):
        return x.inputs[0] is x.inputs[1]
    if depth and (x.op == ops.Elementwise("add") or isinstance(x.op, ops.Reduce)):
        return all(_is_non_negative(operand, depth - 1) for operand in x.inputs)
    return not np.signbit(value) if (value := build.scalar_of(x)) is not None else False


@lowers("Mod")
def _mod(node: Node) -> Tensor:
    return elementwise("rem" if node.attribute("fmod") else "mod", node[0], node[1])


@lowers("Tan")
def _tan(node: Node) -> Tensor:
    return div(elementwise("sin", node[0]), elementwise("cos", node[0]))


@lowers("IsInf")
def _is_inf(node: Node) -> Tensor:
    ends = [(np.inf, "detect_positive"), (-np.inf, "detect_negative")]
    tests = (elementwise("eq", node[0], end) for end, wanted in ends if node.attribute(wanted))
    return functools.reduce(functools.partial(elementwise, "or"), tests, build.full(node[0].shape, False, BOOL))


@lowers("Clip")
def _clip(node: Node) -> Tensor:
    """Before opset 11 the bounds are attributes, which default to the ends of float32's range."""
    x = node[0]
    for function, name, position in ("max", "min", 1), ("min", "max", 2):
        bound = node.attribute(name, node.optional(position))
        x = x if bound is None else elementwise(function, x, bound)
    return x


@lowers("LeakyRelu")
def _leaky_relu(node: Node) -> Tensor:
    return elementwise("leaky_relu", node[0], node.attribute("alpha"))


def thresholded_relu(x: Tensor, alpha: float) -> Tensor:
    return elementwise("select", elementwise("gt", x, alpha), x, 0)


def elu(x: Tensor, alpha: float, width: float = 1) -> Tensor:
    return elementwise("select", elementwise("lt", x, 0), mul(elementwise("expm1", div(x, width)), alpha), x)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return elementwise("clip", add(mul(x, alpha), beta), 0, 1)


def softsign(x: Tensor) -> Tensor:
    return div(x, add(elementwise("abs", x), 1))


@lowers("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Tensor:
    return thresholded_relu(node[0], node.attribute("alpha"))


@lowers("Elu", "Selu", "Celu")
def _exponential_linear(node: Node) -> Tensor:
    alpha = node.attribute("alpha")
    return mul(elu(node[0], alpha, alpha if node.op_type == "Celu" else 1), node.attribute("gamma", 1))


@lowers("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> Tensor:
    gate = hard_sigmoid(node[0], node.attribute("alpha", 1 / 6), node.attribute("beta", 0.5))
    return gate if node.op_type == "HardSigmoid" else mul(node[0], gate)


@lowers("Gelu")
def _gelu(node: Node) -> Tensor:
    return elementwise("gelu_tanh" if node.attribute("approximate") == "tanh" else "gelu", node[0])


@lowers("Swish")
def _swish(node: Node) -> Tensor:
    return mul(node[0], elementwise("sigmoid", mul(node[0], node.attribute("alpha"))))


@lowers("Mish")
def _mish(node: Node) -> Tensor:
    return mul(node[0], elementwise("tanh", elementwise("softplus", node[0])))


@lowers("Softsign")
def _softsign(node: Node) -> Tensor:
    return softsign(node[0])
