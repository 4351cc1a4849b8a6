"""A model that is ready to run, on whatever shapes it is given."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from trivet.errors import DeviceError, Fp16OverflowError, InputError, OutOfMemoryError, UnsupportedError, UsageError
from trivet.runtime.artifact import Artifact, TensorSpec
from trivet.runtime.artifact.ports import Ports
from trivet.runtime.backends.gpu.bound import Place, Repeat
from trivet.runtime.backends.gpu.device import GpuDevice
from trivet.runtime.backends.gpu.interop import Tensor
from trivet.runtime.buckets import Buckets
from trivet.runtime.device import Device
from trivet.runtime.dlpack import DeviceInput
from trivet.runtime.executable import Arrays, Executable, Receive
from trivet.runtime.faults import FaultWords
from trivet.runtime.gpu_inputs import borrow_inputs, bound_inputs
from trivet.runtime.loaded import LoadedPlans
from trivet.runtime.marshalling import Marshaller
from trivet.runtime.padding import Padding, is_padded, pad
from trivet.runtime.plan_sources import ArtifactPlans, PlanSource
from trivet.runtime.plans import runnable
from trivet.runtime.signature import Values, Variant, bind, bind_shapes, check_feeds, shapes_of
from trivet.runtime.steering import MisfitError
from trivet.support import system
from trivet.support.extras import numpy_type

_T = TypeVar("_T")


class Session:
    """A model on a device. It is safe to call from several threads, which take turns."""

    def __init__(
        self,
        device: Device,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        source: PlanSource,
        deciding: Sequence[str] = (),
        buckets: Buckets | None = None,
        ports: Ports | None = None,
    ) -> None:
        self._inputs, self._ports = tuple(inputs), ports  # The first are tensors, as the plans take them.
        self.inputs: tuple[TensorSpec, ...] = ports.inputs if ports else self._inputs
        self.outputs: tuple[TensorSpec, ...] = ports.outputs if ports else tuple(outputs)
        self.device = device.info
        self._deciding = tuple(spec.name for spec in inputs if spec.name in deciding)
        self._buckets = buckets
        self._padding = buckets if isinstance(buckets, Padding) else None
        self._lock = threading.RLock()
        self._open: tuple[LoadedPlans, PlanSource] | None = LoadedPlans(device), source
        self._kept: dict[object, Variant] = {}  # By `Variant.key`.
        self._pending_faults: FaultWords | None = None  # Of a run on GPU tensors that nothing has waited for.
        self.before_refit: Callable[[Executable, MisfitError], None] = lambda *_: None  # It may raise, to forbid one.
        self._process = os.getpid()
        _sessions.add(self)

    @classmethod
    def from_artifact(cls, artifact: Artifact, device: Device) -> Self:
        """Run the best of the artifact's plans for the device and for each run."""
        source, kind = ArtifactPlans(artifact, device.info), Padding if is_padded(artifact) else Buckets
        buckets = kind(artifact.inputs, artifact.deciding, artifact.buckets) if artifact.buckets else None
        if isinstance(buckets, Padding):
            buckets.learn(artifact.outputs, runnable(artifact, device.info))
        return cls(device, artifact.inputs, artifact.outputs, source, artifact.deciding, buckets, artifact.ports)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Map the inputs, by name, to the outputs, in the model's order. The results are the caller's to keep.

        An input is a NumPy array or has `__dlpack__`. If any is on the GPU, the results are too, as `DeviceTensor`s.
        A sequence is a list, and an optional value that is absent is None.
        """
        if not self._ports:
            return self.run_tensors(feeds)
        marshaller = Marshaller(self._ports)
        return marshaller.unpack(self.run_tensors(marshaller.pack(feeds)))

    def run_tensors(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """`run`, with the tensors that stand for any values of other kinds."""
        arrays = check_feeds(self._inputs, feeds)
        with self._lock:
            self._require_open()
            if DeviceInput in map(type, arrays.values()):
                return self._run_on_gpu(arrays)
            return self._run_padded(arrays, self._padding) if self._padding else self._run_on_host(arrays)

    @property
    def can_bind(self) -> bool:
        """Whether it takes `run_bound`."""
        return isinstance(self._require_open()[0].device, GpuDevice) and not (self._ports or self._padding)

    def run_bound(self, inputs: Mapping[str, Tensor], place: Place, stream: int, *, recurs: bool) -> Repeat | None:
        """Run on arrays and on tensors in this GPU's memory, after the work on `stream`, and wait for the outputs.

        They go where `place` says. If the run `recurs`, and all is on the GPU, the result repeats it at much less cost.
        """

        def run(executable: Executable, tensors: Mapping[str, Tensor]) -> Repeat | None:
            return executable.run_bound(interop, tensors, place, stream, recurs=recurs)

        def repeat() -> bool:
            with self._lock:
                return not self._pending_faults and again is not None and again()

        with self._lock:
            interop = cast(GpuDevice, self._require_open()[0].device).interop
            self.synchronize()
            interop.wait_for(stream)
            tensors = bound_inputs(interop, self._inputs, self._deciding, inputs)
            while True:
                try:
                    return repeat if (again := self._fitted(tensors, run)) else None
                except Fp16OverflowError as overflow:
                    self._recompile(overflow, None)

    def repeat(self, runs: Sequence[Arrays], more: Callable[[], bool], receive: Receive) -> bool:
        """While there is `more`, run on each of these inputs in turn, and give the last outputs to `receive`.

        Only the plans' state carries anything from one run to the next, so a GPU works some rounds ahead of the host.
        The result is false if an overflow had the plans replaced, which loses that state.
        """
        with self._lock:
            try:
                Executable.repeat([(self._executable_for(arrays), arrays) for arrays in runs], more, receive)
            except Fp16OverflowError as overflow:
                self._recompile(overflow, None)
                return False
            return True

    def write_state(self, name: str, row: int, array: NDArray[Any]) -> None:
        """Set one row of a loaded plan's state."""
        with self._lock:
            loaded, _ = self._require_open()
            loaded.device.upload(loaded.pool.states[name].part(row * array.nbytes, array.nbytes), array)

    def read_state(self, name: str, row: int, array: NDArray[Any]) -> None:
        with self._lock:
            loaded, _ = self._require_open()
            loaded.device.download(loaded.pool.states[name].part(row * array.nbytes, array.nbytes), array)

    def seed(self, entropy: int) -> None:
        """Make the random ops that have no seed of their own repeat, from the next run on."""
        with self._lock:
            self._require_open()[0].pool.random[:] = entropy % 2**64, 0

    def synchronize(self) -> None:
        """Wait for the last run on GPU tensors, and raise any error that its kernels found."""
        with self._lock:
            if self._pending_faults:
                self._require_open()
                self._pending_faults.download()
                self._raise_pending(self._pending_faults)

    def executable(self, shapes: Mapping[str, Sequence[int]], values: Values | None = None) -> Executable:
        """The plan that `run` takes for these shapes and deciding values, compiled and loaded if need be.

        The session may close it to make room for another.
        """
        run = self._bind(shapes, values)
        with self._lock:
            loaded, source = self._require_open()
            if executable := loaded.follow(run.key):
                return executable
            if not (executable := loaded.get(source.find(run))):
                self.synchronize()  # The plan with pending faults may be evicted.
                executable = source.load(run, loaded)
            loaded.add_route(run.key, executable)
            return executable

    def uncompiled(self, shapes: Mapping[str, Sequence[int]], values: Values | None = None) -> Variant | None:
        """The variant that `executable` would compile. None if it would find a plan, in the cache if not here.

        Whoever compiles that variant into the cache, even in another process, spares `executable` the work.
        """
        run = self._bind(shapes, values)
        with self._lock:
            loaded, source = self._require_open()
            return None if loaded.follow(run.key) or loaded.get(source.find(run)) else source.uncompiled(run)

    def prepare(self, shapes: Mapping[str, Sequence[int]], values: Values | None = None) -> Executable:
        """`executable`, but other threads may run the session while it compiles."""
        if variant := self.uncompiled(shapes, values):
            _, source = self._require_open()
            with suppress(OutOfMemoryError, UnsupportedError):  # `executable` goes on to smaller ranges.
                source.compile(variant)
        return self.executable(shapes, values)

    def keep(self, variant: Variant) -> Executable:
        """Load for good the plans of a variant, which may have axes, and give the first. Runs prefer such plans."""
        if self._padding:
            variant = replace(variant, shapes=self._padding.round_up(variant.shapes))
        with self._lock:
            loaded, source = self._require_open()
            self.synchronize()
            executables = source.load_ahead(variant, loaded)
            for executable in executables:
                loaded.keep(executable)
            self._kept[variant.key] = variant
            return executables[0]

    def warm_up(self, variant: Variant) -> None:
        """Run a variant's plan on zeros. Those may be no valid input, so what its kernels assert is ignored."""
        zeros = {x.name: np.zeros(variant.shapes[x.name], numpy_type(x.dtype)) for x in self._inputs}
        with self._lock, suppress(InputError):
            executable = self.executable(variant.shapes, variant.values)
            if not executable.plan.repeated_launches:  # On zeros, a loop might never end.
                executable.run({**zeros, **variant.values})

    def pinned(self, array: NDArray[Any]) -> AbstractContextManager[None]:
        """Page-lock an array for the block, so that CUDA and ROCm upload inputs within it without a staging copy."""
        device = self._require_open()[0].device
        return device.pinned(array) if isinstance(device, GpuDevice) else nullcontext()

    def close(self) -> None:
        """Free the model's memory. The device closes once nothing else refers to it."""
        with self._lock:
            if self._inherited or not self._open:
                return
            loaded, _ = self._open
            faults, self._open, self._pending_faults = self._pending_faults, None, None
            try:
                if faults:
                    faults.download()
                    self._raise_pending(faults)
            finally:
                loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _bind(self, shapes: Mapping[str, Sequence[int]], values: Values | None) -> Variant:
        run = bind(self._inputs, self._deciding, shapes, values or {})
        if not self._buckets:
            return run
        capacities = self._buckets.round_up(run.shapes)  # It refuses what no bucket holds.
        return replace(run, shapes=capacities) if self._padding else run

    def _run_on_host(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        if self._pending_faults:
            self.synchronize()
        while True:
            try:
                return self._fitted(arrays, Executable.run_unchecked)
            except Fp16OverflowError as overflow:
                self._recompile(overflow, arrays)

    def _recompile(self, overflow: Fp16OverflowError, arrays: Mapping[str, Any] | None) -> None:
        """Replace the plans with ones in which the nodes that overflowed stay fp32, or else raise the overflow."""
        if not self._open:
            raise overflow
        loaded, source = self._open
        source.avoid(overflow, arrays, loaded.pool)
        loaded.clear()
        for variant in list(self._kept.values()):
            self.keep(variant)

    def _raise_pending(self, faults: FaultWords) -> None:
        """Raise for the last run on GPU tensors, whose fault words have been downloaded."""
        self._pending_faults = None
        try:
            faults.raise_first()
        except InputError as error:
            error.args = (f"The results of the last run on GPU tensors are wrong. {error}",)
            if isinstance(error, Fp16OverflowError):
                self._recompile(error, None)
                error.args = (f"{error} This session now keeps those in fp32, so run it again.",)
            raise

    def _run_padded(self, arrays: Mapping[str, Any], padding: Padding) -> dict[str, Any]:
        given = bind_shapes(self._inputs, shapes_of(arrays))
        padded = {name: pad(arrays[name], shape) for name, shape in padding.round_up(given).items()}
        return padding.trim(self._run_on_host(padded), given)

    def _run_on_gpu(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if self._ports and (built := [port for port in self._ports.outputs if not port.is_plain]):
            raise InputError(
                f"The output {built[0].name!r} has the type {built[0].type}, which is built on the host. "
                "Give the inputs as NumPy arrays, or leave that output out with `outputs=`."
            )
        interop = borrow_inputs(self._require_open()[0].device, self._inputs, self._deciding, tensors)
        if self._padding and self._padding.round_up(shapes_of(tensors)) != shapes_of(tensors):
            raise InputError(
                "This artifact's buckets need padding, and tensors on a GPU are not padded. "
                f"Compile the model again, or pad them to a bucket first: {self._padding.sizes}."
            )

        def run(executable: Executable, tensors: Mapping[str, Any]) -> dict[str, Any]:
            if executable.plan.measures:  # It may stop halfway, and leave faults of its own.
                self.synchronize()
            results = executable.run_on_gpu(interop, tensors, self._pending_faults)
            if self._pending_faults:
                self._raise_pending(self._pending_faults)
            self._pending_faults = executable.faults
            return results

        return self._fitted(tensors, run)

    def _fitted(self, arrays: Mapping[str, Any], run: Callable[[Executable, Mapping[str, Any]], _T]) -> _T:
        """Run a plan for these inputs, and then others until one serves the sizes that their data gives."""
        tried = [self._executable_for(arrays)]
        while True:
            try:
                return run(tried[-1], arrays)
            except MisfitError as misfit:
                self.before_refit(tried[-1], misfit)
                loaded, source = self._require_open()
                variant = self._bind(shapes_of(arrays), {name: arrays[name] for name in self._deciding})
                tried.append(source.refit(variant, misfit, tried, loaded))
                loaded.add_route(variant.key, tried[-1])

    def _executable_for(self, arrays: Mapping[str, Any]) -> Executable:
        # This is `Variant.key`, without the cost of checking the shapes on every run.
        key: tuple[object, ...] = tuple([array.shape for array in arrays.values()])
        for name in self._deciding:
            key += ((name, arrays[name].tobytes()),)
        assert self._open
        if executable := self._open[0].follow(key):
            return executable
        return self.executable(shapes_of(arrays), {name: arrays[name] for name in self._deciding})

    def _require_open(self) -> tuple[LoadedPlans, PlanSource]:
        if self._open is None:
            raise UsageError("This session is closed. Load the model again.")
        if self._inherited:
            raise DeviceError(
                f"This session was loaded on {self.device} before the process forked, and a GPU's driver does not "
                "survive a fork. Start child processes with multiprocessing's 'spawn' method, and load it in each."
            )
        return self._open

    @property
    def _inherited(self) -> bool:
        """Whether this process is a forked child, which can't use its parent's GPU."""
        return self.device.backend != "cpu" and self._process != os.getpid()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _unlock_sessions() -> None:
    """A fork copies the locks, but not the threads that hold them."""
    for session in _sessions:
        session._lock = threading.RLock()


system.after_fork(_unlock_sessions)
