"""Stream capture of calls into a graph, with an edge for each dependency."""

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
"""Held during a capture. Synchronising the context from any thread would invalidate the capture."""


def capture(driver: Driver, context: Context, calls: Sequence[Call], launch: Callable[[Call, bool], None]) -> Handle:
    """`launch(call, dependent_launch)` queues a call on the context's stream. The context must be current.

    During a capture each launch depends on the previous one. Its dependencies are set only where the plan differs.
    """
    stream, edges = context.stream, _edges(calls, chain=driver.version < driver.vendor.branch_version)
    order = list(_depth_first(edges))
    sinks = edges.keys() - set().union(*edges.values())
    wanted = [*(edges[index] for index in order), sinks]  # A capture must end with every branch joined.
    implicit = [set(), *({index} for index in order)]
    referenced = set().union(*(needs for needs, has in zip(wanted, implicit, strict=True) if needs != has))
    nodes: dict[int, int] = {}

    def set_dependencies(step: int) -> None:
        if wanted[step] != implicit[step]:
            earlier = (c_void_p * len(wanted[step]))(*(nodes[index] for index in sorted(wanted[step])))
            driver.call(
                "capture_set_dependencies",
                stream,
                earlier,
                len(earlier),
                driver.vendor.constants.capture_set_flag,
            )

    def end() -> Handle:
        graph = c_void_p()
        driver.call("capture_end", stream, graph)
        return context.own(cast(int, graph.value), destroy="graph_destroy")

    driver.call("capture_begin", stream, driver.vendor.constants.capture_relaxed)
    try:
        for step, index in enumerate(order):
            set_dependencies(step)
            launch(calls[index], calls[index].dependent_launch and bool(edges[index]))
            if index in referenced:
                latest = POINTER(c_void_p)()
                driver.call("capture_info", stream, c_int(), None, None, ctypes.byref(latest), c_size_t())
                nodes[index] = latest[0]
        set_dependencies(len(order))
    except BaseException:
        with contextlib.suppress(DriverError):  # The first error says more.
            end().release()
        raise
    return end()


def _edges(calls: Sequence[Call], *, chain: bool) -> dict[int, set[int]]:
    """The dependencies of each call. A call with an empty grid is left out, and its dependents inherit its own."""
    edges: dict[int, set[int]] = {}
    for index, call in enumerate(calls):
        depends_on = range(index)[-1:] if chain or call.depends_on is None else call.depends_on
        edges[index] = set().union(*({earlier} if calls[earlier].grid else edges[earlier] for earlier in depends_on))
    return {index: earlier for index, earlier in edges.items() if calls[index].grid}


def _depth_first(edges: Mapping[int, set[int]]) -> Iterator[int]:
    """A topological order that keeps each chain together, so that most launches depend on the previous one."""
    sorter = graphlib.TopologicalSorter(edges)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        ready += sorted(sorter.get_ready(), reverse=True)
        yield ready[-1]
        sorter.done(ready.pop())
