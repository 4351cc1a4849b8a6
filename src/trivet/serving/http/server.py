"""The server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import ctypes
import errno
import functools
import gc
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, cast

import uvloop
from aiohttp import web

from trivet.compiler.frontend import Model
from trivet.errors import UsageError
from trivet.runtime.artifact import Artifact
from trivet.serving.http.access import Access
from trivet.serving.http.catalog import Catalog
from trivet.serving.http.replies import Reply, document
from trivet.serving.http.scheduler import Scheduler
from trivet.serving.http.service import Service
from trivet.serving.http.settings import Settings
from trivet.serving.threads import in_background

_IDLE_SECONDS = 120  # A connection is closed after this long without the whole headers of a request.
_HUNG_SECONDS = 300  # A batch that runs this long past --timeout ends the server, as a lost device does.
_BACKLOG = 4096
_TRIM_SECONDS = 10
_SWITCH_SECONDS = 2e-4  # The device's thread waits this long for the interpreter after each call to the driver.
_YOUNG_OBJECTS = 20_000  # More than a full queue holds, or collections would go over requests in hand again and again.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_log = logging.getLogger("trivet")


class _Connection(web.RequestHandler):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).set_write_buffer_limits(0)  # Draining then waits for the last byte.
        super().connection_made(transport)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> Reply:
        """aiohttp's own logs a traceback for each bad client, and tells it the versions of Python and of itself."""
        return document({"error": f"The request is not valid HTTP: {message}"}, status, last=True)


class Server:
    """`announce` is given the URL and the catalog once the server is ready."""

    def __init__(
        self, source: Model | Artifact, settings: Settings, access: Access, announce: Callable[[str, Catalog], None]
    ) -> None:
        self.service = Service(source, settings, access)
        self._source, self._settings, self._access, self._announce = source, settings, access, announce
        self._stopping, self._hurried = asyncio.Event(), False
        self._failure: BaseException | None = None

    def run(self) -> None:
        """As the work of this process: until SIGTERM or SIGINT."""

        async def main() -> None:
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
            keeper = asyncio.create_task(_manage_memory(self.service))
            await self.serve()
            keeper.cancel()

        with contextlib.suppress(ValueError, OSError):  # Each client takes a descriptor.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        gc.freeze()  # Going over every module's objects would stall the requests of that moment.
        gc.set_threshold(_YOUNG_OBJECTS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        uvloop.run(main())

    def stop(self) -> None:
        """Answer the requests in hand, and end. The second time, end without them."""
        self._hurried = self._stopping.is_set()
        self.service.draining = True
        self._stopping.set()

    async def serve(self) -> None:
        """Raises what kept the model from loading, or what the device died of."""
        http = web.Server(self.service.handle, handler_cancellation=True)
        listeners, url = await self._listen(http)
        _log.info("Listening at %s, and loading the model.", url)
        loading = asyncio.create_task(self._load(url))
        await self._stopping.wait()
        loading.cancel()
        for listener in listeners:
            listener.close()
        await self._drain(http)
        if self.service.engine:
            self.service.engine[1].close(0 if self._hurried or self._failure else self._settings.timeout)
        if self._failure:
            raise self._failure

    async def _listen(self, http: web.Server) -> tuple[list[asyncio.Server], str]:
        """On each address of the host that this machine has: `localhost` may name one of IPv6 where there is none."""
        loop, port, listeners = asyncio.get_running_loop(), self._settings.port, list[asyncio.Server]()
        options: dict[str, Any] = {"auto_decompress": False, "keepalive_timeout": _IDLE_SECONDS, "access_log": None}
        connect = functools.partial(_Connection, http, loop=loop, **options)
        for address in sorted(self._access.addresses, key=lambda address: ":" in address):
            try:
                listeners.append(await loop.create_server(connect, address, port, backlog=_BACKLOG))
                port = listeners[0].sockets[0].getsockname()[1]
            except OSError as error:
                if not listeners or error.errno == errno.EADDRINUSE:
                    reason = os.strerror(error.errno) if error.errno else error
                    raise UsageError(
                        f"Can't listen on port {port} of {address}: {reason}. Choose another with --port or --host."
                    ) from None
        address = listeners[0].sockets[0].getsockname()[0]
        return listeners, f"http://{f'[{address}]' if ':' in address else address}:{port}"

    async def _load(self, url: str) -> None:
        try:
            catalog = await in_background(lambda: Catalog(self._source, self._settings))
            capacity, patience = self._settings.max_queue, self._settings.timeout + _HUNG_SECONDS
            scheduler = Scheduler(catalog.batcher, capacity, patience, self.service.metrics, self._fail)
            self.service.engine = catalog, scheduler
            self._announce(url, catalog)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        if not self._stopping.is_set():
            self.stop()

    async def _drain(self, http: web.Server) -> None:
        """Each request in hand has its time-out, for its work and again for its answer, so this ends."""
        if self.service.active:
            _log.info("Stopping after the %d requests in hand.", self.service.active)
        await self._until(lambda: not self.service.active, 2 * self._settings.timeout + 1)
        for connection in http.connections:
            connection.force_close()  # After what has been written to it is sent.
        await self._until(lambda: not http.connections, self._settings.timeout)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await asyncio.sleep(0.01)
                    if condition() or self._hurried:
                        return


async def _manage_memory(service: Service) -> None:
    """glibc keeps what is freed while requests come, so that a batch finds its pages mapped, and returns it after."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        if time.monotonic() > service.last_request + _TRIM_SECONDS:
            await in_background(lambda: libc.malloc_trim(ctypes.c_size_t(0)))
