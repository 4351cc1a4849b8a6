"""The command buffers that are recorded once and replayed: one for timing, and one for a round trip."""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_uint64
from typing import Any

from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.backends.vulkan import vk
from trivet.runtime.backends.vulkan.commands import COMPUTE, COPIES, CommandBuffer, Dispatch, levels
from trivet.runtime.backends.vulkan.context import VulkanContext
from trivet.runtime.backends.vulkan.memory import COHERENT, BufferRange, Heap, padded


class TimedRecording:
    """Dispatches between two timestamps."""

    def __init__(self, context: VulkanContext, dispatches: Sequence[Dispatch], owner: ExitStack) -> None:
        self._context, api = context, context.api
        self._timestamp_bits = context.physical.timestamp_bits
        info = vk.QueryPoolCreateInfo(queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=2)
        self._queries = context.create(owner, api.vkCreateQueryPool, api.vkDestroyQueryPool, info)
        self.levels = levels(dispatches)
        self.commands = CommandBuffer(context, owner)
        with self.commands.writing():
            api.vkCmdResetQueryPool(self.commands.handle, self._queries, 0, 2)
            self._write_timestamp(0)
            self.commands.dispatch(self.levels)
            self._write_timestamp(1)

    def time(self) -> float:
        """By the device's clock, or by the host's on the rare device that has none."""
        context, start = self._context, time.perf_counter()
        self.commands.execute()
        if not self._timestamp_bits:
            return time.perf_counter() - start
        ticks, flags = (c_uint64 * 2)(), vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        context.api.vkGetQueryPoolResults(context.device, self._queries, 0, 2, 16, ticks, 8, flags)
        elapsed = max((ticks[1] - ticks[0]) % (1 << self._timestamp_bits), 1)
        return float(elapsed * context.physical.limits.timestampPeriod * 1e-9)

    def _write_timestamp(self, index: int) -> None:
        if self._timestamp_bits:
            stage = vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            self._context.api.vkCmdWriteTimestamp(self.commands.handle, stage, self._queries, index)


class HostMapping:
    """The host's access to some device memory: through a staging buffer or, with no `staging` heap, directly."""

    def __init__(
        self, context: VulkanContext, regions: Sequence[BufferRange], staging: Heap | None, owner: ExitStack
    ) -> None:
        self._context = context
        self.staged_pairs = [(staging.allocate(r.nbytes, owner).regions(0, r.nbytes)[0], r) for r in regions if staging]
        visible = [staged for staged, _ in self.staged_pairs] or regions
        self._ranges = [(region.block.address + region.offset, region.nbytes) for region in visible]
        self._incoherent = [
            vk.MappedMemoryRange(
                memory=staged.block.memory, offset=staged.offset, size=padded(staged.nbytes, ALIGNMENT)
            )
            for staged, _ in self.staged_pairs
            if staging and not staging.flags & COHERENT
        ]

    def write(self, source: int) -> None:
        for address, nbytes in self._ranges:
            ctypes.memmove(address, source, nbytes)
            source += nbytes
        self._synchronize(self._context.api.vkFlushMappedMemoryRanges)

    def read(self, target: int) -> None:
        self._synchronize(self._context.api.vkInvalidateMappedMemoryRanges)
        for address, nbytes in self._ranges:
            ctypes.memmove(target, address, nbytes)
            target += nbytes

    def _synchronize(self, command: Callable[..., Any]) -> None:
        for extent in self._incoherent:
            command(self._context.device, 1, extent)


class RoundTripRecording:
    """Copies in, kernels and copies out, in one command buffer."""

    def __init__(
        self,
        context: VulkanContext,
        inputs: Sequence[HostMapping],
        kernels: Sequence[Sequence[Dispatch]],
        outputs: Sequence[HostMapping],
        owner: ExitStack,
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        uploads = [(staged, region) for mapping in inputs for staged, region in mapping.staged_pairs]
        downloads = [(region, staged) for mapping in outputs for staged, region in mapping.staged_pairs]
        self._commands = commands = CommandBuffer(context, owner) if uploads or kernels or downloads else None
        if commands:
            with commands.writing():
                for source, target in uploads:
                    commands.copy(source, target)
                if uploads and kernels:
                    commands.barrier(COPIES, COMPUTE)
                commands.dispatch(kernels)
                if kernels and downloads:
                    commands.barrier(COMPUTE, COPIES)
                for source, target in downloads:
                    commands.copy(source, target)

    def run(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """The arguments are the addresses of the host's arrays."""
        for mapping, source in zip(self._inputs, sources, strict=True):
            mapping.write(source)
        if self._commands:
            self._commands.execute()
        for mapping, target in zip(self._outputs, targets, strict=True):
            mapping.read(target)
