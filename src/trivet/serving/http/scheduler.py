"""The bounded queue between the event loop and the one thread that runs batches.

Nothing waits for a batch to fill. A batch is whatever has arrived by the time that the device is free, so a lone
client is served at once, and batches grow with the load.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from trivet.errors import DeviceError, OutOfMemoryError
from trivet.runtime.buckets import Arrays
from trivet.serving.batcher import Batcher, Item, joined, placed
from trivet.serving.http.metrics import Metrics
from trivet.serving.http.protocol import RequestError
from trivet.serving.http.statistics import Stages
from trivet.serving.threads import is_compiling

_Answer = asyncio.Future[tuple[Arrays | Exception, Stages]]
_Jobs = Sequence[tuple[Item, _Answer, float]]  # Each with the time that it was queued.

FULL = "The queue is full. Try again later, or raise --max-queue."
_MOST_UNDELIVERED = 2  # Batches. If the loop is slower than the device, more would only pile up in memory.
_LEAST_FILL = 0.75  # Of a plan's rows. Below that, a smaller plan runs full, and the rest wait their turn.
_SECONDS_BETWEEN_LOOKS = 0.25
_log = logging.getLogger("trivet")


class Scheduler:
    def __init__(
        self, batcher: Batcher, capacity: int, patience: float, metrics: Metrics, fail: Callable[[DeviceError], None]
    ) -> None:
        """`fail` is called on the event loop if the device dies, or runs one batch for `patience` seconds."""
        self._batcher, self._capacity, self._metrics, self._fail = batcher, capacity, metrics, fail
        self._loop = asyncio.get_running_loop()
        self._queue: OrderedDict[Item, tuple[_Answer, float]] = OrderedDict()
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._announced = self._closed = False
        self._undelivered = 0
        self._started: float | None = None
        self._compiled = 0.0  # When a batch was last seen to wait for the compiler.
        self._watchdog = asyncio.create_task(self._watch(patience))
        self._death: DeviceError | None = None
        self._thread = threading.Thread(target=self._serve, name="trivet-device", daemon=True)
        self._thread.start()

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def busy_seconds(self) -> float:
        """How long the batch in hand has been running, since any compile that it needed."""
        started = self._started
        return 0 if started is None else time.monotonic() - max(started, self._compiled)

    @property
    def is_full(self) -> bool:
        return len(self._queue) >= self._capacity

    async def run(self, item: Item) -> Arrays:
        """An item too long for one batch queues a piece at a time, so that it can't keep the device from others."""
        if self.is_full:
            raise RequestError(429, FULL)
        room = item.family.room
        turns: list[tuple[Arrays, Stages]] = []
        try:
            for piece in item.pieces(room) if 0 < room < item.rows else [item]:
                turns.append(await self._take_turn(piece))
        except RequestError as error:
            raise RequestError(error.status, placed(error, room * len(turns))) from None
        parts, stages = zip(*turns, strict=True)
        self._metrics.statistics.count_inference(item.rows, stages)
        return joined(parts)

    def close(self, seconds: float) -> None:
        """End the thread, but wait only this long for a batch that hangs."""
        self._watchdog.cancel()
        with self._work:
            self._closed = True
            self._work.notify()
        self._thread.join(seconds)

    async def _watch(self, patience: float) -> None:
        while self.busy_seconds <= patience:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            if self.busy_seconds > _SECONDS_BETWEEN_LOOKS / 2 and is_compiling():
                self._compiled = time.monotonic()
        self._death = DeviceError(
            f"The device has run one batch for {patience:g} seconds, so it hangs. Check it with `trivet doctor`. "
            "If a batch needs longer than that, raise --timeout."
        )
        self._fail(self._death)

    async def _take_turn(self, item: Item) -> tuple[Arrays, Stages]:
        """A caller that is cancelled gives up its place."""
        future: _Answer = self._loop.create_future()
        with self._lock:
            self._queue[item] = future, time.monotonic()
        if not self._announced:  # After the others that the loop has read, so that they make one batch.
            self._announced = True
            self._loop.call_soon(self._announce)
        try:
            outcome, stages = await future
        except asyncio.CancelledError:
            with self._lock:
                self._queue.pop(item, None)
            raise
        if isinstance(outcome, Exception):
            status = getattr(outcome, "status", 503 if isinstance(outcome, OutOfMemoryError) else 400)
            raise RequestError(status, str(outcome))
        return outcome, stages

    def _announce(self) -> None:
        self._announced = False
        with self._work:
            self._work.notify()

    def _delivered(self) -> None:
        with self._work:
            self._undelivered -= 1
            if self._queue:
                self._work.notify()

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._work:
            while not (self._closed or (self._queue and self._undelivered < _MOST_UNDELIVERED)):
                self._work.wait()
            if self._closed:
                return False
            jobs = [(item, *self._queue.pop(item)) for item in self._choose()]
            self._undelivered += 1
        batcher = self._batcher
        batcher.stacking_seconds = batcher.running_seconds = 0
        self._started = started = time.monotonic()
        outcomes = self._outcomes([item for item, _, _ in jobs])
        self._started, spent = None, (batcher.stacking_seconds, batcher.running_seconds)
        stages = Stages(started - jobs[0][2], *spent, max(time.monotonic() - started - sum(spent), 0))
        with contextlib.suppress(RuntimeError):  # The loop has gone without waiting for this batch.
            self._loop.call_soon_threadsafe(self._deliver, jobs, outcomes, started, stages)
        return True

    def _choose(self) -> list[Item]:
        """The oldest item, and the next of its kind that fit."""
        waiting = iter(self._queue)
        first = next(waiting)
        chosen, rows, room = [first], first.rows, min(first.family.room, self._batcher.most)
        for item in waiting:
            if rows >= room:
                break
            if item.kind == first.kind and rows + item.rows <= room:
                chosen.append(item)
                rows += item.rows
        if len(chosen) > 1:
            sizes = first.family.sizes
            below = max((size for size in sizes if size <= rows), default=0)
            if below >= rows / 2 and rows < _LEAST_FILL * min(size for size in sizes if size >= rows):
                while rows > below and len(chosen) > 1:
                    rows -= chosen.pop().rows
        return chosen

    def _outcomes(self, items: list[Item]) -> Sequence[Arrays | Exception]:
        try:
            if not self._death:
                return self._batcher.run(items)
        except DeviceError as error:
            self._death = error
        except Exception:
            _log.exception("A batch failed. Please report it.")
            return [RequestError(500, "The server failed to run the model. Its log has the cause.") for _ in items]
        return [RequestError(503, f"The device failed, so the server is stopping. {self._death}") for _ in items]

    def _deliver(self, jobs: _Jobs, outcomes: Sequence[Arrays | Exception], started: float, stages: Stages) -> None:
        """The `stages` are those of the oldest job."""
        compute, rows = stages[1:], sum([item.rows for item, _, _ in jobs])
        for (_, future, queued), outcome in zip(jobs, outcomes, strict=True):
            if not future.done():
                future.set_result((outcome, Stages(started - queued, *compute)))
        self._loop.call_soon(self._delivered)  # After the answers have been written.
        self._metrics.batch_rows.observe(rows)
        self._metrics.queue_seconds.observe(stages.queue)
        self._metrics.batch_seconds.observe(sum(compute))
        if not all(isinstance(outcome, Exception) for outcome in outcomes):
            self._metrics.statistics.count_batch(rows, stages)
        if self._death:
            self._fail(self._death)
