"""A GPU as a device, through nothing but its vendor's driver."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, cast

from numpy.typing import NDArray

from trivet.artifact import ALIGNMENT
from trivet.errors import DeviceError
from trivet.runtime import host, tensor_maps
from trivet.runtime.context import Context, Handle
from trivet.runtime.device import Call, DeviceInfo, Resource, Span
from trivet.runtime.driver import Driver, DriverError, LaunchAttribute, LaunchConfig, Vendor

STAGING_BYTES = 16 << 20
_UPLOAD_BYTES = 1 << 20  # One piece crosses the bus while the next is staged.
_DEFAULT_SHARED_LIMIT = 48 << 10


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


@dataclass
class _Kernel:
    module: Handle
    function: int
    shared_limit: int = _DEFAULT_SHARED_LIMIT

    def release(self) -> None:
        self.module.release()


class GpuDevice:
    """Queues all work on one stream, and copies through one block of pinned memory."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.info = _describe(driver, index)
        if self.info.problem:
            raise DeviceError(f"Can't use {self.info.name} ({self.info.description}). {self.info.problem}")
        self._driver = driver
        self._constants = driver.vendor.constants
        with self._needing():
            self._context = context = Context(driver, driver.get("device_get", index))
        self._stream = context.stream
        self._finalizer = weakref.finalize(self, context.close)
        self._finalizer.atexit = False  # Another thread may still be using it.
        try:
            with context, self._needing():
                self._staging = context.create("pinned_allocate", STAGING_BYTES, 0, destroy="pinned_free").value
                self._events = [context.create("event_create", 0, destroy="event_destroy").value for _ in range(2)]
        except BaseException:
            self.close()
            raise
        self._staged = 0  # The bytes at the start of the staging block that queued uploads may still read.

    def allocate(self, nbytes: int) -> Resource:
        with self._context, self._needing(nbytes):
            size = min(max(nbytes, 1), 1 << 62)  # The driver refuses 0, and ctypes would wrap a vast size round.
            return self._context.create("memory_allocate", size, destroy="memory_free")

    def fill(self, span: Span, byte: int) -> None:
        if span.nbytes:
            with self._context:
                self._driver.call("fill", _address(span), byte, span.nbytes, self._stream)

    def upload(self, span: Span, array: NDArray[Any]) -> None:
        source, target = array.ctypes.data, _address(span)
        with self._context:
            for offset, nbytes in _pieces(span, array, _UPLOAD_BYTES):
                if self._staged + nbytes > STAGING_BYTES:
                    self._synchronize()
                staging = self._staging + self._staged
                self._staged += nbytes + -nbytes % ALIGNMENT
                ctypes.memmove(staging, source + offset, nbytes)
                self._driver.call("upload", target + offset, staging, nbytes, self._stream)

    def download(self, span: Span, array: NDArray[Any]) -> None:
        source, target = _address(span), array.ctypes.data
        with self._context:
            for offset, nbytes in _pieces(span, array, STAGING_BYTES):
                # All of the block is free for this copy, since the stream runs it after the queued uploads.
                self._staged = STAGING_BYTES
                self._driver.call("download", self._staging, source + offset, nbytes, self._stream)
                self._synchronize()
                ctypes.memmove(target + offset, self._staging, nbytes)

    def load(self, binary: bytes, entry: str) -> Resource:
        with self._context, self._needing():
            module = self._context.create("module_load", binary, destroy="module_unload")
            module.needs = binary  # HIP does not promise to copy it.
            try:
                return _Kernel(module, self._driver.get("function_get", module.value, entry.encode()))
            except BaseException:
                module.release()
                raise

    def record(self, calls: Sequence[Call]) -> Resource:
        with self._context, self._needing():
            limit = self._constants.function_shared_limit
            for call in calls:
                kernel = cast(_Kernel, call.kernel)
                if limit is not None and call.shared_bytes > kernel.shared_limit:
                    self._driver.call("function_set", kernel.function, limit, call.shared_bytes)
                    kernel.shared_limit = call.shared_bytes
            graph = self._capture([call for call in calls if call.grid])
            try:
                return self._context.create("replay_create", graph.value, 0, destroy="replay_destroy")
            finally:
                graph.release()

    def replay(self, recording: Resource) -> None:
        with self._context:
            self._driver.call("replay_launch", cast(Handle, recording).value, self._stream)

    def time(self, recording: Resource) -> float:
        call, stream, (start, end) = self._driver.call, self._stream, self._events
        replay = cast(Handle, recording).value
        with self._context:
            call("replay_upload", replay, stream)  # Or the first launch would include it.
            call("event_record", start, stream)
            call("replay_launch", replay, stream)
            call("event_record", end, stream)
            self._synchronize()
            return float(self._driver.get("event_elapsed", start, end)) / 1e3

    def close(self) -> None:
        """Free all that was made on this device."""
        self._finalizer()

    def _synchronize(self) -> None:
        self._driver.call("stream_synchronize", self._stream)
        self._staged = 0

    def _capture(self, calls: Sequence[Call]) -> Handle:
        self._driver.call("capture_begin", self._stream, self._constants.capture_relaxed)
        try:
            for index, call in enumerate(calls):
                self._launch(call, overlaps=call.overlaps and index > 0)
        except BaseException:
            with contextlib.suppress(DriverError):  # The launch's error says more.
                self._end_capture().release()
            raise
        return self._end_capture()

    def _end_capture(self) -> Handle:
        graph = c_void_p()
        self._driver.call("capture_end", self._stream, graph)
        return self._context.own(cast(int, graph.value), destroy="graph_destroy")

    def _launch(self, call: Call, overlaps: bool) -> None:
        function, grid, block = cast(_Kernel, call.kernel).function, (call.grid, 1, 1), (call.threads, 1, 1)
        addresses = [c_uint64(_address(span)) for span in call.arguments]
        maps = [tensor_maps.encode(self._driver, each, addresses[each.argument].value) for each in call.maps]
        pointers = [*map(ctypes.addressof, addresses), *map(ctypes.addressof, maps)]
        parameters = (c_void_p * len(pointers))(*pointers)
        since = self._driver.vendor.overlap_version
        if overlaps and since is not None and self._driver.version >= since:
            overlap = LaunchAttribute(id=self._constants.launch_overlap, value=(1,))
            config = LaunchConfig(grid, block, call.shared_bytes, self._stream, ctypes.pointer(overlap), 1)
            self._driver.call("launch_configured", config, function, parameters, None)
        else:
            self._driver.call("launch", function, *grid, *block, call.shared_bytes, self._stream, parameters, None)

    @contextlib.contextmanager
    def _needing(self, nbytes: int | None = None) -> Iterator[None]:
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


def _address(span: Span) -> int:
    return cast(Handle, span.memory).value + span.offset


def _pieces(span: Span, array: NDArray[Any], most: int) -> Iterator[tuple[int, int]]:
    """The offset and size of each part of a copy."""
    if array.nbytes != span.nbytes or not array.flags.c_contiguous:
        raise ValueError(f"Expected a contiguous array of {span.nbytes} bytes.")
    return ((offset, min(most, span.nbytes - offset)) for offset in range(0, span.nbytes, most))
