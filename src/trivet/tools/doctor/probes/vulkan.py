"""A Vulkan device under test, built on the runtime's `VulkanDevice`."""

import functools
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

import numpy as np

from trivet.diagnosis.results import DeviceProbe
from trivet.runtime.backends.vulkan.commands import COPIES, CommandBuffer
from trivet.runtime.backends.vulkan.device import VulkanDevice
from trivet.runtime.backends.vulkan.memory import BufferRange, Heap
from trivet.runtime.backends.vulkan.physical_device import physical_devices
from trivet.runtime.device import Call, Resource, Span
from trivet.tools.doctor.probes.checksum import Words
from trivet.tools.doctor.probes.dut import HOST_BYTES, BufferName, CheckedMatmul, buffer_bytes
from trivet.tools.doctor.probes.matmul import CompiledMatmul

if TYPE_CHECKING:
    from trivet.tools.doctor.probes.shaders import Shader

_REPEATS = 4  # Submissions are timed on the host, so each must be long.
_MOST_BYTES = 512 << 20
_BINDING_BYTES = 128 << 20  # Vulkan's guaranteed minimum for maxStorageBufferRange.
_SOFTWARE_BYTES = 4 << 20


class VulkanApi:
    def devices(self) -> list[DeviceProbe]:
        return [
            DeviceProbe(f"vulkan:{index}", software=physical.software)
            for index, physical in enumerate(physical_devices())
        ]

    def describe(self, index: int) -> DeviceProbe:
        physical = physical_devices()[index]
        info = physical.describe(index)
        return DeviceProbe(
            info.name, info.description, info.software, pci_address=physical.pci_address, memory_bytes=info.memory_bytes
        )

    def open(self, index: int) -> "VulkanUnderTest":
        return VulkanUnderTest(index)


class VulkanUnderTest(VulkanDevice):
    def __init__(self, index: int) -> None:
        super().__init__(index, staged=True)
        self.nbytes = min(buffer_bytes(self.info.memory_bytes), _SOFTWARE_BYTES if self.info.software else _MOST_BYTES)
        host, staging = min(self.nbytes, HOST_BYTES), cast(Heap, self._upload_staging)
        self._buffers = {
            "host": self._context.hold(lambda owner: staging.allocate(host, owner)),
            "first": self._context.hold(lambda owner: self._local.allocate(self.nbytes, owner)),
            "second": self._context.hold(lambda owner: self._local.allocate(self.nbytes, owner)),
        }

    def write(self, words: Words) -> None:
        self.upload(self._span("first", len(words)), words)

    def read(self, buffer: BufferName, count: int) -> Words:
        self.download(self._span(buffer, count), words := np.zeros(count, np.uint32))
        return words

    def copy(self, source: BufferName, target: BufferName) -> float:
        ends = [self._buffers[buffer].value.pieces[0] for buffer in (source, target)]
        nbytes = min(end.nbytes for end in ends)
        with self._context, ExitStack() as owner:
            commands = CommandBuffer(self._context, owner)
            with commands.writing():
                for _ in range(_REPEATS):
                    commands.copy(*(BufferRange(end.block, end.offset, nbytes) for end in ends))
                    commands.barrier(COPIES, COPIES)
            start = time.perf_counter()
            commands.execute()
            return _REPEATS * nbytes / (time.perf_counter() - start)

    def copy_on_device(self) -> float:
        """Use a kernel, because vkCmdCopyBuffer goes to a copy engine that is only as fast as PCIe needs."""
        return self.nbytes / self.time(self._copy_recording)

    def run_checksum(self, count: int, rounds: int) -> None:
        from trivet.tools.doctor.probes import shaders

        self.replay(self._record(shaders.checksum(count, rounds), [(self._span("first", count),)]))

    def matmul(self) -> CheckedMatmul:
        return CompiledMatmul(self)

    @functools.cached_property
    def _copy_recording(self) -> Resource:
        from trivet.tools.doctor.probes import shaders

        count = min(self.nbytes, _BINDING_BYTES) // 4
        starts = range(0, self.nbytes // 4, count)
        launches = [(self._span("first", count, start), self._span("second", count, start)) for start in starts]
        return self._record(shaders.copy(count, self.info.targets[0]), launches)

    def _record(self, shader: "Shader", launches: Sequence[tuple[Span, ...]]) -> Resource:
        kernel = self.load(shader.binary, shader.entry)
        return self.record(
            [Call(kernel, shader.grid, shader.threads, 0, spans, dependent_launch=False) for spans in launches]
        )

    def _span(self, buffer: BufferName, count: int, start: int = 0) -> Span:
        return Span(self._buffers[buffer], 4 * start, 4 * count)
