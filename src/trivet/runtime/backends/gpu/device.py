"""A GPU as a device, through nothing but its vendor's driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, cast

from numpy.typing import NDArray

from trivet.errors import DeviceError
from trivet.runtime import dlpack, host
from trivet.runtime.backends.gpu import tensor_maps
from trivet.runtime.backends.gpu.capture import CAPTURING, capture
from trivet.runtime.backends.gpu.context import Context, Handle, address
from trivet.runtime.backends.gpu.driver import Driver, DriverError, LaunchAttribute, LaunchConfig, Vendor
from trivet.runtime.backends.gpu.exchange import Exchange
from trivet.runtime.backends.gpu.results import Results
from trivet.runtime.backends.gpu.staging import Staging
from trivet.runtime.device import Call, DeviceInfo, Resource, RoundTrip, Span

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


@dataclass(frozen=True)
class _Trip:
    """Enters the context once, and queues the copies of several outputs before it waits for the first."""

    context: Context
    staging: Staging
    pinned: Collection[range]
    inputs: Sequence[Span]
    replay: Callable[[], None]
    outputs: Sequence[Span]

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        with self.context:
            self.staging.upload(self.inputs, inputs, self.pinned)
            self.replay()
            self.staging.download(self.outputs, outputs)

    def release(self) -> None:
        """It owns nothing."""


class GpuDevice:
    """Queues all work on one stream, and copies through one block of pinned memory."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.info = _describe(driver, index)
        if self.info.problem:
            raise DeviceError(f"Can't use {self.info.name} ({self.info.description}). {self.info.problem}")
        self._driver, self._index = driver, index
        self._constants = driver.vendor.constants
        with self._needing():
            self._context = context = Context(driver, driver.get("device_get", index))
        self._stream = context.stream
        self._pinned: list[range] = []
        self._closing = contextlib.ExitStack()
        self._closing.callback(context.close)
        self._finalizer = weakref.finalize(self, self._closing.close)
        self._finalizer.atexit = False  # Another thread may still be using it.
        try:
            with context, self._needing():
                self._staging = Staging(driver, context)
                self._events = [context.create("event_create", 0, destroy="event_destroy").value for _ in range(2)]
        except BaseException:
            self.close()
            raise

    def allocate(self, nbytes: int) -> Resource:
        with self._context, self._needing(nbytes):
            size = min(max(nbytes, 1), 1 << 62)  # The driver refuses 0, and ctypes would wrap a vast size round.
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
            with CAPTURING:
                graph = capture(self._driver, self._context, calls, self._launch)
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
            self._staging.synchronize()
            return float(self._driver.get("event_elapsed", start, end)) / 1e3

    def record_trip(self, inputs: Sequence[Span], recording: Resource, outputs: Sequence[Span]) -> RoundTrip:
        replay = functools.partial(self._driver.call, "replay_launch", cast(Handle, recording).value, self._stream)
        return _Trip(self._context, self._staging, self._pinned, inputs, replay, outputs)

    @contextlib.contextmanager
    def pinned(self, array: NDArray[Any]) -> Iterator[None]:
        """Meanwhile, trips read inputs that lie within this contiguous array from where they are."""
        addresses = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        with self._context:
            self._driver.call("pin", addresses.start, len(addresses), 0)
            handle = self._context.own(addresses.start, "unpin")
            handle.needs = array
            self._pinned.append(addresses)
        try:
            yield
        finally:
            self._pinned.remove(addresses)
            handle.release()

    @functools.cached_property
    def exchange(self) -> Exchange:
        place = dlpack.KINDS[self.info.backend], self._index
        results = Results(self._driver, self._driver.get("device_get", self._index), place)
        self._closing.callback(results.close)
        return Exchange(self._driver, self._context, self._staging, results)

    def close(self) -> None:
        """Free all that was made on this device, except results that are still in use."""
        self._finalizer()

    def _launch(self, call: Call, dependent_launch: bool) -> None:
        function, grid, block = cast(_Kernel, call.kernel).function, (call.grid, 1, 1), (call.threads, 1, 1)
        addresses = [c_uint64(address(span)) for span in call.arguments]
        maps = [tensor_maps.encode(self._driver, each, addresses[each.argument].value) for each in call.maps]
        pointers = [*map(ctypes.addressof, addresses), *map(ctypes.addressof, maps)]
        parameters = (c_void_p * len(pointers))(*pointers)
        since = self._driver.vendor.overlap_version
        if dependent_launch and since is not None and self._driver.version >= since:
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
