"""Responses that are written in one system call. aiohttp's own take longer to build than a small model takes to run."""

import asyncio
import json
from collections.abc import Sequence
from http import HTTPStatus

from aiohttp import HttpVersion11, web

JSON = "Content-Type: application/json\r\n"
CLIENT_LEFT = 499

_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_LINES[401] += "WWW-Authenticate: Bearer\r\n"
_LINES[429] += "Retry-After: 1\r\n"
_LINES[503] += "Retry-After: 1\r\n"


class Reply(web.StreamResponse):
    """`headers` are whole lines, and never hold a client's text."""

    def __init__(self, status: int, *parts: bytes | memoryview, headers: str = JSON, last: bool = False) -> None:
        """With `last`, the connection is closed after this response."""
        super().__init__(status=status)
        self._head = f"{_LINES[status]}{headers}Content-Length: {sum(map(len, parts))}\r\n"
        self._parts, self._last = parts, last
        self.outcome = status  # For the metrics. A stream may fail after it has sent its status.

    @property
    def keep_alive(self) -> bool:
        return not self._last

    def send(self, request: web.BaseRequest) -> None:
        """Write the response and drop its body, since aiohttp keeps the last response of an idle connection."""
        head, parts, self._head, self._parts = self._head, self._parts, "", ()
        if head and (transport := request.transport) and not transport.is_closing():
            self._last |= not request.keep_alive
            if self._last or request.version < HttpVersion11:
                head += f"Connection: {'close' if self._last else 'keep-alive'}\r\n"
            transport.writelines([f"{head}\r\n".encode(), *(() if request.method == "HEAD" else parts)])

    async def prepare(self, request: web.BaseRequest) -> None:
        """A client that sends requests and reads no answers is made to wait."""
        self.send(request)
        if request.protocol.writing_paused:
            await request.writer.drain()

    async def write_eof(self, data: bytes = b"") -> None:
        """`send` has written everything."""


class EventStream(Reply):
    """Server-sent events. The response starts at once, in chunks, or for HTTP/1.0 until the connection closes."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request, self._in_chunks = request, request.version >= HttpVersion11
        super().__init__(200, last=not self._in_chunks)
        self._head = f"{_LINES[200]}Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
        self._head += "Transfer-Encoding: chunked\r\n" * self._in_chunks
        self.send(request)

    async def emit(self, events: Sequence[bytes], seconds: float) -> bool:
        """Whether the client is still there. One that has not taken these events in `seconds` is cut off."""
        if events:
            self._write(b"".join(b"data: %b\n\n" % event for event in events))
        if not await flush(self._request, seconds):
            self.outcome = CLIENT_LEFT
        return self.outcome != CLIENT_LEFT

    def end(self) -> None:
        self._write(b"")

    def _write(self, data: bytes) -> None:
        if (transport := self._request.transport) and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._in_chunks else data)


async def flush(request: web.BaseRequest, seconds: float) -> bool:
    """Wait until the client has taken all that was written, or else cut it off. The result is whether it is there."""
    if (transport := request.transport) and transport.get_write_buffer_size():
        try:
            async with asyncio.timeout(seconds):
                await request.writer.drain()
        except (ConnectionError, TimeoutError):
            transport.abort()
    return transport is not None and not transport.is_closing()


def document(content: object, status: int = 200, *, headers: str = JSON, last: bool = False) -> Reply:
    return Reply(status, json.dumps(content).encode(), headers=headers, last=last)
