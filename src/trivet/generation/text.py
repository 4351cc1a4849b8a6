"""From a prompt to tokens, and from tokens back to text as they arrive."""

import json
from collections.abc import Sequence
from typing import cast

from trivet.errors import InputError, ModelError
from trivet.inputs.text import parse_tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to.
_CONTEXT = 4  # A token's text may depend on those before it, and a character has up to this many bytes.


class Tokenizer:
    """A tokenizer.json, without any padding or truncation that it was saved with."""

    def __init__(self, source: bytes, model: str) -> None:
        self.source = source
        try:
            self._tokenizer = parse_tokenizer(json.loads(source) | {"padding": None, "truncation": None})
        except Exception as error:  # Before 1.0, the library raises nothing more specific.
            raise ModelError(f"Can't read the tokenizer.json of {model}: {error}. Copy the model again.") from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"The prompt is not valid text, at character {error.args[2]}. Give UTF-8.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def id_of(self, spelling: str) -> int | None:
        return cast(int | None, self._tokenizer.token_to_id(spelling))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


class Detokenizer:
    """Gives the text that each new token adds, in whole characters."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """The text continues that of the tokens `before`, if there are any, and so keeps a space at its start."""
        self._decode = tokenizer.decode
        start = max(len(before) - _CONTEXT, 0)
        while start and self._decode(before[start:]).startswith(_INCOMPLETE) and len(before) - start < 2 * _CONTEXT:
            start -= 1
        self._context, self._pending = list(before[start:]), list[int]()
        self._known = len(self._decode(self._context))

    def add(self, tokens: Sequence[int]) -> str:
        self._pending += tokens
        text = self._decode(self._context + self._pending)
        if text.endswith(_INCOMPLETE) or len(text) <= self._known:
            return ""
        new, self._context, self._pending = text[self._known :], self._pending, []
        self._known = len(self._decode(self._context))
        return new

    def finish(self) -> str:
        """Whatever was held back, but for a last character that was never completed."""
        ends = range(len(self._pending) + 1)[-_CONTEXT:]  # Some decoders spoil a whole run of bytes for its last few.
        texts = (self._decode(self._context + self._pending[:end]).rstrip(_INCOMPLETE) for end in ends)
        return max(texts, key=len)[self._known :]


class StopStrings:
    """Passes text on up to the first stop string. It holds back whatever might be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.found, self.held = stops, False, ""

    def add(self, text: str) -> str:
        text = self.held + text
        if matches := [(start + len(stop), start) for stop in self.stops if (start := text.find(stop)) >= 0]:
            self.found, self.held = True, ""
            return text[: min(matches)[1]]  # The one that is complete first, however the text was cut into tokens.
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops))
        start = next(starts, len(text)) if self.stops else len(text)
        self.held = text[start:]
        return text[:start]
