"""Command buffers, and dispatches with their descriptor sets. A barrier stands only where there is a hazard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_uint64, c_void_p, pointer
from typing import NamedTuple

from trivet.runtime.backends.vulkan import vk
from trivet.runtime.backends.vulkan.context import VulkanContext
from trivet.runtime.backends.vulkan.instance import array
from trivet.runtime.backends.vulkan.memory import BufferRange
from trivet.runtime.backends.vulkan.pipeline import ComputePipeline
from trivet.targets.vulkan import GRID_WIDTH


class PipelineStage(NamedTuple):
    bit: int
    reads: int
    writes: int


COMPUTE = PipelineStage(vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.ACCESS_SHADER_READ_BIT, vk.ACCESS_SHADER_WRITE_BIT)
COPIES = PipelineStage(vk.PIPELINE_STAGE_TRANSFER_BIT, vk.ACCESS_TRANSFER_READ_BIT, vk.ACCESS_TRANSFER_WRITE_BIT)
DEVICE = PipelineStage(COMPUTE.bit | COPIES.bit, 0, COMPUTE.writes | COPIES.writes)
HOST = PipelineStage(vk.PIPELINE_STAGE_HOST_BIT, vk.ACCESS_HOST_READ_BIT, vk.ACCESS_HOST_WRITE_BIT)


class Dispatch:
    """A pipeline with its descriptor set. `arguments` are by binding."""

    def __init__(self, pipeline: ComputePipeline, arguments: Mapping[int, BufferRange], descriptors: int) -> None:
        self.pipeline, self.arguments, self.descriptors = pipeline, arguments, c_uint64(descriptors)
        self.accessed = [(region.block, region.offset, region.end) for region in arguments.values()]
        self.written = [
            each
            for binding, each in zip(arguments, self.accessed, strict=True)
            if binding in pipeline.interface.written
        ]


def bind(
    context: VulkanContext, calls: Sequence[tuple[ComputePipeline, dict[int, BufferRange]]], owner: ExitStack
) -> list[Dispatch]:
    """Make a dispatch, with a descriptor set of its own, from each pipeline and its arguments."""
    if not calls:
        return []
    api, storage = context.api, vk.DESCRIPTOR_TYPE_STORAGE_BUFFER
    size = vk.DescriptorPoolSize(storage, max(1, sum(len(arguments) for _, arguments in calls)))
    info = vk.DescriptorPoolCreateInfo(maxSets=len(calls), poolSizeCount=1, pPoolSizes=pointer(size))
    request = vk.DescriptorSetAllocateInfo(
        descriptorPool=context.create(owner, api.vkCreateDescriptorPool, api.vkDestroyDescriptorPool, info),
        descriptorSetCount=len(calls),
        pSetLayouts=array(c_uint64, [pipeline.set_layout for pipeline, _ in calls]),
    )
    sets = (c_uint64 * len(calls))()
    api.vkAllocateDescriptorSets(context.device, request, sets)
    dispatches = [Dispatch(*call, descriptors) for call, descriptors in zip(calls, sets, strict=True)]
    writes = [
        vk.WriteDescriptorSet(
            dstSet=dispatch.descriptors.value,
            dstBinding=binding,
            descriptorCount=1,
            descriptorType=storage,
            pBufferInfo=pointer(vk.DescriptorBufferInfo(region.block.buffer, region.offset, region.nbytes)),
        )
        for dispatch in dispatches
        for binding, region in dispatch.arguments.items()
    ]
    api.vkUpdateDescriptorSets(context.device, len(writes), array(vk.WriteDescriptorSet, writes), 0, None)
    return dispatches


def barriers(dispatches: Sequence[Dispatch], live: Sequence[int]) -> set[int]:
    """The live dispatches that a barrier must precede. Between two, none writes what another reads or writes."""
    found, level = set(), list[Dispatch]()
    for index in live:
        for earlier in level:
            if _hazard(earlier, dispatches[index]):
                found.add(index)
                level = []
                break
        level.append(dispatches[index])
    return found


def _hazard(first: Dispatch, second: Dispatch) -> bool:
    for writer, other in (first, second), (second, first):
        for block, start, end in writer.written:
            for other_block, other_start, other_end in other.accessed:
                if block is other_block and start < other_end and other_start < end:
                    return True
    return False


@functools.cache
def _memory_barrier(before: PipelineStage, after: PipelineStage) -> vk.MemoryBarrier:
    return vk.MemoryBarrier(srcAccessMask=before.writes, dstAccessMask=after.reads | after.writes)


class CommandBuffer:
    """A command buffer: written once, within `writing`, and executed any number of times."""

    def __init__(self, context: VulkanContext, owner: ExitStack) -> None:
        self._context, self._api, self.handle = context, context.api, c_void_p()
        info = vk.CommandBufferAllocateInfo(commandPool=context.command_pool, commandBufferCount=1)
        self._api.vkAllocateCommandBuffers(context.device, info, self.handle)
        owner.callback(self._api.vkFreeCommandBuffers, context.device, context.command_pool, 1, self.handle)
        self._submission = vk.SubmitInfo(commandBufferCount=1, pCommandBuffers=pointer(self.handle))

    @contextlib.contextmanager
    def writing(self, *, for_host: bool = True, reentrant: bool = False) -> Iterator[None]:
        """`for_host` ends it with a barrier, since a fence does not make the device's writes visible to the host."""
        flags = vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT * reentrant
        self._api.vkBeginCommandBuffer(self.handle, vk.CommandBufferBeginInfo(flags=flags))
        yield
        if for_host:
            self.barrier(DEVICE, HOST)
        self._api.vkEndCommandBuffer(self.handle)

    def submit(self) -> None:
        self._context.submit(self._submission)

    def execute(self) -> None:
        self._context.execute(self._submission)

    def barrier(self, before: PipelineStage, after: PipelineStage) -> None:
        barrier = _memory_barrier(before, after)
        self._api.vkCmdPipelineBarrier(self.handle, before.bit, after.bit, 0, 1, barrier, 0, None, 0, None)

    def copy(self, source: BufferRange, target: BufferRange) -> None:
        extent = vk.BufferCopy(source.offset, target.offset, source.nbytes)
        self._api.vkCmdCopyBuffer(self.handle, source.block.buffer, target.block.buffer, 1, extent)

    def fill(self, region: BufferRange, byte: int) -> None:
        """The region must be of whole words."""
        self._api.vkCmdFillBuffer(self.handle, region.block.buffer, region.offset, region.nbytes, byte * 0x01010101)

    def dispatch(self, dispatch: Dispatch, grid: int) -> None:
        api, pipeline, point = self._api, dispatch.pipeline, vk.PIPELINE_BIND_POINT_COMPUTE
        api.vkCmdBindPipeline(self.handle, point, pipeline.handle)
        api.vkCmdBindDescriptorSets(self.handle, point, pipeline.layout, 0, 1, dispatch.descriptors, 0, None)
        api.vkCmdDispatch(self.handle, min(grid, GRID_WIDTH), -(-grid // GRID_WIDTH), 1)
