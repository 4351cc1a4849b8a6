"""CUDA and ROCm: listing their devices, and what differs between the two in testing one."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import replace

from trivet.diagnosis.results import DeviceProbe
from trivet.runtime.backends.gpu import cuda, rocm
from trivet.runtime.backends.gpu.device import GpuDevice
from trivet.runtime.backends.gpu.driver import Driver, Vendor
from trivet.targets.amd import rocm_targets
from trivet.tools.doctor.probes import checksum, hiprtc
from trivet.tools.doctor.probes.dut import CheckedMatmul, SkipError
from trivet.tools.doctor.probes.gpu import GpuUnderTest
from trivet.tools.doctor.probes.matmul import CompiledMatmul, RegisterMatmul

PROCESSORS, MEMORY_KHZ, MEMORY_BITS, MAJOR, MINOR = 16, 36, 37, 75, 76
"""Values of `CUdevice_attribute`."""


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
        if self._vendor.backend == "rocm":  # Its peak bandwidth can't be derived from the memory clock.
            driver.call("device_properties", properties := rocm.HipDeviceProp(), device)
            return replace(found, architecture=properties.architecture.decode(errors="replace").partition(":")[0])
        major, minor, khz, bits = (
            driver.get("device_attribute", key, device) for key in (MAJOR, MINOR, MEMORY_KHZ, MEMORY_BITS)
        )
        peak = 2 * khz * 1e3 * bits / 8
        return replace(found, architecture=f"sm_{major}{minor}", memory_bytes_per_second=peak or None)

    def open(self, index: int) -> GpuUnderTest:
        kind = CudaUnderTest if self._vendor.backend == "cuda" else RocmUnderTest
        return kind(self._driver, index, self.describe(index).architecture or "")


class CudaUnderTest(GpuUnderTest):
    @property
    def _capability(self) -> int:
        return int(self._architecture.removeprefix("sm_"))

    def matmul(self) -> CheckedMatmul:
        return RegisterMatmul(self, self._capability, self._get("device_attribute", PROCESSORS, self._device))

    def _build_checksum(self) -> bytes:
        return checksum.ptx(self._capability)


class RocmUnderTest(GpuUnderTest):
    def matmul(self) -> CheckedMatmul:
        if not rocm_targets(self._architecture):
            raise SkipError(f"Trivet has no matmul for {self._architecture}.")
        return CompiledMatmul(GpuDevice(self._driver, self._index))

    def _build_checksum(self) -> bytes:
        return hiprtc.build(checksum.SOURCE, self._architecture)
