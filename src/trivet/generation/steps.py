"""The steps of generating text, as the host and the graphs agree on them.

They are all plans of one model, whose input `step` decides which is meant. Each sequence has a *slot* in the state that
the plans share. A step finds there all that the last one left, so the host need not take part between two tokens.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.generation.sampling import Sampling
from trivet.runtime.artifact import Axis, Plan, TensorSpec
from trivet.runtime.signature import Variant

INPUTS = (
    TensorSpec("step", "int32", (6,)),  # The step, and then the fields of `Capacity`.
    TensorSpec("slots", "int32", ("rows",)),
    TensorSpec("chunk", "int32", ("tokens",)),  # Of a prompt.
    TensorSpec("past", "uint8", ("past",)),  # Only its size counts. See `Capacity.pads`.
)
OUTPUTS = (TensorSpec("sampled", "int32", ("?",)),)

FEW = 64
"""How many of the likeliest tokens `Step.AMONG_FEW` ranks."""

_GPU_CHUNK, _CPU_CHUNK = 2048, 512


class State(StrEnum):
    """Each has a row for each slot, as do the caches of keys and values. No step both reads and writes one."""

    START = "start"  # int32: how many tokens are in the caches before the decoder runs.
    END = "end"  # int32: and how many after. A sampler makes that the next start.
    LOGITS = "logits"  # float32: for the token after those.
    TOKEN = "token"  # int32: the one that was sampled from the logits.
    SETTINGS = "settings"  # float32: the temperature, top k, top p and repetition penalty.
    SEED = "seed"  # uint64.
    SEEN = "seen"  # uint8: for each token of the vocabulary, whether it has occurred.


def settings_of(sampling: Sampling, vocabulary: int) -> NDArray[np.float32]:
    """A row of `State.SETTINGS`."""
    top_k = min(sampling.top_k or vocabulary, vocabulary)
    drawing = (0, 1, 1) if sampling.is_greedy else (sampling.temperature, top_k, sampling.top_p)
    return np.array([*drawing, sampling.repetition_penalty], np.float32)


class Step(IntEnum):
    """The first two run the decoder. The others sample a token from its logits."""

    PREFILL = 0
    DECODE = 1
    GREEDY = 2
    AMONG_ALL = 3  # It takes neither `top_k` nor `top_p`.
    AMONG_FEW = 4  # It needs a `top_k` of up to `FEW`.
    AMONG_NUCLEUS = 5  # It takes no `top_k`.
    AMONG_MANY = 6

    @staticmethod
    def sampler_for(samplings: list[Sampling]) -> Step:
        """The cheapest that serves all of these."""
        drawing = [each for each in samplings if not each.is_greedy]
        if not drawing:
            return Step.GREEDY
        if all(0 < each.top_k <= FEW for each in drawing):
            return Step.AMONG_FEW
        if any(each.top_k for each in drawing):
            return Step.AMONG_MANY
        return Step.AMONG_NUCLEUS if any(each.top_p < 1 for each in drawing) else Step.AMONG_ALL


@dataclass(frozen=True)
class Capacity:
    slots: int
    max_length: int
    pads: bool  # The decoder takes the cache's length from its shape, so shorter rows are padded on the left.
    shared: bool = True  # Otherwise other rows or padding would change a row's result, so each runs alone, unpadded.
    chunked: bool = True  # Otherwise it has no causal mask once it has a past, so a prompt runs a token at a time.

    @staticmethod
    def of(plan: Plan) -> Capacity:
        return Capacity(*Variant.of(plan).values["step"].tolist()[1:])

    @property
    def rows(self) -> int:
        """The most that the decoder takes at once."""
        return self.slots if self.shared else 1

    def chunk(self, backend: str) -> int:
        """The most tokens of a prompt in one step."""
        return min(self.max_length, _CPU_CHUNK if backend == "cpu" else _GPU_CHUNK) if self.chunked else 1

    def feeds(self, step: Step, slots: list[int], chunk: list[int], past: int = 0) -> dict[str, NDArray[Any]]:
        arrays = [step, *vars(self).values()], slots, chunk, np.zeros(past * self.pads)
        return {spec.name: np.array(array, spec.dtype) for spec, array in zip(INPUTS, arrays, strict=True)}

    def variant(self, step: Step, backend: str, *, batched: bool) -> Variant:
        """What to compile for a step of one row or, if it is `batched`, of any number. A sampler always is."""
        batched |= step > Step.DECODE
        ranges = {"slots": (1, self.slots if batched else 1), "chunk": (0, 0), "past": (0, 0)}
        if step is Step.PREFILL:
            ranges["chunk"] = 1, self.chunk(backend)
        if self.pads and step <= Step.DECODE:
            ranges["past"] = 0, self.max_length - 1
        values = {"step": self.feeds(step, [], [])["step"]}
        axes = tuple(Axis(name, ((name, 0),), *ends) for name, ends in ranges.items() if ends[0] < ends[1])
        shapes = {"step": values["step"].shape} | {name: (most,) for name, (_, most) in ranges.items()}
        return Variant(shapes, values, axes, exhaustive=bool(axes))

    def variants(self, backend: str) -> list[Variant]:
        """All that an artifact needs. The first has the largest arena, which the others then share."""
        batched = [self.variant(Step.DECODE, backend, batched=True)] * (self.rows > 1)
        return [*(self.variant(step, backend, batched=False) for step in Step), *batched]
