"""A language model's steps on a device, and its artifact."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from trivet import api
from trivet.errors import OutOfMemoryError, UsageError
from trivet.generation.sampling import Sampling
from trivet.generation.steps import Capacity, State, Step, settings_of
from trivet.runtime import Device, DeviceInfo, Session
from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.executable import Arrays
from trivet.runtime.plans import runnable
from trivet.targets import Target

if TYPE_CHECKING:
    from trivet.compiler.frontend import Model
    from trivet.generation.graphs import StepModel

MOST_SLOTS = 256
_USABLE = 0.9  # Of a device's memory, beside its driver and its kernels.
_PADDING = 128  # A decoder that pads keeps one size for this many tokens.

Accept = Callable[[list[int]], None]
"""Gets the new token of each row."""


def compile_steps(
    model: Model,
    targets: Sequence[Target],
    *,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    quantize: str | None = None,
    max_length: int,
    slots: int = 1,
) -> Artifact:
    from trivet.compiler.plans import PlanCompiler

    api.check_options(precision, keep_fp32)
    steps, capacity = _steps_of(model, quantize, max_length, slots)
    parts: list[Artifact] = []
    for target in targets:
        compiler = PlanCompiler(steps, target, precision, keep_fp32)
        for variant in capacity.variants(target.backend):
            parts.append(compiler.build(variant, {key for part in parts for key in part.weights}))
    return Artifact.merge(parts)


def _steps_of(model: Model, quantize: str | None, max_length: int, slots: int) -> tuple[StepModel, Capacity]:
    from trivet.generation.graphs import StepModel

    for name, value, least, most in ("max_length", max_length, 2, 1 << 24), ("max_batch", slots, 1, MOST_SLOTS):
        if type(value) is not int or not least <= value <= most:
            raise UsageError(f"`{name}` must be a whole number from {least} to {most:,}, but is {value!r:.80}.")
    steps = StepModel.of(api.read_onnx(model, quantize=quantize) if quantize else model)
    decoder = steps.decoder
    return steps, Capacity(slots, max_length, decoder.pads, decoder.shared, decoder.chunked)


class Stepper:
    """Each of its steps gives false if the plans had to be replaced, which loses what the slots held."""

    def __init__(self, session: Session, capacity: Capacity, first_plan: Callable[[DeviceInfo], Plan]) -> None:
        """`first_plan` is for saying what would fit, if that plan does not."""
        self._session, self.capacity, self.device = session, capacity, session.device
        self.chunk = capacity.chunk(self.device.backend)
        self._loaded: set[tuple[Step, bool]] = set()
        try:
            plan = self._load(Step.PREFILL, batched=False)
            if sum(_footprint(plan)) > self.device.memory_bytes:  # A CPU finds no lack until it touches the pages.
                raise OutOfMemoryError
            self._load(Step.DECODE, batched=False)
        except OutOfMemoryError as error:
            session.close()
            raise _too_large(first_plan(self.device), capacity, self.device, error) from error
        except BaseException:
            session.close()
            raise
        self.vocabulary = plan.states[State.LOGITS] // (4 * capacity.slots)

    @classmethod
    def load(
        cls,
        model: Model,
        device: str | Device,
        precision: str | None,
        keep_fp32: Sequence[str],
        quantize: str | None,
        max_length: int,
        slots: int,
    ) -> Self:
        from trivet.compiler.plans import PlanCompiler

        steps, capacity = _steps_of(model, quantize, max_length, slots)

        def first_plan(info: DeviceInfo) -> Plan:
            compiler = PlanCompiler(steps, info.targets[0], precision, keep_fp32)
            return compiler.build(capacity.variant(Step.PREFILL, info.backend, batched=False)).plans[0]

        return cls(api.load(steps, device, precision=precision, keep_fp32=keep_fp32), capacity, first_plan)

    @classmethod
    def open(cls, artifact: Artifact, device: str | Device) -> Self:
        def first_plan(info: DeviceInfo) -> Plan:
            return max(runnable(artifact, info), key=_footprint)

        return cls(api.load(replace(artifact, attachments={}), device), Capacity.of(artifact.plans[0]), first_plan)

    def prepare(self, samplings: Collection[Sampling]) -> None:
        samplers = {Step.sampler_for([each]) for each in samplings} or {step for step in Step if step > Step.DECODE}
        self._require(Step.DECODE, batched=self.capacity.rows > 1)
        for step in samplers:
            self._require(step)

    def prefill(self, slot: int, start: int, chunk: list[int]) -> bool:
        """Run a chunk of a prompt that is not its last."""
        return self._session.repeat([self._chunk(slot, start, chunk)], _times(1), lambda _: None)

    def begin(self, slot: int, start: int, prompt: list[int], sampling: Sampling, seed: int, accept: Accept) -> bool:
        """Run the rest of a prompt, and sample the first token."""
        sampler = self._feeds(step := Step.sampler_for([sampling]), [slot])
        seen = np.zeros(self.vocabulary, np.uint8)
        seen[prompt] = 1
        self._session.write_state(State.SEEN, slot, seen)
        self._session.write_state(State.SETTINGS, slot, settings_of(sampling, self.vocabulary))
        if step is not Step.GREEDY:
            self._session.write_state(State.SEED, slot, np.array(seed, np.uint64))
        runs = [self._chunk(slot, start, prompt[start:]), sampler]
        return self._session.repeat(runs, _times(1), lambda outputs: accept(outputs["sampled"].tolist()))

    def decode(
        self,
        slots: list[int],
        lengths: list[int],
        samplings: list[Sampling],
        most: int,
        unchanged: Callable[[], bool],
        accept: Accept,
    ) -> bool:
        """Take one step, and up to `most` while the batch is `unchanged`. The slots hold `lengths` tokens."""
        rows = self.capacity.rows
        if not all(map(self._decode_alone, slots[rows:], lengths[rows:])):
            return False
        past = self._padded(longest := max(lengths[:rows]))
        most = 1 if slots[rows:] else min(most, past - longest + 1) if self.capacity.pads else most
        runs = [self._feeds(Step.DECODE, slots[:rows], past), self._feeds(Step.sampler_for(samplings), slots)]
        return self._session.repeat(runs, _times(most, unchanged), lambda outputs: accept(outputs["sampled"].tolist()))

    def logits(self, tokens: list[int], first: int) -> NDArray[np.float32]:
        """After the `first` tokens as a prompt, and then after each of the others, decoded. This takes slot 0."""
        rows = np.empty((len(tokens) - first + 1, self.vocabulary), np.float32)
        intact = all(self.prefill(0, at, tokens[:first][at : at + self.chunk]) for at in range(0, first, self.chunk))
        for length, row in enumerate(rows, first):
            self._session.read_state(State.LOGITS, 0, row)
            if intact and length < len(tokens):
                self._session.write_state(State.TOKEN, 0, np.array(tokens[length], np.int32))
                self._session.write_state(State.START, 0, np.array(length, np.int32))
                intact = self._decode_alone(0, length)
        return rows if intact else self.logits(tokens, first)

    def close(self) -> None:
        self._session.close()

    def _decode_alone(self, slot: int, length: int) -> bool:
        """Leave the logits for a sampler."""
        return self._session.repeat([self._feeds(Step.DECODE, [slot], self._padded(length))], _times(1), lambda _: None)

    def _padded(self, length: int) -> int:
        return min(length + -length % _PADDING, self.capacity.max_length - 1) if self.capacity.shared else length

    def _chunk(self, slot: int, start: int, chunk: list[int]) -> Arrays:
        self._session.write_state(State.START, slot, np.array([start], np.int32))
        return self.capacity.feeds(Step.PREFILL, [slot], chunk, start)

    def _feeds(self, step: Step, slots: list[int], past: int = 0) -> Arrays:
        self._require(step, batched=step is Step.DECODE and len(slots) > 1)
        return self.capacity.feeds(step, slots, [], past)

    def _require(self, step: Step, *, batched: bool = False) -> None:
        if (step, batched) not in self._loaded:
            self._load(step, batched=batched)

    def _load(self, step: Step, *, batched: bool) -> Plan:
        plan = self._session.keep(self.capacity.variant(step, self.device.backend, batched=batched)).plan
        self._loaded.add((step, batched))
        return plan


def _footprint(plan: Plan) -> tuple[int, int, int]:
    """The bytes of the weights, of the slots, and of the room to compute in."""
    return sum(plan.weights.values()), sum(plan.states.values()), plan.arena_bytes


def _too_large(plan: Plan, capacity: Capacity, device: DeviceInfo, cause: OutOfMemoryError) -> OutOfMemoryError:
    def size(nbytes: int) -> str:
        return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 1 << 30 else f"{nbytes / 2**20:,.1f} MiB"

    weights, slots, arena = _footprint(plan)
    usable = int(_USABLE * device.memory_bytes)
    tokens = (usable - weights - arena) * capacity.slots * capacity.max_length // slots
    if tokens >= capacity.slots * capacity.max_length:
        remedy = f"Other programs hold some of that. {cause}"
    elif tokens >= 2 * capacity.slots:
        fewer = f", or a `max_batch` of {tokens // capacity.max_length}" if tokens >= capacity.max_length else ""
        remedy = f"A `max_length` of {tokens // capacity.slots:,} would fit{fewer}."
    else:
        remedy = (
            f'Weights of {size(max(usable - arena, 0))} would fit. `precision="fp16"` halves those of fp32, and '
            '`quantize="int4"` leaves under a third of those of fp16. Otherwise choose a smaller model.'
        )
    return OutOfMemoryError(
        f"This model needs {size(weights + slots + arena)}: {size(weights)} of weights, {size(slots)} of cache for "
        f"{capacity.slots} x {capacity.max_length:,} tokens, and {size(arena)} to compute in. "
        f"{device} has {size(device.memory_bytes)}. {remedy}"
    )


def _times(most: int, unchanged: Callable[[], bool] = bool) -> Callable[[], bool]:
    counter = itertools.count()
    return lambda: (done := next(counter)) < most and (not done or unchanged())
