"""The plans that a session has on its device."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

from trivet.errors import OutOfMemoryError
from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.device import Device
from trivet.runtime.executable import Executable
from trivet.runtime.pool import ResourcePool

MAX_LOADED_PLANS = 32
"""How many plans stay loaded, apart from those kept for good. The least recently used is evicted first."""

MAX_ROUTES = 4096

_T = TypeVar("_T")


class LoadedPlans:
    """Executables, by keys that their source chooses. A *route* leads from a `Variant.key` to the one that ran it."""

    def __init__(self, device: Device) -> None:
        self.device, self.pool = device, ResourcePool(device)
        self._executables: dict[Hashable, Executable] = {}
        self._evictable: OrderedDict[Executable, Hashable] = OrderedDict()  # With their keys.
        self._routes: dict[Hashable, Executable] = {}

    def get(self, key: Hashable) -> Executable | None:
        return self._executables.get(key)

    def key_of(self, executable: Executable) -> Hashable:
        return next(key for key, each in self._executables.items() if each is executable)

    def load(self, key: Hashable, artifact: Artifact, plan: Plan) -> Executable:
        if key not in self._executables:
            self._executables[key] = executable = Executable(self.device, artifact, plan, self.pool)
            self._evictable[executable] = key
        return self._executables[key]

    def making_room(self, load: Callable[[], _T]) -> _T:
        """Evict after loading, so that shared weights stay on the device. If memory is full, evict all and retry."""
        try:
            result = load()
        except OutOfMemoryError:
            if not self._evictable:
                raise
            self._evict(0)
            result = load()
        self._evict(MAX_LOADED_PLANS)
        return result

    def keep(self, executable: Executable) -> None:
        """Never evict it. It may now be preferred for shapes that have a route already."""
        self._evictable.pop(executable, None)
        self._routes.clear()

    def follow(self, route: Hashable) -> Executable | None:
        executable = self._routes.get(route)
        if executable and executable in self._evictable:
            self._evictable.move_to_end(executable)
        return executable

    def add_route(self, route: Hashable, executable: Executable) -> None:
        if len(self._routes) >= MAX_ROUTES:
            self._routes.clear()
        self._routes[route] = executable
        self.follow(route)

    def drop(self, key: Hashable) -> None:
        if executable := self._executables.pop(key, None):
            self._evictable.pop(executable, None)
            self._routes = {route: each for route, each in self._routes.items() if each is not executable}
            executable.close()

    def clear(self) -> None:
        self._routes.clear()
        self._evictable.clear()
        while self._executables:
            self._executables.popitem()[1].close()

    def _evict(self, room: int) -> None:
        while len(self._evictable) > room:
            self.drop(next(iter(self._evictable.values())))
