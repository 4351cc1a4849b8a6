"""What the compiler needs of a native toolchain."""

from typing import Protocol

from trivet.targets import Target


class Toolchain(Protocol):
    @property
    def identity(self) -> str:
        """Its name, version and options: two toolchains with one identity build the same binaries."""

    def build(self, source: str, target: Target) -> bytes:
        """Compile one kernel. Safe to call from several threads at once."""
