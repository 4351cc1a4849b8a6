"""Running blocking work off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from trivet.support.threads import in_daemon_thread

_T = TypeVar("_T")


async def in_background(work: Callable[[], _T]) -> _T:
    """`asyncio.to_thread` for work that may be long or may hang: the server can end without waiting for it."""
    return await asyncio.wrap_future(in_daemon_thread(work))
