"""What a SPIR-V module says of itself: its entry points, its bindings and what it needs of a device."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trivet.errors import DeviceError

_MAGIC, _HEADER_WORDS = 0x07230203, 5
_OP_STRING, _OP_ENTRY_POINT, _OP_CAPABILITY, _OP_FUNCTION, _OP_DECORATE = 7, 15, 17, 54, 71
_FLOAT64, _NON_WRITABLE, _BINDING = 10, 24, 33


@dataclass(frozen=True)
class Interface:
    bindings: tuple[int, ...]  # Those that a variable uses.
    written: frozenset[int]  # Those with a variable that is not NonWritable.
    subgroup: int | None  # The width that the module needs, if it uses subgroups.
    float64: bool = False


def read_interface(binary: bytes, entry: str) -> Interface:
    entries, subgroup, float64 = [], None, False
    bindings, read_only = {}, set()  # By variable.
    for opcode, operands in _declarations(binary):
        if opcode == _OP_ENTRY_POINT:
            entries.append(_text(operands[2:]))
        elif opcode == _OP_STRING and (match := re.fullmatch(r"subgroup=(\d+)", _text(operands[1:]))):
            subgroup = int(match[1])
        elif opcode == _OP_CAPABILITY:
            float64 |= operands.tolist() == [_FLOAT64]
        elif opcode == _OP_DECORATE:
            variable, *decoration = operands.tolist() or [0]
            if decoration == [_NON_WRITABLE]:
                read_only.add(variable)
            elif decoration[:-1] == [_BINDING]:
                bindings[variable] = decoration[-1]
    if entry not in entries:
        raise _damaged(f"has no entry point {entry!r}")
    written = frozenset(binding for variable, binding in bindings.items() if variable not in read_only)
    return Interface(tuple(sorted(set(bindings.values()))), written, subgroup, float64)


def _declarations(binary: bytes) -> Iterator[tuple[int, memoryview]]:
    """The opcode and operands of each instruction before the first function."""
    if len(binary) % 4 or (words := memoryview(binary).cast("I"))[:1].tolist() != [_MAGIC]:
        raise _damaged("is not SPIR-V")
    at = _HEADER_WORDS
    while at < len(words) and (length := words[at] >> 16):
        if (opcode := words[at] & 0xFFFF) == _OP_FUNCTION:
            return
        yield opcode, words[at + 1 : at + length]
        at += length
    raise _damaged("is cut short")


def _text(words: memoryview) -> str:
    return words.tobytes().partition(b"\0")[0].decode(errors="replace")


def _damaged(fault: str) -> DeviceError:
    return DeviceError(f"A kernel for Vulkan {fault}. Compile the model again.")
