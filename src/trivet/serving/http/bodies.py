"""Receiving and sending bodies, within bounds on their size, their time, and the memory of all of them together."""

import asyncio
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from aiohttp import hdrs, web
from numpy.typing import NDArray

from trivet.serving.http.protocol import JSON_LENGTH, RequestError
from trivet.serving.http.replies import JSON, Reply, flush

_WINDOWS = {"gzip": 31, "deflate": 15}  # zlib's `wbits` for each format.
_BODIES_HELD = 8


class MemoryBudget:
    """Counts the bytes of all bodies and answers that the server holds for clients."""

    def __init__(self, max_body: int) -> None:
        self.max_body, self.held = max_body, 0
        self._references: dict[int, int] = {}  # By the `id` of an array.

    def retain(self, array: NDArray[Any]) -> None:
        """An array counts once, however many answers are views of it."""
        self._references[id(array)] = count = self._references.get(id(array), 0) + 1
        self.held += array.nbytes * (count == 1)

    def release(self, array: NDArray[Any]) -> None:
        if count := self._references.pop(id(array)) - 1:
            self._references[id(array)] = count
        else:
            self.held -= array.nbytes

    @property
    def is_full(self) -> bool:
        return self.held > _BODIES_HELD * self.max_body


class HttpExchange:
    """One request's body and its answer. What it holds counts against the `MemoryBudget` until it is closed."""

    __slots__ = "_held", "_memory", "_request", "_retained", "received"

    def __init__(self, request: web.BaseRequest, memory: MemoryBudget) -> None:
        self._request, self._memory, self._held = request, memory, 0
        self._retained: list[NDArray[Any]] = []
        self.received = False

    async def receive(self) -> bytes:
        """Bytes count only as they arrive, so a client can't use up the budget by announcing a large body."""
        request, most = self._request, self._memory.max_body
        coding = request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
        if coding != "identity" and coding not in _WINDOWS:
            raise RequestError(415, f"The server does not know the encoding {coding[:40]!r}. Use gzip or deflate.")
        if (request.content_length or 0) > most:
            raise _too_large(most)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, content = [], request.content
        try:
            while not content.at_eof():
                chunks.append(await content.readany())
                self._admit(len(chunks[-1]))
                if self._held > most:
                    raise _too_large(most)
        except (web.RequestPayloadError, ConnectionError) as error:
            raise RequestError(400, f"The body is cut short or wrongly chunked: {error}.") from None
        self.received, body = True, b"".join(chunks)
        if coding != "identity":
            body = await asyncio.to_thread(_inflate, body, coding, most)
            self._admit(len(body))
        return body

    async def send(self, text: bytes, binary: Sequence[memoryview], seconds: float) -> Reply:
        """A client that has not taken the answer in `seconds` is cut off."""
        request = self._request
        parts: list[bytes | memoryview] = [text, *binary]
        headers = f"Content-Type: application/octet-stream\r\n{JSON_LENGTH}: {len(text)}\r\n" if binary else JSON
        # Many clients list every coding unasked, and compressing takes far longer than running most models.
        if (coding := request.headers.get(hdrs.ACCEPT_ENCODING, "")) in _WINDOWS:
            headers += f"Content-Encoding: {coding}\r\n"
            parts = [await asyncio.to_thread(zlib.compress, b"".join(parts), 1, _WINDOWS[coding])]
        reply = Reply(200, *parts, headers=headers)
        reply.send(request)
        await flush(request, seconds)
        return reply

    def retain(self, results: Iterable[NDArray[Any]]) -> None:
        """Count the whole batch that these results are views of, since they keep it alive."""
        for array in results:
            self._retained.append(array.base if isinstance(array.base, np.ndarray) else array)
            self._memory.retain(self._retained[-1])

    def close(self) -> None:
        self._memory.held -= self._held
        for array in self._retained:
            self._memory.release(array)

    def _admit(self, nbytes: int) -> None:
        self._held += nbytes
        self._memory.held += nbytes
        if self._memory.is_full:
            raise RequestError(429, "The server is holding too many large requests and answers. Try again later.")


def _inflate(body: bytes, coding: str, most: int) -> bytes:
    stream = zlib.decompressobj(_WINDOWS[coding])
    try:
        inflated = stream.decompress(body, most + 1)
    except zlib.error as error:
        raise RequestError(400, f"The body is not in the {coding} format ({error}).") from None
    if len(inflated) > most:
        raise _too_large(most)
    if not stream.eof or stream.unused_data:
        raise RequestError(400, f"The body must be one whole {coding} stream, but is cut short or goes on after it.")
    return inflated


def _too_large(most: int) -> RequestError:
    return RequestError(413, f"The body has more than {most} bytes, once inflated. Send less, or raise --max-body.")
