"""A kernel built into a host program that runs one launch and reports on it. native/runtime.cpp is the other end."""

import functools
import hashlib
import io
import re
import shutil
import struct
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trivet.compiler.cache import Cache
from trivet.compiler.codegen.programs import ProgramError
from trivet.errors import ToolchainError, UsageError
from trivet.tools.kernelcheck.launch import BoundCase
from trivet.tools.kernelcheck.report import Finding, Line
from trivet.tools.kernelcheck.source import NATIVE, Source
from trivet.tools.kernelcheck.spec import Array
from trivet.tools.simulator import library

_COMMON = ("-w", "-fno-exceptions", "-fno-strict-aliasing", "-fwrapv", f"-I{NATIVE}", f"-I{library.NATIVE}")
_KERNEL = (
    *("-std=c++17", "-O0", "-gdwarf-4", "-g1", "-fsigned-char"),
    *("-fno-pie", "-fno-builtin", "-fno-rtti", "-fno-threadsafe-statics"),
    *("-Wno-narrowing", "-fno-sanitize=undefined", "-fsanitize=alignment,bounds", "-fsanitize-coverage=trace-pc"),
)
_GCC = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1")
_CLANG = (
    *("-Xclang", "-fsanitize=thread"),  # Through -Xclang, or Zig would link its own TSan runtime.
    *("-mllvm", "-tsan-instrument-func-entry-exit=0", "-mllvm", "-tsan-distinguish-volatile"),
    *("-mllvm", "-tsan-instrument-read-before-write"),
)
_POISON_LOCALS = "-ftrivial-auto-var-init=pattern"  # GCC has it from version 12.
_WHOLE_LAUNCH = 60  # A whole launch may take this many times a block's time limit.


@dataclass
class SimulationResult:
    findings: list[Finding] = field(default_factory=list)
    results: list[Array] | None = None  # None if the launch was cut short.
    writers: list[Array] = field(default_factory=list)  # For each element, the code address that last wrote it.
    work: int | None = None
    printed: str = ""


class HostProgram:
    def __init__(self, unit: str, defines: list[str], source: Source, folder: Path) -> None:
        """Raises `ProgramError` if the kernel does not compile."""
        self._source, self._path = source, folder / "kernel"
        self.line = functools.cache(self._line)
        compiler = library.compiler()
        hooks = _hooks(compiler.version())
        (folder / "runtime.o").write_bytes(_runtime())
        (folder / "kernel.cpp").write_text(unit, "utf-8")
        compiler.run([*_COMMON, *_KERNEL, *hooks, *defines, "-c", "kernel.cpp", "-o", "kernel.o"], folder)
        compiler.run(["-no-pie", "-fno-sanitize=undefined", "kernel.o", "runtime.o", "-o", "kernel", "-lm"], folder)

    def parameters(self) -> list[tuple[bool, str, int]]:
        lines = subprocess.run([self._path, "describe"], capture_output=True, text=True).stdout.splitlines()
        return [(pointer == "1", kind, int(nbytes)) for pointer, kind, nbytes in map(str.split, lines)]

    def run(self, launch: BoundCase, poison: int, time_limit: float) -> SimulationResult:
        """Run one launch. Unset shared memory holds `poison`, and each block gets `time_limit` seconds of CPU time."""
        request = _request(launch, poison, time_limit)
        try:
            done = subprocess.run([self._path], input=request, capture_output=True, timeout=_WHOLE_LAUNCH * time_limit)
        except subprocess.TimeoutExpired:
            return SimulationResult([Finding("unmodelled", "a launch this long. Raise --timeout", None, launch.size)])
        outcome, reply = SimulationResult(printed=done.stderr.decode(errors="replace")), io.BytesIO(done.stdout)
        while record := re.fullmatch(r"([a-z-]+)\t(\w+)\t(.*)\n", reply.readline().decode(errors="replace")):
            kind, address, message = record[1], int(record[2], 16), record[3]
            if kind == "bad-symbol":
                raise UsageError(f"In the spec's `symbols`, {message}. Check its type and its length.")
            if kind == "done":
                outcome.work, outcome.results = address, []
                for buffer in launch.buffers:
                    outcome.results.append(np.frombuffer(reply.read(buffer.data.nbytes), buffer.data.dtype))
                    outcome.writers.append(np.frombuffer(reply.read(4 * buffer.data.size), np.uint32))
            else:
                outcome.findings.append(Finding(kind, self._with_lines(message), self.line(address), launch.size))
        if done.returncode:
            reason = f"this launch: its process ended with status {done.returncode}, perhaps for want of memory"
            outcome.findings.append(Finding("unmodelled", reason, None, launch.size))
        return outcome

    def _with_lines(self, message: str) -> str:
        def name(match: re.Match[str]) -> str:
            line = self.line(int(match[1], 16))
            return f" on line {line.number}" if line else " elsewhere"

        return re.sub(r" on @(\w+)", name, message)

    def _line(self, address: int) -> Line | None:
        """The innermost line of the user's source among the calls that were inlined at this code address."""
        if not address or not (tool := shutil.which("addr2line")):
            return None
        found = subprocess.run([tool, "-i", "-e", self._path, hex(address)], capture_output=True, errors="replace")
        lines = (self._source.line(file, int(number)) for file, number in re.findall(r"(.*):(\d+)", found.stdout))
        return next(filter(None, lines), None)


def _hooks(version: str) -> tuple[str, ...]:
    if "Free Software Foundation" not in version:
        return *_CLANG, _POISON_LOCALS
    return _GCC if re.search(r"\) (\d|1[01])\.", version) else (*_GCC, _POISON_LOCALS)


def _request(launch: BoundCase, poison: int, time_limit: float) -> bytes:
    items: list[int | bytes] = [*launch.grid, *launch.block, launch.shared, poison, round(time_limit * 1e6)]
    items.append(len(launch.symbols))
    for name, data in launch.symbols.items():
        items += [name.rpartition("::")[2].encode(), data]
    items.append(len(launch.buffers))
    for buffer in launch.buffers:
        items += [buffer.name.encode(), buffer.data.itemsize, buffer.data.tobytes()]
    items.append(len(launch.values))
    for value in launch.values:
        items += [value + 1] if isinstance(value, int) else [0, value]
    return b"".join(struct.pack("Q", x) if isinstance(x, int) else struct.pack("Q", len(x)) + x for x in items)


def _runtime() -> bytes:
    text = b"".join(file.read_bytes() for file in sorted(NATIVE.iterdir()))
    cache, key = Cache(), hashlib.sha256(library.identity().encode() + text).hexdigest()
    if (built := cache.get("checker", key)) is None:
        try:
            built = library.build('#include "runtime.cpp"', [*_COMMON, "-std=c++20", "-O2", "-c"])
        except ProgramError as error:  # Trivet's own runtime failed to build, so the kernel is not to blame.
            raise ToolchainError(str(error)) from None
        cache.put("checker", key, built)
    return built
