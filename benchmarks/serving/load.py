"""A load generator for `trivet serve`: processes that send requests on bare sockets, and check every answer."""

import json
import multiprocessing
import selectors
import socket
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import numpy as np

_GRACE_SECONDS = 10  # For the last answers. A request without one by then is lost.


@dataclass(frozen=True)
class Sample:
    request: bytes
    expected: np.ndarray  # The one output, flat, in fp32.


@dataclass(frozen=True)
class Load:
    port: int
    samples: Sequence[Sample]
    tolerance: float
    connections: int
    seconds: float
    rate: float | None = None  # Requests a second, whatever the answers do. Without it, each answer prompts the next.


@dataclass
class LoadResult:
    outcomes: Counter = field(default_factory=Counter)  # By HTTP status; or "wrong", "lost" and "unsent".
    latencies: list[float] = field(default_factory=list)  # Of the right answers.
    seconds: float = 0
    busy: float = 0  # The share of a core that the busiest process used.

    @property
    def throughput(self) -> float:
        return len(self.latencies) / self.seconds

    def milliseconds(self, percentile: float) -> float:
        return 1e3 * float(np.percentile(self.latencies or [np.nan], percentile))


def request_for(name: str, feeds: dict[str, np.ndarray]) -> bytes:
    """A whole HTTP request with binary tensors of int64, as tritonclient would send it."""
    inputs = [
        {"name": key, "shape": array.shape, "datatype": "INT64", "parameters": {"binary_data_size": array.nbytes}}
        for key, array in feeds.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([text, *(array.tobytes() for array in feeds.values())])
    headers = f"Host: 127.0.0.1\r\nContent-Length: {len(body)}\r\nInference-Header-Content-Length: {len(text)}"
    return f"POST /v2/models/{name}/infer HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


class Generator:
    """Its processes are started once, and connect before they begin together."""

    def __init__(self, processes: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._processes, self._manager = processes, context.Manager()
        self._pool = ProcessPoolExecutor(processes, context)

    def run(self, load: Load) -> LoadResult:
        count = min(self._processes, load.connections)
        barrier = self._manager.Barrier(count)
        parts = [self._pool.submit(_generate, load, index, count, barrier) for index in range(count)]
        total = LoadResult()
        for part in (part.result() for part in parts):
            total.outcomes += part.outcomes
            total.latencies += part.latencies
            total.seconds, total.busy = max(total.seconds, part.seconds), max(total.busy, part.busy)
        return total

    def close(self) -> None:
        self._pool.shutdown()
        self._manager.shutdown()


class _Connection:
    def __init__(self, load: Load) -> None:
        self.socket = socket.create_connection(("127.0.0.1", load.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = bytearray(load.samples[0].expected.nbytes + 4096)
        self._view, self._tolerance = memoryview(self._buffer), load.tolerance

    def send(self, sample: Sample, due: float) -> None:
        self.due, self._expected, self._filled, self._end = due, sample.expected, 0, 0
        self.socket.sendall(sample.request)

    def receive(self) -> bool:
        """Whether the answer is whole now."""
        if not (count := self.socket.recv_into(self._view[self._filled :])):
            raise ConnectionResetError
        self._filled += count
        if not self._end and (blank := self._buffer.find(b"\r\n\r\n", 0, self._filled)) >= 0:
            length = self._buffer[:blank].partition(b"\r\nContent-Length: ")[2].partition(b"\r")[0]
            self._end = blank + 4 + int(length)
        return self._filled == self._end

    def outcome(self) -> int | str:
        status, expected = int(self._buffer[9:12]), self._expected
        if status != 200:
            return status
        if self._end < expected.nbytes:
            return "wrong"
        error = np.frombuffer(self._view[self._end - expected.nbytes : self._end], np.float32) - expected
        squares = np.einsum("i,i", error, error), np.einsum("i,i", expected, expected)  # `dot` may start threads.
        return 200 if squares[0] <= self._tolerance**2 * squares[1] else "wrong"


def _generate(load: Load, index: int, count: int, barrier) -> LoadResult:
    """One process's share. At a set rate, latency counts from when a request was due."""
    idle = [_Connection(load) for _ in range(index, load.connections, count)]
    selector, result, sent, waiting = selectors.DefaultSelector(), LoadResult(), 0, 0
    for connection in idle:
        selector.register(connection.socket, selectors.EVENT_READ, connection)
    barrier.wait(60)
    now = start = time.perf_counter()
    end, cpu, gap = start + load.seconds, time.process_time(), count / load.rate if load.rate else 0
    due = start + gap * index / count
    while now < end or (waiting and now < end + _GRACE_SECONDS):
        while now < end and (due <= now if gap else idle):
            if idle:
                sample = load.samples[(sent * count + index) % len(load.samples)]
                idle.pop().send(sample, due if gap else time.perf_counter())
                sent, waiting = sent + 1, waiting + 1
            else:
                result.outcomes["unsent"] += 1
            due += gap
        for key, _ in selector.select(max(due - time.perf_counter(), 0) if gap and now < end else 0.1):
            connection = key.data
            try:
                if not connection.receive():
                    continue
            except ConnectionError:
                selector.unregister(connection.socket)
                continue
            latency, outcome = time.perf_counter() - connection.due, connection.outcome()
            result.outcomes[outcome] += 1
            result.latencies += [latency] * (outcome == 200)
            idle.append(connection)
            waiting -= 1
        now = time.perf_counter()
    result.outcomes["lost"], result.seconds = waiting, now - start
    result.busy = (time.process_time() - cpu) / result.seconds
    for key in list(selector.get_map().values()):
        key.fileobj.close()
    return result
