"""A device worker's heartbeat: the modification time of a file among the outputs, which every machine can see."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from trivet.support.threads import is_compiling

_SECONDS_BETWEEN_BEATS = 0.25


class Heartbeat:
    """The worker's side. It beats when the device has run a batch, and all the time while a plan compiles."""

    def __init__(self, path: Path) -> None:
        self._path, self._due = path, False
        path.touch()
        threading.Thread(target=self._run, name="trivet-heartbeat", daemon=True).start()

    def beat(self) -> None:
        self._due = True

    def _run(self) -> None:
        while True:  # The thread ends with the worker's process.
            time.sleep(_SECONDS_BETWEEN_BEATS)
            if self._due or is_compiling():
                self._due = False
                with suppress(OSError):
                    os.utime(self._path)


class HeartbeatMonitor:
    """The job's side. It compares the file's times only with each other, since machines' clocks differ."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"heartbeat-{os.urandom(8).hex()}"
        self._last: int | None = None
        self.reset()

    def reset(self) -> None:
        self._heard = time.monotonic()

    def silence(self) -> float:
        """The seconds since the last beat or reset. It is 0 while Ray has yet to place the worker."""
        last = self._last
        with suppress(OSError):
            self._last = self.path.stat().st_mtime_ns
        if last is None or last != self._last:
            self.reset()
        return time.monotonic() - self._heard
