"""C to a shared library for this machine, with the system's compiler or else the one in the `ziglang` wheel."""

import functools
import hashlib
import os
import shlex
import shutil
import sys
import threading
from contextlib import suppress
from importlib import resources
from pathlib import Path

from trivet.compiler.codegen.programs import Program, ProgramError, find_zig, scratch_folder
from trivet.errors import ToolchainError
from trivet.targets import Target, host_targets

_OPTIONS = (
    *("-std=c11", "-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    *("-fwrapv", "-ffp-contract=fast", "-Werror=implicit-function-declaration", "-Wno-psabi", "-fPIC"),
)
_LINK_OPTIONS = ("-lm", *(("-Wl,-z,defs",) if sys.platform == "linux" else ()))
_INSTALL = "Install GCC 12 or Clang 15 or newer, or the extra `trivet[zig]`; the variable CC chooses among compilers."


def compiler_command() -> list[str]:
    """The command of this machine's C compiler: CC, cc, gcc, clang or Zig's, whichever is found first."""
    if chosen := os.environ.get("CC", "").strip():
        try:
            return shlex.split(chosen)
        except ValueError as error:
            raise ToolchainError(f"The variable CC is not a command ({error}). Correct it, or unset it.") from error
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path]
    if zig := find_zig():
        return [zig, "cc"]
    raise ToolchainError(f"Compiling for the CPU needs a C compiler, and none was found. {_INSTALL}")


_building = threading.Lock()
os.register_at_fork(before=_building.acquire, after_in_parent=_building.release, after_in_child=_building.release)


@functools.cache
def _object_file(program: Program, version: str, source: str, options: tuple[str, ...]) -> bytes:
    """The dispatcher is in every binary, and would take a third of the time to build each."""
    with scratch_folder() as folder:
        (folder / "dispatch.c").write_text(source)
        program.run([*options, "-c", "dispatch.c", "-o", "dispatch.o"], folder)
        return (folder / "dispatch.o").read_bytes()


class HostCompiler:
    def __init__(self) -> None:
        self._command = compiler_command()
        self._dispatcher = resources.files("trivet.compiler.codegen").joinpath("dispatch.c").read_text()
        self._program = Program("C compiler", tuple(self._command), _INSTALL)
        banner = self._program.version()
        self._version = banner.partition("\n")[0]
        self._zig = any(Path(word).name in ("zig", "ziglang", "python-zig") for word in self._command)
        self._gcc = "Free Software Foundation" in banner

    @property
    def identity(self) -> str:
        dispatcher = hashlib.sha256(self._dispatcher.encode()).hexdigest()[:16]
        return " ".join((self._version, *self._command[1:], *_OPTIONS, *_LINK_OPTIONS, f"dispatcher-{dispatcher}"))

    def build(self, source: str, target: Target) -> bytes:
        options = *_OPTIONS, *self._machine_options(target)
        with _building:
            dispatcher = _object_file(self._program, self._version, self._dispatcher, options)
        with scratch_folder() as folder:
            (folder / "kernel.c").write_text(source)
            (folder / "dispatch.o").write_bytes(dispatcher)
            self._program.run([*options, "-c", "kernel.c", "-o", "kernel.o"], folder)
            self._link([*options, "-shared", "kernel.o", "dispatch.o", "-o", "kernel.so", *_LINK_OPTIONS], folder)
            return (folder / "kernel.so").read_bytes()

    def _link(self, arguments: list[str], folder: Path) -> None:
        """GNU ld takes half as long to read libc and libm as GCC takes for a kernel, and most kernels need neither."""
        if self._gcc and sys.platform == "linux":
            with suppress(ProgramError):
                return self._program.run([*(x for x in arguments if x != "-lm"), "-nostdlib"], folder)
        return self._program.run(arguments, folder)

    def _machine_options(self, target: Target) -> list[str]:
        baseline = host_targets()[-1].isa
        if not target.isa.startswith(baseline):
            raise ToolchainError(f"This machine can't compile for {target.isa}. Compile on one of that kind.")
        level = target.isa.removeprefix(f"{sys.platform}-").partition("+")[0]  # An extension is inline assembly.
        x86 = level.startswith("x86-64")
        options = [f"-mprefer-vector-width={8 * target.vector_bytes}"] if x86 else []
        if self._zig:  # By default Zig uses every feature of the host's processor, and embeds debugging paths.
            return [*options, f"-mcpu={level.replace('-', '_') if x86 else 'baseline'}", "-s"]
        if x86:
            options.append(f"-march={level}")
        if x86 and self._gcc:
            options += ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"]
        return options
