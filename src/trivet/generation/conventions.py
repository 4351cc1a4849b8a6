"""What generating needs to know of a model, beside its graph and its tokenizer."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from trivet.errors import UsageError

DEFAULT_LENGTH = 4096  # A cache for the whole of a long context would take more memory than the weights.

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

    def length_for(self, max_length: int | None) -> int:
        """How many tokens to make room for, if the user asks for this many."""
        if max_length and max_length > self.context_length:
            raise UsageError(
                f"The model's context has {self.context_length:,} tokens, so max_length can't be {max_length:,}. "
                f"Give at most {self.context_length:,}."
            )
        return max_length or min(self.context_length, DEFAULT_LENGTH)


def check_count(name: str, count: object, least: int = 1) -> None:
    if count is not None and not (type(count) is int and least <= count < 1 << 31):
        raise UsageError(f"{name} must be a whole number, {least} or more, but is {count!r:.80}.")
