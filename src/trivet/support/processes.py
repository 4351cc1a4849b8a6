"""The one launcher of Python child processes. `channel.py` is the child's side.

A child is a fresh interpreter on its parent's `sys.path`. Unlike a process of `multiprocessing`, it inherits no
driver's state, and never imports the user's script.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from trivet.support import channel
from trivet.support.channel import Channel
from trivet.support.threads import in_daemon_thread

ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
"""For a child's environment. Without it, each NumPy starts a thread for every core."""

EXIT_SECONDS = 3.0
"""How long to wait for a child to exit. One that is stuck in a driver does not, even when it is killed."""

_FOREIGN_START = (  # `-c` puts the current folder on the path, where a file could shadow any module.
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_path(sys.argv[1])['main']()"
)
_running: set[Child] = set()


class ChildEndedError(Exception):
    """A child gave no answer. The text says how it ended, and completes the sentence "The process ..."."""


def python_command(code: str) -> list[str]:
    """The command that runs `code` in a fresh interpreter. Arguments that are appended to it become `sys.argv[1:]`."""
    path = [str(Path(entry).absolute()) for entry in sys.path]
    restore_path = f"import sys; sys.path[:] = [sys.argv.pop(1) for _ in range({len(path)})]"
    return [sys.executable, *["-B"] * sys.dont_write_bytecode, "-c", f"{restore_path}; {code}", *path]


class Child:
    """A process that calls `function(*channels, *arguments)`. It dies with its parent, and at the end of a `with`."""

    def __init__(
        self,
        function: str,
        *arguments: object,
        channels: int = 1,
        descriptors: Sequence[int] = (),
        python: str | None = None,
        environment: Mapping[str, str] | None = None,
        stderr: int | None = None,
        own_group: bool = True,
        interruptible: bool = True,
    ) -> None:
        """Start the process, or raise `OSError`. Large `arguments` would wait for it to start, so `send` those later.

        - `function` is "module:name", or "file.py:name" for another `python`, which need not have Trivet.
        - The child inherits the open files in `descriptors`.
        - In its `own_group`, it does not get the terminal's Ctrl-C, and whatever it starts is killed with it.
        - Unless it is `interruptible`, it notices that its parent has gone only when it next uses a channel.

        On Windows a child has one channel and no group, and is never interruptible.
        """
        own_start = python_command(f"import {channel.__name__}; {channel.__name__}.main()")
        command = [python, "-B", "-c", _FOREIGN_START, channel.__file__] if python else own_start
        self._sockets: list[socket.socket] = []
        self._own_group = own_group and sys.platform != "win32"
        theirs: list[int] = []
        with ExitStack() as their_ends, ExitStack() as on_failure:
            on_failure.callback(self.hang_up)
            for _ in range(0 if sys.platform == "win32" else channels):
                pair = socket.socketpair()  # Unlike a pipe, a socket can be shut down under a thread that waits on it.
                for end in pair:
                    end.setblocking(True)  # The user's program may have set a default timeout.
                self._sockets.append(pair[0])
                theirs.append(their_ends.enter_context(pair[1]).fileno())
            first = theirs.pop(0) if theirs else subprocess.PIPE
            self.process = process = subprocess.Popen(
                command,
                stdin=first,
                stdout=first,
                stderr=stderr,
                env=environment,
                pass_fds=[*theirs, *descriptors],
                process_group=0 if self._own_group else None,
            )
            on_failure.pop_all()
        _running.add(self)
        self.channels = [Channel(end.makefile("rb"), end.fileno()) for end in self._sockets]
        if process.stdin and process.stdout:
            self.channels = [Channel(process.stdout, process.stdin.fileno())]
        self.send((function, arguments, theirs, interruptible))

    def send(self, message: object, channel: int = 0) -> None:
        """If the child has ended, the next `receive` reports it."""
        with suppress(OSError):
            self.channels[channel].send(message)

    def receive(self, channel: int = 0, *, seconds: float | None = None) -> Any:
        """The next message. Raises `ChildEndedError`, or `TimeoutError` after `seconds`; stop the child then."""
        read = self.channels[channel].receive
        try:
            return read() if seconds is None else in_daemon_thread(read).result(seconds)
        except TimeoutError:
            raise
        except (EOFError, OSError):
            raise ChildEndedError(self._ending()) from None

    def hang_up(self) -> None:
        """End the channels, which wakes every thread that waits on one."""
        for end in self._sockets:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # Closing alone would not do if the user's program has forked.

    def kill(self) -> None:
        """Kill it without waiting. Any thread may call this."""
        if self._own_group and self in _running:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def stop(self) -> None:
        """Kill it, and wait briefly for it to exit."""
        self.kill()
        _running.discard(self)
        self._wait()
        self.hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)

    def _ending(self) -> str:
        self._wait()  # Its channel may close just before it exits, and killing it now would hide its status.
        self.stop()
        if (status := self.process.returncode) is None:
            return "hangs, and can't be killed"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with {status}"


def kill_children() -> None:
    """Kill every child of this process, so that the threads that wait for them return."""
    for child in _running.copy():
        child.kill()
