"""A GPU's primary context, one stream in it, and the lifetime of everything made there."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from ctypes import c_int
from dataclasses import dataclass
from typing import TypeVar, cast

from trivet.errors import DeviceError, UsageError
from trivet.runtime.backends.gpu.driver import Driver
from trivet.runtime.device import Span

_log = logging.getLogger("trivet")

T = TypeVar("T")


@dataclass(eq=False)
class Handle:
    """An object of the driver's, and the name of the function that destroys it."""

    context: Context
    value: int
    destroy: str
    keep_alive: object = None  # Host memory that the driver may read until the object is destroyed.

    def release(self) -> None:
        self.context.discard(self)


def address(span: Span) -> int:
    return cast(Handle, span.memory).value + span.offset


class Context:
    """`with context:` admits one thread, makes the context current, and afterwards restores the one that was.

    The garbage collector can release a handle at any moment, even during a capture, which freeing would invalidate.
    So a handle that is released while the context is in use is destroyed when that use ends.
    """

    def __init__(self, driver: Driver, device: int) -> None:
        self._driver, self._device = driver, device
        self._lock = threading.Lock()
        self._live: dict[Handle, None] = {}  # In the order of creation.
        self._discarded: deque[Handle] = deque()
        self._retained = "context_retain" in driver.vendor.symbols  # If not, the device's number is its context.
        self._context: int | None = driver.get("context_retain", device) if self._retained else device
        self._previous: int | None = None
        self.stream: int | None = None
        try:
            with self:
                self.stream = driver.get("stream_create", driver.vendor.constants.stream_non_blocking)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self._make_current()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._restore()
        finally:
            self._lock.release()
        self._collect()

    def run(self, action: Callable[..., T], *arguments: object) -> T:
        """Call `action` in the context. Unlike `with`, this has no moment at which Ctrl-C would leave it locked."""
        try:
            with self._lock:
                self._make_current()
                try:
                    return action(*arguments)
                finally:
                    self._restore()
        finally:
            self._collect()

    def create(self, create: str, *arguments: object, destroy: str) -> Handle:
        """Make something that lasts until it is released or the context closes. The context must be current."""
        return self.own(self._driver.get(create, *arguments), destroy)

    def create_event(self, *, timed: bool = False) -> Handle:
        flags = 0 if timed else self._driver.vendor.constants.event_disable_timing
        return self.create("event_create", flags, destroy="event_destroy")

    def own(self, value: int, destroy: str) -> Handle:
        handle = Handle(self, value, destroy)
        self._live[handle] = None
        return handle

    def discard(self, handle: Handle) -> None:
        self._discarded.append(handle)
        self._collect()

    def close(self) -> None:
        with self._lock:
            if self._context is not None:
                self._discarded.extend(reversed(self._live))
                self._destroy_discarded()
                if self.stream is not None:
                    self._clean_up(("stream_destroy", self.stream))
                if self._retained:
                    self._try(self._driver.call, "context_release", self._device)
                self._context = None

    def _make_current(self) -> None:
        if self._context is None:
            raise UsageError("This device is closed. Open it again.")
        self._previous = self._driver.get("context_get")
        if self._previous != self._context:
            self._driver.call("context_set", self._context)

    def _restore(self) -> None:
        if self._previous != self._context:
            self._driver.call("context_set", self._previous)

    def _collect(self) -> None:
        while self._discarded and self._lock.acquire(blocking=False):
            try:
                self._destroy_discarded()
            finally:
                self._lock.release()

    def _destroy_discarded(self) -> None:
        while self._discarded:
            handle = self._discarded.popleft()
            if handle in self._live:
                del self._live[handle]
                self._clean_up(("stream_synchronize", self.stream), (handle.destroy, handle.value))

    def _clean_up(self, *calls: tuple[str, int | None]) -> None:
        """A framework may be capturing a graph, which these calls would invalidate in any mode but the relaxed one."""
        mode = c_int(self._driver.vendor.constants.capture_relaxed)
        if self._try(self._make_current):
            for name, argument in ("capture_exchange_mode", mode), *calls, ("capture_exchange_mode", mode):
                self._try(self._driver.call, name, argument)
            self._try(self._restore)

    def _try(self, action: Callable[..., None], *arguments: object) -> bool:
        """After a fault or a fork every call fails. Raising here would hide the first error, and leak the rest."""
        try:
            action(*arguments)
        except DeviceError as error:
            _log.debug("While cleaning up: %s", error)
            return False
        return True
