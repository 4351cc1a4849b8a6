"""Work in a child process with a time limit, so that a driver that hangs or crashes is a finding.

The work is a generator. It yields `Begin` before each step, and results at any time. Each is sent at once, so a
failure names its step and loses nothing that came before it.
"""

import base64
import contextlib
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Generic, TypeVar, cast

from trivet.diagnosis.results import Failure
from trivet.tools.doctor.probes import wire

T = TypeVar("T")

_START_SECONDS = 30.0  # For Python itself, on a machine that is busy.
_EXIT_SECONDS = 2.0  # A process that is stuck in a driver can't even be killed.
_GLANCE_SECONDS = 0.05
_OUTPUT_LINES = 30
_ALONE = threading.Lock()
_RUNNING: set[subprocess.Popen[bytes]] = set()
_GUEST = (  # The current folder, which `-c` puts on the path, could hold a namesake of any module.
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_path(sys.argv[1])['serve_script'](*sys.argv[2:])"
)


@dataclass(frozen=True)
class Begin:
    step: str
    limit: float | None = None  # In seconds, if not the usual one.
    alone: bool = False  # A measurement: it waits until no other child makes one.


@dataclass(frozen=True)
class Outcome(Generic[T]):
    results: list[T]
    failure: Failure | None
    output: str  # The last lines that the child printed.


def run(
    work: str,
    *arguments: object,
    limit: float = 10.0,
    environment: Mapping[str, str] | None = None,
) -> Outcome[Any]:
    """Call `work`, named as "module:function" so that only the child need import it, with `limit` seconds for each
    step. Its arguments and its results are pickled.
    """
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; _serve()"
    command = [sys.executable, *["-B"] * sys.dont_write_bytecode, "-c", code]
    return _watch(command, pickle.dumps((work, arguments)), limit, environment)


def run_script(
    python: str, script: Path, *arguments: str, limit: float, environment: Mapping[str, str] | None = None
) -> Outcome[Any]:
    """The same for an interpreter that may lack Trivet. The script's `work(*arguments)` yields a string to begin a
    step, and plain data as results.
    """
    command = [python, "-B", "-c", _GUEST, wire.__file__, str(script), *arguments]
    return _watch(command, b"", limit, environment)


def interruptibly(function: Callable[[], T]) -> T:
    """Call a function whose threads wait on children. An interrupt reaches only this thread, which then kills them."""
    with contextlib.ExitStack() as after, ThreadPoolExecutor(1) as pool:
        usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        after.callback(signal.signal, signal.SIGTERM, usual)
        future = pool.submit(function)
        try:
            while wait([future], timeout=_GLANCE_SECONDS).not_done:  # Another thread may be the one to get the signal.
                pass
            return future.result()
        finally:
            while wait([future], timeout=_GLANCE_SECONDS).not_done:
                for process in _RUNNING.copy():
                    process.kill()


def _serve() -> None:
    def messages() -> Iterable[tuple[Any, ...]]:
        work, arguments = pickle.load(sys.stdin.buffer)
        yield "begin", "start", None, False
        for item in pkgutil.resolve_name(work)(*arguments):
            yield ("begin", item.step, item.limit, item.alone) if isinstance(item, Begin) else ("result", item)

    wire.serve(messages())


def _watch(command: Sequence[str], request: bytes, limit: float, environment: Mapping[str, str] | None) -> Outcome[Any]:
    try:
        child = _Child(command, environment)
    except OSError as error:
        return Outcome([], Failure("error", "start", f"{command[0]}: {error.strerror}"), "")
    results: list[Any] = []
    try:
        child.send(request)
        failure = _follow(child, results, limit)
    finally:
        child.stop()
    return Outcome(results, failure, child.output())


def _follow(child: "_Child", results: list[Any], usual: float) -> Failure | None:
    step, limit = "start", max(usual, _START_SECONDS)
    with contextlib.ExitStack() as turn:
        while True:
            try:
                message = child.messages.get(timeout=limit)
            except queue.Empty:
                return Failure("timeout", step, f"No answer in {limit:g} s.")
            match message:
                case "begin", step, own_limit, alone:
                    limit = own_limit or usual
                    turn.close()
                    if alone:
                        turn.enter_context(_ALONE)
                        child.send(b"\n")
                case "result", result:
                    results.append(result)
                case "error", text, status:
                    return Failure("error", step, text, status)
                case ("done",):
                    return None
                case _:
                    return Failure("crash", step, child.last_words())


class _Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
        _RUNNING.add(self._process)
        self.messages: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._lines: deque[bytes] = deque(maxlen=_OUTPUT_LINES)
        self._printing = threading.Thread(target=self._read_output, daemon=True)
        self._printing.start()
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # It has died, which its messages will show.
            stdin = cast(IO[bytes], self._process.stdin)
            stdin.write(data)
            stdin.flush()

    def stop(self) -> None:
        self._process.kill()
        _RUNNING.discard(self._process)
        with contextlib.suppress(OSError):
            cast(IO[bytes], self._process.stdin).close()
        self._wait()

    def output(self) -> str:
        self._printing.join(_EXIT_SECONDS)
        return b"".join(self._lines.copy()).decode(errors="replace").strip()

    def last_words(self) -> str:
        status = self._wait() or 0
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        return " ".join([f"The process {how}.", *self.output().splitlines()[-3:]])

    def _wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    def _read_output(self) -> None:
        with cast(IO[bytes], self._process.stderr) as stream:
            for line in stream:
                self._lines.append(line)

    def _read_messages(self) -> None:
        try:
            with cast(IO[bytes], self._process.stdout) as stream:
                for line in stream:
                    if line.startswith(wire.MARK) and line.endswith(b"\n"):
                        self.messages.put(pickle.loads(base64.b64decode(line.removeprefix(wire.MARK))))
        finally:
            self.messages.put(("gone",))
