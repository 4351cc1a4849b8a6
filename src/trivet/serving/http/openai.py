"""The requests and answers of OpenAI's chat and completions API. A parameter that would be ignored is refused."""

import secrets
import time
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import orjson
from msgspec import Meta, Struct

from trivet.generation.answer import Generation
from trivet.generation.model import Prompt
from trivet.serving.http.protocol import RequestError

_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("echo", "store"), (False,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none",)),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
}
"""The parameters that aren't supported, but that clients often send with a value that asks for nothing."""

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}

_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Count = Annotated[int, Meta(ge=1)]


class _StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False


class Request(Struct, kw_only=True):
    KINDS: ClassVar[tuple[str, str, str]]  # The start of an answer's id, its `object`, and that of its chunks.

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    user: str | None = None  # It is for OpenAI's own records.

    @property
    def input(self) -> Prompt:
        raise NotImplementedError

    def choice(self, text: str, *, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty", "seed")}


class _Part(Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class _Message(Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    name: str | None = None
    # A client that sends back an answer's message has these too.
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    annotations: Annotated[list[Any], Meta(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatRequest(Request):
    KINDS = "chatcmpl", "chat.completion", "chat.completion.chunk"

    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None

    def __post_init__(self) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def input(self) -> Prompt:
        return [message.for_template() for message in self.messages]

    def choice(self, text: str, *, first: bool) -> dict[str, Any]:
        role = {"role": "assistant"} if first else {}
        return {"delta" if self.stream else "message": role | {"content": text}}


class CompletionRequest(Request):
    KINDS = "cmpl", "text_completion", "text_completion"

    prompt: str | list[str | int | list[int]]

    def __post_init__(self) -> None:
        self.max_tokens = self.max_tokens or 16  # As OpenAI has it.

    @property
    def input(self) -> Prompt:
        if isinstance(self.prompt, str):
            return self.prompt
        if len(tokens := [each for each in self.prompt if isinstance(each, int)]) == len(self.prompt) > 0:
            return tokens
        if len(self.prompt) != 1 or isinstance(self.prompt[0], int):
            raise RequestError(400, "`prompt` must be one string, or one list of token ids. Send a request for each.")
        return self.prompt[0]

    def choice(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"text": text}


def read_request(body: bytes, kind: type[Request]) -> Request:
    try:
        given = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise RequestError(400, f"The body is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise RequestError(400, "The body must be a JSON object.")
    given = {name: value for name, value in given.items() if value is not None}
    for name in sorted(given.keys() - set(kind.__struct_fields__)):
        # For completions, a `logprobs` of 0 still asks for those of the chosen tokens.
        if not (given[name] is False if name == "logprobs" else given[name] in _NEUTRAL.get(name, ())):
            supported = ", ".join(kind.__struct_fields__)
            raise RequestError(400, f"The parameter {name[:80]!r} is not supported. These are: {supported}.")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$.")
        subject = f"`{path:.200}" if path else "The request"
        raise RequestError(400, f"{subject} is malformed, or is not supported ({reason:.200}).") from None


class Answer:
    """The documents for one request: either the whole answer, or the chunks of its stream."""

    def __init__(self, request: Request, model: str, generation: Generation) -> None:
        prefix, whole, chunk = request.KINDS
        self._request, self._generation, self._first = request, generation, True
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": chunk if request.stream else whole}
        self._head |= {"model": model}
        self._created = int(time.time())

    def whole(self) -> bytes:
        return self._encode([self._choice(self._generation.text, self._generation.finish_reason)], self._usage())

    def events(self, text: str) -> list[bytes]:
        """The data of the events for this new text, and of those that end the stream if the answer is complete."""
        events = [self._encode([self._choice(text, None)])] if text else []
        if reason := self._generation.finish_reason:
            events.append(self._encode([self._choice("", reason)]))
            if self._request.stream_options.include_usage:
                events.append(self._encode([], self._usage()))
            events.append(b"[DONE]")
        return events

    def _choice(self, text: str, reason: str | None) -> dict[str, Any]:
        first, self._first = self._first, False
        return {"index": 0, **self._request.choice(text, first=first), "logprobs": None, "finish_reason": reason}

    def _usage(self) -> dict[str, int]:
        """It leaves out how many tokens were cached, which would tell one client what another has sent."""
        prompt, completion = self._generation.prompt_tokens, len(self._generation.token_ids)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _encode(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> bytes:
        return orjson.dumps({**self._head, "created": self._created, "choices": choices, "usage": usage})


def error_document(status: int, cause: str) -> object:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": cause, "type": kind, "param": None, "code": None}}
