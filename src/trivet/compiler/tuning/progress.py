"""The tuner's progress on standard error: a bar on a terminal, else a plain line now and then."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from trivet.compiler.tuning.tuner import TuningProgress

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def tuning_progress(title: str) -> Iterator[Callable[[TuningProgress], None]]:
    """Give the tuner's callback, and leave the last state on the screen."""
    console = Console(stderr=True)
    columns = TextColumn(title), BarColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task("starting", total=None)
    printed_at, unprinted = -math.inf, ""

    def flush() -> None:
        nonlocal unprinted
        if unprinted and not console.is_terminal:
            console.out(f"{title}: {unprinted}", highlight=False)
        unprinted = ""

    def report(state: TuningProgress) -> None:
        nonlocal printed_at, unprinted
        unprinted = (
            f"{state.elapsed:.0f} of {state.budget:.0f} s, {state.tried} candidates, "
            f"kernel time {state.initial * 1e3:.3f} -> {state.best * 1e3:.3f} ms"
        )
        bar.update(task, completed=state.elapsed, total=state.budget, description=unprinted)
        if state.elapsed >= printed_at + _SECONDS_BETWEEN_LINES:
            printed_at = state.elapsed
            flush()

    with bar:
        yield report
    flush()
