"""Finding and opening devices."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Protocol

from trivet.errors import DeviceError, UsageError
from trivet.runtime.backends.cpu import CpuBackend
from trivet.runtime.backends.gpu.cuda import CUDA
from trivet.runtime.backends.gpu.device import GpuBackend
from trivet.runtime.backends.gpu.rocm import ROCM
from trivet.runtime.backends.vulkan import VulkanBackend
from trivet.runtime.device import Device, DeviceInfo

_log = logging.getLogger("trivet")


class DeviceBackend(Protocol):
    def devices(self) -> list[DeviceInfo]:
        """Every device that exists, usable or not, in the order of their indices."""

    def open(self, index: int) -> Device: ...


BACKENDS: dict[str, DeviceBackend] = {
    "cuda": GpuBackend(CUDA),
    "rocm": GpuBackend(ROCM),
    "vulkan": VulkanBackend(),
    "cpu": CpuBackend(),
}
"""Best first, with the CPU last."""


def devices() -> list[DeviceInfo]:
    """Every device of every back end, best first. Those that can't be used come last, each with its `problem`."""
    return sorted(find_devices(), key=lambda info: (info.problem is not None, info.software))


def open_device(
    name: str | Device = "auto", objection: Callable[[DeviceInfo], str | None] = lambda info: None
) -> Device:
    """Open the named device. For "auto", open the best one that works and for which `objection` returns no reason.

    "auto" falls back to the CPU without asking `objection`: if the CPU won't do either, using it raises the error.
    A device that is already open is returned as it is.
    """
    if not isinstance(name, str):
        return name if hasattr(name, "info") else _open_named(repr(name))
    if name != "auto":
        return _open_named(name)
    for info in find_devices():
        if info.software or info.backend == "cpu":
            continue
        reason = info.problem or objection(info)
        if not reason:
            try:
                return _open_named(info.name)
            except DeviceError as error:
                reason = str(error)
        _log.warning("Passing over %s (%s): %s", info.name, info.description, reason)
    return _open_named("cpu")


def find_devices() -> Iterator[DeviceInfo]:
    """It is lazy, so that a back end's driver is not initialised if an earlier back end serves."""
    return (info for backend in BACKENDS.values() for info in backend.devices())


def _open_named(name: str) -> Device:
    parts = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name) if isinstance(name, str) else None
    if not parts or parts[1] not in BACKENDS:
        raise UsageError(
            f"There is no device {name!r}. Choose from: auto, {', '.join(BACKENDS)}; or one of several, such as cuda:1."
        )
    return BACKENDS[parts[1]].open(int(parts[2] or 0))
