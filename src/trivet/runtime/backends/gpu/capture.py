"""Turning calls into a graph, with an edge wherever one follows another."""

import contextlib
import ctypes
import graphlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import POINTER, c_int, c_size_t, c_void_p
from typing import cast

from trivet.runtime.backends.gpu.context import Context, Handle
from trivet.runtime.backends.gpu.driver import Driver, DriverError
from trivet.runtime.device import Call

CAPTURING = threading.Lock()
"""Held during a capture, which a wait for the whole GPU would spoil from any thread."""


def capture(driver: Driver, context: Context, calls: Sequence[Call], launch: Callable[[Call, bool], None]) -> Handle:
    """`launch(call, overlaps)` queues a call on the context's stream. The context must be current.

    A capturing stream makes each launch follow the last. Only where the plan says otherwise are its dependencies set.
    """
    stream, edges = context.stream, _edges(calls, chain=driver.version < driver.vendor.branch_version)
    order = list(_depth_first(edges))
    sinks = edges.keys() - set().union(*edges.values())
    wanted = [*(edges[index] for index in order), sinks]  # A capture must end with every branch joined.
    given = [set(), *({index} for index in order)]
    named = set().union(*(needs for needs, has in zip(wanted, given, strict=True) if needs != has))
    nodes: dict[int, int] = {}

    def depend(step: int) -> None:
        if wanted[step] != given[step]:
            earlier = (c_void_p * len(wanted[step]))(*(nodes[index] for index in sorted(wanted[step])))
            driver.call("capture_depend", stream, earlier, len(earlier), driver.vendor.constants.capture_replace)

    def end() -> Handle:
        graph = c_void_p()
        driver.call("capture_end", stream, graph)
        return context.own(cast(int, graph.value), destroy="graph_destroy")

    driver.call("capture_begin", stream, driver.vendor.constants.capture_relaxed)
    try:
        for step, index in enumerate(order):
            depend(step)
            launch(calls[index], calls[index].dependent_launch and bool(edges[index]))
            if index in named:
                latest = POINTER(c_void_p)()
                driver.call("capture_info", stream, c_int(), None, None, ctypes.byref(latest), c_size_t())
                nodes[index] = latest[0]
        depend(len(order))
    except BaseException:
        with contextlib.suppress(DriverError):  # The first error says more.
            end().release()
        raise
    return end()


def _edges(calls: Sequence[Call], *, chain: bool) -> dict[int, set[int]]:
    """What each call follows. One with an empty grid is left out, and hands on what it follows."""
    edges: dict[int, set[int]] = {}
    for index, call in enumerate(calls):
        depends_on = range(index)[-1:] if chain or call.depends_on is None else call.depends_on
        edges[index] = set().union(*({earlier} if calls[earlier].grid else edges[earlier] for earlier in depends_on))
    return {index: earlier for index, earlier in edges.items() if calls[index].grid}


def _depth_first(edges: Mapping[int, set[int]]) -> Iterator[int]:
    """An order that keeps each chain together, so that it is captured just as it would be alone."""
    sorter = graphlib.TopologicalSorter(edges)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        ready += sorted(sorter.get_ready(), reverse=True)
        yield ready[-1]
        sorter.done(ready.pop())
