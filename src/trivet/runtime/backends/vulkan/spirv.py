"""Just enough of a SPIR-V parser to reflect a module's interface and to patch its instructions."""

import re
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from trivet.errors import DeviceError

_MAGIC, _HEADER_WORDS, _BOUND = 0x07230203, 5, 3
_FLOAT64, _NON_WRITABLE, _BINDING = 10, 24, 33


class Opcode(IntEnum):
    String, Extension, ExtInst, EntryPoint, ExecutionMode, Capability = 7, 10, 12, 15, 16, 17
    TypeBool, TypeInt, TypeFloat, Constant, Function, Decorate = 20, 21, 22, 43, 54, 71
    Bitcast, FNegate, FAdd, FSub, FMul, IsNan, CopyObject = 124, 127, 129, 131, 133, 156, 83
    LogicalOr, LogicalAnd, Select, IEqual, SLessThan, SLessThanEqual = 166, 167, 169, 170, 177, 179
    FOrdEqual, FOrdLessThan, FOrdLessThanEqual = 180, 184, 188
    SNegate, BitwiseOr, BitwiseXor, BitwiseAnd = 126, 197, 198, 199


class Instruction(NamedTuple):
    opcode: int
    operands: tuple[int, ...]


class ShaderModule:
    """Only the declarations are decoded. The functions are nearly all of a module, and rarely need patching."""

    def __init__(self, binary: bytes) -> None:
        if len(binary) % 4 or not binary.startswith(struct.pack("I", _MAGIC)):
            raise damaged("is not SPIR-V")
        words, at = array("I", binary), _HEADER_WORDS
        self._header, self.declarations = words[:at], list[Instruction]()
        for instruction in decode(words[at:]):
            if instruction.opcode == Opcode.Function:
                self.functions = words[at:]
                return
            self.declarations.append(instruction)
            at += 1 + len(instruction.operands)
        raise damaged("is cut short")

    def __bytes__(self) -> bytes:
        return (self._header + encode(self.declarations) + self.functions).tobytes()

    def declared(self, opcode: Opcode) -> list[tuple[int, ...]]:
        """The operands of each such declaration."""
        return [each.operands for each in self.declarations if each.opcode == opcode]

    def insert(self, instruction: Instruction, *, after: Opcode) -> None:
        last = max(index for index, each in enumerate(self.declarations) if each.opcode == after)
        self.declarations.insert(last + 1, instruction)

    def new_id(self) -> int:
        """An id that nothing uses."""
        self._header[_BOUND] += 1
        return self._header[_BOUND] - 1


@dataclass(frozen=True)
class ShaderInterface:
    bindings: tuple[int, ...]  # Those that a variable uses.
    written: frozenset[int]  # Those with a variable that is not NonWritable.
    subgroup: int | None  # The width that the module needs, if it uses subgroups.
    float64: bool = False


def reflect(module: ShaderModule, entry: str) -> ShaderInterface:
    if entry not in (text(operands[2:]) for operands in module.declared(Opcode.EntryPoint)):
        raise damaged(f"has no entry point {entry!r}")
    notes = (re.fullmatch(r"subgroup=(\d+)", text(operands[1:])) for operands in module.declared(Opcode.String))
    subgroup = next((int(note[1]) for note in notes if note), None)
    decorations = module.declared(Opcode.Decorate)
    bindings = {each[0]: each[-1] for each in decorations if each[1:-1] == (_BINDING,)}  # By variable.
    written = frozenset(bindings[variable] for variable in bindings if (variable, _NON_WRITABLE) not in decorations)
    float64 = (_FLOAT64,) in module.declared(Opcode.Capability)
    return ShaderInterface(tuple(sorted(set(bindings.values()))), written, subgroup, float64)


def decode(words: Sequence[int]) -> Iterator[Instruction]:
    at = 0
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if not 0 < length <= len(words) - at:
            raise damaged("is cut short")
        yield Instruction(opcode, tuple(words[at + 1 : at + length]))
        at += length


def encode(instructions: Iterable[Instruction]) -> "array[int]":
    return array("I", (word for op, operands in instructions for word in ((1 + len(operands)) << 16 | op, *operands)))


def text(words: Sequence[int]) -> str:
    return array("I", words).tobytes().partition(b"\0")[0].decode(errors="replace")


def literal(string: str) -> tuple[int, ...]:
    return tuple(array("I", string.encode() + bytes(4 - len(string) % 4)))


def damaged(fault: str) -> DeviceError:
    return DeviceError(f"A kernel for Vulkan {fault}. Compile the model again.")
