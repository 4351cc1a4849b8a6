"""From the kernel IR to source, and from source to binaries."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from trivet.compiler.codegen.c import CPrinter
from trivet.compiler.codegen.cc import HostCompiler
from trivet.compiler.codegen.hip import HipPrinter
from trivet.compiler.codegen.hip_clang import HipClang
from trivet.compiler.codegen.hopper import HopperPrinter
from trivet.compiler.codegen.nvrtc import Nvrtc
from trivet.compiler.codegen.spirv import Assembler, SpirvPrinter
from trivet.compiler.ir.kernel import Kernel
from trivet.targets import Target


class Printer(Protocol):
    def source(self) -> str: ...


class Toolchain(Protocol):
    @property
    def identity(self) -> str:
        """Its name, version and options: two toolchains with one identity build the same binaries."""

    def build(self, source: str, target: Target) -> bytes:
        """Compile one kernel. Safe to call from several threads at once."""


class Language(NamedTuple):
    printer: Callable[[Kernel, Target], Printer]
    toolchain: Callable[[Target], Toolchain]


LANGUAGES = {
    "cuda": Language(HopperPrinter, Nvrtc),
    "rocm": Language(HipPrinter, lambda target: HipClang()),
    "vulkan": Language(SpirvPrinter, lambda target: Assembler()),
    "cpu": Language(CPrinter, lambda target: HostCompiler()),
}
"""By `Target.backend`."""


def source_for(kernel: Kernel, target: Target) -> str:
    return LANGUAGES[target.backend].printer(kernel, target).source()


def toolchain_for(target: Target) -> Toolchain:
    """The native compiler for a target. Raises `ToolchainError` if this machine has none."""
    return LANGUAGES[target.backend].toolchain(target)
