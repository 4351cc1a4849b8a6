"""One answer, as the engine's tokens become text."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol, Self

from trivet.generation.engine import Engine, Finish
from trivet.generation.sampling import Sampling
from trivet.generation.text import Detokenizer, StopStrings, Tokenizer


@dataclass(frozen=True)
class Task:
    """What to generate. All of it has been checked."""

    prompt: Sequence[int]
    continues: bool  # Whether the answer goes on from the prompt's last word, or is a message of its own.
    sampling: Sampling
    max_tokens: int
    end_tokens: frozenset[int]
    stop: Sequence[str]


class Generator(Protocol):
    engine: Engine
    tokenizer: Tokenizer


class Generation(Iterator[str]):
    """An iterator over the pieces of an answer. Closing it, or dropping it, stops the work."""

    def __init__(self, model: Generator, task: Task, notify: Callable[[bool], None] | None = None) -> None:
        """`notify` is called on the engine's thread when there is more to `poll`, with whether that is the last."""
        self.token_ids: list[int] = []  # With the end token, or those that spelt a stop string.
        self.finish_reason: str | None = None  # "stop", "length" or "cancelled".
        self.prompt_tokens, self.reused_tokens = len(task.prompt), 0
        self.prompt_seconds = self.decode_seconds = 0.0  # Until the first token, and from that to the last.
        self.queue_seconds = 0.0  # The part of `prompt_seconds` before it had a slot.
        self._task, self._pieces = task, list[str]()
        self._model = model  # A model that is dropped closes its engine.
        self._detokenizer = Detokenizer(model.tokenizer, task.prompt if task.continues else ())
        self._stops, self._started = StopStrings(task.stop), time.perf_counter()
        self._events = events = SimpleQueue[tuple[int | Finish, float]]()

        def deliver(event: int | Finish) -> None:  # It must not keep `self` alive.
            events.put((event, time.perf_counter()))
            if notify:
                notify(isinstance(event, Finish))

        request = model.engine.submit(task.prompt, task.sampling, task.max_tokens, task.end_tokens, deliver)
        self._cancel = weakref.finalize(self, request.cancel)

    @property
    def text(self) -> str:
        """All the pieces so far."""
        return "".join(self._pieces)

    def __next__(self) -> str:
        try:
            while self.finish_reason is None:
                if piece := self._read(1):
                    return piece
        except BaseException:  # Such as Ctrl-C.
            self.close()
            raise
        raise StopIteration

    def poll(self) -> str:
        """The text that has come since the last piece, without waiting for any."""
        if self._task.stop:  # One token at a time, so that none is counted after a stop string.
            return "".join(self._read(1) for _ in range(self._events.qsize()))
        return self._read(self._events.qsize())

    def close(self) -> None:
        self._cancel()
        self.finish_reason = self.finish_reason or "cancelled"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, count: int) -> str:
        tokens, finish = [], None
        for _ in range(count):
            event, when = self._events.get()
            if isinstance(event, Finish):
                finish = event
            elif not self._stops.found:  # The engine may have run on before it saw the cancellation.
                self._count(event, when - self._started)
                tokens += [event] * (event not in self._task.end_tokens)
        piece = self._stops.add(self._detokenizer.add(tokens)) if tokens else ""
        if finish:
            piece += self._finish(finish)
        elif self._stops.found:
            self._cancel()
        self._pieces.append(piece)
        return piece

    def _count(self, token: int, seconds: float) -> None:
        if not self.token_ids:
            self.prompt_seconds = seconds
        self.decode_seconds = seconds - self.prompt_seconds
        self.token_ids.append(token)

    def _finish(self, finish: Finish) -> str:
        if finish.error and not self._stops.found:
            raise finish.error
        rest = "" if self._stops.found else self._stops.add(self._detokenizer.finish()) + self._stops.held
        self.finish_reason = "stop" if self._stops.found else finish.reason
        self.reused_tokens, self.queue_seconds = finish.reused, finish.queue_seconds
        return rest
