"""Blocking work off the event loop, and telling work that is long from work that hangs."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


async def in_background(work: Callable[[], _T]) -> _T:
    """`asyncio.to_thread` for work that may be long or may hang: the server can end without waiting for it."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def is_compiling() -> bool:
    """Whether a thread of this process is building a plan. Any run may do that, and take minutes without hanging."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_globals.get("__name__") == "trivet.compiler.plans" for frame in frames)
