"""One plan, loaded on one device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trivet.errors import UsageError
from trivet.runtime import host
from trivet.runtime.artifact import Artifact, Plan, TensorSpec, tensor_bytes
from trivet.runtime.backends.gpu.interop import DeviceTensor, DlpackInterop
from trivet.runtime.device import Call, Device, RecordsRoundTrips, RoundTrip, Span, owned
from trivet.runtime.faults import FaultWords, check_indices
from trivet.runtime.pool import ResourcePool
from trivet.runtime.signature import check_feeds, check_variant
from trivet.support.extras import numpy_type

_TIMING_SECONDS = 1e-3  # A launch is repeated for about this long, to amortise the cost of starting a replay.
_MAX_REPEATS = 50


class Executable:
    """The memory, kernels and recording of a plan. It serves one thread at a time."""

    def __init__(self, device: Device, artifact: Artifact, plan: Plan, pool: ResourcePool | None = None) -> None:
        self.plan = plan
        self._device = device
        self._output_types = [(spec.name, tuple(map(int, spec.shape)), numpy_type(spec.dtype)) for spec in plan.outputs]
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, self._resources.close)
        self._finalizer.atexit = False  # Another thread may still be running it.
        try:
            host.require_memory(sum(map(tensor_bytes, plan.outputs)))
            pool = pool or ResourcePool(device)
            self._arena = pool.arena(plan.arena_bytes, self._resources)
            self._inputs = self._place(plan.inputs, plan.input_offsets, self._zeros)
            self._outputs = self._place(plan.outputs, plan.output_offsets, self._allocate)
            self.faults = FaultWords(device, plan, self._zeros(plan.fault_bytes)) if plan.assertions else None
            self._calls = self._load(artifact, pool)
            self._recording = owned(device.record(self._calls), self._resources)
            self._round_trip = self._record_round_trip()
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
        for bounds in self.plan.indices:
            check_indices(bounds, arrays[bounds.name])
        results = {name: host.empty(shape, dtype) for name, shape, dtype in self._output_types}
        inputs = [arrays[name] for name in self._inputs]
        if self.faults:
            self.faults.arm()
            self._round_trip(inputs, [self.faults.words, *results.values()])
            self.faults.raise_first()
        else:
            self._round_trip(inputs, list(results.values()))
        return results

    def run_on_gpu(
        self, interop: DlpackInterop, tensors: Mapping[str, Any], pending: FaultWords | None
    ) -> dict[str, DeviceTensor]:
        """`run_unchecked`, for inputs of which some are on the GPU. The results stay there.

        It doesn't wait for its kernels, so the caller must check `faults` later. It does download `pending`, the
        fault words of the previous run.
        """
        self._require_open()
        for bounds in self.plan.indices:
            if isinstance(array := tensors[bounds.name], np.ndarray):  # Reading a GPU tensor would stall the GPU.
                check_indices(bounds, array)
        inputs = [(span, tensors[name]) for name, span in self._inputs.items()]
        outputs = [(self._outputs[name], shape, dtype) for name, shape, dtype in self._output_types]
        if self.faults and self.faults is not pending:
            self.faults.arm()
        return dict(zip(self._outputs, interop.run(inputs, self._recording, outputs, pending), strict=True))

    def time(self, last: Mapping[str, Any] | None = None) -> float:
        """The device's seconds for one replay on the last inputs, or on zeros before there were any.

        A run overwrites inputs that lie in the arena. Give them again as `last`, if their values matter.
        """
        self._prepare_timing(last)
        return self._device.time(self._recording)

    def time_launches(self, last: Mapping[str, Any] | None = None) -> list[float]:
        """The seconds of each launch by itself, with warm caches. Each reads what the earlier ones wrote."""
        self._prepare_timing(last)
        seconds = []
        for call in self._calls:
            once = self._fastest([call], replays=1)
            repeats = min(int(_TIMING_SECONDS / max(once, 1e-9)) + 1, _MAX_REPEATS)
            seconds.append(self._fastest([call] * repeats, replays=2) / repeats)
        return seconds

    def close(self) -> None:
        """Free its memory and kernels. The device stays open."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, artifact: Artifact, pool: ResourcePool) -> list[Call]:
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

    def _record_round_trip(self) -> RoundTrip:
        device, recording = self._device, self._recording  # A closure over `self` would be a cycle, and delay freeing.
        faults = [self.faults.span] if self.faults else []
        inputs, outputs = list(self._inputs.values()), [*faults, *self._outputs.values()]
        if isinstance(device, RecordsRoundTrips):
            return device.record_round_trip(inputs, recording, outputs, self._resources)

        def run(sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]) -> None:
            for span, array in zip(inputs, sources, strict=True):
                device.upload(span, array)
            device.replay(recording)
            for span, array in zip(outputs, targets, strict=True):
                device.download(span, array)

        return run

    def _place(
        self, specs: Sequence[TensorSpec], offsets: Sequence[int | None], allocate: Callable[[int], Span]
    ) -> dict[str, Span]:
        return {
            spec.name: allocate(tensor_bytes(spec)) if offset is None else Span(self._arena, offset, tensor_bytes(spec))
            for spec, offset in zip(specs, offsets or [None] * len(specs), strict=True)
        }

    def _prepare_timing(self, feeds: Mapping[str, Any] | None) -> None:
        self._require_open()
        if self.faults:
            self.faults.stale = True  # Nobody checks a timed replay.
        if self.plan.input_offsets and feeds is not None:
            for name, array in check_feeds(self.plan.inputs, feeds).items():
                self._device.upload(self._inputs[name], array)

    def _allocate(self, nbytes: int) -> Span:
        return Span(owned(self._device.allocate(nbytes), self._resources), 0, nbytes)

    def _zeros(self, nbytes: int) -> Span:
        span = self._allocate(nbytes)
        self._device.fill(span, 0)
        return span

    def _fastest(self, calls: Sequence[Call], replays: int) -> float:
        with ExitStack() as owner:
            recording = owned(self._device.record([replace(call, depends_on=None) for call in calls]), owner)
            return min(self._device.time(recording) for _ in range(replays))

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("This executable is closed. Load the model again.")
