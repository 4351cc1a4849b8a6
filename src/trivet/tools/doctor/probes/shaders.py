"""The probes' kernels for Vulkan, from Trivet's own SPIR-V writer. Their sizes are built in."""

from typing import NamedTuple

from trivet.compiler.codegen import source_for, toolchain_for
from trivet.compiler.ir import Buffer, DType
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Copy
from trivet.targets import Target
from trivet.targets.vulkan import PLAIN
from trivet.tools.doctor.probes.churn import ENTRY, FACTOR, THREADS


class Shader(NamedTuple):
    binary: bytes
    entry: str
    grid: int
    threads: int


def churn(count: int, rounds: int) -> Shader:
    words = Buffer("words", DType.U32, count, "output")
    b = Builder(ENTRY, PLAIN, [words], count // THREADS, THREADS)
    i = b.group * THREADS + b.thread
    for _ in b.serial(rounds):
        b.store(words[i], words[i] * FACTOR + i.to(DType.U32))
    return _built(b)


def move(count: int, target: Target) -> Shader:
    """Each thread copies one vector of words."""
    source, copy = Buffer("source", DType.U32, count, "input"), Buffer("copy", DType.U32, count, "output")
    lanes, threads = target.vector_bytes // 4, target.max_threads
    b = Builder("move", target, [source, copy], count // (lanes * threads), threads)
    start = (b.group * threads + b.thread) * lanes
    b.emit(Copy(copy[start], source[start], lanes))
    return _built(b)


def _built(b: Builder) -> Shader:
    kernel = b.finish()
    binary = toolchain_for(b.target).build(source_for(kernel, b.target), b.target)
    return Shader(binary, kernel.name, kernel.group.extent, b.threads)
