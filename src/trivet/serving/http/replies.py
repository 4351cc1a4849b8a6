"""Responses that are written in one system call. aiohttp's own take longer to build than a small model takes to run."""

import json
from http import HTTPStatus

from aiohttp import HttpVersion11, web

JSON = "Content-Type: application/json\r\n"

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


def document(content: object, status: int = 200, *, headers: str = JSON, last: bool = False) -> Reply:
    return Reply(status, json.dumps(content).encode(), headers=headers, last=last)
