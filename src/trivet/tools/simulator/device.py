"""The simulator as a device, and as the toolchain for that device."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.errors import DeviceError, OutOfMemoryError
from trivet.runtime.artifact.sizing import LaunchSizes
from trivet.runtime.device import Call, DeviceInfo, Resource, Span, resized
from trivet.targets import Target
from trivet.tools.simulator import library, tensor_maps
from trivet.tools.simulator.launch import SimulationError, simulate
from trivet.tools.simulator.memory import Bytes, SimulatedAllocation, view

_MEMORY_BYTES = 4 << 30
_MAX_CLUSTER = 8


@dataclass
class _RecordedCalls:
    calls: Sequence[Call]
    live: list[tuple[library.LoadedKernel, Call]]  # Those that have workgroups.

    def release(self) -> None:
        """It owns no resource."""


class Simulator:
    """A GPU with `target`'s subgroup width and limits. A launch that runs for `time_limit` seconds is a fault."""

    def __init__(self, target: Target, time_limit: float = 120) -> None:
        self._target = target
        self._time_limit = time_limit
        self.info = DeviceInfo("simulator", target.backend, f"Simulated {target.name}", _MEMORY_BYTES, (target,))

    @property
    def identity(self) -> str:
        return library.identity()

    def build(self, source: str, target: Target) -> bytes:
        return library.build_kernel(source, target)

    def allocate(self, nbytes: int) -> Resource:
        if nbytes > _MEMORY_BYTES:
            raise OutOfMemoryError(f"The simulator has {_MEMORY_BYTES} bytes, and {nbytes} were asked for.")
        return SimulatedAllocation(nbytes)

    def fill(self, span: Span, byte: int) -> None:
        view(span).fill(byte)

    def upload(self, span: Span, array: NDArray[Any]) -> None:
        view(span)[: array.nbytes] = _bytes(array, span)

    def download(self, span: Span, array: NDArray[Any]) -> None:
        _bytes(array, span)[:] = view(span)[: array.nbytes]

    def load(self, binary: bytes, entry: str) -> Resource:
        return library.LoadedKernel(binary, entry)

    def record(self, calls: Sequence[Call]) -> Resource:
        return _RecordedCalls(calls, [(self._checked_kernel(call), call) for call in calls if call.grid])

    def resize(self, recording: Resource, sizes: LaunchSizes) -> Resource:
        assert isinstance(recording, _RecordedCalls)
        return self.record(resized(recording.calls, sizes))

    def replay(self, recording: Resource) -> None:
        assert isinstance(recording, _RecordedCalls)
        for kernel, call in recording.live:
            simulate(kernel, call, self._target.subgroup, self._time_limit)

    def time(self, recording: Resource) -> float:
        """The host's time, which says nothing about a GPU's."""
        start = time.perf_counter()
        self.replay(recording)
        return time.perf_counter() - start

    def close(self) -> None:
        """Each resource is released on its own, so the device holds nothing."""

    def _checked_kernel(self, call: Call) -> library.LoadedKernel:
        """Refuse a launch that a driver would refuse, or that has the wrong number of arguments."""
        kernel = call.kernel
        assert isinstance(kernel, library.LoadedKernel)
        count, maps, cluster = len(kernel.descriptor.access), kernel.descriptor.maps, kernel.descriptor.cluster
        for what, value, least, most in (
            ("arguments", len(call.arguments), count, count),
            ("tensor maps", len(call.maps), maps, maps),
            ("workgroups in a cluster", cluster, 1, _MAX_CLUSTER),
            ("workgroups", call.grid, 1, 2**31 - 1),
            ("threads", call.threads, 1, min(kernel.descriptor.max_threads, self._target.max_threads)),
            ("bytes of shared memory", call.shared_bytes, 0, self._target.shared_bytes),
        ):
            if not least <= value <= most:
                allowed = most if least == most else f"{least} to {most}"
                raise SimulationError(kernel.name, f"the launch has {value} {what}, and must have {allowed}")
        if call.grid % cluster:
            raise SimulationError(kernel.name, f"the launch's {call.grid} workgroups don't make clusters of {cluster}")
        for index, tensor_map in enumerate(call.maps):
            if violation := next(tensor_maps.violations(tensor_map, call.arguments), None):
                raise SimulationError(kernel.name, f"tensor map {index} {violation}")
        for span in call.arguments:
            view(span)
        return kernel


def _bytes(array: NDArray[Any], span: Span) -> Bytes:
    if not array.flags.c_contiguous or array.nbytes > span.nbytes:
        raise DeviceError(
            f"A span of {span.nbytes} bytes needs a contiguous array of at most that size, not {array.nbytes}."
        )
    return array.reshape(-1).view(np.uint8)
