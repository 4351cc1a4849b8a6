"""One plan, loaded on one device."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError, UsageError
from trivet.runtime import reservations, timing
from trivet.runtime.artifact import Artifact, Plan, TensorSpec, tensor_bytes
from trivet.runtime.artifact.extents import Extents
from trivet.runtime.artifact.plan import RANDOM_BYTES
from trivet.runtime.backends.gpu.bound import BoundRun, Place, Repeat
from trivet.runtime.backends.gpu.interop import DeviceTensor, DlpackInterop, Tensor
from trivet.runtime.device import (
    Call,
    Device,
    HostLoop,
    ReservesMemory,
    Resource,
    RoundTrip,
    RunsAhead,
    RunsRoundTrips,
    Span,
    owned,
)
from trivet.runtime.dlpack import DeviceInput
from trivet.runtime.faults import FaultWords, check_indices
from trivet.runtime.pool import ResourcePool
from trivet.runtime.results import ResultPool
from trivet.runtime.signature import check_feeds
from trivet.runtime.stages import InputShapes, LoadedStage, Recorded
from trivet.runtime.steering import Steering

Arrays = Mapping[str, NDArray[Any]]
Receive = Callable[[Arrays], None]


class Executable:
    """The memory, kernels and stages of a plan. It serves one thread at a time."""

    def __init__(self, device: Device, artifact: Artifact, plan: Plan, pool: ResourcePool | None = None) -> None:
        self.plan, self._device, roomy = plan, device, bool(plan.axes or plan.measures)
        self._new_memory = device.reserve if roomy and isinstance(device, ReservesMemory) else device.allocate
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, self._resources.close)
        self._finalizer.atexit = False  # Another thread may still be running it.
        try:
            self._pool = pool = pool or ResourcePool(device)
            self._arena = Span(pool.arena(plan.arena_bytes, self._new_memory, self._resources), 0, plan.arena_bytes)
            self._inputs = self._place(plan.inputs, plan.input_offsets, self._allocate if plan.axes else self._zeros)
            self._outputs = self._place(plan.outputs, plan.output_offsets, self._allocate)
            self._extents = [self._allocate(8 * len(plan.extent_words))] if plan.extent_words else []
            self._random = [self._allocate(RANDOM_BYTES)] if plan.is_random else []
            self.faults = FaultWords(device, plan, self._zeros(plan.fault_bytes)) if plan.assertions else None
            self._measures = [self._allocate(plan.measure_bytes)] if plan.measures else []
            stages = LoadedStage.all_of(device, plan, self._load(artifact, pool), self._resources)
            self._steering = Steering(device, plan, stages, self._extents, self._measures, self.faults)
            self._round_trip = self._make_round_trip()
            self._results = self._resources.enter_context(closing(ResultPool()))
            if roomy:
                reservations.require_memory(0)
            else:
                stages[0].at(self._capacities)
        except BaseException:
            self.close()
            raise

    @property
    def extents(self) -> Extents:
        """Those of the last run."""
        return self._steering.extents

    @property
    def memory_bytes(self) -> int:
        """The device memory that it needs: weights and arena (which others may share), counters, inputs and outputs."""
        spans = (*self._inputs.values(), *self._outputs.values(), *self._extents)
        private = self.plan.counter_bytes + sum(span.nbytes for span in spans if span.memory is not self._arena.memory)
        return sum(self.plan.weights.values()) + self.plan.arena_bytes + private

    def run(self, feeds: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The outputs in the model's order, as new arrays."""
        return self.run_unchecked(self._checked(feeds))

    def run_unchecked(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """`run`, for contiguous arrays that are known to have the plan's names and types, and shapes that fit it."""
        size, inputs = self._start(arrays)
        if len(self._steering.stages) > 1:
            for span, array in inputs:
                self._device.upload(span, array)
            size, inputs = self._steering.run_to_last(), []
        sources, results = [array for _, array in inputs], self._results.empty(size.outputs)
        if self._extents:
            sources.append(size.sizing.words)
        status: list[NDArray[Any]] = [self._steering.words] if self._measures else []
        if self.faults:
            status.append(self.faults.host_copy())
        self._round_trip(sources, size.recording, [*status, *results])
        if self._measures:
            self._steering.finish()
        self._end()
        return dict(zip(self._outputs, results, strict=True))

    def run_on_gpu(
        self, interop: DlpackInterop, tensors: Mapping[str, Any], pending: FaultWords | None
    ) -> dict[str, DeviceTensor]:
        """`run_unchecked`, for inputs of which some are on the GPU. The results stay there.

        It doesn't wait for its kernels, so the caller must check `faults` later. It does download `pending`, the
        fault words of the previous run.
        """
        size, inputs = self._start(tensors, arm=self.faults is not pending)
        recording = size.recording
        if len(self._steering.stages) > 1 or self.plan.checks:
            interop.run(inputs, self._idle, [], pending)
            size, inputs, recording, pending = self._steering.run_to_end(), [], self._idle, None
        else:
            inputs += [(span, size.sizing.words) for span in self._extents]
        outputs = [(span, *output) for span, output in zip(self._outputs.values(), size.outputs, strict=True)]
        results = interop.run(inputs, recording, outputs, pending)
        if self.faults:
            self.faults.extents = self.extents
        if self._random:
            self._pool.count_run()
        return dict(zip(self._outputs, results, strict=True))

    def run_bound(
        self, interop: DlpackInterop, tensors: Mapping[str, Tensor], place: Place, stream: int, *, recurs: bool
    ) -> Repeat | None:
        """`run_unchecked`, from and to memory that is the caller's. See `Session.run_bound`."""
        size, inputs = self._start(tensors)
        recording, extents = size.recording, [(span, size.sizing.words) for span in self._extents]
        if self._measures:  # The outputs' shapes are known only at the end.
            interop.exchange(inputs, None, [])
            size, inputs, extents, recording = self._steering.run_to_end(), [], [], self._idle
        places = zip(self._outputs.items(), size.outputs, strict=True)
        outputs = {name: (span, x) for (name, span), output in places if (x := place(name, *output)) is not None}
        if self.faults:
            self.faults.extents = self.extents
        (run := BoundRun(interop, stream, inputs, extents, recording, list(outputs.values()), self.faults)).run()
        self._end()
        if self._measures or self._random or not recurs:
            return None
        return run.repeater(self._inputs, outputs, place, lambda: self._finalizer.alive)

    @staticmethod
    def repeat(runs: Sequence[tuple[Executable, Arrays]], more: Callable[[], bool], receive: Receive) -> None:
        """See `Session.repeat`."""
        executables, (last, _) = [executable for executable, _ in runs], runs[-1]
        device = last._device
        if not isinstance(device, RunsAhead) or any(x._measures or x._random for x in executables):
            while more():
                receive([executable.run_unchecked(arrays) for executable, arrays in runs][-1])
            return
        sizes = [executable._upload(arrays) for executable, arrays in runs]
        results = {name: np.empty(*output) for name, output in zip(last._outputs, sizes[-1].outputs, strict=True)}
        copies = [(x.faults.span, x.faults.host_copy()) for x in executables if x.faults]
        copies += [(last._outputs[name], array) for name, array in results.items() if array.size]

        def check_and_receive() -> None:
            for executable in executables:
                executable._end()
            receive(results)

        loop = HostLoop([span for span, _ in copies], [array for _, array in copies], more, check_and_receive)
        device.run_ahead([size.recording for size in sizes], loop)

    def time(self, last: Mapping[str, Any] | None = None, *, queued: int = 0) -> float:
        """The device's seconds for one replay on the last inputs, or on zeros at capacity before there were any.

        A run overwrites inputs that lie in the arena. Give them again as `last`, if their values matter.
        That many `queued` replays go just before the timed one, so that the device is under load and need not wait.
        A plan of several stages is timed on the host's clock, with all that the host does between them.
        """
        return timing.time_run(self._device, self._steering, self._prepare_timing(last), queued)

    def time_launches(self, last: Mapping[str, Any] | None = None) -> list[float]:
        """The seconds of each launch by itself, with warm caches, over all the times that a run makes it."""
        return timing.time_launches(self._device, self._steering, self._prepare_timing(last))

    def close(self) -> None:
        """Free its memory and kernels. The device stays open."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, artifact: Artifact, pool: ResourcePool) -> list[Call]:
        """The calls, with no workgroups yet."""
        memory = {
            ("arena", ""): self._arena.memory,
            ("counters", ""): self._zeros(self.plan.counter_bytes).memory,
            **({("faults", ""): self.faults.span.memory} if self.faults else {}),
            **({("extents", ""): self._extents[0].memory} if self._extents else {}),
            **({("measures", ""): self._measures[0].memory} if self._measures else {}),
            **({("random", ""): self._random[0].memory} if self._random else {}),
            **{("input", name): span.memory for name, span in self._inputs.items()},
            **{("output", name): span.memory for name, span in self._outputs.items()},
            **{("state", name): pool.state(name, size, self._resources) for name, size in self.plan.states.items()},
            **{("weight", key): pool.weight(artifact, key, self._resources) for key in self.plan.weights},
        }
        calls = []
        for launch in self.plan.launches:
            kernel = pool.kernel(artifact, launch, self._resources)
            spans = tuple(Span(memory[a.space, a.key], a.offset, a.nbytes) for a in launch.arguments)
            size = 0, launch.threads, launch.shared_bytes
            calls.append(Call(kernel, *size, spans, launch.dependent_launch, launch.maps, launch.depends_on))
        return calls

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The inputs as arrays. Those that the plan was not compiled for are refused."""
        arrays = check_feeds(self.plan.inputs, feeds)
        for name, array in arrays.items():
            if isinstance(array, DeviceInput):
                raise InputError(f"Input {name!r} is on a GPU. Give it to `Session.run`.")
        for value in self.plan.values:
            if arrays[value.name].tobytes().hex() != value.data:
                raise InputError(
                    f"This plan is for another value of {value.name!r}. `Session.run` picks the right one."
                )
        return arrays

    @property
    def _capacities(self) -> InputShapes:
        return tuple(tuple(map(int, spec.shape)) for spec in self.plan.inputs)

    @functools.cached_property
    def _idle(self) -> Resource:
        """A recording of nothing, for a call that only copies."""
        return owned(self._device.record([]), self._resources)

    def _start(self, tensors: Mapping[str, Any], *, arm: bool = True) -> tuple[Recorded, list[tuple[Span, Any]]]:
        """The size of a run's first stage, and all that must be copied in before it."""
        self._require_open()
        for bounds in self.plan.indices:
            if isinstance(array := tensors[bounds.name], np.ndarray):  # Reading a GPU tensor would stall the GPU.
                check_indices(bounds, array)
        inputs = [(span, tensors[name]) for name, span in self._inputs.items()]
        size = self._steering.start(tuple([tensor.shape for _, tensor in inputs]))
        if self._random:
            inputs.append((self._random[0], self._pool.random))
        if self.faults and arm:
            self.faults.arm()
        return size, inputs

    def _upload(self, arrays: Arrays) -> Recorded:
        size, inputs = self._start(arrays)
        for span, array in inputs:
            if array.size and not any(span is self._inputs[value.name] for value in self.plan.values):
                self._device.upload(span, array)
        self._steering.write_extents(size)
        return size

    def _end(self) -> None:
        """Call this once a run's fault words have been downloaded."""
        if self.faults and self.faults.any_set():
            self.faults.raise_first(self.extents)
        if self._random:
            self._pool.count_run()

    def _make_round_trip(self) -> RoundTrip:
        device = self._device  # A closure over `self` would be a cycle, and delay freeing.
        fed = [*self._inputs.values(), *self._random] if len(self._steering.stages) == 1 else []
        status = [*self._measures, *([self.faults.span] if self.faults else [])]
        inputs, outputs = [*fed, *self._extents], [*status, *self._outputs.values()]
        if isinstance(device, RunsRoundTrips):
            return device.round_trip(inputs, outputs, self._resources)

        def run(sources: Sequence[NDArray[Any]], recording: Resource, targets: Sequence[NDArray[Any]]) -> None:
            for span, array in zip(inputs, sources, strict=True):
                device.upload(span, array)
            device.replay(recording)
            for span, array in zip(outputs, targets, strict=True):
                device.download(span, array)

        return run

    def _place(
        self, specs: Sequence[TensorSpec], offsets: Sequence[int | None], allocate: Callable[[int], Span]
    ) -> dict[str, Span]:
        arena = self._arena.memory
        return {
            spec.name: allocate(tensor_bytes(spec)) if offset is None else Span(arena, offset, tensor_bytes(spec))
            for spec, offset in zip(specs, offsets or [None] * len(specs), strict=True)
        }

    def _prepare_timing(self, feeds: Mapping[str, Any] | None) -> Recorded:
        self._require_open()
        arrays, last = {} if feeds is None else self._checked(feeds), self._steering.shapes
        size = self._steering.start(tuple(array.shape for array in arrays.values()) or last or self._capacities)
        for span in (*self._inputs.values(), *self._random) if last is None else ():
            self._device.fill(span, 0)
        if self.faults:
            self.faults.stale = True  # Nobody checks a timed replay.
        for name, array in arrays.items():
            self._device.upload(self._inputs[name], array)
        return size

    def _allocate(self, nbytes: int) -> Span:
        return Span(owned(self._new_memory(nbytes), self._resources), 0, nbytes)

    def _zeros(self, nbytes: int) -> Span:
        span = self._allocate(nbytes)
        self._device.fill(span, 0)
        return span

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("This executable is closed. Load the model again.")
