"""Write the Vulkan binding from Khronos' registry. Run it after using a new `vk.Name` or `vkCommand` in the runtime."""

import re
import subprocess
import sys
from pathlib import Path

from vulkan_object import get_vulkan_object

ROOT = Path(__file__).parents[1]
BINDING = ROOT / "src/trivet/runtime/backends/vulkan/vk.py"
USERS = [*(path for path in BINDING.parent.glob("*.py") if path != BINDING), ROOT / "tests/helpers/validation.py"]

SCALARS = {
    "void": "None",
    "char": "c.c_char",
    "float": "c.c_float",
    "size_t": "c.c_size_t",
    "int32_t": "c.c_int32",
    "uint8_t": "c.c_uint8",
    "uint32_t": "c.c_uint32",
    "uint64_t": "c.c_uint64",
    "VkBool32": "c.c_uint32",
    "VkDeviceSize": "c.c_uint64",
    "VkResult": "Result",
}

HEADER = '''"""The part of Vulkan that Trivet uses. tools/generate_vulkan.py writes this file: do not edit it."""

import ctypes as c
from typing import Any, ClassVar

Result = c.c_int32


class Tagged(c.Structure):
    """The header that Vulkan's extensible structures start with. It fills in its own `sType`."""

    tag: int
    _fields_: ClassVar[Any] = (("sType", c.c_int32), ("pNext", c.c_void_p))

    def __init__(self, **fields: Any) -> None:
        super().__init__(self.tag, **fields)

'''


class Binding:
    def __init__(self, users: str) -> None:
        self.registry = get_vulkan_object()
        self.names = sorted(set(re.findall(r"\bvk\.([A-Z]\w+)", users)))
        self.commands = sorted(set(re.findall(r"\bvk[A-Z]\w+", users)))
        self.classes: dict[str, str] = {}  # Each after those that it contains.

    def source(self) -> str:
        values = self.values()
        constants = [f"{name} = {values['VK_' + name]}" for name in self.names if "VK_" + name in values]
        for name in self.names:
            if "Vk" + name in self.registry.structs:
                self.structure("Vk" + name)
        signatures = {name: self.signature(name) for name in self.commands}
        failures = {field.value: field.name for field in self.registry.enums["VkResult"].fields}
        possible = {code for name in self.commands for code in self.registry.commands[name].errorCodes}
        tables = [
            f"ERRORS = { {value: name for value, name in failures.items() if name in possible} }",
            "# The result's type, then the parameters'.",
            "COMMANDS: dict[str, tuple[Any, ...]] = {",
            *(f"{name!r}: ({', '.join(types)})," for name, types in signatures.items()),
            "}",
        ]
        return "\n".join([HEADER, *constants, *self.classes.values(), *tables])

    def values(self) -> dict[str, int | float]:
        fields = [field for enum in self.registry.enums.values() for field in enum.fields]
        flags = [flag for bitmask in self.registry.bitmasks.values() for flag in bitmask.flags]
        return {item.name: item.value for item in (*fields, *flags, *self.registry.constants.values())}

    def signature(self, name: str) -> list[str]:
        command = self.registry.commands[name]
        return [self.plain(command.returnType), *map(self.declared, command.params)]

    def structure(self, name: str) -> str:
        short, struct = name.removeprefix("Vk"), self.registry.structs[name]
        if name not in self.classes:
            members = struct.members[2:] if struct.sType else struct.members  # `Tagged` has the first two.
            fields = ", ".join(f"({member.name!r}, {self.declared(member)})" for member in members)
            head = f"(Tagged):\n    tag = {self.values()[struct.sType]}" if struct.sType else "(c.Structure):"
            self.classes[name] = f"class {short}{head}\n    _fields_ = ({fields},)"
        return short

    def declared(self, item) -> str:
        """The type of a member or parameter. A pointer to a structure that nothing names is left untyped."""
        if not item.pointer:
            sizes = [self.registry.constants[size].value if size[0] == "V" else size for size in item.fixedSizeArray]
            return " * ".join([self.plain(item.type), *map(str, reversed(sizes))])
        unused = item.type in self.registry.structs and item.type.removeprefix("Vk") not in self.names
        if item.type.startswith("PFN_") or unused:
            return "c.c_void_p"
        ctype = {"void": "c.c_void_p", "char": "c.c_char_p"}.get(item.type) or f"c.POINTER({self.plain(item.type)})"
        return f"c.POINTER({ctype})" if item.fullType.count("*") == 2 else ctype

    def plain(self, name: str) -> str:
        if name in SCALARS:
            return SCALARS[name]
        if name in self.registry.structs:
            return self.structure(name)
        if name in self.registry.handles:
            return "c.c_void_p" if self.registry.handles[name].dispatchable else "c.c_uint64"
        if name.startswith("PFN_"):
            return "c.c_void_p"
        if name in self.registry.enums:
            return "c.c_int32"
        return f"c.c_uint{(self.registry.flags.get(name) or self.registry.bitmasks[name]).bitWidth}"


def generate() -> str:
    source = Binding("".join(path.read_text() for path in USERS)).source()
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", BINDING]
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


if __name__ == "__main__":
    BINDING.write_text(generate())
