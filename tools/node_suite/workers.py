"""Judging cases in other processes, so that a crash or a hang costs only its own case."""

import faulthandler
import functools
import multiprocessing
import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from onnx.backend.test.case.test_case import TestCase

from tools.node_suite.cases import Result, judge
from trivet.runtime import open_device

_open_once = functools.cache(open_device)


def judge_all(cases: Sequence[TestCase], device: str, jobs: int, seconds: float, caches: Path) -> Iterator[Result]:
    """The results, in order. Each worker is a pool of one, so that it is known which case broke it."""
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(_worker())

    def attempt(case: TestCase) -> Result:
        worker = idle.get()
        try:
            result = worker.submit(_judge, case, device, seconds, caches).result()
        except BrokenProcessPool:
            result = Result(case.name, "crashed", f"Its process died, or took more than {seconds:g} s.")
        except Exception as error:  # The device did not open.
            result = Result(case.name, "crashed", repr(error))
        if result.verdict == "crashed":  # A GPU's context is of no use after a fault.
            worker.shutdown()
            worker = _worker()
        idle.put(worker)
        return result

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(attempt, cases)
        list(threads.map(lambda _: idle.get().shutdown(), range(jobs)))


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)


def _judge(case: TestCase, device: str, seconds: float, caches: Path) -> Result:
    # Eviction scans the whole cache, so small ones are quicker. The cases of one op share most of their kernels.
    os.environ["TRIVET_CACHE"] = str(caches / case.name.split("_")[1])
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return judge(case, _open_once(device))
    finally:
        faulthandler.cancel_dump_traceback_later()
