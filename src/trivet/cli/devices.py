"""`trivet devices`."""

from trivet.cli import display, options
from trivet.runtime import DeviceInfo, backends


def devices(as_json: options.Json = False) -> None:
    """List this machine's devices, best first. A card appears once for each API that reaches it."""
    found = backends.devices()
    if as_json:
        listed = [vars(info) | {"targets": _targets(info), "matrix_units": _matrix_units(info)} for info in found]
        display.print_json({"devices": listed})
    else:
        headers = ["Device", "Description", ">Memory", "Matrix units", "Best target", "Status"]
        display.print_table(headers, map(_row, found))


def _row(info: DeviceInfo) -> list[str]:
    if info.problem:
        memory = display.size(info.memory_bytes) if info.memory_bytes else ""
        return [info.name, info.description, memory, "", "", info.problem]
    units = ", ".join(_matrix_units(info)) or "none"
    status = "software; auto never takes it" if info.software else "ready"
    return [info.name, info.description, display.size(info.memory_bytes), units, info.targets[0].name, status]


def _targets(info: DeviceInfo) -> list[str]:
    return list(dict.fromkeys(target.name for target in info.targets))


def _matrix_units(info: DeviceInfo) -> list[str]:
    """The matrix units that Trivet uses on this device."""
    units = (unit for target in info.targets[:1] for unit in target.units)
    names: dict[str | None, str] = {"float16": "fp16", "bfloat16": "bf16", "tfloat32": "tf32"}
    if info.backend != "cpu":
        names |= {"int8": "int8", "float8_e4m3fn": "fp8", "float8_e4m3fnuz": "fp8"}
    listed = (unit for unit in units if unit.instruction and unit.operand in names and len(set(unit.operands)) == 1)
    return [f"{names[unit.operand]} {unit.m}x{unit.n}x{unit.k}" for unit in listed]
