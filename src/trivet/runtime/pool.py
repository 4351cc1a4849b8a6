"""What the plans of one model share on a device: weights, kernels, state and the arena."""

import os
from collections import Counter
from collections.abc import Callable, Container, Hashable
from contextlib import ExitStack
from typing import Generic, TypeVar

import numpy as np

from trivet.errors import ArtifactError
from trivet.runtime.artifact import Artifact, Launch
from trivet.runtime.device import Device, ReservesMemory, Resource, Span

_Key = TypeVar("_Key", bound=Hashable)


class ResourcePool:
    """Each resource is on the device once. It is freed when the last `owner` that asked for it closes.

    The executables that share a pool must take turns, since they share an arena.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._weights: _RefCounted[str] = _RefCounted()
        self._kernels: _RefCounted[tuple[str, str]] = _RefCounted()
        self._states: _RefCounted[tuple[str, int]] = _RefCounted()
        self._arenas: _RefCounted[int] = _RefCounted()
        self.random = np.array([int.from_bytes(os.urandom(8)), 0], np.uint64)  # The block of that name.

    def count_run(self) -> None:
        self.random[1] += 1

    @property
    def resident(self) -> Container[str]:
        """The keys of the weights that are on the device, which an artifact therefore need not bring."""
        return self._weights.held

    def weight(self, artifact: Artifact, key: str, owner: ExitStack) -> Resource:
        def upload() -> Resource:
            array = np.asarray(artifact.weights[key], order="C")
            memory = self._device.allocate(array.nbytes)
            try:
                self._device.upload(Span(memory, 0, array.nbytes), array)
            except BaseException:
                memory.release()
                raise
            return memory

        return self._weights.acquire(key, upload, owner)

    def kernel(self, artifact: Artifact, launch: Launch, owner: ExitStack) -> Resource:
        key, entry = launch.binary, launch.entry
        return self._kernels.acquire((key, entry), lambda: self._device.load(artifact.binaries[key], entry), owner)

    def state(self, name: str, nbytes: int, owner: ExitStack) -> Resource:
        """Its contents are undefined until something is written there."""
        if any(name == other and nbytes != size for other, size in self._states.held):
            raise ArtifactError(f"The plans differ in the size of the state {name!r}. Compile the model again.")
        allocate = self._device.reserve if isinstance(self._device, ReservesMemory) else self._device.allocate
        return self._states.acquire((name, nbytes), lambda: allocate(nbytes), owner)

    @property
    def states(self) -> dict[str, Span]:
        return {name: Span(memory, 0, nbytes) for (name, nbytes), memory in self._states.held.items()}

    def arena(self, nbytes: int, allocate: Callable[[int], Resource], owner: ExitStack) -> Resource:
        """Reuse the largest arena if it is large enough, so that smaller ones are freed as their plans close."""
        size = max([nbytes, *self._arenas.held])
        return self._arenas.acquire(size, lambda: allocate(size), owner)


class _RefCounted(Generic[_Key]):
    def __init__(self) -> None:
        self.held: dict[_Key, Resource] = {}
        self._users: Counter[_Key] = Counter()

    def acquire(self, key: _Key, make: Callable[[], Resource], owner: ExitStack) -> Resource:
        if key not in self.held:
            self.held[key] = make()
        self._users[key] += 1
        owner.callback(self._release, key)
        return self.held[key]

    def _release(self, key: _Key) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self.held.pop(key).release()
