"""How a language model is to be compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trivet import api
from trivet.errors import UsageError
from trivet.generation.steps import Capacity
from trivet.runtime.artifact import Artifact

if TYPE_CHECKING:
    from trivet.generation.checkpoint import Checkpoint

DEFAULT_LENGTH = 4096  # A cache for the whole of a long context would take more memory than the weights.


@dataclass(frozen=True)
class Options:
    """The keywords of `LanguageModel`. They are checked before any weight is downloaded or read."""

    precision: str | None = None
    keep_fp32: Sequence[str] = ()
    quantize: str | None = None
    max_length: int | None = None
    max_batch: int | None = None

    def __post_init__(self) -> None:
        for name, choices in ("precision", ("fp32", *api.PRECISIONS)), ("quantize", api.QUANTISATIONS):
            if (value := getattr(self, name)) not in (None, *choices):
                raise UsageError(
                    f"There is no {name} {value!r:.80}. Choose one of {', '.join(choices)}, or leave it out."
                )
        api.check_options(None, self.keep_fp32)
        check_count("max_length", self.max_length, least=2)
        check_count("max_batch", self.max_batch)

    def length_within(self, context_length: int) -> int:
        if self.max_length and self.max_length > context_length:
            raise UsageError(
                f"The model's context has {context_length:,} tokens, so max_length can't be {self.max_length:,}. "
                f"Give at most {context_length:,}."
            )
        return self.max_length or min(context_length, DEFAULT_LENGTH)

    def for_engine(self, checkpoint: Checkpoint, backend: str) -> dict[str, Any]:
        """By default a GPU keeps weights of 16 bits at that size, and so multiplies them on its matrix units."""
        precision = self.precision or ("fp16" if backend != "cpu" and checkpoint.is_half() else "fp32")
        return {
            "precision": None if precision == "fp32" else precision,
            "keep_fp32": self.keep_fp32,
            "quantize": self.quantize,
            "max_length": self.length_within(checkpoint.conventions.context_length),
            "slots": self.max_batch or 1,
        }

    def check_artifact(self, artifact: Artifact) -> None:
        """Refuse what only compiling could honour."""
        api.check_artifact(artifact, None if self.precision == "fp32" else self.precision, self.keep_fp32)
        if self.precision == "fp32" and any(plan.precision for plan in artifact.plans):
            raise UsageError("This artifact was not compiled in fp32. Compile the model in that precision.")
        plan = artifact.plans[0]
        capacity = Capacity.of(plan)
        compiled = {"quantize": plan.quantize, "max_length": capacity.max_length, "max_batch": capacity.slots}
        for name, value in compiled.items():
            if getattr(self, name) not in (None, value):
                raise UsageError(f"This artifact was compiled with {name}={value!r}. Compile the model again.")


def check_count(name: str, count: object, least: int = 1) -> None:
    if count is not None and not (type(count) is int and count >= least):
        raise UsageError(f"{name} must be a whole number, {least} or more, but is {count!r:.80}.")
