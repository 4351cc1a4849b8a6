"""Inline PTX. An instruction that CUDA C++ has no intrinsic for becomes a small function around one `asm` statement."""

from collections.abc import Iterable
from typing import NamedTuple

from trivet.compiler.ir import BF16, F16, F32, I32, U32, DType

INLINE = "static __device__ __forceinline__"
MMA_TYPES = {
    F16: "f16",
    BF16: "bf16",
    F32: "tf32",
    DType.I8: "s8",
    DType.U8: "u8",
    DType.E4M3: "e4m3",
    DType.E5M2: "e5m2",
}
"""What a matrix instruction reads each stored type as."""


class Register(NamedTuple):
    """What a 32-bit number is called in C, in PTX, and in an `asm` constraint."""

    c: str
    ptx: str
    constraint: str


REGISTERS = {
    F32: Register("float", "f32", "f"),
    I32: Register("int", "s32", "r"),
    U32: Register("unsigned", "u32", "r"),
}


def shared_address(pointer: str) -> str:
    """The 32-bit address of a pointer into shared memory."""
    return f"(unsigned)__cvta_generic_to_shared({pointer})"


def vector(first: int, count: int) -> str:
    """A vector operand, such as `{%2, %3}`."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def bind(constraint: str, values: Iterable[str]) -> str:
    """A list of `asm` operands with one constraint, such as `"r"(a), "r"(b)`."""
    return ", ".join(f'"{constraint}"({value})' for value in values)


def bind_words(constraint: str, array: str, count: int) -> str:
    """Bind an array of any type to `count` 32-bit operands."""
    return bind(constraint, (f"((unsigned *){array})[{i}]" for i in range(count)))


def pure_asm(name: str, opcode: str, result: str, **parameters: str) -> str:
    """A function for an instruction on registers. `parameters` gives the C type of each operand by name."""
    constraints = {"float": "f", "int": "r", "unsigned": "r", "half": "h", "bfloat": "h", "unsigned short": "h"}
    signature = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
    inputs = ", ".join(bind(constraints[kind], [parameter]) for parameter, kind in parameters.items())
    operands = ", ".join(f"%{i}" for i in range(1 + len(parameters)))
    asm = f'asm("{opcode} {operands};" : "={constraints[result]}"(y) : {inputs});'
    return f"{INLINE} {result} {name}({signature}) {{ {result} y; {asm} return y; }}"


def volatile_asm(name: str, parameters: str, instruction: str, inputs: str, outputs: str = "") -> str:
    """A function for an instruction that must stay in order with accesses to memory."""
    return f"""\
{INLINE} void {name}({parameters}) {{
  asm volatile("{instruction}"
      : {outputs}
      : {inputs} : "memory");
}}"""
