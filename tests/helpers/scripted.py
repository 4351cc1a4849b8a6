"""A stand-in for the engine of a language model, which gives the tokens that a test chooses, when it chooses."""

import queue
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tests.helpers.language_models import END, seeded_model
from trivet.generation.engine import Engine, Finish

PATIENCE = 120


@dataclass
class ScriptedRequest:
    prompt: list
    sampling: object
    max_tokens: int
    deliver: object
    reason: str | None = None

    def say(self, text):
        """Each byte is a token."""
        for token in text.encode() if isinstance(text, str) else text:
            if self.reason is None:
                self.max_tokens -= 1
                self.deliver(token)
                if token == END or not self.max_tokens:
                    self.finish("stop" if token == END else "length")

    def finish(self, reason, error=None):
        if self.reason is None:
            self.reason = reason
            self.deliver(Finish(reason, error, 0, 0))

    def cancel(self):
        self.finish("cancelled")


class ScriptedEngine:
    """A request gets the next of the `answers` at once, and the end token. Without one, it waits for `take`."""

    device = SimpleNamespace(name="script", description="no device")

    def __init__(self, folder):
        self.folder, self.answers, self.requests, self.closed = folder, [], [], False
        self._waiting = queue.SimpleQueue()

    def load(self, model, *, max_length, slots, **options):
        self.max_length, self.slots = max_length, slots
        return self

    def prepare(self, samplings=()):
        pass

    def submit(self, prompt, sampling, max_tokens, end_tokens, deliver):
        self.requests.append(request := ScriptedRequest(prompt, sampling, max_tokens, deliver))
        if self.answers:
            request.say(self.answers.pop(0))
            request.say([END])
        else:
            self._waiting.put(request)
        return request

    def take(self):
        return self._waiting.get(timeout=PATIENCE)

    def close(self):
        self.closed = True
        for request in self.requests:
            request.cancel()


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """The engine that every language model gets. Its `folder` has a checkpoint."""
    engine = ScriptedEngine(seeded_model(tmp_path / "tiny").folder)
    monkeypatch.setattr(Engine, "load", engine.load)
    return engine
