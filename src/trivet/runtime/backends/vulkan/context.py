"""A logical device, its one queue, and the lifetime of everything made on it."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_float, c_uint64, c_void_p, pointer
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from trivet.errors import DeviceError, UsageError
from trivet.runtime.backends.vulkan import vk
from trivet.runtime.backends.vulkan.instance import DeviceLostError, DispatchTable, chain, strings
from trivet.runtime.backends.vulkan.physical_device import PhysicalDevice
from trivet.targets import Target

_POLLING_SECONDS = 0.01  # Sleeping on a fence adds tens of microseconds, which only short work would notice.
_WAIT_NANOSECONDS = 100_000_000  # Between waits, Python can handle a signal.

T = TypeVar("T")


@dataclass(eq=False)
class VulkanResource(Generic[T]):
    """A group of Vulkan objects that lasts until it is released or its context closes."""

    context: VulkanContext
    value: T

    def release(self) -> None:
        self.context.discard(self)


class VulkanContext:
    """`with context:` admits one thread. While no thread is inside, the queue is idle and anything can be destroyed.

    The garbage collector can release a resource at any moment. If the context is in use, it is destroyed afterwards.
    """

    def __init__(self, physical: PhysicalDevice, targets: Sequence[Target]) -> None:
        self.physical, self.targets = physical, targets
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._live: dict[VulkanResource[Any], ExitStack] = {}  # In the order of creation.
        self._discarded: deque[VulkanResource[Any]] = deque()
        self._error: Callable[[], Exception] | None = None  # Set once the device is closed or lost.
        self._busy = False  # Whether the queue may have work.
        self._polling_seconds = 0 if physical.software else _POLLING_SECONDS  # A software driver needs the core.
        self.device, self._queue = _create_device(physical, targets), c_void_p()
        self.api = api = DispatchTable(functools.partial(physical.api.vkGetDeviceProcAddr, self.device))
        with ExitStack() as owner:
            owner.callback(api.vkDestroyDevice, self.device, None)
            api.vkGetDeviceQueue(self.device, physical.family, 0, self._queue)
            self._fence = self.create_fence(owner)
            pool = vk.CommandPoolCreateInfo(queueFamilyIndex=physical.family)
            self.command_pool = self.create(owner, api.vkCreateCommandPool, api.vkDestroyCommandPool, pool)
            self.owner = owner.pop_all()  # It owns what lasts until the context closes.

    def __enter__(self) -> None:
        self._require_own_process()
        self._lock.acquire()
        if self._error:
            self._lock.release()
            raise self._error()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._drain(error)
        finally:
            self._lock.release()
        self._collect()

    def run(self, action: Callable[..., T], *arguments: object) -> T:
        """Call `action` in the context. Unlike `with`, this has no moment at which Ctrl-C would leave it locked."""
        self._require_own_process()
        with self._lock:
            if self._error:
                raise self._error()
            try:
                result = action(*arguments)
            except BaseException as error:
                self._drain(error)
                raise
        self._collect()
        return result

    def create(self, owner: ExitStack, create: Callable[..., Any], destroy: Callable[..., Any], *info: object) -> int:
        """Make one of Vulkan's objects, which lasts until `owner` closes."""
        handle = c_uint64()
        create(self.device, *info, None, handle)
        owner.callback(destroy, self.device, handle, None)
        return handle.value

    def create_fence(self, owner: ExitStack) -> c_uint64:
        return c_uint64(self.create(owner, self.api.vkCreateFence, self.api.vkDestroyFence, vk.FenceCreateInfo()))

    def hold(self, make: Callable[[ExitStack], T]) -> VulkanResource[T]:
        """Call `make` inside the context. The objects that it adds to its owner live as long as the resource."""

        def held() -> VulkanResource[T]:
            owner = ExitStack()
            try:
                resource = VulkanResource(self, make(owner))
            except BaseException:
                owner.close()
                raise
            self._live[resource] = owner
            return resource

        return self.run(held)

    def submit(self, submission: vk.SubmitInfo | None, fence: c_uint64 | None = None) -> None:
        """The fence is signalled once this and all earlier work has ended."""
        if fence:
            self.api.vkResetFences(self.device, 1, fence)
        self._busy = True
        self.api.vkQueueSubmit(self._queue, 1 if submission else 0, submission, fence or 0)

    def wait(self, fence: c_uint64) -> None:
        api, device = self.api, self.device
        poll_until = time.perf_counter() + self._polling_seconds
        while api.vkGetFenceStatus(device, fence) == vk.NOT_READY:
            if time.perf_counter() > poll_until:
                api.vkWaitForFences(device, 1, fence, True, _WAIT_NANOSECONDS)

    def execute(self, submission: vk.SubmitInfo | None) -> None:
        """Submit, and wait for the end."""
        try:
            self.submit(submission, self._fence)
            self.wait(self._fence)
            self._busy = False
        except BaseException as error:
            self._drain(error)
            raise

    def synchronize(self) -> None:
        if self._busy:
            self.execute(None)

    def discard(self, held: VulkanResource[Any]) -> None:
        self._discarded.append(held)
        self._collect()

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._error = functools.partial(UsageError, "This device is closed. Open it again.")
                while self._live:
                    self._live.popitem()[1].close()
                self.owner.close()

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError("Vulkan does not survive a fork. Start worker processes with the method 'spawn'.")

    def _drain(self, error: BaseException | None) -> None:
        """Even after Ctrl-C, no work may outlive its memory."""
        if isinstance(error, DeviceLostError):
            self._error = functools.partial(DeviceLostError, str(error))
        if self._busy:
            with contextlib.suppress(DeviceError):
                self.api.vkQueueWaitIdle(self._queue)
            self._busy = False

    def _collect(self) -> None:
        while self._discarded and os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                if self._discarded and (owner := self._live.pop(self._discarded.popleft(), None)):
                    owner.close()
            finally:
                self._lock.release()


def _create_device(physical: PhysicalDevice, targets: Sequence[Target]) -> c_void_p:
    features = physical.features(targets)
    queue = vk.DeviceQueueCreateInfo(
        queueFamilyIndex=physical.family, queueCount=1, pQueuePriorities=pointer(c_float(1))
    )
    info = vk.DeviceCreateInfo(
        queueCreateInfoCount=1,
        pQueueCreateInfos=pointer(queue),
        enabledExtensionCount=len(features),
        ppEnabledExtensionNames=strings(list(features)),
    )
    core = vk.PhysicalDeviceFeatures2(features=vk.PhysicalDeviceFeatures(shaderFloat64=physical.float64))
    device = c_void_p()
    physical.api.vkCreateDevice(physical.handle, chain(info, core, *filter(None, features.values())), None, device)
    return device
