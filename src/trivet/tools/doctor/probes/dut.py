"""The device under test (DUT): what the probe steps need of a device, whatever its API."""

from typing import Literal, Protocol

import numpy as np

from trivet.tools.doctor.probes.checksum import Words

BufferName = Literal["host", "first", "second"]
"""The three test buffers: one in pinned host memory, and two on the device."""

HOST_BYTES = 64 << 20
_DEVICE_BYTES = 1 << 30  # Far larger than any cache.
_CHECKED_BYTES = 16 << 20


class SkipError(Exception):
    """A step can't run, for a reason that is not a fault of the machine."""


class WrongResultError(Exception):
    """The device gave a wrong result."""


class CheckedMatmul(Protocol):
    """A matmul whose right result is known."""

    flops: int
    dtype: str
    method: str

    def time(self) -> float:
        """Run it once, and return the seconds that it took on the device."""

    def correct(self) -> bool: ...


class DeviceUnderTest(Protocol):
    """An open device with its test buffers."""

    nbytes: int  # The size of each buffer on the device.

    def write(self, words: Words) -> None:
        """Upload words to the start of the first buffer."""

    def read(self, buffer: BufferName, count: int) -> Words: ...

    def copy(self, source: BufferName, target: BufferName) -> float:
        """Copy as much as fits in both buffers, and return the bytes per second."""

    def copy_on_device(self) -> float:
        """Copy the first buffer to the second at full memory bandwidth, and return the bytes per second."""

    def run_checksum(self, count: int, rounds: int) -> None:
        """Run the checksum kernel on the first `count` words of the first buffer."""

    def matmul(self) -> CheckedMatmul: ...


def buffer_bytes(memory_bytes: int) -> int:
    """The size for a test buffer: a power of two that leaves most of the memory to other programs."""
    return min(1 << max(memory_bytes // 8, 1 << 20).bit_length() - 1, _DEVICE_BYTES)


def pattern(dut: DeviceUnderTest, seed: int = 0) -> Words:
    return np.random.default_rng(seed).integers(0, 2**32, min(dut.nbytes, _CHECKED_BYTES) // 4, np.uint32)


def compare(found: Words, expected: Words, what: str) -> None:
    if wrong := np.count_nonzero(found != expected):
        raise WrongResultError(f"{wrong:,} of {len(expected):,} words were wrong after {what}.")
