"""The windows that a convolution slides over an image."""

from dataclasses import dataclass
from typing import NamedTuple

from trivet.compiler.ir import Shape
from trivet.compiler.kernels.problem import Loader


class Axis(NamedTuple):
    """How windows slide along one axis of an image."""

    positions: int
    taps: int
    stride: int
    dilation: int
    before: int  # The padding, which is zeros.

    def span(self, positions: int) -> int:
        """How many pixels this many adjacent windows cover."""
        return (positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Windows:
    """A matrix with a row for each window of a batch of images, which holds the channels of each tap in turn."""

    image: Loader  # By image, place along each axis, and channel.
    axes: tuple[Axis, ...]
    margins: tuple[int, int]  # So many elements at the start and the end of each row of taps are zero.

    @property
    def shape(self) -> Shape:
        return tuple(parameter.extent for parameter in self.image.parameters)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def traits(self) -> tuple[int, ...]:
        return tuple(number for axis in self.axes for number in axis[:4])
