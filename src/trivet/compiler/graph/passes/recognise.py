"""Recognise activations, norms and softmax in the primitive ops that exporters decompose them into.

A match replaces only its last tensor. Pieces that something else uses stay; the rest are left without a user.
"""

import math
from collections import defaultdict

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.match import commuted, factors, operands_of, with_scalar
from trivet.compiler.graph.tensor import Graph, Origin, Tensor, set_origin
from trivet.compiler.ir import BF16, F16

_Polynomial = dict[int, float]  # A coefficient for each power.
_DEEPEST_POLYNOMIAL = 6
_TANH_SCALE = math.sqrt(2 / math.pi)
_GELUS: dict[str, tuple[str, _Polynomial]] = {
    "erf": ("gelu", {1: math.sqrt(0.5)}),
    "tanh": ("gelu_tanh", {1: _TANH_SCALE, 3: _TANH_SCALE * 0.044715}),
}


def recognise(graph: Graph) -> Graph:
    def rule(tensor: Tensor) -> Tensor | None:
        if not (tensor.dtype.is_float and isinstance(tensor.op, ops.Elementwise)):
            return None
        for pattern in (_silu, _gelu, _norm, _softmax, _log_softmax):
            if (match := pattern(tensor)) and match[1].shape == tensor.shape:
                name, result = match
                set_origin([result], Origin(name, tensor.origin.node if tensor.origin else ""))
                return result
        return None

    return graph.rewrite(rule)


def _silu(tensor: Tensor) -> tuple[str, Tensor] | None:
    for x, gate in commuted(tensor, "mul"):
        if operands_of(gate, "sigmoid") == (x,):
            return "SiLU", build.elementwise("silu", x)
    return None


def _gelu(tensor: Tensor) -> tuple[str, Tensor] | None:
    """x * (1 + erf(x / sqrt 2)) / 2 or its tanh form, with the three factors in any order."""
    for scale, x, gate in factors(tensor):
        curve, one = with_scalar(gate, "add")
        if scale == 0.5 and one == 1 and isinstance(curve.op, ops.Elementwise) and curve.op.function in _GELUS:
            function, expected = _GELUS[curve.op.function]
            found = _polynomial(curve.inputs[0], x, _DEEPEST_POLYNOMIAL) or {}
            tolerance = {F16: 1e-3, BF16: 8e-3}.get(x.dtype, 1e-6)  # The constants were rounded to the model's type.
            if all(math.isclose(found.get(n, 0), expected.get(n, 0), rel_tol=tolerance) for n in found | expected):
                return "Gelu", build.elementwise(function, x)
    return None


def _polynomial(tensor: Tensor, x: Tensor, depth: int) -> _Polynomial | None:
    """`tensor` as a polynomial in `x`, if it is one."""
    if tensor is x:
        return {1: 1.0}
    if (value := build.scalar_of(tensor)) is not None:
        return {0: value}
    if not depth or not any(operands_of(tensor, function) for function in ("add", "mul", "div")):
        return None
    a, b = (_polynomial(operand, x, depth - 1) for operand in tensor.inputs)
    if a is None or b is None:
        return None
    if operands_of(tensor, "add"):
        return {power: a.get(power, 0) + b.get(power, 0) for power in a | b}
    if operands_of(tensor, "div"):
        return {power: c / b[0] for power, c in a.items()} if b.keys() == {0} and b[0] else None
    product: _Polynomial = defaultdict(float)
    for i, p in a.items():
        for j, q in b.items():
            product[i + j] += p * q
    return product


def _quotient(tensor: Tensor) -> tuple[Tensor, ...]:
    """The numerator and denominator of a division, or of a product with a reciprocal; else nothing."""
    for a, b in commuted(tensor, "mul"):
        if operands_of(b, "reciprocal") or (operands_of(b, "div") and build.scalar_of(b.inputs[0]) == 1):
            return a, b.inputs[-1]
    return operands_of(tensor, "div")


def _reduced(tensor: Tensor, kind: str) -> tuple[Tensor | None, tuple[int, ...]]:
    """The operand and the axes of a reduction of this kind."""
    if isinstance(tensor.op, ops.Reduce) and tensor.op.kind == kind:
        return tensor.inputs[0], tensor.op.axes
    return None, ()


def _before_shift(tensor: Tensor, kind: str, axes: tuple[int, ...]) -> Tensor | None:
    """The x of `x - kind(x)`."""
    operands = operands_of(tensor, "sub")
    return operands[0] if operands and _reduced(operands[1], kind) == (operands[0], axes) else None


def _norm(tensor: Tensor) -> tuple[str, Tensor] | None:
    """d / sqrt(mean(d * d) + epsilon), where d is x or x - mean(x)."""
    if not (quotient := _quotient(tensor)) or not operands_of(quotient[1], "sqrt"):
        return None
    deviation, spread = quotient
    variance, epsilon = with_scalar(spread.inputs[0], "add")
    square, axes = _reduced(variance, "mean")
    if square is None or operands_of(square, "mul") != (deviation, deviation):
        return None
    x = _before_shift(deviation, "mean", axes)
    result = build.normalize(x or deviation, axes, epsilon or 0.0, centre=x is not None)
    return "LayerNormalization" if x else "RMSNormalization", result


def _softmax(tensor: Tensor) -> tuple[str, Tensor] | None:
    """e / sum(e), where e is exp(x - max(x))."""
    if not (quotient := _quotient(tensor)) or not operands_of(quotient[0], "exp"):
        return None
    weight, total = quotient
    summed, axes = _reduced(total, "sum")
    x = _before_shift(weight.inputs[0], "max", axes)
    return ("Softmax", build.softmax(x, axes)) if x and summed is weight else None


def _log_softmax(tensor: Tensor) -> tuple[str, Tensor] | None:
    """d - log(sum(exp(d))), where d is x - max(x)."""
    if not (operands := operands_of(tensor, "sub")) or not operands_of(operands[1], "log"):
        return None
    shifted, logarithm = operands
    summed, axes = _reduced(logarithm.inputs[0], "sum")
    x = summed and operands_of(summed, "exp") == (shifted,) and _before_shift(shifted, "max", axes)
    return ("LogSoftmax", build.softmax(x, axes, log=True)) if x else None
