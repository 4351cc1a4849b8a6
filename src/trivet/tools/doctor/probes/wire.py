"""A child's end of the line to `child.py`. It also runs in other interpreters, so it needs only Python 3.8."""

from __future__ import annotations

import base64
import os
import pickle
import runpy
import signal
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

MARK = b"trivet-message "


def serve(messages: Iterable[tuple[Any, ...]]) -> NoReturn:
    line = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for a hung call.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash leaves no file.

    def send(*message: object) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        line.write(b"\n" + MARK + base64.b64encode(pickle.dumps(message, 4)) + b"\n")
        line.flush()

    try:
        for message in messages:
            send(*message)
            if message[0] == "begin" and message[-1]:
                sys.stdin.buffer.read(1)  # Its turn to be alone.
        send("done")
    except Exception as error:
        status = getattr(error, "status", None)
        ours = type(error).__module__.startswith("trivet.")  # After its cause comes a remedy, which is the rules' job.
        text = str(error).partition(". ")[0] if ours else f"{type(error).__name__}: {error}"
        send("error", text, status if isinstance(status, int) else None)
    os._exit(0)  # A broken driver can hang or crash as it unloads.


def serve_script(path: str, *arguments: str) -> NoReturn:
    items = runpy.run_path(path)["work"](*arguments)
    serve(("begin", item, None, False) if isinstance(item, str) else ("result", item) for item in items)
