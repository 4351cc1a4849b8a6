"""A GPU as a device, through nothing but its vendor's driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from ctypes import c_size_t
from dataclasses import dataclass
from typing import Any, cast

from numpy.typing import NDArray

from trivet.errors import DeviceError
from trivet.runtime import dlpack, host
from trivet.runtime.artifact.sizing import LaunchSizes
from trivet.runtime.backends.gpu.allocator import CachingAllocator
from trivet.runtime.backends.gpu.context import Context, address
from trivet.runtime.backends.gpu.copy_queue import StreamCopyQueue
from trivet.runtime.backends.gpu.driver import Driver, DriverError, Vendor
from trivet.runtime.backends.gpu.interop import DlpackInterop
from trivet.runtime.backends.gpu.recording import Function, GpuRecording, PreparedCalls
from trivet.runtime.device import Call, DeviceInfo, HostLoop, Resource, RoundTrip, Span, sizes_of
from trivet.runtime.staging import Staging


@dataclass(frozen=True)
class GpuBackend:
    vendor: Vendor

    def devices(self) -> list[DeviceInfo]:
        try:
            driver = Driver(self.vendor)
            return [_describe(driver, index) for index in range(driver.get("device_count"))]
        except DeviceError as error:
            backend, description = self.vendor.backend, f"{self.vendor.name} GPU"
            cards = range(host.count_display_cards(self.vendor.pci_id))
            return [DeviceInfo(f"{backend}:{index}", backend, description, 0, (), str(error)) for index in cards]

    def open(self, index: int) -> GpuDevice:
        driver = Driver(self.vendor)
        if index >= (count := driver.get("device_count")):
            raise DeviceError(
                f"There is no device {self.vendor.backend}:{index}: the {self.vendor.name} driver sees {count}. "
                "`trivet devices` lists them."
            )
        return GpuDevice(driver, index)


class GpuDevice:
    """Queues all work on one stream, and copies through one staging buffer."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.info = _describe(driver, index)
        if self.info.problem:
            raise DeviceError(f"Can't use {self.info.name} ({self.info.description}). {self.info.problem}")
        self._driver, self._index = driver, index
        self._constants = driver.vendor.constants
        with self._allocating():
            self._context = context = Context(driver, driver.get("device_get", index))
        self._stream = context.stream
        self._pinned: list[range] = []
        self._closing = contextlib.ExitStack()
        self._closing.callback(context.close)
        self._finalizer = weakref.finalize(self, self._closing.close)
        self._finalizer.atexit = False  # Another thread may still be using it.
        try:
            with context, self._allocating():
                self._staging = Staging(StreamCopyQueue(driver, context))
                self._staging.grow()
                self._events = [context.create_event(timed=True).value for _ in range(2)]
        except BaseException:
            self.close()
            raise

    def allocate(self, nbytes: int) -> Resource:
        with self._context, self._allocating(nbytes):
            size = min(max(nbytes, 1), 1 << 62)  # The driver refuses 0, and ctypes would truncate a huge size.
            return self._context.create("memory_allocate", size, destroy="memory_free")

    def fill(self, span: Span, byte: int) -> None:
        if span.nbytes:
            with self._context:
                self._driver.call("fill", address(span), byte, span.nbytes, self._stream)

    def upload(self, span: Span, array: NDArray[Any]) -> None:
        with self._context:
            self._staging.upload([span], [array])

    def download(self, span: Span, array: NDArray[Any]) -> None:
        with self._context:
            self._staging.download([span], [array])

    def load(self, binary: bytes, entry: str) -> Resource:
        with self._context, self._allocating():
            module = self._context.create("module_load", binary, destroy="module_unload")
            module.keep_alive = binary  # HIP does not promise to copy it.
            try:
                return Function(module, self._driver.get("function_get", module.value, entry.encode()))
            except BaseException:
                module.release()
                raise

    def record(self, calls: Sequence[Call]) -> Resource:
        with self._context, self._allocating():
            prepared = PreparedCalls(self._driver, self._context, calls, self._allocating)
            recording = GpuRecording(prepared, sizes_of(calls))
            recording.graph()
            return recording

    def resize(self, recording: Resource, sizes: LaunchSizes) -> Resource:
        return GpuRecording(cast(GpuRecording, recording).prepared, sizes)

    def replay(self, recording: Resource) -> None:
        with self._context:
            cast(GpuRecording, recording).replay()

    def time(self, recording: Resource) -> float:
        call, stream, (start, end) = self._driver.call, self._stream, self._events
        with self._context:
            graph = cast(GpuRecording, recording).graph()
            call("graph_upload", graph, stream)  # Otherwise the first launch's time would include the upload.
            call("event_record", start, stream)
            call("graph_launch", graph, stream)
            call("event_record", end, stream)
            self._staging.synchronize()
            return float(self._driver.get("event_elapsed", start, end)) / 1e3

    def round_trip(self, inputs: Sequence[Span], outputs: Sequence[Span], owner: contextlib.ExitStack) -> RoundTrip:
        """It enters the context once, and queues the copies of several outputs before it waits for the first."""

        def run(sources: Sequence[NDArray[Any]], recording: Resource, targets: Sequence[NDArray[Any]]) -> None:
            self._staging.upload(inputs, sources, self._pinned)
            cast(GpuRecording, recording).replay()
            self._staging.download(outputs, targets)

        with self._context, self._allocating():
            self._staging.grow(inputs, outputs)
        return functools.partial(self._context.run, run)

    def run_ahead(self, recordings: Sequence[Resource], loop: HostLoop) -> None:
        def replay() -> None:
            for recording in recordings:
                cast(GpuRecording, recording).replay()

        self._context.run(self._staging.run_ahead, replay, loop)

    @contextlib.contextmanager
    def pinned(self, array: NDArray[Any]) -> Iterator[None]:
        """Page-lock a contiguous array for the block. Round trips then upload inputs within it without staging them."""
        addresses = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        with self._context:
            self._driver.call("host_register", addresses.start, len(addresses), 0)
            handle = self._context.own(addresses.start, "host_unregister")
            handle.keep_alive = array
            self._pinned.append(addresses)
        try:
            yield
        finally:
            self._pinned.remove(addresses)
            handle.release()

    @functools.cached_property
    def interop(self) -> DlpackInterop:
        dl_device = dlpack.DEVICE_TYPES[self.info.backend], self._index
        allocator = CachingAllocator(self._driver, self._driver.get("device_get", self._index), dl_device)
        self._closing.callback(allocator.close)
        return DlpackInterop(self._driver, self._context, self._staging, allocator)

    def close(self) -> None:
        """Free all that was made on this device, except results that are still in use."""
        self._finalizer()

    @contextlib.contextmanager
    def _allocating(self, nbytes: int | None = None) -> Iterator[None]:
        """Turn the driver's out of memory into Trivet's, with figures if the size of the request is known."""
        try:
            yield
        except DriverError as error:
            if error.status != self._constants.out_of_memory:
                raise
            free = None if nbytes is None else self._driver.get("memory_info", c_size_t())
            raise host.out_of_memory(f"{self.info.name} ({self.info.description})", nbytes, free) from error


def _describe(driver: Driver, index: int) -> DeviceInfo:
    device, backend = driver.get("device_get", index), driver.vendor.backend
    name = ctypes.create_string_buffer(256)
    driver.call("device_name", name, len(name), device)
    try:
        targets, problem = driver.vendor.targets(driver, device), None
    except DeviceError as error:
        targets, problem = (), str(error)
    memory = driver.get("device_memory", device)
    return DeviceInfo(f"{backend}:{index}", backend, name.value.decode(errors="replace"), memory, targets, problem)
