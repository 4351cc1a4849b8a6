"""What generating needs to know of a model, beside its graph and its tokenizer."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

_Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]


@dataclass(frozen=True)
class Conventions:
    """An artifact stores this as JSON."""

    context_length: _Size
    vocabulary_size: _Size
    end_tokens: tuple[int, ...]
    sampling: dict[Literal["temperature", "top_k", "top_p", "repetition_penalty"], int | float]  # Its maker's defaults.
    chat_template: str | None
    special_tokens: dict[str, str]  # Such as `bos_token`, which the template may use.
