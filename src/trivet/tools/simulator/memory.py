"""Device memory, and the guarded copies of it that a kernel is given."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trivet.errors import DeviceError, OutOfMemoryError
from trivet.runtime.device import Span
from trivet.tools.simulator.library import scheduler

Bytes = NDArray[np.uint8]

POISON = 0xFF
"""A NaN in every floating-point type."""

_GUARD_BYTES = 1 << 28
_WIDEST_ACCESS = 16


class SimulatedAllocation:
    def __init__(self, nbytes: int) -> None:
        self.data: Bytes | None = np.full(nbytes, POISON, np.uint8)

    def release(self) -> None:
        self.data = None


def view(span: Span) -> Bytes:
    if not isinstance(span.memory, SimulatedAllocation) or span.memory.data is None:
        raise DeviceError("The simulator was given memory that is released, or is another device's.")
    data, stop = span.memory.data, span.offset + span.nbytes
    if not 0 <= span.offset <= stop <= data.size:
        raise DeviceError(f"Bytes {span.offset} to {stop} lie outside their allocation of {data.size} bytes.")
    return data[span.offset : stop]


@dataclass
class AliasSet:
    """The union of arguments that overlap. They share one copy, so that they alias as they would on a device."""

    span: Span
    arguments: dict[int, Span] = field(default_factory=dict)


def alias_sets(arguments: Sequence[Span]) -> list[AliasSet]:
    found: list[AliasSet] = []
    for index, span in sorted(enumerate(arguments), key=lambda item: (id(item[1].memory), item[1].offset)):
        last = found[-1].span if found else None
        if last and last.memory is span.memory and span.offset < last.offset + last.nbytes:
            found[-1].span = Span(last.memory, last.offset, max(last.nbytes, span.offset + span.nbytes - last.offset))
        else:
            found.append(AliasSet(span))
        found[-1].arguments[index] = span
    return found


class GuardedPages:
    """`nbytes` of poison in pages of their own, between guards that trap.

    The data lies against the first guard or, if `at_end`, the last, as closely as alignment allows. Gaps are poison.
    """

    def __init__(self, nbytes: int, offset: int, at_end: bool) -> None:
        lead = offset % _WIDEST_ACCESS
        size = (lead + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE + mmap.PAGESIZE
        self.base: int = scheduler().trivet_map(size, _GUARD_BYTES)
        if not self.base:
            raise OutOfMemoryError(f"The simulator can't map {size} bytes and their guards. Free some host memory.")
        self.pages: Bytes = np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(self.base))
        self.pages.fill(POISON)
        start = lead + ((size - lead - nbytes) // _WIDEST_ACCESS * _WIDEST_ACCESS if at_end else 0)
        self.data = self.pages[start : start + nbytes]
        self.address = self.base + start

    def make_read_only(self) -> None:
        if scheduler().trivet_make_read_only(self.base, self.pages.size):
            raise DeviceError("The system refused to make the simulator's memory read-only.")

    def covers(self, address: int) -> bool:
        """Whether `address` is in the pages or their guards."""
        return -_GUARD_BYTES <= address - self.base < self.pages.size + _GUARD_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        scheduler().trivet_unmap(self.base, self.pages.size, _GUARD_BYTES)
        del self.pages, self.data  # A debugger that showed them would crash.
