"""SPIR-V for Vulkan, written directly: a kernel is legalised to 32-bit types, printed and assembled."""

from trivet.compiler.codegen.spirv.assembler import Assembler
from trivet.compiler.codegen.spirv.printer import SpirvPrinter

__all__ = ["Assembler", "SpirvPrinter"]
