"""CUDA and ROCm, straight through the driver, so that a card that Trivet has no target for is checked too."""

from __future__ import annotations

import ctypes
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from trivet.diagnosis.results import DeviceProbe
from trivet.runtime.backends.gpu import cuda, rocm
from trivet.runtime.backends.gpu.context import Context
from trivet.runtime.backends.gpu.device import GpuDevice
from trivet.runtime.backends.gpu.driver import Driver, Vendor
from trivet.targets.amd import rocm_targets
from trivet.tools.doctor.probes import churn, hiprtc
from trivet.tools.doctor.probes.churn import Words
from trivet.tools.doctor.probes.products import CompiledProduct, RegisterProduct
from trivet.tools.doctor.probes.rig import HOST_BYTES, Place, Product, SkipError, buffer_bytes, compare, pattern

PROCESSORS, MEMORY_KHZ, MEMORY_BITS, MAJOR, MINOR = 16, 36, 37, 75, 76
"""Of `CUdevice_attribute`."""

_STREAMS = 4
_STREAM_ROUNDS = 1_000_003  # Milliseconds of work, beside which a launch is nothing.


def _extended(vendor: Vendor, **symbols: str) -> Vendor:
    context = vendor.signatures["context_set"][0]
    signatures = {
        "pci_address": (c_char_p, c_int, c_int),
        "peer_possible": (POINTER(c_int), c_int, c_int),
        "peer_enable": (context, c_uint),
        "peer_copy": (c_uint64, context, c_uint64, context, c_size_t, c_void_p),
    }
    return replace(vendor.extended(symbols, signatures), oldest_version=0)


CUDA = _extended(
    cuda.CUDA,
    pci_address="cuDeviceGetPCIBusId",
    peer_possible="cuDeviceCanAccessPeer",
    peer_enable="cuCtxEnablePeerAccess",
    peer_copy="cuMemcpyPeerAsync",
)
ROCM = _extended(
    rocm.ROCM,
    pci_address="hipDeviceGetPCIBusId",
    peer_possible="hipDeviceCanAccessPeer",
    peer_enable="hipDeviceEnablePeerAccess",
    peer_copy="hipMemcpyPeerAsync",
)


class GpuApi:
    def __init__(self, vendor: Vendor) -> None:
        self._vendor = vendor

    @functools.cached_property
    def _driver(self) -> Driver:
        return Driver(self._vendor)

    def devices(self) -> list[DeviceProbe]:
        return [DeviceProbe(f"{self._vendor.backend}:{index}") for index in range(self._driver.get("device_count"))]

    def describe(self, index: int) -> DeviceProbe:
        driver = self._driver
        device = driver.get("device_get", index)

        def text(name: str) -> str:
            driver.call(name, buffer := ctypes.create_string_buffer(256), len(buffer), device)
            return buffer.value.decode(errors="replace")

        found = DeviceProbe(
            f"{self._vendor.backend}:{index}",
            text("device_name"),
            pci_address=text("pci_address").lower(),
            memory_bytes=driver.get("device_memory", device),
        )
        if self._vendor.backend == "rocm":  # Its memory's clock does not say how many bits move in a cycle.
            driver.call("device_properties", properties := rocm.Properties(), device)
            return replace(found, architecture=properties.architecture.decode(errors="replace").partition(":")[0])
        major, minor, khz, bits = (
            driver.get("device_attribute", key, device) for key in (MAJOR, MINOR, MEMORY_KHZ, MEMORY_BITS)
        )
        peak = 2 * khz * 1e3 * bits / 8
        return replace(found, architecture=f"sm_{major}{minor}", memory_bytes_per_second=peak or None)

    def open(self, index: int) -> GpuRig:
        kind = CudaRig if self._vendor.backend == "cuda" else RocmRig
        return kind(self._driver, index, self.describe(index).architecture or "")


class GpuRig(ABC):
    """It frees nothing, since its process ends with it."""

    def __init__(self, driver: Driver, index: int, architecture: str) -> None:
        self._driver, self._index, self._architecture = driver, index, architecture
        self._device = driver.get("device_get", index)
        self._context = Context(driver, self._device)
        self._stream = self._context.stream
        self.nbytes = buffer_bytes(self._get("memory_info", c_size_t()))
        self._host_bytes = min(self.nbytes, HOST_BYTES)
        self._handle = self._get("context_get")
        self._events = [self._get("event_create", 0) for _ in range(2)]
        self.addresses: dict[Place, int] = {
            "host": self._get("pinned_allocate", self._host_bytes, 0),
            "first": self._get("memory_allocate", self.nbytes),
            "second": self._get("memory_allocate", self.nbytes),
        }
        self._host: Words = np.ctypeslib.as_array(
            (c_uint32 * (self._host_bytes // 4)).from_address(self.addresses["host"])
        )

    def put(self, words: Words) -> None:
        self._host[: len(words)] = words
        self._queue_copy("host", "first", words.nbytes)
        self._call("stream_synchronize", self._stream)

    def get(self, place: Place, count: int) -> Words:
        self._host[:count] = 0
        self._queue_copy(place, "host", 4 * count)
        self._call("stream_synchronize", self._stream)
        return self._host[:count].copy()

    def copy(self, source: Place, target: Place) -> float:
        nbytes = self._host_bytes if "host" in (source, target) else self.nbytes
        return nbytes / self._time_second(lambda: self._queue_copy(source, target, nbytes))

    def move(self) -> float:
        return self.copy("first", "second")

    def churn(self, count: int, rounds: int) -> None:
        self.launch(self._churn, count // churn.THREADS, churn.THREADS, self.addresses["first"], rounds)

    @abstractmethod
    def product(self) -> Product: ...

    def stream_speedup(self) -> float:
        """Each kernel is one workgroup, so any card has room for all at once."""
        words, flags = pattern(self)[: _STREAMS * churn.THREADS], self._driver.vendor.constants.stream_non_blocking

        def run(streams: list[int | None]) -> float:
            self.put(words)
            start = time.perf_counter()
            for part, stream in enumerate(streams):
                address = self.addresses["first"] + 4 * part * churn.THREADS
                self.launch(self._churn, 1, churn.THREADS, address, _STREAM_ROUNDS, stream)
            self._call("context_synchronize")
            seconds = time.perf_counter() - start
            wanted = np.concatenate([churn.expected(part, _STREAM_ROUNDS) for part in np.split(words, _STREAMS)])
            compare(self.get("first", len(words)), wanted, f"kernels on {len(set(streams))} streams")
            return seconds

        apart = [self._get("stream_create", flags) for _ in range(_STREAMS)]
        in_turn, at_once = (min(run(streams) for _ in range(3)) for streams in ([self._stream] * _STREAMS, apart))
        return in_turn / at_once

    def reach(self, peer: GpuRig) -> bool:
        """Turn on direct access to a peer's memory, if the machine allows it."""
        if direct := bool(self._get("peer_possible", self._device, peer._device)):
            self._call("peer_enable", peer._handle, 0)
        return direct

    def send(self, peer: GpuRig) -> float:
        """`copy`, from this first buffer to a peer's second."""
        nbytes = min(self._host_bytes, peer.nbytes)
        ends = peer.addresses["second"], peer._handle, self.addresses["first"], self._handle
        return nbytes / self._time_second(lambda: self._call("peer_copy", *ends, nbytes, self._stream))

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

    def _time_second(self, queue: Callable[[], None]) -> float:
        """The first of two hides the host's time in queueing the second."""
        queue()
        return self.time(queue)

    @functools.cached_property
    def _churn(self) -> int:
        self._image = self._build_churn()  # HIP does not promise to copy it.
        return self.function(self._image, churn.ENTRY)

    @abstractmethod
    def _build_churn(self) -> bytes: ...

    def _queue_copy(self, source: Place, target: Place, nbytes: int) -> None:
        name = "upload" if source == "host" else "download" if target == "host" else "copy"
        self._call(name, self.addresses[target], self.addresses[source], nbytes, self._stream)

    def _call(self, name: str, *arguments: object) -> None:
        with self._context:
            self._driver.call(name, *arguments)

    def _get(self, name: str, *arguments: object) -> Any:
        with self._context:
            return self._driver.get(name, *arguments)


class CudaRig(GpuRig):
    @property
    def _capability(self) -> int:
        return int(self._architecture.removeprefix("sm_"))

    def product(self) -> Product:
        return RegisterProduct(self, self._capability, self._get("device_attribute", PROCESSORS, self._device))

    def _build_churn(self) -> bytes:
        return churn.ptx(self._capability)


class RocmRig(GpuRig):
    def product(self) -> Product:
        if not rocm_targets(self._architecture):
            raise SkipError(f"Trivet has no matmul for {self._architecture}.")
        return CompiledProduct(GpuDevice(self._driver, self._index))

    def _build_churn(self) -> bytes:
        return hiprtc.build(churn.SOURCE, self._architecture)
