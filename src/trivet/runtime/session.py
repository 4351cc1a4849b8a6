"""A model that is ready to run, on whatever shapes it is given."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Self

from trivet.artifact import Artifact, Plan, TensorSpec
from trivet.errors import ArtifactError, OutOfMemoryError, UsageError
from trivet.runtime.buckets import Buckets, pad
from trivet.runtime.device import Device
from trivet.runtime.executable import Executable
from trivet.runtime.plans import best_plan, missing_plan
from trivet.runtime.pool import Pool
from trivet.runtime.signature import Values, Variant, bind, bind_shapes, check_feeds

Provider = Callable[[Variant, Container[str]], tuple[Artifact, Plan]]
"""Gives the plan for a variant. Its artifact may lack the weights with the given keys, which are on the device."""

MOST_PLANS = 32
"""How many plans stay loaded, beyond the buckets'. The least recently used goes first."""


class Session:
    """A model on a device. It is safe to call from several threads, which take turns."""

    def __init__(
        self,
        device: Device,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        provide: Provider,
        deciding: Sequence[str] = (),
    ) -> None:
        """`provide` is asked for each set of input shapes and of `deciding` inputs' values that is not loaded."""
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.device = device.info
        self._deciding = tuple(spec.name for spec in inputs if spec.name in deciding)
        self._buckets: Buckets | None = None
        self._lock = threading.RLock()
        self._kept: dict[object, Executable] = {}  # The buckets' plans, by `Variant.key`.
        self._recent: OrderedDict[object, Executable] = OrderedDict()
        pool = Pool(device)
        self._load: Callable[[Variant], Executable] | None = lambda variant: Executable(
            device, *provide(variant, pool.resident), pool
        )

    @classmethod
    def from_artifact(cls, artifact: Artifact, device: Device) -> Self:
        """Run the artifact's best plan for the device and for each variant."""
        info = device.info
        if reason := missing_plan(artifact, info):
            raise ArtifactError(reason)

        def provide(variant: Variant, resident: Container[str]) -> tuple[Artifact, Plan]:
            return artifact, best_plan(artifact, info, variant)

        return cls(device, artifact.inputs, artifact.outputs, provide, artifact.deciding)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Map the inputs, by name, to the outputs, in the model's order. The results are the caller's to keep."""
        arrays = check_feeds(self.inputs, feeds)
        if self._buckets is None:
            return self._run(arrays)
        given = bind_shapes(self.inputs, {name: array.shape for name, array in arrays.items()})
        shapes = self._buckets.round_up(given)
        return self._buckets.trim(self._run({name: pad(arrays[name], shapes[name]) for name in arrays}), given)

    def executable(self, shapes: Mapping[str, Sequence[int]], values: Values | None = None) -> Executable:
        """The loaded plan for these shapes and deciding values. The session may close it to make room for another."""
        variant = bind(self.inputs, self._deciding, shapes, values or {})
        if self._buckets:
            variant = Variant(self._buckets.round_up(variant.shapes), variant.values)
        with self._lock:
            return self._loaded(variant.key) or self._admit(variant)

    def use_buckets(self, buckets: Buckets, variants: Sequence[Variant]) -> None:
        """Load the plans of these variants for good, and pad the inputs from now on."""
        with self._lock:
            for variant in variants:
                self.executable(variant.shapes, variant.values)
                if variant.key not in self._kept:
                    self._kept[variant.key] = self._recent.pop(variant.key)
            buckets.learn(self.outputs, [executable.plan for executable in self._kept.values()])
            self._buckets = buckets

    def close(self) -> None:
        """Free the model's memory, and let go of the device, which closes once nothing else refers to it."""
        with self._lock:
            for executables in self._recent, self._kept:
                while executables:
                    executables.popitem()[1].close()
            self._load = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        key: tuple[object, ...] = tuple([array.shape for array in arrays.values()])
        for name in self._deciding:
            key += (arrays[name].tobytes(),)
        with self._lock:
            executable = self._loaded(key) or self.executable(
                {name: array.shape for name, array in arrays.items()}, {name: arrays[name] for name in self._deciding}
            )
            return executable.run_unchecked(arrays)

    def _loaded(self, key: object) -> Executable | None:
        if executable := self._recent.get(key):
            self._recent.move_to_end(key)
        return executable or self._kept.get(key)

    def _admit(self, variant: Variant) -> Executable:
        """Load before evicting, so that the weights stay on the device; unless there is no room."""
        if self._load is None:
            raise UsageError("This session is closed. Load the model again.")
        try:
            executable = self._load(variant)
        except OutOfMemoryError:
            if not self._recent:
                raise
            self._evict(0)
            executable = self._load(variant)
        self._recent[variant.key] = executable
        self._evict(MOST_PLANS)
        return executable

    def _evict(self, room: int) -> None:
        while len(self._recent) > room:
            self._recent.popitem(last=False)[1].close()
