"""Results that stay on a GPU, and the memory behind them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivet.runtime import dlpack, host
from trivet.runtime.backends.gpu.capture import CAPTURING
from trivet.runtime.backends.gpu.context import Context, Handle
from trivet.runtime.backends.gpu.driver import Driver, DriverError

_MOST_RETIRED = 64
_MOST_RETIRED_BYTES = 256 << 20


@dataclass(frozen=True)
class Block:
    nbytes: int
    memory: Handle
    filled: Handle  # An event, recorded after each write.

    def release(self) -> None:
        """The driver waits for the whole GPU before it frees memory."""
        self.memory.release()
        self.filled.release()


class Results:
    """Blocks for results, in a context that lasts as long as any of them.

    A consumer may drop a result while kernels still read it, on streams that DLPack does not tell of. So its block is
    only retired. Once enough are, one wait for the whole GPU makes them all fit for use again.
    """

    def __init__(self, driver: Driver, device: int, place: dlpack.Place) -> None:
        self.place = place
        self._driver, self._context = driver, Context(driver, device)
        weakref.finalize(self, self._context.close).atexit = False
        self._retired: deque[Block] = deque()  # Any thread may add to it, at any moment.
        self._idle: dict[int, list[Block]] = {}
        self._closed = False

    def take(self, nbytes: int) -> Block:
        if not self._idle.get(nbytes):
            retired = self._retired.copy()
            if len(retired) >= _MOST_RETIRED or sum(block.nbytes for block in retired) >= _MOST_RETIRED_BYTES:
                self._recycle()
        if idle := self._idle.get(nbytes):
            return idle.pop()
        if block := self._allocate(nbytes):
            return block
        self._free()
        if block := self._allocate(nbytes):
            return block
        raise host.out_of_memory(dlpack.describe(self.place), nbytes)

    def retire(self, block: Block) -> None:
        self._retired.append(block)
        if self._closed:
            self._free()

    def hold_back(self, stream: int, block: Block) -> None:
        """Make a consumer's stream wait until the block is filled."""
        with self._context:
            self._driver.call("stream_wait", stream, block.filled.value, 0)

    def close(self) -> None:
        """Free the spare blocks now, and each of the others when its result dies."""
        self._closed = True
        self._free()

    def _allocate(self, nbytes: int) -> Block | None:
        constants = self._driver.vendor.constants
        with self._context:
            try:
                memory = self._context.create("memory_allocate", max(nbytes, 1), destroy="memory_free")
            except DriverError as error:
                if error.status == constants.out_of_memory:
                    return None
                raise
            filled = self._context.create("event_create", constants.event_untimed, destroy="event_destroy")
        return Block(nbytes, memory, filled)

    def _recycle(self) -> None:
        """Blocks that stayed idle since the last time have sizes that are out of use, so they are freed."""
        self._free_idle()
        blocks = list(self._drain())
        with self._context, CAPTURING:
            self._driver.call("context_synchronize")
        for block in blocks:
            self._idle.setdefault(block.nbytes, []).append(block)

    def _free(self) -> None:
        self._free_idle()
        for block in self._drain():
            block.release()

    def _free_idle(self) -> None:
        idle, self._idle = self._idle, {}
        for blocks in idle.values():
            for block in blocks:
                block.release()

    def _drain(self) -> Iterator[Block]:
        with suppress(IndexError):
            while True:
                yield self._retired.popleft()


class DeviceTensor:
    """A result on a GPU. Take it without a copy through DLPack, as `torch.from_dlpack` does."""

    def __init__(self, results: Results, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._results, self._block = results, block
        self.shape, self.dtype, self.device = shape, dtype, dlpack.describe(results.place)
        weakref.finalize(self, results.retire, block).atexit = False

    def __dlpack_device__(self) -> dlpack.Place:
        return self._results.place

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: dlpack.Place | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule whose data is ready in the order of `stream`: None for the default one, or -1 for no wait."""
        place = self._results.place
        if copy or (dl_device is not None and tuple(dl_device) != place):
            raise BufferError(f"This tensor is only lent where it lies, on {self.device}. Take it there, then copy it.")
        if stream != -1:
            self._results.hold_back(stream or 0, self._block)
        return dlpack.lend(self, self._block.memory.value, self.shape, self.dtype, place, max_version)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype.name} {list(self.shape)} on {self.device})"
