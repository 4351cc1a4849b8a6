"""CUDA's instructions on words that hold two halves, with which `kernels/unpacking.py` turns codes into operands."""

from trivet.compiler.codegen.ptx import INLINE, pure_asm

_WORDS = dict.fromkeys("abc", "unsigned")

PAIR_HELPERS = {
    # Left to itself, ptxas makes two instructions of this, since one can hold only a single constant.
    "and_or": f"""\
{INLINE} unsigned and_or(unsigned a, unsigned b, unsigned c) {{
  unsigned y;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
  return y;
}}""",
    "splat_low": f"""\
{INLINE} unsigned splat_low(unsigned short x) {{
  unsigned y;
  asm("mov.b32 %0, {{%1, %1}};" : "=r"(y) : "h"(x));
  return y;
}}""",
    "add_f16x2": pure_asm("add_f16x2", "add.rn.f16x2", "unsigned", a="unsigned", b="unsigned"),
    "fma_f16x2": pure_asm("fma_f16x2", "fma.rn.f16x2", "unsigned", **_WORDS),
    "fma_bf16x2": pure_asm("fma_bf16x2", "fma.rn.bf16x2", "unsigned", **_WORDS),
}
