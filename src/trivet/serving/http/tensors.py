"""The endpoints of the Open Inference Protocol."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from trivet.compiler.frontend import Model
from trivet.errors import DeviceError
from trivet.runtime.artifact import Artifact
from trivet.runtime.marshalling import require_plain_inputs
from trivet.serving.http import metadata
from trivet.serving.http.access import AccessControl
from trivet.serving.http.bodies import HttpExchange
from trivet.serving.http.protocol import JSON_LENGTH, VERSION, Codec, RequestError
from trivet.serving.http.registry import PlanRegistry
from trivet.serving.http.replies import Reply, document
from trivet.serving.http.scheduler import Scheduler
from trivet.serving.http.service import Endpoint, Service
from trivet.serving.http.settings import Settings
from trivet.serving.http.threads import in_background


class TensorService(Service):
    registry: PlanRegistry  # These two exist once it has loaded.
    scheduler: Scheduler

    def __init__(self, source: Model | Artifact, settings: Settings, access: AccessControl) -> None:
        super().__init__(settings, access)
        require_plain_inputs(source.ports)
        outputs, strings = (source.ports or source).outputs, source.ports.strings if source.ports else ()
        self._source = source
        self._codec = Codec(settings.name, source.inputs, metadata.served_outputs(outputs), strings)

        name = settings.name
        roots = f"/v2/models/{name}", f"/v2/models/{name}/versions/{VERSION}"
        of_model: dict[str, Endpoint] = {
            "": lambda _: document(metadata.model(name, source.inputs, outputs)),
            "/ready": lambda _: self.readiness({"name": name}),
            "/config": self._config,
            "/stats": lambda _: document(metadata.statistics(name, self.metrics)),
        }
        self.inferences = {f"{root}/infer": self._answer for root in roots}
        self.endpoints |= {
            "/v2": ("GET", lambda _: document(metadata.SERVER)),
            "/v2/models/stats": ("GET", of_model["/stats"]),
            "/v2/repository/index": ("POST", self._index),
        }
        self.endpoints |= {root + end: ("GET", endpoint) for root in roots for end, endpoint in of_model.items()}

    async def load(self, hang_seconds: float, fail: Callable[[DeviceError], None]) -> None:
        self.registry = await in_background(lambda: PlanRegistry(self._source, self.settings))
        self.scheduler = Scheduler(self.registry.batcher, self.settings, hang_seconds, self.metrics, fail)

    def close(self, seconds: float) -> None:
        self.scheduler.close(seconds)

    @property
    def queued(self) -> int:
        return self.scheduler.queued if self.loaded else 0

    @property
    def busy_seconds(self) -> float:
        return self.scheduler.busy_seconds

    @property
    def directions(self) -> str:
        name = self.settings.name
        return f"This server has the one model {name!r}, in version {VERSION}: see /v2/models/{name}."

    async def _answer(self, request: web.BaseRequest, exchange: HttpExchange) -> Reply:
        registry, seconds = self.registry, self.settings.timeout
        try:
            async with asyncio.timeout(seconds) as limit:
                asked, arrays = self._codec.decode(await exchange.receive(), request.headers.get(JSON_LENGTH))
                if asked.seconds < seconds:
                    limit.reschedule((limit.when() or 0) - seconds + asked.seconds)
                    seconds = asked.seconds
                route = registry.known(arrays) or await registry.route(arrays)
                results = await self.scheduler.run(registry.item(route, arrays))
        except TimeoutError:
            if not exchange.received:
                raise RequestError(408, f"The body did not arrive within {seconds:g} seconds.") from None
            raise RequestError(
                504, f"There was no answer within {seconds:g} seconds: the server is busy, or compiling. Try again."
            ) from None
        exchange.retain(results.values())
        text, binary = self._codec.encode(asked, registry.trim(route, results))
        return await exchange.send(text, binary, self.settings.timeout)

    def _config(self, _: web.BaseRequest) -> Reply:
        self.require_ready()
        return document(metadata.config(self.settings.name, self.registry, self.settings.max_batch))

    def _index(self, _: web.BaseRequest) -> Reply:
        state = "UNAVAILABLE" if self.why_not_ready() else "READY"
        return document([{"name": self.settings.name, "version": VERSION, "state": state}])
