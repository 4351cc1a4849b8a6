"""A language model as one artifact: its plans, with its tokenizer and its conventions attached."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from trivet.errors import ArtifactError, UsageError
from trivet.generation.conventions import Conventions
from trivet.generation.text import Tokenizer
from trivet.runtime.artifact import Artifact

if TYPE_CHECKING:
    from trivet.targets import Target

_CONVENTIONS, _TOKENIZER = "conventions.json", "tokenizer.json"


def compile_language_model(
    source: str | os.PathLike[str] | Artifact,
    targets: Sequence[Target],
    *,
    precision: str | None = None,
    quantize: str | None = None,
    max_length: int | None = None,
    max_batch: int | None = None,
) -> Artifact:
    from trivet.generation.checkpoint import open_checkpoint
    from trivet.generation.stepper import compile_steps

    if isinstance(source, Artifact):
        raise UsageError("An artifact is compiled already. Give the folder or the repository that it was built from.")
    checkpoint = open_checkpoint(source)
    Tokenizer(checkpoint.tokenizer, checkpoint.name)  # A damaged one is found now, not where the artifact runs.
    length = checkpoint.conventions.length_for(max_length)
    artifact = compile_steps(
        checkpoint.read_decoder(length),
        targets,
        precision=precision,
        quantize=quantize,
        max_length=length,
        slots=max_batch or 1,
    )
    attachments = {_CONVENTIONS: msgspec.json.encode(checkpoint.conventions), _TOKENIZER: checkpoint.tokenizer.encode()}
    return replace(artifact, attachments=attachments)


def conventions_of(artifact: Artifact) -> Conventions:
    if not {_CONVENTIONS, _TOKENIZER} <= artifact.attachments.keys():
        raise UsageError("This artifact is not a language model. Give `trivet compile` the folder of one.")
    try:
        return msgspec.json.decode(artifact.attachments[_CONVENTIONS], type=Conventions)
    except msgspec.DecodeError as error:
        raise ArtifactError(f"This artifact's {_CONVENTIONS} is damaged: {error}. Compile it again.") from None


def tokenizer_of(artifact: Artifact) -> Tokenizer:
    return Tokenizer(artifact.attachments[_TOKENIZER], "this artifact")
