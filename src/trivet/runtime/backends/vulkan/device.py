"""The `Device` protocol on Vulkan."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trivet.errors import DeviceError
from trivet.runtime import advice, host
from trivet.runtime.backends.vulkan.commands import CommandBuffer, bind
from trivet.runtime.backends.vulkan.context import VulkanContext, VulkanResource
from trivet.runtime.backends.vulkan.memory import Allocation, BufferRange, heaps, padded
from trivet.runtime.backends.vulkan.physical_device import physical_devices
from trivet.runtime.backends.vulkan.pipeline import ComputePipeline, build_pipelines
from trivet.runtime.backends.vulkan.recording import HostMapping, RoundTripRecording, TimedRecording
from trivet.runtime.device import Call, DeviceInfo, Resource, RoundTrip, Span
from trivet.targets import Target
from trivet.targets.vulkan import ALLOCATION_BYTES

_TRANSFER_BYTES = 16 << 20  # A large weight passes through this much staging memory, a part at a time.
_VECTOR_BYTES = 16  # A kernel may reach to the end of the vector that holds its argument's last byte.
_VENDOR_IDS = (0x10DE, 0x1002, 0x8086)  # NVIDIA, AMD and Intel on the PCI bus.


class VulkanBackend:
    def devices(self) -> list[DeviceInfo]:
        problem: DeviceError = advice.MissingDriverError("No Vulkan driver serves it", "vulkan-no-driver")
        try:
            found = [physical.describe(index) for index, physical in enumerate(physical_devices())]
        except DeviceError as error:
            found, problem = [], error
        if all(info.software for info in found):
            for _ in range(sum(map(host.count_display_cards, _VENDOR_IDS))):
                found.append(DeviceInfo(f"vulkan:{len(found)}", "vulkan", "GPU", 0, (), str(problem)))
        return found

    def open(self, index: int) -> VulkanDevice:
        return VulkanDevice(index)


class VulkanDevice:
    """Does all work before it returns.

    The options let one device stand in for others in tests. `only` enables one target's features and no more,
    `staged` uses staging buffers even with unified memory, and `piece_bytes` limits the size of an allocation.
    """

    def __init__(
        self, index: int = 0, *, only: Target | None = None, staged: bool = False, piece_bytes: int = ALLOCATION_BYTES
    ) -> None:
        found = physical_devices()
        if index >= len(found):
            served = any(not physical.software for physical in found)
            remedy = "`trivet devices` lists them." if served else advice.remedy("vulkan-no-driver")
            raise DeviceError(f"There is no device vulkan:{index}: the Vulkan drivers see {len(found)}. {remedy}")
        info = found[index].describe(index)
        if problem := info.problem or (only and only not in info.targets and f"It does not run {only.name}."):
            raise DeviceError(f"Can't use {info.name} ({info.description}). {problem}")
        self.info = replace(info, targets=(only,)) if only else info
        self._context = VulkanContext(found[index], self.info.targets)
        self._finalizer = weakref.finalize(self, self._context.close)
        self._finalizer.atexit = False  # Another thread may still be using it.
        self._local, self._upload_staging, self._download_staging = heaps(self._context, piece_bytes, staged)

    def allocate(self, nbytes: int) -> Resource:
        return self._context.hold(lambda owner: self._local.allocate(nbytes, owner))

    def fill(self, span: Span, byte: int) -> None:
        head = min(-span.offset % 4, span.nbytes)
        words = (span.nbytes - head) // 4 * 4  # vkCmdFillBuffer fills only whole words.
        for start, end in ((0, head), (head + words, span.nbytes)):
            self.upload(_part(span, start, end - start), np.full(end - start, byte, np.uint8))
        with self._context, ExitStack() as owner:
            commands = CommandBuffer(self._context, owner)
            with commands.writing():
                for region in _regions(_part(span, head, words)):
                    commands.fill(region, byte)
            commands.execute()

    def upload(self, span: Span, array: NDArray[Any]) -> None:
        for part, address in _transfers(span, array):
            with self._context, ExitStack() as owner:
                self._round_trip([part], None, [], owner).run([address], [])

    def download(self, span: Span, array: NDArray[Any]) -> None:
        for part, address in _transfers(span, array):
            with self._context, ExitStack() as owner:
                self._round_trip([], None, [part], owner).run([], [address])

    def load(self, binary: bytes, entry: str) -> Resource:
        return self._context.hold(lambda owner: ComputePipeline(self._context, binary, entry, owner))

    def build_pipelines(self, kernels: Sequence[Resource]) -> None:
        """These are a tuner's candidates, so their pipelines are not worth keeping on disk."""
        with self._context:
            build_pipelines(
                (cast("VulkanResource[ComputePipeline]", kernel).value for kernel in kernels), cache_on_disk=False
            )

    def record(self, calls: Sequence[Call]) -> Resource:
        def make(owner: ExitStack) -> TimedRecording:
            bound = [(_pipeline(call), call.grid, self._arguments(call)) for call in calls if call.grid]
            build_pipelines(map(_pipeline, calls), cache_on_disk=True)
            return TimedRecording(self._context, bind(self._context, bound, owner), owner)

        return self._context.hold(make)

    def replay(self, recording: Resource) -> None:
        with self._context:
            _recording(recording).commands.execute()

    def time(self, recording: Resource) -> float:
        with self._context:
            return _recording(recording).time()

    def record_round_trip(
        self, inputs: Sequence[Span], recording: Resource, outputs: Sequence[Span], owner: ExitStack
    ) -> RoundTrip:
        resource = self._context.hold(lambda own: self._round_trip(inputs, _recording(recording), outputs, own))
        owner.callback(resource.release)

        def run(sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]) -> None:
            addresses = list(map(Span.host_address, inputs, sources)), list(map(Span.host_address, outputs, targets))
            with self._context:
                resource.value.run(*addresses)

        return run

    def close(self) -> None:
        """Free all that was made on this device."""
        self._finalizer()

    def _round_trip(
        self, inputs: Sequence[Span], recording: TimedRecording | None, outputs: Sequence[Span], owner: ExitStack
    ) -> RoundTripRecording:
        written = [HostMapping(self._context, _regions(span), self._upload_staging, owner) for span in inputs]
        read = [HostMapping(self._context, _regions(span), self._download_staging, owner) for span in outputs]
        return RoundTripRecording(self._context, written, recording.levels if recording else (), read, owner)

    def _arguments(self, call: Call) -> dict[int, BufferRange]:
        arguments, most = {}, self._context.physical.limits.maxStorageBufferRange
        for binding in _pipeline(call).interface.bindings:
            if binding >= len(call.arguments):
                raise DeviceError(f"A kernel for Vulkan lacks its argument {binding}. Compile the model again.")
            span = call.arguments[binding]
            whole = Span(span.memory, span.offset if span.nbytes else 0, padded(span.nbytes, _VECTOR_BYTES))
            arguments[binding], *rest = _regions(whole)
            if rest or whole.nbytes > most:
                raise DeviceError(
                    f"{self.info.name} can't bind the {span.nbytes:,} bytes at {span.offset:,} as one argument. "
                    f"Compile the model again, for the target {self.info.targets[0].name}."
                )
        return arguments


def _pipeline(call: Call) -> ComputePipeline:
    return cast("VulkanResource[ComputePipeline]", call.kernel).value


def _recording(resource: Resource) -> TimedRecording:
    return cast("VulkanResource[TimedRecording]", resource).value


def _regions(span: Span) -> list[BufferRange]:
    return cast("VulkanResource[Allocation]", span.memory).value.regions(span.offset, span.nbytes)


def _part(span: Span, offset: int, nbytes: int) -> Span:
    return Span(span.memory, span.offset + offset, nbytes)


def _transfers(span: Span, array: NDArray[Any]) -> Iterator[tuple[Span, int]]:
    """Each part of a copy, and its address in the array."""
    address = span.host_address(array)
    for offset in range(0, span.nbytes, _TRANSFER_BYTES):
        yield _part(span, offset, min(_TRANSFER_BYTES, span.nbytes - offset)), address + offset
