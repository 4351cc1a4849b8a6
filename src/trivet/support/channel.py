"""Messages between a parent and its child process, and the child's entry point. `processes.py` is the parent's side.

This file also runs in interpreters that lack Trivet, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import importlib
import os
import pickle
import runpy
import select
import signal
import sys
import threading
from contextlib import suppress
from typing import IO, Any

_HEADER = b"trivet-message "  # The length of the pickle follows, and then a newline.


class Channel:
    """Pickled messages in both directions. Once the other end has gone, each call raises `EOFError` or `OSError`."""

    def __init__(self, reader: IO[bytes], writer: int) -> None:
        self._reader, self._writer = reader, writer

    def fileno(self) -> int:
        """For `select`. It can't see what has been read ahead, so use it only where the two ends take turns."""
        return self._reader.fileno()

    def send(self, message: object) -> None:
        payload = pickle.dumps(message, 5)
        data = memoryview(b"\n%b%d\n%b" % (_HEADER, len(payload), payload))
        while data:
            data = data[os.write(self._writer, data) :]

    def receive(self) -> Any:
        for line in self._reader:
            # Other lines were printed before `main` took over standard output, as by a script that wraps Python.
            if line.startswith(_HEADER) and line.endswith(b"\n"):
                length = int(line[len(_HEADER) :])
                if len(payload := self._reader.read(length)) == length:
                    return pickle.loads(payload)
        raise EOFError


def main() -> None:
    """Take standard input and output as the first channel, and call the function that the first message names."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.dup(1))
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    try:
        with suppress(EOFError, ConnectionError):
            function, arguments, descriptors, interruptible = channel.receive()
            if interruptible and sys.platform != "win32":
                threading.Thread(target=_die_with_parent, args=[channel], daemon=True).start()
            others = [Channel(os.fdopen(descriptor, "rb"), descriptor) for descriptor in descriptors]
            place, _, name = function.rpartition(":")
            names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
            names[name](channel, *others, *arguments)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # A normal exit would wait for the other threads.


def _die_with_parent(channel: Channel) -> None:
    """The system closes the parent's end of the channel however the parent ends, even by `kill -9`."""
    poll = select.poll()
    poll.register(channel, select.POLLHUP)
    poll.poll()
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
