"""Runs a problem's candidate kernels on a device, to time them and to check their results."""

import functools
import math
import statistics
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from trivet.compiler.binaries import Binary
from trivet.compiler.ir import BF16, F16, Buffer, DType, Size, round_up, value_at
from trivet.compiler.ir.measures import block_at
from trivet.compiler.ir.semantics import Array
from trivet.compiler.kernels import Task
from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.device import BuildsPipelines, Call, Device, Resource, Span, owned
from trivet.targets import Target

_POISON = 0xFF  # Repeated, this byte is a NaN in every float type.
_FILLER = 0x2C  # Repeated, this one is a small number in every float type.
_TOLERANCES = {F16: 4e-3, BF16: 3.2e-2}  # Four units in the last place.
_SAMPLE_SECONDS = 2e-4
_MOST_REPEATS = 16
_COMPARED_AT_ONCE = 1 << 18  # Elements: few enough that the temporaries stay in the host's cache.


class DeviceRunner:
    """A device, and memory on it that lasts until `resources` closes.

    In a model, a kernel finds its inputs in the cache and its weights out of it. A GPU's kernels are timed that
    way too: each repeat reads its weights from a new part of a region that has just been flushed from the L2 cache.
    """

    _COLD_BYTES, _FLUSH_BYTES = 96 << 20, 128 << 20

    def __init__(self, device: Device, target: Target, resources: ExitStack) -> None:
        self.device, self.target, self.resources = device, target, resources
        self.kernels: dict[bytes, Resource] = {}
        self._cold = None if target.is_cpu else self.allocate(self._COLD_BYTES, resources)
        self._flush = None if target.is_cpu else self.allocate(self._FLUSH_BYTES, resources)
        self._cursor = 0
        self._downloads = np.empty(0, np.uint8)
        if self._cold:
            device.fill(self._cold, _FILLER)

    @contextmanager
    def loaded(self, binaries: Iterable[Binary]) -> Iterator[None]:
        """Keep these loaded, in `kernels`, until the block ends."""
        new = {binary.code: binary.entry for binary in binaries if binary.code not in self.kernels}
        with ExitStack() as owner:
            for code, entry in new.items():
                self.kernels[code] = owned(self.device.load(code, entry), owner)
                owner.callback(self.kernels.pop, code)
            if isinstance(self.device, BuildsPipelines):
                self.device.build_pipelines([self.kernels[code] for code in new])
            yield

    def allocate(self, nbytes: int, owner: ExitStack) -> Span:
        return Span(owned(self.device.allocate(nbytes), owner), 0, nbytes)

    def cold_span(self, weight: Span) -> Span:
        """Memory of the weight's size that is out of the cache. A very large weight is out of it anyway."""
        if self._cold is None or weight.nbytes > self._COLD_BYTES // 2:
            return weight
        start = self._cursor if self._cursor + weight.nbytes <= self._COLD_BYTES else 0
        self._cursor = start + round_up(weight.nbytes, ALIGNMENT)
        return Span(self._cold.memory, start, weight.nbytes)

    def time(self, recording: Resource) -> float:
        if self._flush:
            self.device.fill(self._flush, _FILLER)
        return self.device.time(recording)

    def download(self, buffer: Buffer, span: Span) -> Array:
        """A buffer's elements, valid until the next call, which reuses the host's pages."""
        if self._downloads.size < span.nbytes:
            self._downloads = np.empty(span.nbytes, np.uint8)
        elements = self._downloads[: span.nbytes].view(buffer.dtype.numpy)
        self.device.download(span, elements)
        return elements


class Workload:
    """A task's real weights and seeded inputs on the device, and the results that a reference kernel gives."""

    def __init__(self, runner: DeviceRunner, task: Task, reference: Binary) -> None:
        self._runner, self._device, self._reference = runner, runner.device, reference
        self._parameters, self._point = task.problem.parameters, task.problem.point
        self._spans = [runner.allocate(buffer.nbytes, runner.resources) for buffer in self._parameters]
        self._tolerance = max(_TOLERANCES.get(buffer.dtype, 1e-4) for buffer in self._parameters)
        rng, examples = np.random.default_rng(0), task.problem.examples()
        for buffer, block, span in zip(self._parameters, task.blocks, self._spans, strict=True):
            if buffer in examples and block.contents is None:
                self._device.upload(span, examples[buffer].astype(buffer.dtype.numpy))
            elif buffer.read_only:
                self._device.upload(span, _noise(buffer, rng) if block.contents is None else block.contents.pack())
        with self._recorded(reference) as once:
            self._device.replay(once)  # A kernel's first launch is slow.
            self._repeats = int(np.clip(_SAMPLE_SECONDS / self._device.time(once), 1, _MOST_REPEATS))
        self._reference_chain = runner.resources.enter_context(self._recorded(reference, self._repeats, cold=True))
        self.reference_seconds = statistics.median(runner.time(self._reference_chain) for _ in range(3)) / self._repeats

    def agrees(self, binary: Binary) -> bool:
        """Whether every element of every output is the reference kernel's, apart from rounding."""
        expected = self._expected
        return all(map(self._close, self._results(binary), expected))

    def seconds(self, binary: Binary, samples: int = 3, cutoff: float = math.inf) -> float:
        """The time of one launch in a chain of them. A first sample beyond `cutoff` is the only one.

        A GPU's clock can change fivefold while it is being tuned, so each sample is taken beside one of the reference
        kernel, and only their ratio counts.
        """
        with self._recorded(binary, self._repeats, cold=True) as chain:
            self._device.replay(chain)
            times: list[float] = []
            while len(times) < samples and min(times, default=0) <= cutoff:
                ratio = self._runner.time(chain) / self._runner.time(self._reference_chain)
                times.append(ratio * self.reference_seconds)
        return statistics.median(times)

    @functools.cached_property
    def _expected(self) -> list[Array]:
        return [result.copy() for result in self._results(self._reference)]

    @contextmanager
    def _recorded(self, binary: Binary, repeats: int = 1, *, cold: bool = False) -> Iterator[Resource]:
        runner, target = self._runner, self._runner.target
        with ExitStack() as owner:
            scratch = [runner.allocate(buffer.nbytes, owner) for buffer in binary.parameters[len(self._spans) :]]
            for span in scratch:
                self._device.fill(span, 0)
            if binary.extents:
                self._device.upload(scratch[-1], np.array([self._value(x) for x in binary.extents], np.int64))
            if binary.measures:
                self._device.upload(scratch[-2], block_at(binary.measures, self._point))

            def arguments() -> Iterator[Span]:
                for buffer, own in zip(binary.parameters, (*self._spans, *scratch), strict=True):
                    span = runner.cold_span(own) if cold and buffer.space == "weight" else own
                    yield from (Span(span.memory, span.offset + at, size) for at, size in target.pages(span.nbytes))

            launch = runner.kernels[binary.code], self._value(binary.groups), binary.threads, binary.shared_bytes
            maps = tuple(each.with_sizes(self._value) for each in binary.maps)
            calls = [Call(*launch, tuple(arguments()), target.dependent_launch, maps) for _ in range(repeats)]
            yield owned(self._device.record(calls), owner)

    def _value(self, size: Size) -> int:
        return value_at(size, self._point)

    def _results(self, binary: Binary) -> Iterator[Array]:
        """Each output, valid until the next."""
        outputs = [(b, span) for b, span in zip(self._parameters, self._spans, strict=True) if not b.read_only]
        for _, span in outputs:
            self._device.fill(span, _POISON)
        with self._recorded(binary) as once:
            self._device.time(once)  # Unlike `replay`, this waits, so the recording can be released.
        return (self._runner.download(*output) for output in outputs)

    def _close(self, found: Array, expected: Array) -> bool:
        """Schedules differ only in the order of their sums, so most elements match bit for bit."""
        if not DType(found.dtype.name).is_float:
            return np.array_equal(found.view(np.uint8), expected.view(np.uint8))
        bits = np.dtype(f"u{found.itemsize}")
        sample = expected[np.random.default_rng(0).integers(expected.size, size=4096)].astype(np.float64)
        typical = np.abs(sample[np.isfinite(sample)]).max(initial=0)
        for start in range(0, found.size, _COMPARED_AT_ONCE):
            a, b = (array[start : start + _COMPARED_AT_ONCE] for array in (found, expected))
            if (differing := np.flatnonzero(a.view(bits) != b.view(bits))).size:
                a, b = a[differing].astype(np.float64), b[differing].astype(np.float64)
                if not np.allclose(a, b, self._tolerance, self._tolerance * typical, equal_nan=True):
                    return False
        return True


def _noise(buffer: Buffer, rng: np.random.Generator) -> Array:
    """Random values that repeat, which is quick to make. The period is prime, so it matches no tile's size."""
    values = rng.standard_normal(65521) if buffer.dtype.is_float else rng.integers(0, 2, 65521)
    return np.resize(values.astype(buffer.dtype.numpy), buffer.size)
