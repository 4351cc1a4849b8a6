"""SPIR-V for Vulkan, written directly: a kernel is lowered to 32-bit words, spelt as assembly, and assembled here."""

from trivet.compiler.codegen.spirv.assembler import Assembler
from trivet.compiler.codegen.spirv.writer import SpirvWriter

__all__ = ["Assembler", "SpirvWriter"]
