"""A model that is ready to run, on whatever shapes it is given."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from numpy.typing import NDArray

from trivet.artifact import Artifact, Plan, TensorSpec
from trivet.errors import ArtifactError, UsageError
from trivet.runtime.device import Device
from trivet.runtime.executable import Executable, WeightPool
from trivet.runtime.plans import best_plan, missing_plan
from trivet.runtime.signature import Shapes, bind_shapes, check_feeds

Provider = Callable[[Shapes], tuple[Artifact, Plan]]


class Session:
    """A model on a device. It is safe to call from several threads, which take turns."""

    def __init__(
        self, device: Device, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], provide: Provider
    ) -> None:
        """`provide` is asked once for each set of input shapes, when that is first used."""
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.device = device.info
        self._lock = threading.RLock()
        self._executables: dict[tuple[tuple[int, ...], ...], Executable] = {}
        weights = WeightPool(device)
        self._load: Callable[[Shapes], Executable] | None = lambda shapes: Executable(device, *provide(shapes), weights)

    @classmethod
    def from_artifact(cls, artifact: Artifact, device: Device) -> Self:
        """Run the artifact's best plan for the device and for each set of shapes."""
        info = device.info
        if reason := missing_plan(artifact, info):
            raise ArtifactError(reason)
        return cls(
            device, artifact.inputs, artifact.outputs, lambda shapes: (artifact, best_plan(artifact, info, shapes))
        )

    def run(self, feeds: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Map the inputs, by name, to the outputs, in the model's order. The results are the caller's to keep."""
        arrays = check_feeds(self.inputs, feeds)
        with self._lock:
            executable = self._executables.get(tuple(array.shape for array in arrays.values()))
            executable = executable or self.executable({name: array.shape for name, array in arrays.items()})
            return executable.run_unchecked(arrays)

    def executable(self, shapes: Mapping[str, Sequence[int]]) -> Executable:
        """The loaded plan for these input shapes. It belongs to the session."""
        bound = bind_shapes(self.inputs, shapes)
        key = tuple(bound.values())
        with self._lock:
            if self._load is None:
                raise UsageError("This session is closed. Load the model again.")
            if key not in self._executables:
                self._executables[key] = self._load(bound)
            return self._executables[key]

    def close(self) -> None:
        """Free the model's memory, and let go of the device, which closes once nothing else refers to it."""
        with self._lock:
            while self._executables:
                self._executables.popitem()[1].close()
            self._load = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
