"""Says on standard error where the time goes."""

import contextlib
import sys
import time
from collections.abc import Iterator

_START = time.monotonic()


@contextlib.contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.monotonic()

    def say(outcome: str) -> None:
        now = time.monotonic()
        sys.stderr.write(f"[{now - _START:5.0f} s] {step}: {now - start:.1f} s{outcome}\n")

    try:
        yield
    except Exception as error:
        say(f", failed: {error}")
        raise
    say("")
