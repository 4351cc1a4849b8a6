"""The windows that a convolution slides over an image."""

from dataclasses import dataclass
from typing import NamedTuple

from trivet.compiler.ir import Size, capacity, static
from trivet.compiler.kernels.problem import LoadFunction


class ConvAxis(NamedTuple):
    """How windows slide along one axis of an image."""

    positions: Size
    taps: int
    stride: int
    dilation: int
    padding: Size  # The zeros before the first pixel.

    def span(self, positions: int) -> int:
        """How many pixels this many adjacent windows cover."""
        return (positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class ConvWindows:
    """The im2col matrix of a batch of images. It has a row for each window, with the channels of each tap in turn."""

    image: LoadFunction  # Its coordinates are the image, the pixel along each axis, and the channel.
    axes: tuple[ConvAxis, ...]
    margins: tuple[int, int]  # How many elements at the start and at the end of each row of taps are zero.
    groups: int = 1  # Each group of channels has a matrix of its own.

    @property
    def channels(self) -> int:
        """Of one group."""
        return static(self.image.shape[-1]) // self.groups

    @property
    def traits(self) -> tuple[int, ...]:
        return tuple(capacity(number) for axis in self.axes for number in axis[:4])
