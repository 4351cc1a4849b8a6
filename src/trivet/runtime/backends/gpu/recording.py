"""Calls that are ready to launch, and their recordings. The context must be current for everything but `release`."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from ctypes import c_uint64, c_void_p
from dataclasses import dataclass
from typing import cast

from trivet.runtime.artifact.sizing import LaunchSizes
from trivet.runtime.backends.gpu.capture import Topology, capture
from trivet.runtime.backends.gpu.context import Context, Handle, address
from trivet.runtime.backends.gpu.driver import Driver, LaunchAttribute, LaunchConfig
from trivet.runtime.backends.gpu.tensor_maps import TensorMaps
from trivet.runtime.device import Call

_DEFAULT_SHARED_LIMIT = 48 << 10
_MAX_TOPOLOGIES = 32


@dataclass
class Function:
    module: Handle
    handle: int
    shared_limit: int = _DEFAULT_SHARED_LIMIT

    def release(self) -> None:
        self.module.release()


class PreparedCall:
    """A call in the form that the driver takes, but for its grid. It has the next of the `maps`, from `first` on."""

    def __init__(self, driver: Driver, stream: int | None, call: Call, maps: TensorMaps, first: int) -> None:
        function, vendor = cast(Function, call.kernel), driver.vendor
        if (limit := vendor.constants.function_shared_limit) is not None and call.shared_bytes > function.shared_limit:
            driver.call("function_set", function.handle, limit, call.shared_bytes)
            function.shared_limit = call.shared_bytes
        self._call, self._function = driver.call, function.handle
        self._block = call.threads, 1, 1, call.shared_bytes, stream
        self._maps, self._numbers = maps, maps.numbers[first : first + len(call.maps)]
        self._values = [c_uint64(address(span)) for span in call.arguments]
        pointers = [*map(ctypes.addressof, self._values), *(maps.slots[number] for number in self._numbers)]
        self._parameters = (c_void_p * len(pointers))(*pointers)
        self._dependent: LaunchConfig | None = None
        since = vendor.dependent_launch_version
        if call.dependent_launch and since is not None and driver.version >= since:
            attribute = ctypes.pointer(LaunchAttribute(id=vendor.constants.programmatic_serialization, value=(1,)))
            self._dependent = LaunchConfig((0, 1, 1), (call.threads, 1, 1), call.shared_bytes, stream, attribute, 1)

    def launch(self, grid: int, follows_a_kernel: bool) -> None:
        self._maps.encode(self._numbers)
        if follows_a_kernel and self._dependent is not None:
            self._dependent.grid[0] = grid
            self._call("launch_ex", self._dependent, self._function, self._parameters, None)
        else:
            self._call("launch", self._function, grid, 1, 1, *self._block, self._parameters, None)


class PreparedCalls:
    """What the recordings of some calls share, whatever their sizes. `allocating` reports a lack of memory."""

    def __init__(
        self,
        driver: Driver,
        context: Context,
        calls: Sequence[Call],
        allocating: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.driver, self.context, self.allocating = driver, context, allocating
        self.maps = TensorMaps(driver, [(each, address(x.arguments[each.argument])) for x in calls for each in x.maps])
        firsts = itertools.accumulate((len(call.maps) for call in calls), initial=0)
        self.calls = [PreparedCall(driver, context.stream, call, self.maps, next(firsts)) for call in calls]
        chain = driver.version < driver.vendor.branch_version
        depends_on = [range(i)[-1:] if chain or x.depends_on is None else x.depends_on for i, x in enumerate(calls)]
        self.depends_on = depends_on
        self.topology = functools.lru_cache(_MAX_TOPOLOGIES)(functools.partial(Topology, depends_on))


class GpuRecording:
    """Prepared calls at one size.

    Making a graph costs several times as much as launching its kernels one by one, and many sizes come only once. So
    unless `graph` has been asked for, the first replay is plain launches, and the second makes the graph.
    """

    def __init__(self, prepared: PreparedCalls, sizes: LaunchSizes) -> None:
        self.prepared, self._sizes = prepared, sizes
        self._graph: Handle | None = None
        self._replayed = False

    def copy(self) -> "GpuRecording":
        return GpuRecording(self.prepared, self._sizes)

    def graph(self) -> int:
        if self._graph is None:
            prepared = self.prepared
            with prepared.allocating():
                topology = prepared.topology(tuple(self._sizes.grids))
                prepared.maps.resize(self._sizes.maps)
                self._graph = capture(prepared.driver, prepared.context, topology, self._launch)
        return self._graph.value

    def graph_between(self, first: Callable[[], None], last: Callable[[], None]) -> Handle:
        """A new graph, in which the kernels follow the copies that `first` queues and precede those of `last`."""
        prepared, end = self.prepared, len(self.prepared.calls) + 1
        shifted = ([index + 1 for index in needs] or [0] for needs in prepared.depends_on)
        topology = Topology([[], *shifted, range(end)], [0, *(index + 1 for index in self._sizes.grids), end])

        def launch(index: int, _: bool) -> None:
            if index in (0, end):
                return last() if index else first()
            return self._launch(index - 1, topology.edges[index] != {0})

        prepared.maps.resize(self._sizes.maps)
        return capture(prepared.driver, prepared.context, topology, launch)

    def replay(self) -> None:
        if self._graph or self._replayed:
            self.prepared.driver.call("graph_launch", self.graph(), self.prepared.context.stream)
        else:
            self._replayed = True
            self.prepared.maps.resize(self._sizes.maps)
            for position, index in enumerate(self._sizes.grids):
                self._launch(index, position > 0)

    def release(self) -> None:
        if self._graph:
            self._graph.release()

    def _launch(self, index: int, follows_a_kernel: bool) -> None:
        self.prepared.calls[index].launch(self._sizes.grids[index], follows_a_kernel)
