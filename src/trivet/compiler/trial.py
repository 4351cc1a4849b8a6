"""Running one problem's candidate kernels on a device: first to check them, then to time them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from trivet.artifact import ALIGNMENT
from trivet.compiler.binaries import Binary
from trivet.ir import F16, Buffer, round_up
from trivet.ir.semantics import Array
from trivet.kernels import Task
from trivet.runtime.device import Call, Device, FinishesKernels, Resource, Span
from trivet.targets import Target

_POISON = 0xFF  # A NaN in every float type.
_SAMPLE_SECONDS = 2e-4
_MOST_REPEATS = 16


class Bench:
    """A device, and memory on it that lasts until `resources` closes.

    In a model, a kernel finds its inputs in the cache and its weights out of it. A GPU's kernels are timed so too:
    each repeat takes its weights from a new part of a region whose start the filling of its end has just evicted.
    """

    _COLD_BYTES, _EVICTING_BYTES = 96 << 20, 128 << 20

    def __init__(self, device: Device, target: Target, resources: ExitStack) -> None:
        self.device, self.target, self.resources = device, target, resources
        self._cold = None if target.serial else self.allocate(self._COLD_BYTES + self._EVICTING_BYTES, resources)
        self._cursor = 0
        self.kernels: dict[bytes, Resource] = {}

    def load(self, binaries: Iterable[Binary]) -> None:
        new = {binary.code: binary.entry for binary in binaries if binary.code not in self.kernels}
        self.kernels |= {code: keep(self.device.load(code, entry), self.resources) for code, entry in new.items()}
        if isinstance(self.device, FinishesKernels):
            self.device.finish_kernels([self.kernels[code] for code in new])

    def allocate(self, nbytes: int, owner: ExitStack) -> Span:
        return Span(keep(self.device.allocate(nbytes), owner), 0, nbytes)

    def cold_twin(self, weight: Span) -> Span:
        if self._cold is None or weight.nbytes > self._COLD_BYTES // 2:
            return weight
        start = self._cursor if self._cursor + weight.nbytes <= self._COLD_BYTES else 0
        self._cursor = start + round_up(weight.nbytes, ALIGNMENT)
        return Span(self._cold.memory, start, weight.nbytes)

    def time(self, recording: Resource) -> float:
        if self._cold:
            self.device.fill(self._cold, 0x2C)  # A small, ordinary number in every float type.
        return self.device.time(recording)


def keep(resource: Resource, owner: ExitStack) -> Resource:
    owner.callback(resource.release)
    return resource


class Trial:
    """A task's real weights and seeded inputs on the bench, and the results that a trusted kernel gives for them."""

    def __init__(self, bench: Bench, task: Task, trusted: Binary) -> None:
        self._bench, self._device = bench, bench.device
        self._parameters = task.problem.parameters
        self._spans = [bench.allocate(buffer.nbytes, bench.resources) for buffer in self._parameters]
        self._tolerance = 4e-3 if any(buffer.dtype is F16 for buffer in self._parameters) else 1e-4
        rng = np.random.default_rng(0)
        for buffer, block, span in zip(self._parameters, task.blocks, self._spans, strict=True):
            if buffer.read_only:
                self._device.upload(span, _noise(buffer, rng) if block.contents is None else block.contents)
        with self._recorded(trusted) as once:
            self._expected = self._results(once)
            self._repeats = int(np.clip(_SAMPLE_SECONDS / self._device.time(once), 1, _MOST_REPEATS))
        self._yardstick = bench.resources.enter_context(self._recorded(trusted, self._repeats, cold=True))
        self.trusted_seconds = statistics.median(bench.time(self._yardstick) for _ in range(3)) / self._repeats

    def agrees(self, binary: Binary) -> bool:
        with self._recorded(binary) as once:
            return all(map(self._close, self._results(once), self._expected))

    def seconds(self, binary: Binary, samples: int = 3) -> float:
        """The time of one launch in a chain of them.

        A GPU's clock can change fivefold while it is being tuned, so each sample is taken beside the trusted kernel,
        and the ratio is what counts.
        """
        with self._recorded(binary, self._repeats, cold=True) as chain:
            ratios = [self._bench.time(chain) / self._bench.time(self._yardstick) for _ in range(samples)]
        return statistics.median(ratios) * self.trusted_seconds

    @contextmanager
    def _recorded(self, binary: Binary, repeats: int = 1, *, cold: bool = False) -> Iterator[Resource]:
        bench, target = self._bench, self._bench.target
        with ExitStack() as owner:
            scratch = [bench.allocate(buffer.nbytes, owner) for buffer in binary.parameters[len(self._spans) :]]
            for span in scratch:
                self._device.fill(span, 0)

            def arguments() -> Iterator[Span]:
                for buffer, own in zip(binary.parameters, (*self._spans, *scratch), strict=True):
                    span = bench.cold_twin(own) if cold and buffer.space == "weight" else own
                    yield from (Span(span.memory, span.offset + at, size) for at, size in target.pages(span.nbytes))

            launch = bench.kernels[binary.code], binary.groups, binary.threads, binary.shared_bytes
            calls = [Call(*launch, tuple(arguments()), target.dependent_launch, binary.maps) for _ in range(repeats)]
            yield keep(self._device.record(calls), owner)

    def _results(self, recording: Resource) -> list[Array]:
        outputs = [(b, span) for b, span in zip(self._parameters, self._spans, strict=True) if not b.read_only]
        results = [np.empty(buffer.size, buffer.dtype.numpy) for buffer, _ in outputs]
        for _, span in outputs:
            self._device.fill(span, _POISON)
        self._device.replay(recording)
        for (_, span), result in zip(outputs, results, strict=True):
            self._device.download(span, result)
        return results

    def _close(self, found: Array, expected: Array) -> bool:
        """Schedules differ only in the order of their sums, so most elements match bit for bit."""
        bits = np.dtype(f"u{found.itemsize}")
        differing = np.flatnonzero(found.view(bits) != expected.view(bits))
        if not differing.size or found.dtype.kind != "f":
            return not differing.size
        sample = expected[:: max(1, expected.size // 4096)].astype(np.float64)
        typical = np.abs(sample[np.isfinite(sample)]).max(initial=0)
        a, b = found[differing].astype(np.float64), expected[differing].astype(np.float64)
        return np.allclose(a, b, self._tolerance, self._tolerance * typical, equal_nan=True)


def _noise(buffer: Buffer, rng: np.random.Generator) -> Array:
    """A prime number of random values, repeated: much quicker to make, and still out of step with every tile."""
    values = rng.standard_normal(65521) if buffer.dtype.is_float else rng.integers(0, 2, 65521)
    return np.resize(values.astype(buffer.dtype.numpy), buffer.size)
