"""One plan, loaded on one device."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trivet.errors import ArtifactError, InputError, UsageError
from trivet.runtime import reservations
from trivet.runtime.artifact import Artifact, Plan, TensorSpec, tensor_bytes
from trivet.runtime.artifact.extents import misfit
from trivet.runtime.artifact.sizing import Sizer, Sizing
from trivet.runtime.backends.gpu.interop import DeviceTensor, DlpackInterop
from trivet.runtime.device import (
    Call,
    Device,
    ReservesMemory,
    Resource,
    RoundTrip,
    RunsRoundTrips,
    Span,
    owned,
    resized,
)
from trivet.runtime.dlpack import DeviceInput
from trivet.runtime.faults import FaultWords, check_indices
from trivet.runtime.pool import ResourcePool
from trivet.runtime.results import ResultPool
from trivet.runtime.signature import check_feeds, format_shape
from trivet.support.extras import numpy_type

_TIMING_SECONDS = 1e-3  # A launch is repeated for about this long, to amortise the cost of starting a replay.
_MAX_REPEATS = 50
_RECHECK_GROWTH = 1.25  # Asking for the free memory takes longer than all the rest of a new size.

MAX_RECORDINGS = 64
"""For how many sizes an executable keeps a recording. The least recently used is freed first."""

_Shapes = tuple[tuple[int, ...], ...]  # Of the inputs, in order.


@dataclass(frozen=True)
class _Recorded:
    """What a run of one size needs."""

    sizing: Sizing
    outputs: list[tuple[tuple[int, ...], np.dtype[Any]]]
    recording: Resource


class Executable:
    """The memory and kernels of a plan, and a recording for each recent size. It serves one thread at a time."""

    def __init__(self, device: Device, artifact: Artifact, plan: Plan, pool: ResourcePool | None = None) -> None:
        self.plan = plan
        self._device, self._sizer = device, Sizer(plan)
        self._capacities = tuple(tuple(map(int, spec.shape)) for spec in plan.inputs)
        self._recent: OrderedDict[_Shapes, _Recorded] = OrderedDict()
        self._checked_bytes = 0  # Runs with up to this many bytes of inputs and outputs had room on the host.
        self._new_memory = device.reserve if plan.axes and isinstance(device, ReservesMemory) else device.allocate
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, self._resources.close)
        self._finalizer.atexit = False  # Another thread may still be running it.
        try:
            pool = pool or ResourcePool(device)
            self._arena = Span(pool.arena(plan.arena_bytes, self._new_memory, self._resources), 0, plan.arena_bytes)
            self._inputs = self._place(plan.inputs, plan.input_offsets, self._allocate if plan.axes else self._zeros)
            self._outputs = self._place(plan.outputs, plan.output_offsets, self._allocate)
            self._extents = [self._allocate(8 * len(plan.extent_words))] if plan.extent_words else []
            self.faults = FaultWords(device, plan, self._zeros(plan.fault_bytes)) if plan.assertions else None
            self._calls = self._load(artifact, pool)
            self._round_trip = self._make_round_trip()
            self._results = self._resources.enter_context(closing(ResultPool()))
            self._unsized = owned(device.record(self._calls), self._resources) if plan.axes else None
            self._resources.callback(_evict, self._recent, 0)
            if plan.axes:
                reservations.require_memory(0)
            else:
                self._recorded(self._capacities)
        except BaseException:
            self.close()
            raise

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
        self._require_open()
        for bounds in self.plan.indices:
            check_indices(bounds, arrays[bounds.name])
        inputs = [arrays[name] for name in self._inputs]
        size = self._recorded(tuple([array.shape for array in inputs]))
        results = self._results.empty(size.outputs)
        if self._extents:
            inputs.append(size.sizing.words)
        if self.faults:
            self.faults.arm()
            self.faults.extents = size.sizing.extents
            self._round_trip(inputs, size.recording, [self.faults.host_copy(), *results])
            self.faults.raise_first()
        else:
            self._round_trip(inputs, size.recording, results)
        return dict(zip(self._outputs, results, strict=True))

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
        size = self._recorded(tuple([tensors[name].shape for name in self._inputs]))
        inputs = [(span, tensors[name]) for name, span in self._inputs.items()]
        if self._extents:
            inputs.append((self._extents[0], size.sizing.words))
        outputs = [(span, *output) for span, output in zip(self._outputs.values(), size.outputs, strict=True)]
        if self.faults and self.faults is not pending:
            self.faults.arm()
        results = interop.run(inputs, size.recording, outputs, pending)
        if self.faults:
            self.faults.extents = size.sizing.extents
        return dict(zip(self._outputs, results, strict=True))

    def time(self, last: Mapping[str, Any] | None = None, *, queued: int = 0) -> float:
        """The device's seconds for one replay on the last inputs, or on zeros at capacity before there were any.

        A run overwrites inputs that lie in the arena. Give them again as `last`, if their values matter.
        That many `queued` replays go just before the timed one, so that the device is under load and need not wait.
        """
        recording = self._prepare_timing(last).recording
        for _ in range(queued):
            self._device.replay(recording)
        return self._device.time(recording)

    def time_launches(self, last: Mapping[str, Any] | None = None) -> list[float]:
        """The seconds of each launch by itself, with warm caches. Each reads what the earlier ones wrote."""
        calls = resized(self._calls, self._prepare_timing(last).sizing.launches)
        return [self._time_call(call) if call.grid else 0.0 for call in calls]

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
            **{("input", name): span.memory for name, span in self._inputs.items()},
            **{("output", name): span.memory for name, span in self._outputs.items()},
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

    def _recorded(self, shapes: _Shapes) -> _Recorded:
        if size := self._recent.get(shapes):
            self._recent.move_to_end(shapes)
            return size
        sizing, types = self._sizing(shapes), [numpy_type(spec.dtype) for spec in self.plan.outputs]
        outputs = list(zip(sizing.output_shapes, types, strict=True))
        self._require_memory(_nbytes(self.plan.inputs, shapes), _nbytes(self.plan.outputs, sizing.output_shapes))
        _evict(self._recent, MAX_RECORDINGS - 1)
        if self._unsized:
            recording = self._device.resize(self._unsized, sizing.launches)
        else:
            recording = self._device.record(resized(self._calls, sizing.launches))
        size = self._recent[shapes] = _Recorded(sizing, outputs, recording)
        return size

    def _sizing(self, shapes: _Shapes) -> Sizing:
        named = dict(zip(self._inputs, shapes, strict=True))
        if reason := misfit(self.plan, named):
            raise InputError(f"This plan can't run {_describe(named)}: {reason}. `Session.run` picks the right plan.")
        try:
            return self._sizer.at(named)
        except ValueError as error:
            raise ArtifactError(
                f"The plan for {self.plan.target!r} is damaged: with {_describe(named)} it {error}. "
                "Rebuild it with `trivet compile`."
            ) from error

    def _require_memory(self, input_bytes: int, result_bytes: int) -> None:
        """A run that is larger than any before touches new pages, which another process may have taken since."""
        if input_bytes + result_bytes > self._checked_bytes:
            reservations.require_memory(result_bytes)
            self._checked_bytes = int(_RECHECK_GROWTH * (input_bytes + result_bytes))

    def _make_round_trip(self) -> RoundTrip:
        device = self._device  # A closure over `self` would be a cycle, and delay freeing.
        faults = [self.faults.span] if self.faults else []
        inputs, outputs = [*self._inputs.values(), *self._extents], [*faults, *self._outputs.values()]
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

    def _prepare_timing(self, feeds: Mapping[str, Any] | None) -> _Recorded:
        self._require_open()
        arrays = {} if feeds is None else self._checked(feeds)
        shapes = tuple(array.shape for array in arrays.values()) or next(reversed(self._recent), self._capacities)
        if not self._recent:
            for span in self._inputs.values():
                self._device.fill(span, 0)
        size = self._recorded(shapes)
        if self.faults:
            self.faults.stale = True  # Nobody checks a timed replay.
        for name, array in arrays.items():
            self._device.upload(self._inputs[name], array)
        for span in self._extents:
            self._device.upload(span, size.sizing.words)
        return size

    def _allocate(self, nbytes: int) -> Span:
        return Span(owned(self._new_memory(nbytes), self._resources), 0, nbytes)

    def _zeros(self, nbytes: int) -> Span:
        span = self._allocate(nbytes)
        self._device.fill(span, 0)
        return span

    def _time_call(self, call: Call) -> float:
        once = self._fastest([call], replays=1)
        repeats = min(int(_TIMING_SECONDS / max(once, 1e-9)) + 1, _MAX_REPEATS)
        return self._fastest([call] * repeats, replays=2) / repeats

    def _fastest(self, calls: Sequence[Call], replays: int) -> float:
        with ExitStack() as owner:
            recording = owned(self._device.record([replace(call, depends_on=None) for call in calls]), owner)
            return min(self._device.time(recording) for _ in range(replays))

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("This executable is closed. Load the model again.")


def _describe(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name!r} {format_shape(shape)}" for name, shape in shapes.items())


def _nbytes(specs: Sequence[TensorSpec], shapes: Sequence[tuple[int, ...]]) -> int:
    return sum(math.prod(shape) * numpy_type(spec.dtype).itemsize for spec, shape in zip(specs, shapes, strict=True))


def _evict(recent: OrderedDict[_Shapes, _Recorded], room: int) -> None:
    while len(recent) > room:
        recent.popitem(last=False)[1].recording.release()
