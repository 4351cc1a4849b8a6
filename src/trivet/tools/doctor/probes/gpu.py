"""A CUDA or ROCm device under test. It calls the driver directly, so Trivet needs no target for the card."""

from __future__ import annotations

import ctypes
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from trivet.runtime.backends.gpu.context import Context
from trivet.runtime.backends.gpu.driver import Driver
from trivet.tools.doctor.probes import checksum
from trivet.tools.doctor.probes.checksum import Words
from trivet.tools.doctor.probes.dut import HOST_BYTES, BufferName, CheckedMatmul, buffer_bytes, compare, pattern

_STREAMS = 4
_STREAM_ROUNDS = 1_000_003  # This takes milliseconds, so the cost of a launch is negligible.


class GpuUnderTest(ABC):
    """A device with its test buffers. They are never freed, because the process ends when the test does."""

    def __init__(self, driver: Driver, index: int, architecture: str) -> None:
        self._driver, self._index, self._architecture = driver, index, architecture
        self._device = driver.get("device_get", index)
        self._context = Context(driver, self._device)
        self._stream = self._context.stream
        self.nbytes = buffer_bytes(self._get("memory_info", c_size_t()))
        self._host_bytes = min(self.nbytes, HOST_BYTES)
        self._handle = self._get("context_get")
        self._events = [self._get("event_create", 0) for _ in range(2)]
        self.addresses: dict[BufferName, int] = {
            "host": self._get("pinned_allocate", self._host_bytes, 0),
            "first": self._get("memory_allocate", self.nbytes),
            "second": self._get("memory_allocate", self.nbytes),
        }
        self._host: Words = np.ctypeslib.as_array(
            (c_uint32 * (self._host_bytes // 4)).from_address(self.addresses["host"])
        )

    def write(self, words: Words) -> None:
        self._host[: len(words)] = words
        self._queue_copy("host", "first", words.nbytes)
        self._call("stream_synchronize", self._stream)

    def read(self, buffer: BufferName, count: int) -> Words:
        self._host[:count] = 0
        self._queue_copy(buffer, "host", 4 * count)
        self._call("stream_synchronize", self._stream)
        return self._host[:count].copy()

    def copy(self, source: BufferName, target: BufferName) -> float:
        nbytes = self._host_bytes if "host" in (source, target) else self.nbytes
        return nbytes / self._time_warm(lambda: self._queue_copy(source, target, nbytes))

    def copy_on_device(self) -> float:
        return self.copy("first", "second")

    def run_checksum(self, count: int, rounds: int) -> None:
        self.launch(self._checksum, count // checksum.THREADS, checksum.THREADS, self.addresses["first"], rounds)

    @abstractmethod
    def matmul(self) -> CheckedMatmul: ...

    def stream_speedup(self) -> float:
        """How much faster kernels run on four streams than on one. Each is one block, so any card fits them all."""
        words, flags = pattern(self)[: _STREAMS * checksum.THREADS], self._driver.vendor.constants.stream_non_blocking

        def run(streams: list[int | None]) -> float:
            self.write(words)
            start = time.perf_counter()
            for part, stream in enumerate(streams):
                address = self.addresses["first"] + 4 * part * checksum.THREADS
                self.launch(self._checksum, 1, checksum.THREADS, address, _STREAM_ROUNDS, stream)
            self._call("context_synchronize")
            seconds = time.perf_counter() - start
            wanted = np.concatenate([checksum.expected(part, _STREAM_ROUNDS) for part in np.split(words, _STREAMS)])
            compare(self.read("first", len(words)), wanted, f"kernels on {len(set(streams))} streams")
            return seconds

        apart = [self._get("stream_create", flags) for _ in range(_STREAMS)]
        in_turn, at_once = (min(run(streams) for _ in range(3)) for streams in ([self._stream] * _STREAMS, apart))
        return in_turn / at_once

    def enable_peer_access(self, peer: GpuUnderTest) -> bool:
        """Turn on direct access to a peer's memory, if the machine allows it."""
        if direct := bool(self._get("peer_possible", self._device, peer._device)):
            self._call("peer_enable", peer._handle, 0)
        return direct

    def copy_to_peer(self, peer: GpuUnderTest) -> float:
        """Copy this device's first buffer to the peer's second, and return the bytes per second."""
        nbytes = min(self._host_bytes, peer.nbytes)
        ends = peer.addresses["second"], peer._handle, self.addresses["first"], self._handle
        return nbytes / self._time_warm(lambda: self._call("peer_copy", *ends, nbytes, self._stream))

    def function(self, image: bytes, entry: str) -> int:
        return int(self._get("function_get", self._get("module_load", image), entry.encode()))

    def launch(
        self, function: int, grid: int, threads: int, address: int, rounds: int, stream: int | None = None
    ) -> None:
        arguments = c_uint64(address), c_uint32(rounds)
        pointers = (c_void_p * 2)(*map(ctypes.addressof, arguments))
        self._call("launch", function, grid, 1, 1, threads, 1, 1, 0, stream or self._stream, pointers, None)

    def time(self, queue: Callable[[], None]) -> float:
        start, end = self._events
        self._call("event_record", start, self._stream)
        queue()
        self._call("event_record", end, self._stream)
        self._call("stream_synchronize", self._stream)
        return max(float(self._get("event_elapsed", start, end)) / 1e3, 1e-9)

    def _time_warm(self, queue: Callable[[], None]) -> float:
        """Queue the work twice and time the second run. The first keeps the GPU busy while the host queues it."""
        queue()
        return self.time(queue)

    @functools.cached_property
    def _checksum(self) -> int:
        self._image = self._build_checksum()  # It is kept alive, as HIP may not copy the code object.
        return self.function(self._image, checksum.ENTRY)

    @abstractmethod
    def _build_checksum(self) -> bytes: ...

    def _queue_copy(self, source: BufferName, target: BufferName, nbytes: int) -> None:
        name = "upload" if source == "host" else "download" if target == "host" else "copy"
        self._call(name, self.addresses[target], self.addresses[source], nbytes, self._stream)

    def _call(self, name: str, *arguments: object) -> None:
        with self._context:
            self._driver.call(name, *arguments)

    def _get(self, name: str, *arguments: object) -> Any:
        with self._context:
            return self._driver.get(name, *arguments)
