"""Dispatches at one size, and the command buffers that replay them: for timing, for a loop and for a round trip."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_uint64
from typing import Any

from numpy.typing import NDArray

from trivet.runtime import copies
from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.artifact.sizing import LaunchSizes
from trivet.runtime.backends.vulkan import vk
from trivet.runtime.backends.vulkan.commands import COMPUTE, COPIES, DEVICE, CommandBuffer, Dispatch, barriers
from trivet.runtime.backends.vulkan.context import VulkanContext
from trivet.runtime.backends.vulkan.memory import COHERENT, BufferRange, Heap, padded, regions_of
from trivet.runtime.device import Span
from trivet.runtime.staging import Staging

_MAX_BARRIER_SETS = 32


class PreparedCalls:
    """What the recordings of some calls share, whatever their sizes."""

    def __init__(self, context: VulkanContext, dispatches: Sequence[Dispatch]) -> None:
        self.context, self.dispatches = context, dispatches
        self.barriers = functools.lru_cache(_MAX_BARRIER_SETS)(functools.partial(barriers, dispatches))


class Recording:
    """Prepared calls at one size. Each command buffer is written when it is first needed, and lasts as `owner` does."""

    def __init__(self, prepared: PreparedCalls, sizes: LaunchSizes, owner: ExitStack) -> None:
        self.prepared, self._grids, self._owner = prepared, sizes.grids, owner
        self._round_trips: dict[tuple[Transfers, Transfers], RoundTripRecording] = {}

    @functools.cached_property
    def timed(self) -> TimedRecording:
        return TimedRecording(self.prepared.context, self, self._owner)

    @functools.cached_property
    def queued(self) -> CommandBuffer:
        """It may be submitted again before it has ended, among other kernels and copies."""
        commands = CommandBuffer(self.prepared.context, self._owner)
        with commands.writing(for_host=False, reentrant=True):
            commands.barrier(DEVICE, COMPUTE)
            self.write(commands)
            commands.barrier(COMPUTE, COPIES)
        return commands

    def round_trip(self, inputs: Transfers, outputs: Transfers) -> RoundTripRecording:
        if not (found := self._round_trips.get((inputs, outputs))):
            found = RoundTripRecording(self.prepared.context, inputs, self, outputs, self._owner)
            self._round_trips[inputs, outputs] = found
        return found

    def write(self, commands: CommandBuffer) -> None:
        dispatches, barriers = self.prepared.dispatches, self.prepared.barriers(tuple(self._grids))
        for index, grid in self._grids.items():
            if index in barriers:
                commands.barrier(COMPUTE, COMPUTE)
            commands.dispatch(dispatches[index], grid)


class TimedRecording:
    """Dispatches between two timestamps."""

    def __init__(self, context: VulkanContext, kernels: Recording, owner: ExitStack) -> None:
        self._context, api = context, context.api
        self._timestamp_bits = context.physical.timestamp_bits
        info = vk.QueryPoolCreateInfo(queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=2)
        self._queries = context.create(owner, api.vkCreateQueryPool, api.vkDestroyQueryPool, info)
        self.commands = CommandBuffer(context, owner)
        with self.commands.writing():
            api.vkCmdResetQueryPool(self.commands.handle, self._queries, 0, 2)
            self._write_timestamp(0)
            kernels.write(self.commands)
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
    """The host's access to a span: through a staging buffer or, with no `staging` heap, directly.

    That buffer is only for copies that are too small to cut into pieces.
    """

    def __init__(self, span: Span, staging: Heap | None, owner: ExitStack) -> None:
        self.span, self.regions, self.direct = span, regions_of(span), not staging
        self.coherent = not staging or bool(staging.flags & COHERENT)
        small = _prefix(self.regions, copies.PARALLEL_BYTES)
        self.staged = [staging.allocate(r.nbytes, owner).regions(0, r.nbytes)[0] for r in small if staging]

    def holds(self, nbytes: int) -> bool:
        return self.direct or nbytes <= copies.PARALLEL_BYTES


Transfers = tuple[tuple[HostMapping, int], ...]
"""Each is a mapping, and how many bytes are copied to or from its start."""


class _Transfer:
    def __init__(self, context: VulkanContext, mapping: HostMapping, nbytes: int) -> None:
        self._context, self._span = context, mapping.span
        regions, staged = _prefix(mapping.regions, nbytes), _prefix(mapping.staged, nbytes)
        self.staged_pairs = list(zip(staged, regions, strict=False))
        self._ranges = [(region.block.address + region.offset, region.nbytes) for region in staged or regions]
        self._incoherent = [
            vk.MappedMemoryRange(memory=each.block.memory, offset=each.offset, size=padded(each.nbytes, ALIGNMENT))
            for each in staged
            if not mapping.coherent
        ]

    def write(self, array: NDArray[Any]) -> None:
        source = self._span.host_address(array)
        for address, nbytes in self._ranges:
            copies.move(address, source, nbytes)
            source += nbytes
        self._synchronize(self._context.api.vkFlushMappedMemoryRanges)

    def read(self, array: NDArray[Any]) -> None:
        target = self._span.host_address(array)
        self._synchronize(self._context.api.vkInvalidateMappedMemoryRanges)
        for address, nbytes in self._ranges:
            copies.move(target, address, nbytes)
            target += nbytes

    def _synchronize(self, command: Callable[..., Any]) -> None:
        for extent in self._incoherent:
            command(self._context.device, 1, extent)


class _Transfers:
    """The copies in one direction. Each is known by its index, and the large ones are left to a `Staging`."""

    def __init__(self, context: VulkanContext, transfers: Transfers) -> None:
        self.small = {i: _Transfer(context, each, n) for i, (each, n) in enumerate(transfers) if each.holds(n)}
        self.large = {i: each.span for i, (each, _) in enumerate(transfers) if i not in self.small}
        self.staged_pairs = [pair for each in self.small.values() for pair in each.staged_pairs]


class RoundTripRecording:
    """Small copies in, kernels and small copies out, in one command buffer. Large copies come before and after it."""

    def __init__(
        self, context: VulkanContext, inputs: Transfers, kernels: Recording | None, outputs: Transfers, owner: ExitStack
    ) -> None:
        self._inputs, self._outputs = _Transfers(context, inputs), _Transfers(context, outputs)
        uploads, downloads = self._inputs.staged_pairs, self._outputs.staged_pairs
        self._commands = commands = CommandBuffer(context, owner) if uploads or kernels or downloads else None
        if commands:
            with commands.writing():
                for staged, region in uploads:
                    commands.copy(staged, region)
                if kernels and (uploads or self._inputs.large):
                    commands.barrier(COPIES, COMPUTE)
                if kernels:
                    kernels.write(commands)
                if kernels and (downloads or self._outputs.large):
                    commands.barrier(COMPUTE, COPIES)
                for staged, region in downloads:
                    commands.copy(region, staged)

    def run(self, sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]], staging: Staging) -> None:
        uploads, downloads = self._inputs.large, self._outputs.large
        if uploads:
            staging.upload(list(uploads.values()), [sources[index] for index in uploads])
        for index, transfer in self._inputs.small.items():
            transfer.write(sources[index])
        if self._commands:
            (self._commands.submit if downloads else self._commands.execute)()
        if downloads:
            staging.download(list(downloads.values()), [targets[index] for index in downloads])
        elif uploads:
            staging.synchronize()
        for index, transfer in self._outputs.small.items():
            transfer.read(targets[index])


def _prefix(regions: Sequence[BufferRange], nbytes: int) -> list[BufferRange]:
    kept = []
    for block, offset, size in regions:
        if nbytes > 0:
            kept.append(BufferRange(block, offset, min(size, nbytes)))
        nbytes -= size
    return kept
