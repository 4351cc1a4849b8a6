"""Small questions that patterns ask of a tensor."""

from collections.abc import Iterator

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Tensor


def operands_of(tensor: Tensor, function: str) -> tuple[Tensor, ...]:
    """The operands of `tensor` if it is this elementwise function; else nothing."""
    return tensor.inputs if tensor.op == ops.Elementwise(function) else ()


def commuted(tensor: Tensor, function: str) -> tuple[tuple[Tensor, ...], ...]:
    """The operands in both orders, if `tensor` is this commutative function; else nothing."""
    return (tensor.inputs, tensor.inputs[::-1]) if operands_of(tensor, function) else ()


def with_scalar(tensor: Tensor, function: str) -> tuple[Tensor, float | None]:
    """x and c if `tensor` is the commutative `function` of x and a scalar c; else `tensor` and None."""
    for x, other in commuted(tensor, function):
        if (value := build.scalar_of(other)) is not None and x.shape == tensor.shape:
            return x, value
    return tensor, None


def unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """x and c such that `tensor` is x * c, by one multiplication or division; c is 1 if there is neither."""
    operands = operands_of(tensor, "div")
    if operands and operands[0].shape == tensor.shape and (divisor := build.scalar_of(operands[1])):
        return operands[0], 1 / divisor
    x, scale = with_scalar(tensor, "mul")
    return (tensor, 1.0) if scale is None else (x, scale)


def factors(tensor: Tensor) -> Iterator[tuple[float, Tensor, Tensor]]:
    """The ways to read `tensor` as scale * a * b, with the scale applied to the product, to a or to b."""
    product, scale = unscaled(tensor)
    for a, b in commuted(product, "mul"):
        yield scale, a, b
        yield scale * unscaled(a)[1], unscaled(a)[0], b
        yield scale * unscaled(b)[1], a, unscaled(b)[0]
