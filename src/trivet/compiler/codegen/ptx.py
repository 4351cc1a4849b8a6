"""Inline PTX. Each instruction that CUDA C++ has no word for is a small function round one `asm` statement."""

from collections.abc import Iterable

from trivet.compiler.ir import BF16, F16

INLINE = "static __device__ __forceinline__"
HALVES = {F16: "f16", BF16: "bf16"}


def shared(pointer: str) -> str:
    """The 32-bit address of a pointer into shared memory."""
    return f"(unsigned)__cvta_generic_to_shared({pointer})"


def vector(first: int, count: int) -> str:
    """Operands in braces."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def bind(constraint: str, values: Iterable[str]) -> str:
    return ", ".join(f'"{constraint}"({value})' for value in values)


def words(constraint: str, array: str, count: int) -> str:
    """Bind pairs of halves to 32-bit operands."""
    return bind(constraint, (f"((unsigned *){array})[{i}]" for i in range(count)))


def effect(name: str, parameters: str, instruction: str, inputs: str, outputs: str = "") -> str:
    """A function for an instruction that must stay in order with accesses to memory."""
    return f"""\
{INLINE} void {name}({parameters}) {{
  asm volatile("{instruction}"
      : {outputs}
      : {inputs} : "memory");
}}"""
