"""Checking a table of a driver's signatures and constants against the vendor's own header."""

import ctypes
import subprocess

from trivet.compiler.codegen.cc import compiler_command

# `Is<size, target>` stands for a parameter of that size, which points to `target` bytes if that is not 0.
MATCHING = """
template <int size, int target = 0> struct Is;
template <class T, int size, int target> constexpr bool fits(T *, Is<size, target> *) {
  if constexpr (target) return sizeof(*T()) == target;
  else return sizeof(T) == size;
}
template <class... Ours, class Status, class... Theirs> constexpr bool takes(Status (*)(Theirs...)) {
  return sizeof(Status) == sizeof(int) && (fits((Theirs *)nullptr, (Ours *)nullptr) && ...);
}
"""


def check(header, options, vendor, facts, signatures=None):
    def kind(parameter):
        target = ctypes.sizeof(parameter._type_) if hasattr(parameter, "contents") else 0
        return f"Is<{ctypes.sizeof(parameter)}, {target}>"

    signatures = {**vendor.signatures, **(signatures or {})}
    claims = [f"takes<{', '.join(map(kind, signatures[key]))}>({name})" for key, name in vendor.symbols.items()]
    claims += [f"{fact} == {value}" for fact, value in facts.items()]
    lines = ["#include <stddef.h>", f"#include <{header}>", MATCHING, *(f"static_assert({c});" for c in claims)]
    command = [*compiler_command(), "-x", "c++", "-std=c++17", "-fsyntax-only", *options, "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
