"""A language model as one artifact: its plans, with its tokenizer and its conventions attached."""

import os
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from trivet.errors import ArtifactError, UsageError
from trivet.generation.conventions import Conventions
from trivet.generation.options import Options
from trivet.generation.stepper import compile_steps
from trivet.generation.text import Tokenizer
from trivet.runtime.artifact import Artifact
from trivet.targets import Target

_CONVENTIONS, _TOKENIZER = "conventions.json", "tokenizer.json"


def compile_language_model(source: str | os.PathLike[str], targets: Sequence[Target], options: Options) -> Artifact:
    from trivet.generation.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(source)
    decoder = checkpoint.read_decoder(options.length_within(checkpoint.conventions.context_length))
    parts = (compile_steps(decoder, [target], **options.for_engine(checkpoint, target.backend)) for target in targets)
    attachments = {_CONVENTIONS: msgspec.json.encode(checkpoint.conventions), _TOKENIZER: checkpoint.tokenizer.source}
    return replace(Artifact.merge(parts), attachments=attachments)


def conventions_of(artifact: Artifact) -> Conventions:
    if not {_CONVENTIONS, _TOKENIZER} <= artifact.attachments.keys():
        raise UsageError("This artifact is not a language model. Give `trivet compile` the folder of one.")
    try:
        return msgspec.json.decode(artifact.attachments[_CONVENTIONS], type=Conventions)
    except msgspec.DecodeError as error:
        raise ArtifactError(f"This artifact's {_CONVENTIONS} is damaged: {error}. Compile it again.") from None


def tokenizer_of(artifact: Artifact) -> Tokenizer:
    return Tokenizer(artifact.attachments[_TOKENIZER], "this artifact")
