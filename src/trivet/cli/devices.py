"""`trivet devices`."""

import trivet
from trivet.cli import display, options
from trivet.runtime import DeviceInfo


def devices(as_json: options.Json = False) -> None:
    """List this machine's devices, best first."""
    found = trivet.devices()
    if as_json:
        display.print_json({"devices": [vars(info) | {"targets": _target_names(info)} for info in found]})
    else:
        display.print_table(["Device", "Description", ">Memory", "Targets", "Status"], map(_row, found))


def _row(info: DeviceInfo) -> list[str]:
    targets = " ".join(_target_names(info))
    return [info.name, info.description, display.size(info.memory_bytes), targets, info.problem or "ready"]


def _target_names(info: DeviceInfo) -> list[str]:
    return list(dict.fromkeys(target.name for target in info.targets))
