"""Each job gets a new process, since a GPU fault ruins a whole process and a crash a whole pool."""

import faulthandler
import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def in_new_process(job: Callable[[], T], label: str, log: Path | None) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (label, log)) as pool:
        return pool.submit(job).result()


def _set_up(label: str, log: Path | None) -> None:
    faulthandler.enable()  # A crash in a driver still says where it happened.
    if log:
        file, terminal = logging.FileHandler(log), logging.StreamHandler()
        file.setFormatter(logging.Formatter("%(asctime)s [%(job)s] %(message)s", defaults={"job": label}))
        terminal.setLevel(logging.WARNING)
        logger = logging.getLogger("trivet")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(file)
        logger.addHandler(terminal)
