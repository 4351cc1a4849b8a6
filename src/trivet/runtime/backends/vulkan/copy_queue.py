"""Copies between a device and its staging buffer, each as one submission."""

from __future__ import annotations

from contextlib import ExitStack
from typing import cast

from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.backends.vulkan import vk
from trivet.runtime.backends.vulkan.commands import CommandBuffer
from trivet.runtime.backends.vulkan.context import VulkanContext
from trivet.runtime.backends.vulkan.memory import COHERENT, BufferRange, Heap, MemoryBlock, padded, regions_of
from trivet.runtime.device import Resource, Span
from trivet.runtime.staging import EVENTS

_MAX_COMMAND_BUFFERS = 1024


class VulkanCopyQueue:
    """The context must be entered for every method. One run's copies are mostly the last's, so it keeps them."""

    def __init__(self, context: VulkanContext, heap: Heap) -> None:
        self._context, self._heap = context, heap
        self._fences = [context.create_fence(context.owner) for _ in range(EVENTS)]
        self._staging: MemoryBlock | None = None
        self._staging_owner = context.owner.enter_context(ExitStack())
        self._written: dict[tuple[bool, Resource, int, BufferRange], CommandBuffer] = {}
        self._written_owner = context.owner.enter_context(ExitStack())
        self._downloading = False

    def allocate(self, nbytes: int) -> int:
        self._staging_owner.close()
        self._staging = self._heap.new_block(nbytes)
        self._staging_owner.callback(self._staging.destroy)
        return self._staging.address

    def upload(self, span: Span, offset: int, address: int, nbytes: int, /) -> None:
        shared = self._range(address, nbytes)
        if not self._heap.flags & COHERENT:
            extent = vk.MappedMemoryRange(
                memory=shared.block.memory, offset=shared.offset, size=padded(nbytes, ALIGNMENT)
            )
            self._context.api.vkFlushMappedMemoryRanges(self._context.device, 1, extent)
        self._submit(True, span, offset, shared)

    def download(self, span: Span, offset: int, address: int, nbytes: int, /) -> None:
        self._downloading = True
        self._submit(False, span, offset, self._range(address, nbytes))

    def record(self, event: int) -> None:
        self._context.submit(None, self._fences[event])

    def wait(self, event: int) -> None:
        self._context.wait(self._fences[event])
        self._invalidate()

    def synchronize(self) -> None:
        self._context.synchronize()
        self._invalidate()
        self._downloading = False
        if len(self._written) > _MAX_COMMAND_BUFFERS:
            self._written.clear()
            self._written_owner.close()

    def _range(self, address: int, nbytes: int) -> BufferRange:
        block = cast(MemoryBlock, self._staging)
        return BufferRange(block, address - block.address, nbytes)

    def _submit(self, upload: bool, span: Span, offset: int, shared: BufferRange) -> None:
        key = upload, span.memory, span.offset + offset, shared
        if not (commands := self._written.get(key)):
            commands, at = CommandBuffer(self._context, self._written_owner), shared.offset
            with commands.writing(for_host=not upload):
                for region in regions_of(span.part(offset, shared.nbytes)):
                    part, at = BufferRange(shared.block, at, region.nbytes), at + region.nbytes
                    commands.copy(*((part, region) if upload else (region, part)))
            self._written[key] = commands
        commands.submit()

    def _invalidate(self) -> None:
        if self._downloading and self._staging and not self._heap.flags & COHERENT:
            whole = vk.MappedMemoryRange(memory=self._staging.memory, size=vk.WHOLE_SIZE)
            self._context.api.vkInvalidateMappedMemoryRanges(self._context.device, 1, whole)
