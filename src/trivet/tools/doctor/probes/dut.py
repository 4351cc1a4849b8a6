"""What the steps need of a device, whatever its API."""

from typing import Literal, Protocol

import numpy as np

from trivet.diagnosis.results import DeviceProbe
from trivet.tools.doctor.probes.checksum import Words

BufferName = Literal["host", "first", "second"]
"""A rig's three buffers: pinned memory, and two on the device."""

HOST_BYTES = 64 << 20
_DEVICE_BYTES = 1 << 30  # Far larger than any cache.
_CHECKED_BYTES = 16 << 20


class SkipError(Exception):
    """A step can't be made, through no fault of the machine's."""


class WrongResultError(Exception):
    """The device gave a wrong result."""


class CheckedMatmul(Protocol):
    """A multiplication of matrices whose result is known."""

    flops: int
    dtype: str
    method: str

    def time(self) -> float:
        """Run it once, and give the device's seconds."""

    def correct(self) -> bool: ...


class DeviceUnderTest(Protocol):
    """Making one opens the device and allocates its buffers."""

    nbytes: int  # Of each buffer on the device.

    def write(self, words: Words) -> None:
        """To the start of the first buffer."""

    def read(self, buffer: BufferName, count: int) -> Words: ...

    def copy(self, source: BufferName, target: BufferName) -> float:
        """Copy as much as fits, and give the bytes a second."""

    def copy_on_device(self) -> float:
        """The same from the first buffer to the second, as fast as the device's memory allows."""

    def run_checksum(self, count: int, rounds: int) -> None:
        """Run the kernel on the first buffer."""

    def matmul(self) -> CheckedMatmul: ...


class ComputeApi(Protocol):
    def devices(self) -> list[DeviceProbe]:
        """Only their names, and whether they are software, so that one broken card does not hide the rest."""

    def describe(self, index: int) -> DeviceProbe: ...

    def open(self, index: int) -> DeviceUnderTest: ...


def buffer_bytes(memory_bytes: int) -> int:
    """A power of two that leaves most of the memory to others."""
    return min(1 << max(memory_bytes // 8, 1 << 20).bit_length() - 1, _DEVICE_BYTES)


def pattern(dut: DeviceUnderTest, seed: int = 0) -> Words:
    return np.random.default_rng(seed).integers(0, 2**32, min(dut.nbytes, _CHECKED_BYTES) // 4, np.uint32)


def compare(found: Words, expected: Words, what: str) -> None:
    if wrong := np.count_nonzero(found != expected):
        raise WrongResultError(f"{wrong:,} of {len(expected):,} words were wrong after {what}.")
