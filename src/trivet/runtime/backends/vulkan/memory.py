"""Memory in few, large blocks, since a driver may allow only 4,096 allocations."""

from __future__ import annotations

import bisect
from contextlib import ExitStack
from ctypes import c_void_p
from dataclasses import dataclass
from typing import NamedTuple

from trivet.errors import OutOfMemoryError
from trivet.runtime import host
from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.backends.vulkan import vk
from trivet.runtime.backends.vulkan.adapter import Adapter
from trivet.runtime.backends.vulkan.context import Context

_SMALLEST_BLOCK, _LARGEST_SHARED_BLOCK = 4 << 20, 64 << 20
_USAGE = vk.BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.BUFFER_USAGE_TRANSFER_SRC_BIT | vk.BUFFER_USAGE_TRANSFER_DST_BIT

LOCAL = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT = vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = vk.MEMORY_PROPERTY_HOST_CACHED_BIT


def padded(nbytes: int, unit: int) -> int:
    """Whole units, and at least one: Vulkan has no empty ranges."""
    return max(nbytes + -nbytes % unit, unit)


class Block:
    """One allocation of the driver's, the buffer that covers it, and its gaps."""

    def __init__(self, context: Context, memory_type: int, nbytes: int, mapped: bool) -> None:
        self.nbytes = nbytes
        self._gaps = [(0, nbytes)]  # The start and end of each, in order.
        api, device, address = context.api, context.device, c_void_p()
        with ExitStack() as owner:
            self.buffer, needs = _create_buffer(context, nbytes, owner)
            info = vk.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=memory_type)
            self.memory = context.create(owner, api.vkAllocateMemory, api.vkFreeMemory, info)
            api.vkBindBufferMemory(device, self.buffer, self.memory, 0)
            if mapped:
                api.vkMapMemory(device, self.memory, 0, vk.WHOLE_SIZE, 0, address)
            self.destroy = owner.pop_all().close
        self.address = address.value or 0

    @property
    def empty(self) -> bool:
        return self._gaps == [(0, self.nbytes)]

    def take(self, nbytes: int) -> Region | None:
        for index, (start, end) in enumerate(self._gaps):
            if start + nbytes <= end:
                self._gaps[index : index + 1] = [(start + nbytes, end)] if start + nbytes < end else []
                return Region(self, start, nbytes)
        return None

    def give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


class Region(NamedTuple):
    """A range of bytes in one block."""

    block: Block
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def overlaps(self, other: Region) -> bool:
        return self.block is other.block and self.offset < other.end and other.offset < self.end


@dataclass(frozen=True)
class Allocation:
    """Memory of any size, as pieces that each fit in a block."""

    pieces: list[Region]
    piece_bytes: int

    def regions(self, offset: int, nbytes: int) -> list[Region]:
        regions, end = [], offset + nbytes
        while offset < end:
            index, within = divmod(offset, self.piece_bytes)
            piece, size = self.pieces[index], min(end - offset, self.piece_bytes - within)
            if within + size > piece.nbytes:
                raise ValueError("The span lies outside its memory.")
            regions.append(Region(piece.block, piece.offset + within, size))
            offset += size
        return regions


class Heap:
    """The blocks of one type of memory. Each new one is as large as all before it, up to a limit."""

    def __init__(self, context: Context, memory_type: int, piece_bytes: int, mapped: bool) -> None:
        self._context, self._type, self._piece_bytes, self._mapped = context, memory_type, piece_bytes, mapped
        memory = context.adapter.memory
        self.flags: int = memory.memoryTypes[memory_type].propertyFlags
        self._capacity: int = memory.memoryHeaps[memory.memoryTypes[memory_type].heapIndex].size
        self._blocks: list[Block] = []
        context.owner.callback(self._trim, 0)

    def allocate(self, nbytes: int, owner: ExitStack) -> Allocation:
        """It lasts until `owner` closes. Its size is rounded up to the alignment."""
        size, piece = padded(nbytes, ALIGNMENT), self._piece_bytes
        try:
            if size > self._capacity:
                raise OutOfMemoryError
            if self._context.adapter.software:
                host.require_memory(size)
            return Allocation([self._take(min(piece, size - at), owner) for at in range(0, size, piece)], piece)
        except OutOfMemoryError as error:
            name = self._context.adapter.properties.deviceName.decode(errors="replace")
            raise host.out_of_memory(name if self.flags & LOCAL else "This machine", nbytes) from error

    def _take(self, nbytes: int, owner: ExitStack) -> Region:
        while not (region := next(filter(None, (block.take(nbytes) for block in self._blocks)), None)):
            self._grow(nbytes)
        owner.callback(self._give_back, region)
        return region

    def _grow(self, nbytes: int) -> None:
        self._trim(0)
        held = sum(block.nbytes for block in self._blocks)
        if held + nbytes > self._capacity:  # Some drivers would go on into slow memory, or promise what isn't there.
            raise OutOfMemoryError
        roomy = min(max(held, _SMALLEST_BLOCK), _LARGEST_SHARED_BLOCK, self._piece_bytes)
        self._blocks.append(Block(self._context, self._type, max(nbytes, roomy), self._mapped))

    def _give_back(self, region: Region) -> None:
        region.block.give_back(region.offset, region.end)
        if region.block.empty:
            self._trim(_LARGEST_SHARED_BLOCK)

    def _trim(self, spare_bytes: int) -> None:
        """Free the empty blocks, but for the largest of at most `spare_bytes`: the next transfer will want one."""
        empty = [block for block in self._blocks if block.empty]
        spare = max((b for b in empty if b.nbytes <= spare_bytes), key=lambda block: block.nbytes, default=None)
        for block in empty:
            if block is not spare:
                self._blocks.remove(block)
                block.destroy()


def heaps(context: Context, piece_bytes: int, staged: bool) -> tuple[Heap, Heap | None, Heap | None]:
    """The device's own memory; and what uploads and downloads pass through, unless the host reaches that memory well.

    The host reads uncached memory many times more slowly than it writes it.
    """
    with ExitStack() as owner:
        allowed = _create_buffer(context, ALIGNMENT, owner)[1].memoryTypeBits
    own, visible, unified = choose_types(context.adapter, allowed, staged)
    local, staging = Heap(context, own, piece_bytes, mapped=unified), Heap(context, visible, piece_bytes, mapped=True)
    return local, None if unified else staging, None if unified and local.flags & CACHED else staging


def choose_types(adapter: Adapter, allowed: int, staged: bool) -> tuple[int, int, bool]:
    """The types for the device's own memory and for staging, and whether the host is to map the first."""
    memory = adapter.memory
    types = {index: memory.memoryTypes[index] for index in range(memory.memoryTypeCount) if allowed >> index & 1}

    def choose(*wishes: int) -> int:
        """For the first wish that can be met, the type in the largest heap. Vulkan lists the plainest types first."""
        meeting = ([index for index, kind in types.items() if not wish & ~kind.propertyFlags] for wish in wishes)
        return max(next(filter(None, meeting)), key=lambda index: memory.memoryHeaps[types[index].heapIndex].size)

    local = LOCAL if any(kind.propertyFlags & LOCAL for kind in types.values()) else 0  # Some have only the host's.
    direct = local | VISIBLE | COHERENT
    own, mappable = choose(local), choose(direct | CACHED, direct, local)
    unified = (
        not staged
        and adapter.properties.deviceType != vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        and types[mappable].propertyFlags & direct == direct
        and types[mappable].heapIndex == types[own].heapIndex  # Not a small window on it.
    )
    staging = choose(VISIBLE | CACHED | COHERENT, VISIBLE | CACHED, VISIBLE)
    return mappable if unified else own, staging, unified


def _create_buffer(context: Context, nbytes: int, owner: ExitStack) -> tuple[int, vk.MemoryRequirements]:
    api, needs = context.api, vk.MemoryRequirements()
    info = vk.BufferCreateInfo(size=nbytes, usage=_USAGE)
    buffer = context.create(owner, api.vkCreateBuffer, api.vkDestroyBuffer, info)
    api.vkGetBufferMemoryRequirements(context.device, buffer, needs)
    return buffer, needs
