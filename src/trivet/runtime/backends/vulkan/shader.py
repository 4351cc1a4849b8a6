"""What a SPIR-V module says of itself: its entry points, its bindings and what it needs of a device."""

import re
from dataclasses import dataclass

from trivet.runtime.backends.vulkan.spirv import Module, Op, damaged, text

_FLOAT64, _NON_WRITABLE, _BINDING = 10, 24, 33


@dataclass(frozen=True)
class Interface:
    bindings: tuple[int, ...]  # Those that a variable uses.
    written: frozenset[int]  # Those with a variable that is not NonWritable.
    subgroup: int | None  # The width that the module needs, if it uses subgroups.
    float64: bool = False


def read_interface(module: Module, entry: str) -> Interface:
    if entry not in (text(operands[2:]) for operands in module.declared(Op.EntryPoint)):
        raise damaged(f"has no entry point {entry!r}")
    notes = (re.fullmatch(r"subgroup=(\d+)", text(operands[1:])) for operands in module.declared(Op.String))
    subgroup = next((int(note[1]) for note in notes if note), None)
    decorations = module.declared(Op.Decorate)
    bindings = {each[0]: each[-1] for each in decorations if each[1:-1] == (_BINDING,)}  # By variable.
    written = frozenset(bindings[variable] for variable in bindings if (variable, _NON_WRITABLE) not in decorations)
    float64 = (_FLOAT64,) in module.declared(Op.Capability)
    return Interface(tuple(sorted(set(bindings.values()))), written, subgroup, float64)
