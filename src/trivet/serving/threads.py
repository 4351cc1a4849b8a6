"""Running blocking work off the event loop, and telling a long compile from a hang."""

import asyncio
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

from trivet.support.threads import in_daemon_thread

_T = TypeVar("_T")
_walking = threading.Lock()


async def in_background(work: Callable[[], _T]) -> _T:
    """`asyncio.to_thread` for work that may be long or may hang: the server can end without waiting for it."""
    return await asyncio.wrap_future(in_daemon_thread(work))


def is_compiling() -> bool:
    """Whether a thread of this process is building a plan. Any run may do that, and take minutes without hanging."""
    # In Python 3.11, a collection that starts while another thread's frame is being read can crash the process.
    with _walking:
        collecting = gc.isenabled()
        gc.disable()
        try:
            frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
            return any(frame.f_globals.get("__name__") == "trivet.compiler.plans" for frame in frames)
        finally:
            if collecting:
                gc.enable()
