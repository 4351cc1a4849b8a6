"""Small constructions that several of these families share."""

from collections.abc import Callable

from trivet.compiler.graph import Tensor, build


def per_channel(parameter: Tensor, x: Tensor, name: str) -> Tensor:
    """The parameter, which must have one value for each position along the last axis of `x`."""
    build.require(x.rank > 0, "it can't take a scalar")
    return build.relabel(parameter, x.shape[-1:], f"its {name} needs the shape {list(x.shape[-1:])}")


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return build.add(x, per_channel(bias, x, "bias")) if bias else x


def in_layout(x: Tensor, channels_last: int, channels_first_op: Callable[[Tensor], Tensor]) -> Tensor:
    """One of ONNX's ops on an image that may have its channels last."""
    if not channels_last:
        return channels_first_op(x)
    return build.move_axis(channels_first_op(build.move_axis(x, -1, 1)), 1, -1)
