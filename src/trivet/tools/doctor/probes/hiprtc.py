"""Compiling with ROCm's HIPRTC. HIP has nothing like PTX, and loads only machine code."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_void_p

from trivet.support import libraries
from trivet.tools.doctor.probes.dut import SkipError


def build(source: str, architecture: str) -> bytes:
    library, program = _load(), c_void_p()

    def fetch(what: str) -> bytes:
        library[f"hiprtcGet{what}Size"](program, byref(size := c_size_t()))
        library[f"hiprtcGet{what}"](program, buffer := ctypes.create_string_buffer(size.value + 1))
        return buffer.raw[:-1]

    if status := library.hiprtcCreateProgram(byref(program), source.encode(), b"check.hip", 0, None, None):
        raise RuntimeError(f"hiprtcCreateProgram failed with {status}.")
    if library.hiprtcCompileProgram(program, 1, (c_char_p * 1)(f"--offload-arch={architecture}".encode())):
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise RuntimeError(f"HIPRTC can't compile for {architecture}: {log[:500].strip()}")
    return fetch("Code")


def _load() -> ctypes.CDLL:
    try:
        return libraries.load(libraries.of_rocm("libhiprtc"))
    except OSError:
        raise SkipError("It needs ROCm's libhiprtc, which was not found.") from None
