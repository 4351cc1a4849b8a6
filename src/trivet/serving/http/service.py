"""The endpoints."""

import asyncio
import json
import logging
import time
from collections.abc import Callable

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from trivet.compiler.frontend import Model
from trivet.errors import TrivetError
from trivet.runtime.artifact import Artifact
from trivet.runtime.marshalling import require_plain_inputs
from trivet.serving.http import metadata
from trivet.serving.http.access import AccessControl
from trivet.serving.http.bodies import HttpExchange, MemoryBudget
from trivet.serving.http.metrics import Metrics
from trivet.serving.http.protocol import JSON_LENGTH, VERSION, Codec, RequestError
from trivet.serving.http.registry import PlanRegistry
from trivet.serving.http.replies import JSON, Reply, document
from trivet.serving.http.scheduler import FULL, Scheduler
from trivet.serving.http.settings import Settings

_Endpoint = Callable[[web.BaseRequest], Reply]

_PUBLIC = "/v2/health/live", "/v2/health/ready"  # An orchestrator's probes carry no token.
_CLIENT_LEFT = 499
_CLOSING_STATUSES = 401, 403, 408, 413  # The connection is closed after these.
_FULL = json.dumps({"error": FULL}).encode()
_log = logging.getLogger("trivet")


class Service:
    """Answers health and metadata requests from the start, and inference requests once `engine` is set."""

    def __init__(self, source: Model | Artifact, settings: Settings, access: AccessControl) -> None:
        self.engine: tuple[PlanRegistry, Scheduler] | None = None
        self.draining = False
        self.active = 0  # Inference requests that have yet to be answered.
        self.last_request = 0.0  # When one last came.
        self.metrics = metrics = Metrics()
        self._settings, self._access, self._memory = settings, access, MemoryBudget(settings.max_body)
        require_plain_inputs(source.ports)
        outputs, strings = (source.ports or source).outputs, source.ports.strings if source.ports else ()
        self._codec = Codec(settings.name, source.inputs, metadata.served_outputs(outputs), strings)
        metrics.ready.set_function(lambda: not self._why_not_ready())
        metrics.queued.set_function(lambda: self.engine[1].queued if self.engine else 0)
        metrics.held_bytes.set_function(lambda: self._memory.held)

        name = settings.name
        roots = f"/v2/models/{name}", f"/v2/models/{name}/versions/{VERSION}"
        of_model: dict[str, _Endpoint] = {
            "": lambda _: document(metadata.model(name, source.inputs, outputs)),
            "/ready": lambda _: self._readiness({"name": name}),
            "/config": lambda _: document(metadata.config(name, self._require_ready()[0], settings.max_batch)),
            "/stats": lambda _: document(metadata.statistics(name, metrics)),
        }
        self._infer_paths = {f"{root}/infer" for root in roots}
        self._endpoints: dict[str, tuple[str, _Endpoint]] = {
            "/v2": ("GET", lambda _: document(metadata.SERVER)),
            "/v2/health/live": ("GET", lambda _: document({"live": True})),
            "/v2/health/ready": ("GET", lambda _: self._readiness({})),
            "/v2/models/stats": ("GET", of_model["/stats"]),
            "/v2/repository/index": ("POST", self._index),
            "/metrics": ("GET", self._scrape),
        } | {root + end: ("GET", endpoint) for root in roots for end, endpoint in of_model.items()}

    async def handle(self, request: web.BaseRequest) -> Reply:
        try:
            path = request.path.removesuffix("/")
            self._access.check(request.headers, public=path in _PUBLIC)
            if path in self._infer_paths:
                if self.engine and self.engine[1].is_full:  # Under overload, refuse as cheaply as possible.
                    self.metrics.requests(429).inc()
                    return Reply(429, _FULL)
                return await self._infer(request) if request.method == "POST" else _wrong_method("POST")
            if path not in self._endpoints:
                raise RequestError(
                    404,
                    f"There is nothing at {request.path[:200]!r}. This server has the one model "
                    f"{self._settings.name!r}, in version {VERSION}: see /v2/models/{self._settings.name}.",
                )
            method, endpoint = self._endpoints[path]
            return endpoint(request) if request.method.replace("HEAD", "GET") == method else _wrong_method(method)
        except Exception as error:
            return self._error_reply(error)
        finally:
            if request.content.is_eof() and not request.content.exception():
                request.content.read_nowait()  # Free the body, since an idle connection keeps its last request.

    async def _infer(self, request: web.BaseRequest) -> Reply:
        started, status, exchange = time.monotonic(), _CLIENT_LEFT, HttpExchange(request, self._memory)
        self.active, self.last_request = self.active + 1, started
        try:
            try:
                response = await self._answer(request, exchange)
            except Exception as error:
                response = self._error_reply(error)
            status = response.status
            return response
        finally:
            self.active -= 1
            exchange.close()
            self.metrics.requests(status).inc()
            seconds = time.monotonic() - started
            self.metrics.statistics.count_request(status == 200, seconds)
            if status == 200:
                self.metrics.request_seconds.observe(seconds)

    async def _answer(self, request: web.BaseRequest, exchange: HttpExchange) -> Reply:
        registry, scheduler = self._require_ready()
        seconds = self._settings.timeout
        try:
            async with asyncio.timeout(seconds) as limit:
                asked, arrays = self._codec.decode(await exchange.receive(), request.headers.get(JSON_LENGTH))
                if asked.seconds < seconds:
                    limit.reschedule((limit.when() or 0) - seconds + asked.seconds)
                    seconds = asked.seconds
                route = registry.known(arrays) or await registry.route(arrays)
                results = await scheduler.run(registry.item(route, arrays))
        except TimeoutError:
            if not exchange.received:
                raise RequestError(408, f"The body did not arrive within {seconds:g} seconds.") from None
            raise RequestError(
                504, f"There was no answer within {seconds:g} seconds: the server is busy, or compiling. Try again."
            ) from None
        exchange.retain(results.values())
        text, binary = self._codec.encode(asked, registry.trim(route, results))
        return await exchange.send(text, binary, self._settings.timeout)

    def _why_not_ready(self) -> str | None:
        if self.draining:
            return "The server is stopping."
        if not self.engine:
            return "The model is being compiled and loaded. Wait until /v2/health/ready answers 200."
        if self.engine[1].busy_seconds > self._settings.timeout:
            return "The device has been running one batch for longer than --timeout."
        return None

    def _require_ready(self) -> tuple[PlanRegistry, Scheduler]:
        if (why_not_ready := self._why_not_ready()) or not self.engine:
            raise RequestError(503, str(why_not_ready))
        return self.engine

    def _readiness(self, facts: dict[str, str]) -> Reply:
        if why_not_ready := self._why_not_ready():
            return document({**facts, "ready": False, "error": why_not_ready}, status=503)
        return document({**facts, "ready": True})

    def _index(self, _: web.BaseRequest) -> Reply:
        state = "UNAVAILABLE" if self._why_not_ready() else "READY"
        return document([{"name": self._settings.name, "version": VERSION, "state": state}])

    def _scrape(self, request: web.BaseRequest) -> Reply:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return Reply(200, encode(self.metrics.registry), headers=f"Content-Type: {content_type}\r\n")

    def _error_reply(self, error: Exception) -> Reply:
        if isinstance(error, RequestError):
            status, cause = error.status, str(error)
        elif isinstance(error, TrivetError):
            status, cause = 400, str(error)
        elif isinstance(error, MemoryError):
            status, cause = 503, "The server is out of memory. Try again later, or send less."
        else:
            _log.exception("A request failed. Please report it.")
            status, cause = 500, "The server failed. Its log has the cause."
        return document({"error": cause}, status, last=self.draining or status in _CLOSING_STATUSES)


def _wrong_method(method: str) -> Reply:
    return document({"error": f"This path takes {method}."}, 405, headers=f"{JSON}Allow: {method}\r\n")
