"""Header-free CUDA C++."""

import functools
from typing import ClassVar

from trivet.compiler.codegen import cuda_bytes
from trivet.compiler.codegen.c_family import bfloat_helpers
from trivet.compiler.codegen.cuda_pairs import PAIR_HELPERS
from trivet.compiler.codegen.gpu import GpuPrinter
from trivet.compiler.codegen.ptx import (
    INLINE,
    MMA_TYPES,
    REGISTERS,
    bind,
    bind_words,
    pure_asm,
    shared_address,
    vector,
    volatile_asm,
)
from trivet.compiler.ir import BF16, F32, F64, I32, ZERO, Apply, Const, DType, Expr, Load, Var, mathlib
from trivet.compiler.ir import kernel as k
from trivet.compiler.ir.affine import terms_of
from trivet.compiler.ir.simd import Prefetch
from trivet.targets import MatrixUnit, Target

_SMALL_WEIGHT_BYTES = 64 << 10
"""Copies of weights this small go through the L1 cache. Otherwise all workgroups contend for a few lines of L2."""


_HELPERS = {
    "max_nan": pure_asm("max_nan", "max.NaN.f32", "float", a="float", b="float"),
    "min_nan": pure_asm("min_nan", "min.NaN.f32", "float", a="float", b="float"),
    "half": "typedef unsigned short half;",
    "bits_to_float": f"{INLINE} float bits_to_float(int x) {{ return __int_as_float(x); }}",
    "bits_to_int": f"{INLINE} int bits_to_int(float x) {{ return __float_as_int(x); }}",
    "half_to_float": pure_asm("half_to_float", "cvt.f32.f16", "float", x="half"),
    "float_to_half": pure_asm("float_to_half", "cvt.rn.f16.f32", "half", x="float"),
    **bfloat_helpers(INLINE),
    **PAIR_HELPERS,
    "cvt_bf16_f32": pure_asm("cvt_bf16_f32", "cvt.rn.bf16.f32", "bfloat", x="float"),
    # An empty `asm` hides how an address was made.
    "opaque": f"""\
{INLINE} unsigned opaque(unsigned address) {{ asm("" : "+r"(address)); return address; }}
template <class T> {INLINE} T *opaque(T *pointer) {{ asm("" : "+l"(pointer)); return pointer; }}""",
    "prefetch_l2": volatile_asm("prefetch_l2", "const void *line", "prefetch.global.L2 [%0];", '"l"(line)'),
    "fast_exp2": pure_asm("fast_exp2", "ex2.approx.ftz.f32", "float", x="float"),
    "fast_rcp": pure_asm("fast_rcp", "rcp.approx.ftz.f32", "float", x="float"),
    **cuda_bytes.HELPERS,
}


def _ldmatrix(name: str, count: int, *, transposed: bool) -> str:
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    instruction = f"{opcode} {vector(0, count)}, [%{count}];"
    inputs, outputs = bind("r", ["row"]), bind_words("=r", "to", count)
    return volatile_asm(name, "void *to, unsigned row", instruction, inputs, outputs)


def _cp_async(name: str, nbytes: int, *, cached: bool) -> str:
    """Where `valid` is false it reads nothing, and writes zeros."""
    return volatile_asm(
        name,
        "unsigned to, const void *from, bool valid",
        f"cp.async.{'ca' if cached or nbytes < 16 else 'cg'}.shared.global [%0], [%1], {nbytes}, %2;",
        f'"r"(to), "l"(from), "r"(valid ? {nbytes} : 0)',
    )


class CudaPrinter(GpuPrinter):
    helpers = _HELPERS
    syntax: ClassVar = {
        "kernel": "__global__ void __launch_bounds__({})",
        "group": "blockIdx.x",
        "thread": "threadIdx.x",
        "shared": "__shared__ __align__({})",
        "vector": "struct alignas({0}) Bytes{0} {{ unsigned {1}; }};",
        "workgroup_barrier": "__syncthreads()",
        "subgroup_barrier": "__syncwarp()",
        "shuffle": "__shfl_xor_sync(~0u, {}, {})",
        "fence": "__threadfence()",
        "atomic_inc": "atomicInc({}, {})",
    }

    def __init__(self, kernel: k.Kernel, target: Target) -> None:
        super().__init__(cuda_bytes.select_vectors(kernel, target), target)

    def expand(self, node: Expr) -> Expr:
        return super().expand(cuda_bytes.select_scalar(node, self.target))

    def prologue(self) -> None:
        super().prologue()
        if self.target.dependent_launch:
            self.ptx("griddepcontrol.launch_dependents")

    def primitive(self, node: Apply, args: list[str]) -> str:
        if node.op in self.helpers:
            return f"{self.use(node.op)}({', '.join(args)})"
        if node.dtype is F32 and self.target.cp_async:  # `max.NaN` needs sm_80, as `cp.async` does.
            match node:
                case Apply("max" | "min" as name):
                    return f"{self.use(f'{name}_nan')}({', '.join(args)})"
                case Apply("select", (condition, b, Apply("max" | "min", (_, same)))) if same is b:
                    if condition is mathlib.is_nan(b):  # `max.NaN` already returns a NaN in either operand.
                        return args[2]
        return super().primitive(node, args)

    def conversion(self, old: DType, new: DType) -> str:
        if new is BF16 and self.target.unit_for(BF16.value).instruction:  # `cvt` has bf16 where `mma` does.
            return self.use("cvt_bf16_f32")
        return super().conversion(old, new)

    def library_function(self, name: str, dtype: DType) -> str:
        return name if dtype is F64 else f"{name}f"

    def mma_helper(self, unit: MatrixUnit) -> str:
        assert unit.layouts is not None
        (lhs, rhs), c = (DType(name).storage for name in unit.operands), unit.layouts.c.elements
        a, b = (layout.elements * lhs.itemsize // 4 for layout in (unit.layouts.a, unit.layouts.b))
        sums = REGISTERS[F32 if lhs.is_float else I32]
        return f"""\
{INLINE} void {unit.name}({sums.c} *c, void *a, void *b) {{
  asm("mma.sync.aligned.m{unit.m}n{unit.n}k{unit.k}.row.col.{sums.ptx}.{MMA_TYPES[lhs]}.{MMA_TYPES[rhs]}.{sums.ptx} "
      "{vector(0, c)}, {vector(c, a)}, {vector(c + a, b)}, {vector(0, c)};"
      : {bind(f"+{sums.constraint}", (f"c[{i}]" for i in range(c)))}
      : {bind_words("r", "a", a)}, {bind_words("r", "b", b)});
}}"""

    def instruction(self, statement: k.Statement) -> None:
        match statement:
            case k.Copy(place, source, count):
                nbytes = count * place.dtype.itemsize
                cached = source.buffer.space == "weight" and source.buffer.nbytes <= _SMALL_WEIGHT_BYTES
                name = f"cp_async{nbytes}{'_ca' * cached}"
                self.use(name, _cp_async(name, nbytes, cached=cached))
                self.call(name, self._address(place), self._address(source), self.guard(source))
            case cuda_bytes.ConvertWord(place, source):
                self.call(self.use(statement.helper), place, source)
            case Prefetch(source):
                self.call(self.use("prefetch_l2"), source)
            case k.CpAsyncCommit():
                self.ptx("cp.async.commit_group")
            case k.CpAsyncWait(pending):
                self.ptx(f"cp.async.wait_group {pending}")
            case k.GridDependencyWait():
                self.ptx("griddepcontrol.wait")
            case k.Ldmatrix(place, source, count, transposed):
                name = f"ldmatrix_x{count}{'_trans' * transposed}"
                self.use(name, _ldmatrix(name, count, transposed=transposed))
                self.call(name, place, self._address(source))
            case _:
                super().instruction(statement)

    def _address(self, element: Load) -> str:
        """A base for the compiler to hoist, plus bytes that all threads share, plus bytes that unrolling fixes.

        Left to itself, the compiler would merge the three and work them all out again for each access of a mainloop.
        """
        (serial, unrolled), (terms, constant) = self._counters, terms_of(element.index)

        def within(counters: set[Var]) -> Expr:
            return sum((n * x for x, n in terms.items() if x.free and x.free <= counters), start=Const(constant))

        fixed, uniform = within(unrolled), within(serial | unrolled)
        base = f"&{self.place(element.buffer[element.index - uniform])}"
        address, itemsize = shared_address(base) if element.buffer.space == "shared" else base, element.dtype.itemsize
        for offset in (x for x in (uniform - fixed, fixed) if x is not ZERO):
            scaled = offset * itemsize if element.buffer.space == "shared" else offset
            address = f"{self.use('opaque')}({address}) + ({self.text(scaled)})"
        return address

    @functools.cached_property
    def _counters(self) -> tuple[set[Var], set[Var]]:
        """Those of the serial loops, and those of the others."""
        loops = [x for x in k.statements(self.kernel.body) if isinstance(x, k.For)]
        return {x.var for x in loops if x.kind == "serial"}, {x.var for x in loops if x.kind != "serial"}

    def ptx(self, instruction: str) -> None:
        self.line(f'asm volatile("{instruction};" ::: "memory");')
