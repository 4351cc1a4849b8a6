"""One plan, loaded on one device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from trivet.errors import UsageError
from trivet.runtime import host
from trivet.runtime.artifact import Artifact, Plan, TensorSpec, tensor_bytes
from trivet.runtime.backends.gpu.exchange import Exchange
from trivet.runtime.backends.gpu.results import DeviceTensor
from trivet.runtime.device import Call, Device, RecordsTrips, Resource, RoundTrip, Span
from trivet.runtime.faults import FaultWords
from trivet.runtime.indices import check_indices
from trivet.runtime.pool import Pool
from trivet.runtime.signature import check_feeds, check_variant
from trivet.support.extras import numpy_type

_TIMING_SECONDS = 1e-3  # A launch is repeated for about this long, so that the cost of starting a replay fades.
_MOST_REPEATS = 50

_R = TypeVar("_R", bound=Resource)


@dataclass(frozen=True)
class _Stepwise:
    """A round trip on any device."""

    device: Device
    inputs: Sequence[Span]
    recording: Resource
    outputs: Sequence[Span]

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        for span, array in zip(self.inputs, inputs, strict=True):
            self.device.upload(span, array)
        self.device.replay(self.recording)
        for span, array in zip(self.outputs, outputs, strict=True):
            self.device.download(span, array)

    def release(self) -> None:
        """It owns nothing."""


class Executable:
    """The memory, kernels and recording of a plan. It serves one thread at a time."""

    def __init__(self, device: Device, artifact: Artifact, plan: Plan, pool: Pool | None = None) -> None:
        self.plan = plan
        self._device = device
        self._results = [(spec.name, tuple(map(int, spec.shape)), numpy_type(spec.dtype)) for spec in plan.outputs]
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, self._resources.close)
        self._finalizer.atexit = False  # Another thread may still be running it.
        try:
            host.require_memory(sum(map(tensor_bytes, plan.outputs)))
            pool = pool or Pool(device)
            self._arena = pool.arena(plan.arena_bytes, self._resources)
            self._inputs = self._place(plan.inputs, plan.input_offsets, self._zeros)
            self._outputs = self._place(plan.outputs, plan.output_offsets, self._allocate)
            self.faults = FaultWords(device, plan, self._zeros(plan.fault_bytes)) if plan.assertions else None
            self._calls = self._load(artifact, pool)
            self._recording = self._own(device.record(self._calls))
            downloads = [self.faults.span] if self.faults else []
            steps = list(self._inputs.values()), self._recording, [*downloads, *self._outputs.values()]
            self._trip: RoundTrip = self._own(
                device.record_trip(*steps) if isinstance(device, RecordsTrips) else _Stepwise(device, *steps)
            )
        except BaseException:
            self.close()
            raise

    @property
    def memory_bytes(self) -> int:
        """The device memory that it needs: weights and arena (which others may share), counters, inputs and outputs."""
        spans = (*self._inputs.values(), *self._outputs.values())
        private = self.plan.counter_bytes + sum(span.nbytes for span in spans if span.memory is not self._arena)
        return sum(self.plan.weights.values()) + self.plan.arena_bytes + private

    def run(self, feeds: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The outputs in the model's order, as new arrays."""
        arrays = check_feeds(self.plan.inputs, feeds)
        check_variant(self.plan, arrays)
        return self.run_unchecked(arrays)

    def run_unchecked(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """`run`, for contiguous arrays that are known to have the plan's names, types and shapes."""
        self._require_open()
        for indices in self.plan.indices:
            check_indices(indices, arrays[indices.name])
        results = {name: host.empty(shape, dtype) for name, shape, dtype in self._results}
        inputs = [arrays[name] for name in self._inputs]
        if self.faults:
            self.faults.arm()
            self._trip.run(inputs, [self.faults.words, *results.values()])
            self.faults.raise_first()
        else:
            self._trip.run(inputs, list(results.values()))
        return results

    def run_on_gpu(
        self, exchange: Exchange, tensors: Mapping[str, Any], earlier: FaultWords | None
    ) -> dict[str, DeviceTensor]:
        """`run_unchecked`, where some inputs are views of the GPU's memory, and the results stay there.

        It doesn't wait for its kernels, so the caller must check its `faults` later. It fetches an `earlier` run's.
        """
        self._require_open()
        for indices in self.plan.indices:
            if isinstance(array := tensors[indices.name], np.ndarray):  # To look at the others would stall the GPU.
                check_indices(indices, array)
        inputs = [(span, tensors[name]) for name, span in self._inputs.items()]
        outputs = [(self._outputs[name], shape, dtype) for name, shape, dtype in self._results]
        if self.faults and self.faults is not earlier:
            self.faults.arm()
        return dict(zip(self._outputs, exchange.run(inputs, self._recording, outputs, earlier), strict=True))

    def time(self, last: Mapping[str, Any] | None = None) -> float:
        """The device's seconds for one replay on the last inputs, or on zeros before there were any.

        Inputs that lie in the arena did not survive their run. Give them as `last`, unless their values don't matter.
        """
        self._restore(last)
        return self._device.time(self._recording)

    def time_launches(self, last: Mapping[str, Any] | None = None) -> list[float]:
        """The seconds of each launch by itself, with warm caches. They run in order, on what the earlier ones left."""
        self._restore(last)
        seconds = []
        for call in self._calls:
            once = self._fastest([call], replays=1)
            repeats = min(int(_TIMING_SECONDS / max(once, 1e-9)) + 1, _MOST_REPEATS)
            seconds.append(self._fastest([call] * repeats, replays=2) / repeats)
        return seconds

    def close(self) -> None:
        """Free its memory and kernels. The device stays open."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, artifact: Artifact, pool: Pool) -> list[Call]:
        memory = {
            ("arena", ""): self._arena,
            ("counters", ""): self._zeros(self.plan.counter_bytes).memory,
            **({("faults", ""): self.faults.span.memory} if self.faults else {}),
            **{("input", name): span.memory for name, span in self._inputs.items()},
            **{("output", name): span.memory for name, span in self._outputs.items()},
            **{("weight", key): pool.weight(artifact, key, self._resources) for key in self.plan.weights},
        }
        calls = []
        for launch in self.plan.launches:
            kernel = pool.kernel(artifact, launch, self._resources)
            spans = tuple(Span(memory[a.space, a.key], a.offset, a.nbytes) for a in launch.arguments)
            size = launch.grid, launch.threads, launch.shared_bytes
            calls.append(Call(kernel, *size, spans, launch.dependent_launch, launch.maps, launch.depends_on))
        return calls

    def _place(
        self, specs: Sequence[TensorSpec], offsets: Sequence[int | None], allocate: Callable[[int], Span]
    ) -> dict[str, Span]:
        return {
            spec.name: allocate(tensor_bytes(spec)) if offset is None else Span(self._arena, offset, tensor_bytes(spec))
            for spec, offset in zip(specs, offsets or [None] * len(specs), strict=True)
        }

    def _restore(self, feeds: Mapping[str, Any] | None) -> None:
        self._require_open()
        if self.faults:
            self.faults.stale = True  # Nobody checks a timed replay.
        if self.plan.input_offsets and feeds is not None:
            for name, array in check_feeds(self.plan.inputs, feeds).items():
                self._device.upload(self._inputs[name], array)

    def _allocate(self, nbytes: int) -> Span:
        return Span(self._own(self._device.allocate(nbytes)), 0, nbytes)

    def _zeros(self, nbytes: int) -> Span:
        span = self._allocate(nbytes)
        self._device.fill(span, 0)
        return span

    def _own(self, resource: _R) -> _R:
        self._resources.callback(resource.release)
        return resource

    def _fastest(self, calls: Sequence[Call], replays: int) -> float:
        recording = self._device.record([replace(call, depends_on=None) for call in calls])
        try:
            return min(self._device.time(recording) for _ in range(replays))
        finally:
            recording.release()

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("This executable is closed. Load the model again.")
