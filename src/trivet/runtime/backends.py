"""Finding and opening devices."""

import logging
import re
from collections.abc import Callable
from typing import Protocol

from trivet.errors import DeviceError, UsageError
from trivet.runtime.cpu import CpuBackend
from trivet.runtime.cuda import CUDA
from trivet.runtime.device import Device, DeviceInfo
from trivet.runtime.gpu import GpuBackend

_log = logging.getLogger("trivet")


class Backend(Protocol):
    def devices(self) -> list[DeviceInfo]:
        """Every device that exists, usable or not, in the order of their indices."""

    def open(self, index: int) -> Device: ...


BACKENDS: dict[str, Backend] = {"cuda": GpuBackend(CUDA), "cpu": CpuBackend()}
"""Best first, with the CPU last."""

_PLANNED = ("rocm", "vulkan")


def devices() -> list[DeviceInfo]:
    """Every device of every back end, best first. Those that can't be used come last, each with its `problem`."""
    return sorted(_find(), key=lambda info: info.problem is not None)


def open_device(name: str = "auto", objection: Callable[[DeviceInfo], str | None] = lambda info: None) -> Device:
    """The named device or, for "auto", the best that works and against which `objection` gives no reason.

    The CPU is the last resort, whatever the objection to it: using it is what raises that error.
    """
    if name != "auto":
        return _open_named(name)
    *gpus, cpu = _find()
    for info in gpus:
        reason = info.problem or objection(info)
        if not reason:
            try:
                return _open_named(info.name)
            except DeviceError as error:
                reason = str(error)
        _log.warning("Passing over %s (%s): %s", info.name, info.description, reason)
    return _open_named(cpu.name)


def _find() -> list[DeviceInfo]:
    return [info for backend in BACKENDS.values() for info in backend.devices()]


def _open_named(name: str) -> Device:
    parts = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name) if isinstance(name, str) else None
    if parts and parts[1] in _PLANNED:
        raise DeviceError(f"This version of Trivet has no {parts[1]} back end. Choose from: auto, cuda, cpu.")
    if not parts or parts[1] not in BACKENDS:
        raise UsageError(f"There is no device {name!r}. Choose from: auto, cuda, cuda:N, cpu.")
    return BACKENDS[parts[1]].open(int(parts[2] or 0))
