"""A model that is ready to run, on whatever shapes it is given."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trivet.errors import ArtifactError, DeviceError, Fp16OverflowError, InputError, OutOfMemoryError, UsageError
from trivet.runtime.artifact import Artifact, Plan, TensorSpec
from trivet.runtime.backends.gpu.device import GpuDevice
from trivet.runtime.buckets import Buckets, pad
from trivet.runtime.device import Device
from trivet.runtime.dlpack import DeviceInput, describe
from trivet.runtime.executable import Executable
from trivet.runtime.faults import FaultWords
from trivet.runtime.plans import missing_plan, plans_for
from trivet.runtime.pool import ResourcePool
from trivet.runtime.signature import (
    Values,
    Variant,
    batched_inputs,
    bind,
    bind_shapes,
    check_feeds,
    shapes_of,
    wrong_type,
)
from trivet.support.extras import numpy_type

PlanSource = Callable[[Variant, Container[str]], tuple[Artifact, Sequence[Plan]]]
"""Takes a variant and the keys of the weights on the device. Gives its plans, best first, in an artifact that may
lack those weights."""

OverflowHandler = Callable[[Fp16OverflowError, Mapping[str, NDArray[Any]] | None, ResourcePool], None]
"""Makes the source's later plans avoid an overflow, or raises it. It gets the inputs, unless they were on the GPU."""

_log = logging.getLogger("trivet")

MAX_LOADED_PLANS = 32
"""How many plans stay loaded, apart from those kept for good. The least recently used is evicted first."""


class Session:
    """A model on a device. It is safe to call from several threads, which take turns."""

    def __init__(
        self,
        device: Device,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        provide: PlanSource,
        deciding: Sequence[str] = (),
        on_overflow: OverflowHandler | None = None,
    ) -> None:
        """`provide` is asked for each set of input shapes and of `deciding` inputs' values that is not loaded."""
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.device = device.info
        self._deciding = tuple(spec.name for spec in inputs if spec.name in deciding)
        self._batched = batched_inputs(self.inputs, self._deciding)
        self._buckets: Buckets | None = None
        self._lock = threading.RLock()
        self._kept: dict[object, Executable] = {}  # Plans that are never evicted, by `Variant.key`.
        self._recent: OrderedDict[object, Executable] = OrderedDict()
        self._open: tuple[Device, ResourcePool, PlanSource] | None = device, ResourcePool(device), provide
        self._on_overflow = on_overflow
        self._pending_faults: FaultWords | None = None  # Of a run on GPU tensors that nothing has waited for.
        self._process = os.getpid()
        _sessions.add(self)

    @classmethod
    def from_artifact(cls, artifact: Artifact, device: Device) -> Self:
        """Run the artifact's best plan for the device and for each variant."""
        info = device.info
        if reason := missing_plan(artifact, info):
            raise ArtifactError(reason)

        def provide(variant: Variant, resident: Container[str]) -> tuple[Artifact, Sequence[Plan]]:
            return artifact, plans_for(artifact, info, variant)

        return cls(device, artifact.inputs, artifact.outputs, provide, artifact.deciding)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Map the inputs, by name, to the outputs, in the model's order. The results are the caller's to keep.

        An input is a NumPy array or has `__dlpack__`. If any is on the GPU, the results are too, as `DeviceTensor`s.
        """
        arrays = check_feeds(self.inputs, feeds)
        with self._lock:
            self._require_open()
            if DeviceInput in map(type, arrays.values()):
                return self._run_on_gpu(arrays)
            return self._run_padded(arrays, self._buckets) if self._buckets else self._run_on_host(arrays)

    def synchronize(self) -> None:
        """Wait for the last run on GPU tensors, and raise any error that its kernels found."""
        with self._lock:
            if self._pending_faults:
                self._require_open()
                self._pending_faults.download()
                self._raise_pending(self._pending_faults)

    def executable(self, shapes: Mapping[str, Sequence[int]], values: Values | None = None) -> Executable:
        """The loaded plan for these shapes and deciding values. The session may close it to make room for another."""
        variant = bind(self.inputs, self._deciding, shapes, values or {})
        if self._buckets:
            variant = Variant(self._buckets.round_up(variant.shapes), variant.values)
        with self._lock:
            self._require_open()
            return self._loaded(variant.key) or self._load_and_evict(variant)

    def keep(self, variant: Variant) -> Executable:
        """Load the plan of this variant for good."""
        with self._lock:
            executable = self.executable(variant.shapes, variant.values)
            key = Variant.of(executable.plan).key  # Buckets may have rounded the shapes up.
            self._kept[key] = self._recent.pop(key, executable)
            return executable

    def warm_up(self, variant: Variant) -> None:
        """Run a variant's plan on zeros. Those may be no valid input, so what its kernels assert is ignored."""
        zeros = {x.name: np.zeros(variant.shapes[x.name], numpy_type(x.dtype)) for x in self.inputs}
        with self._lock, suppress(InputError):
            self.executable(variant.shapes, variant.values).run({**zeros, **variant.values})

    def pinned(self, array: NDArray[Any]) -> AbstractContextManager[None]:
        """Page-lock an array for the block, so that CUDA and ROCm upload inputs within it without a staging copy."""
        device, _, _ = self._require_open()
        return device.pinned(array) if isinstance(device, GpuDevice) else nullcontext()

    def use_buckets(self, buckets: Buckets, variants: Sequence[Variant]) -> None:
        """Load the plans of these variants for good, and pad the inputs from now on."""
        with self._lock:
            for variant in variants:
                self.keep(variant)
            buckets.learn(self.outputs, [executable.plan for executable in self._kept.values()])
            self._buckets = buckets

    def close(self) -> None:
        """Free the model's memory. The device closes once nothing else refers to it."""
        with self._lock:
            if self._inherited:
                return
            try:
                self._on_overflow = None
                self.synchronize()
            finally:
                self._unload()
                self._open = self._pending_faults = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_on_host(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        if self._pending_faults:
            self.synchronize()
        while True:
            try:
                return self._executable_for(arrays).run_unchecked(arrays)
            except Fp16OverflowError as overflow:
                self._recompile(overflow, arrays)

    def _recompile(self, overflow: Fp16OverflowError, arrays: Mapping[str, Any] | None) -> None:
        """Replace the plans with ones in which the nodes that overflowed stay fp32, or else raise the overflow."""
        if not self._on_overflow:
            raise overflow
        _, pool, _ = self._require_open()
        self._on_overflow(overflow, arrays, pool)
        kept = [Variant.of(executable.plan) for executable in self._kept.values()]
        self._unload()
        for variant in kept:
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

    def _run_padded(self, arrays: Mapping[str, Any], buckets: Buckets) -> dict[str, Any]:
        given = bind_shapes(self.inputs, shapes_of(arrays))
        padded = {name: pad(arrays[name], shape) for name, shape in buckets.round_up(given).items()}
        if not self._executable_for(padded).plan.why_unbatchable:  # Zeros might fail an assertion, unlike a real row.
            for name in self._batched:
                if 0 < (rows := given[name][0]) < len(padded[name]):
                    padded[name][rows:] = padded[name][0]
        return buckets.trim(self._run_on_host(padded), given)

    def _run_on_gpu(self, tensors: dict[str, Any]) -> dict[str, Any]:
        device, _, _ = self._require_open()
        interop = device.interop if isinstance(device, GpuDevice) else None
        for spec in self.inputs:
            if isinstance(tensor := tensors[spec.name], DeviceInput):
                if not interop or tensor.device != interop.device:
                    raise InputError(
                        f"Input {spec.name!r} is on {describe(tensor.device)}, and this session on {self.device}. "
                        "Give it as a NumPy array, or load the model on the CUDA or ROCm device that holds it."
                    )
                if spec.name in self._deciding:
                    raise InputError(f"Input {spec.name!r} decides a shape or a branch. Give it as a NumPy array.")
                tensors[spec.name] = borrowed = tensor.borrow(interop.stream)
                if borrowed.dtype != spec.dtype:
                    raise wrong_type(spec, borrowed.dtype)
        assert interop
        if self._buckets and self._buckets.round_up(shapes_of(tensors)) != shapes_of(tensors):
            raise InputError(f"Tensors on a GPU are not padded. Pad them to a bucket first: {self._buckets.sizes}.")
        executable = self._executable_for(tensors)
        results = executable.run_on_gpu(interop, tensors, self._pending_faults)
        if self._pending_faults:
            self._raise_pending(self._pending_faults)
        self._pending_faults = executable.faults
        return results

    def _executable_for(self, arrays: Mapping[str, Any]) -> Executable:
        # This is `Variant.key`, without the cost of checking the shapes on every run.
        key: tuple[object, ...] = tuple([array.shape for array in arrays.values()])
        for name in self._deciding:
            key += (arrays[name].tobytes(),)
        return self._loaded(key) or self.executable(shapes_of(arrays), {name: arrays[name] for name in self._deciding})

    def _loaded(self, key: object) -> Executable | None:
        if executable := self._recent.get(key):
            self._recent.move_to_end(key)
        return executable or self._kept.get(key)

    def _load_and_evict(self, variant: Variant) -> Executable:
        """Evict after loading, so that shared weights stay on the device. If memory is full, evict first."""
        self.synchronize()  # The plan with pending faults may be evicted.
        try:
            executable = self._load(variant)
        except OutOfMemoryError:
            if not self._recent:
                raise
            self._evict(0)
            executable = self._load(variant)
        self._recent[variant.key] = executable
        self._evict(MAX_LOADED_PLANS)
        return executable

    def _load(self, variant: Variant) -> Executable:
        """The best of the variant's plans that the driver accepts."""
        device, pool, provide = self._require_open()
        artifact, (*better, last) = provide(variant, pool.resident)
        for plan in better:
            try:
                return Executable(device, artifact, plan, pool)
            except OutOfMemoryError:
                raise
            except DeviceError as error:
                _log.warning("Passing over the plan for %s, which %s can't load: %s", plan.target, self.device, error)
        return Executable(device, artifact, last, pool)

    def _evict(self, room: int) -> None:
        while len(self._recent) > room:
            self._recent.popitem(last=False)[1].close()

    def _unload(self) -> None:
        self._evict(0)
        while self._kept:
            self._kept.popitem()[1].close()

    def _require_open(self) -> tuple[Device, ResourcePool, PlanSource]:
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


os.register_at_fork(after_in_child=_unlock_sessions)
