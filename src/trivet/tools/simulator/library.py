"""Builds and loads the native code: the scheduler once in a process, and a small library for each kernel."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import hashlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char, c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path

from trivet.compiler.codegen.programs import Program, find_zig, scratch_folder
from trivet.errors import DeviceError, ToolchainError
from trivet.targets import Target
from trivet.tools.simulator.translate import descriptor, translate

_PACKAGE = Path(__file__).absolute().parent
NATIVE = _PACKAGE / "native"
_INSTALL = "Install one as `c++`, or run: pip install 'trivet[zig]'."

_OPTIONS = ("-std=c++17", "-shared", "-fPIC", "-s", "-fno-exceptions", "-fno-strict-aliasing", "-fwrapv")
# A fortified longjmp refuses to leave a fiber's stack.
_SCHEDULER_OPTIONS = (*_OPTIONS, "-O2", "-U_FORTIFY_SOURCE", "-lm")
_KERNEL_OPTIONS = (
    *_OPTIONS,
    "-O0",
    "-fno-sanitize=undefined",  # Zig turns it on at -O0.
    "-fvisibility=hidden",
    "-fsanitize=alignment",  # GCC checks copies of whole structs too; Clang only scalars and members.
    "-fsanitize-undefined-trap-on-error",
    "-Werror=return-type",
    "-Wno-narrowing",
    "-Wno-psabi",
    # Every symbol is bound on loading. Linking against no library halves the time that a build takes.
    "-Wl,-undefined,dynamic_lookup" if sys.platform == "darwin" else "-nostdlib",
)


# These three mirror structs of `native/fibers.h` and `native/fibers.cpp`.
class KernelDescriptor(ctypes.Structure):
    _fields_ = (
        ("thread", c_void_p),
        ("access", c_char_p),
        *((name, c_uint) for name in ("maps", "max_threads", "min_blocks", "cluster")),
    )


class LaunchParams(ctypes.Structure):
    _fields_ = (
        ("kernel", POINTER(KernelDescriptor)),
        ("arguments", POINTER(c_void_p)),
        ("shared", POINTER(c_void_p)),
        *((name, c_uint) for name in ("shared_bytes", "grid", "threads", "subgroup")),
        ("dependent_launch", c_bool),
        ("backwards", c_bool),
    )


class Fault(ctypes.Structure):
    _fields_ = (("text", c_char * 2000), ("address", c_size_t), ("bad_access", c_bool))


class LoadedKernel:
    def __init__(self, binary: bytes, entry: str) -> None:
        scheduler()  # The kernel's library leaves the scheduler's symbols undefined.
        self.name = entry
        self._library: ctypes.CDLL | None = _load(binary, ctypes.RTLD_LOCAL)
        if not hasattr(self._library, descriptor(entry)):
            self.release()
            raise DeviceError(f"The binary holds no simulated kernel {entry!r}. Build it with Simulator.build.")

    @property
    def descriptor(self) -> KernelDescriptor:
        if self._library is None:
            raise DeviceError(f"The kernel {self.name} is used after its release.")
        return KernelDescriptor.in_dll(self._library, descriptor(self.name))

    def release(self) -> None:
        if self._library is not None:
            _ctypes.dlclose(self._library._handle)
            self._library = None


def build_kernel(source: str, target: Target) -> bytes:
    architecture = [f"-D__{target.isa}__"] if target.backend == "rocm" else []  # As Clang defines it.
    return build(translate(source, target.backend), [*_KERNEL_OPTIONS, *architecture])


@functools.cache
def identity() -> str:
    """The compiler's version, and a digest of the simulator's own source, which holds its options."""
    files = sorted([*_PACKAGE.glob("*.py"), *NATIVE.iterdir()])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return f"simulator {digest} {compiler().version().splitlines()[0]}"


_building = threading.Lock()


def scheduler() -> ctypes.CDLL:
    """The scheduler and the instruction models, which every kernel in this process binds to."""
    with _building:
        return _scheduler()


@functools.cache
def _scheduler() -> ctypes.CDLL:
    source = "".join(f'#include "{file.name}"\n' for file in sorted(NATIVE.glob("*.cpp")))
    library = _load(build(source, _SCHEDULER_OPTIONS), ctypes.RTLD_GLOBAL)
    library.trivet_run.argtypes, library.trivet_run.restype = (POINTER(LaunchParams), POINTER(Fault)), c_bool
    library.trivet_map.argtypes, library.trivet_map.restype = (c_size_t, c_size_t), c_void_p
    library.trivet_unmap.argtypes, library.trivet_unmap.restype = (c_void_p, c_size_t, c_size_t), None
    library.trivet_make_read_only.argtypes = (c_void_p, c_size_t)
    return library


def _load(binary: bytes, mode: int) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="trivet-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        try:
            return ctypes.CDLL(file.name, mode)
        except OSError as error:
            raise DeviceError(f"The simulator can't load a binary ({error}). Build it with Simulator.build.") from None


def build(source: str, options: Sequence[str]) -> bytes:
    """Compile C++ to a shared library or an object file, as the options say."""
    with scratch_folder() as folder:
        (folder / "unit.cpp").write_text(source, encoding="utf-8")
        compiler().run(["unit.cpp", f"-I{NATIVE}", "-o", "unit.out", *options], folder)
        return (folder / "unit.out").read_bytes()


def compiler() -> Program:
    role = "simulator's C++ compiler"
    if system := shutil.which("c++"):
        return Program(role, (system,), _INSTALL)
    if zig := find_zig():
        return Program(role, (zig, "cc"), _INSTALL)  # `zig c++` would first build an unused libc++.
    raise ToolchainError(f"The simulator needs a C++ compiler. {_INSTALL}")
