"""The endpoints of a language model. Its engine batches the requests; this hands their text to the clients."""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator

import orjson
from aiohttp import web
from prometheus_client import Counter

from trivet.errors import DeviceError, OutOfMemoryError
from trivet.generation.answer import Generation, Task
from trivet.generation.model import LanguageModel
from trivet.serving.http import openai
from trivet.serving.http.access import AccessControl
from trivet.serving.http.bodies import HttpExchange
from trivet.serving.http.protocol import RequestError
from trivet.serving.http.replies import EventStream, Reply, document
from trivet.serving.http.scheduler import FULL, WATCHDOG_SECONDS, hang_error
from trivet.serving.http.service import Service, status_of
from trivet.serving.http.settings import Settings
from trivet.serving.http.threads import in_background
from trivet.support.threads import in_daemon_thread

_PAUSE_SECONDS = 3e-4
"""Between two chunks of a stream, for each request that is running. A chunk takes about a fifth of that to send, so the
event loop leaves most of the interpreter's time to the engine's thread, however quickly the tokens come."""


class CompletionService(Service):
    model: LanguageModel  # It exists once it has loaded.

    def __init__(self, load_model: Callable[[], LanguageModel], settings: Settings, access: AccessControl) -> None:
        super().__init__(settings, access)
        self._load_model, self._slots = load_model, 0
        self._running: set[asyncio.Event] = set()  # One for each request that the engine has, in a slot or waiting.
        self._progress = 0.0  # When the engine last gave a token, or was last idle.
        self._steps: deque[tuple[int, float]] = deque()
        tokens = Counter("trivet_tokens", "Tokens of prompts and answers.", ["kind"], registry=self.metrics.registry)
        self._prompt_tokens, self._completion_tokens = tokens.labels("prompt"), tokens.labels("completion")

        card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "trivet"}
        self.inferences = {
            "/v1/chat/completions": functools.partial(self._answer, openai.ChatRequest),
            "/v1/completions": functools.partial(self._answer, openai.CompletionRequest),
        }
        self.endpoints |= {
            "/v1/models": ("GET", lambda _: document({"object": "list", "data": [card]})),
            f"/v1/models/{settings.name}": ("GET", lambda _: document(card)),
        }

    async def load(self, hang_seconds: float, fail: Callable[[DeviceError], None]) -> None:
        self.model = await in_background(self._load_model)
        await in_background(self.model.engine.prepare)
        self._slots, self._fail, self._mailbox = self.model.max_batch, fail, _Mailbox()
        self.model.engine.on_step = self._count_step
        self._watchdog = asyncio.create_task(self._watch(hang_seconds))

    def close(self, seconds: float) -> None:
        self._watchdog.cancel()
        with contextlib.suppress(TimeoutError, DeviceError):
            in_daemon_thread(self.model.close).result(seconds)

    @property
    def queued(self) -> int:
        return max(len(self._running) - self._slots, 0)

    @property
    def busy_seconds(self) -> float:
        return time.monotonic() - self._progress if self._running else 0

    @property
    def directions(self) -> str:
        return f"This server has the one model {self.settings.name!r}, at {' and '.join(self.inferences)}."

    def error_document(self, status: int, cause: str) -> object:
        return openai.error_document(status, cause)

    async def _answer(self, kind: type[openai.Request], request: web.BaseRequest, exchange: HttpExchange) -> Reply:
        """A stream must start within the time-out, and an answer that isn't streamed must be complete."""
        seconds = self.settings.timeout
        with contextlib.ExitStack() as stack:
            try:
                async with asyncio.timeout(seconds):
                    asked, task = await asyncio.to_thread(self._prepare, kind, await exchange.receive())
                    news = asyncio.Event()
                    generation = stack.enter_context(
                        self._generating(task, news, eager=asked.stream or bool(task.stop))
                    )
                    text = await self._more(generation, news)
                    while not (asked.stream or generation.finish_reason):
                        await asyncio.sleep(_PAUSE_SECONDS * len(self._running))
                        await self._more(generation, news)
            except TimeoutError:
                if not exchange.received:
                    raise RequestError(408, f"The body did not arrive within {seconds:g} seconds.") from None
                raise _late(seconds) from None
            answer = openai.Answer(asked, self.settings.name, generation)
            if asked.stream:
                return await self._stream(EventStream(request), answer, text, generation, news)
        return await exchange.send(answer.whole(), (), seconds)

    async def _stream(
        self, stream: EventStream, answer: openai.Answer, text: str, generation: Generation, news: asyncio.Event
    ) -> Reply:
        """The status has been sent by the time that anything can go wrong, so an error is the last event."""
        seconds = self.settings.timeout
        try:
            while await stream.emit(answer.events(text), seconds) and not generation.finish_reason:
                await asyncio.sleep(_PAUSE_SECONDS * max(min(len(self._running), self._slots) - 1, 0))
                async with asyncio.timeout(seconds):
                    text = await self._more(generation, news)
        except Exception as error:
            stream.outcome, cause = status_of(_late(seconds) if isinstance(error, TimeoutError) else error)
            await stream.emit([orjson.dumps(self.error_document(stream.outcome, cause))], seconds)
        stream.end()
        return stream

    def _prepare(self, kind: type[openai.Request], body: bytes) -> tuple[openai.Request, Task]:
        asked = openai.read_request(body, kind)
        if asked.model not in (None, self.settings.name):
            raise RequestError(404, f"There is no model {asked.model!r:.80}. {self.directions}")
        return asked, self.model.prepare(asked.input, asked.max_tokens, asked.stop or (), **asked.sampling)

    @contextlib.contextmanager
    def _generating(self, task: Task, news: asyncio.Event, *, eager: bool) -> Iterator[Generation]:
        """`news` is set at the end, and with `eager` for each token too. Leaving frees the request's slot."""
        if self.queued >= self.settings.max_queue:
            raise RequestError(429, FULL)

        def notify(last: bool) -> None:
            self._progress = time.monotonic()
            if last:
                self._running.discard(news)
            if (last or eager) and not news.is_set():
                self._mailbox.post(news)

        if not self._running:
            self._progress = time.monotonic()
        self._running.add(news)
        try:
            generation = self.model.start(task, notify)
        except BaseException:
            self._running.discard(news)
            raise
        try:
            yield generation
        finally:
            generation.close()
            self._record_steps()
            if generation.token_ids:
                self.metrics.queue_seconds.observe(generation.queue_seconds)
                self._prompt_tokens.inc(generation.prompt_tokens)
                self._completion_tokens.inc(len(generation.token_ids))

    async def _more(self, generation: Generation, news: asyncio.Event) -> str:
        await news.wait()
        news.clear()
        try:
            text = generation.poll()
        except OutOfMemoryError as error:
            raise RequestError(503, str(error)) from None
        except DeviceError as error:
            self._fail(error)
            raise RequestError(503, f"The device failed, so the server is stopping. {error}") from None
        if generation.finish_reason == "cancelled":
            raise RequestError(503, "The server is stopping.")
        return text

    def _count_step(self, rows: int, seconds: float) -> None:
        """On the engine's thread, which has no time for histograms."""
        self._steps.append((rows, seconds))

    def _record_steps(self) -> None:
        while self._steps:
            rows, seconds = self._steps.popleft()
            self.metrics.batch_rows.observe(rows)
            self.metrics.batch_seconds.observe(seconds)

    async def _watch(self, hang_seconds: float) -> None:
        while self.busy_seconds <= hang_seconds:
            self._record_steps()
            await asyncio.sleep(WATCHDOG_SECONDS)
        self._fail(hang_error(hang_seconds))


class _Mailbox:
    """Sets the event loop's events from another thread. All that one step of the engine posts wake the loop once."""

    def __init__(self) -> None:
        self._loop, self._events, self._due = asyncio.get_running_loop(), deque[asyncio.Event](), False

    def post(self, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._due:
            self._due = True
            with contextlib.suppress(RuntimeError):  # The loop has gone without waiting for this request.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._due = False
        while self._events:
            self._events.popleft().set()


def _late(seconds: float) -> RequestError:
    return RequestError(
        504, f"There was no answer within {seconds:g} seconds. Try again, ask for fewer tokens, or stream the answer."
    )
