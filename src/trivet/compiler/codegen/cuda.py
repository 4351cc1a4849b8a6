"""Header-free CUDA C++."""

from typing import ClassVar

from trivet.compiler.codegen.c_family import bfloat_helpers
from trivet.compiler.codegen.gpu import GpuPrinter
from trivet.compiler.codegen.ptx import HALVES, INLINE, bind, effect, shared, vector, words
from trivet.compiler.ir import BF16, F32, F64, Apply, DType, mathlib
from trivet.compiler.ir import kernel as k
from trivet.targets import MatrixUnit

_SMALL_WEIGHT_BYTES = 64 << 10
"""Copies of weights this small go through the L1 cache. Else every workgroup would queue for a few lines of L2."""


def _unary(name: str, result: str, operand: str, instruction: str) -> str:
    out, into = ("f" if kind == "float" else "h" for kind in (result, operand))
    return (
        f"{INLINE} {result} {name}({operand} x) "
        f'{{ {result} y; asm("{instruction} %0, %1;" : "={out}"(y) : "{into}"(x)); return y; }}'
    )


def _extreme(name: str) -> str:
    """The greater or lesser of two floats, or NaN if either is one."""
    return (
        f"{INLINE} float {name}_nan(float a, float b) "
        f'{{ float y; asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }}'
    )


_HELPERS = {
    "max_nan": _extreme("max"),
    "min_nan": _extreme("min"),
    "half": "typedef unsigned short half;",
    "bits_to_float": f"{INLINE} float bits_to_float(int x) {{ return __int_as_float(x); }}",
    "bits_to_int": f"{INLINE} int bits_to_int(float x) {{ return __float_as_int(x); }}",
    "half_to_float": _unary("half_to_float", "float", "half", "cvt.f32.f16"),
    "float_to_half": _unary("float_to_half", "half", "float", "cvt.rn.f16.f32"),
    **bfloat_helpers(INLINE),
    "cvt_to_bfloat": _unary("cvt_to_bfloat", "bfloat", "float", "cvt.rn.bf16.f32"),
    "fast_exp2": _unary("fast_exp2", "float", "float", "ex2.approx.ftz.f32"),
    "fast_rcp": _unary("fast_rcp", "float", "float", "rcp.approx.ftz.f32"),
}


def _mma(unit: MatrixUnit) -> str:
    assert unit.layouts is not None
    a, b, c = unit.layouts.a.elements // 2, unit.layouts.b.elements // 2, unit.layouts.c.elements
    sums = bind("+f", (f"c[{i}]" for i in range(c)))
    half = HALVES[DType(unit.operand)]
    return f"""\
{INLINE} void {unit.name}(float *c, half *a, half *b) {{
  asm("mma.sync.aligned.m{unit.m}n{unit.n}k{unit.k}.row.col.f32.{half}.{half}.f32 "
      "{vector(0, c)}, {vector(c, a)}, {vector(c + a, b)}, {vector(0, c)};"
      : {sums}
      : {words("r", "a", a)}, {words("r", "b", b)});
}}"""


def _load_blocks(name: str, count: int, *, transposed: bool) -> str:
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    instruction = f"{opcode} {vector(0, count)}, [%{count}];"
    return effect(name, "half *to, const half *row", instruction, f'"r"({shared("row")})', words("=r", "to", count))


def _copy_async(name: str, nbytes: int, *, cached: bool) -> str:
    """Where `wanted` is false it reads nothing, and writes zeros."""
    return effect(
        name,
        "void *to, const void *from, bool wanted",
        f"cp.async.{'ca' if cached or nbytes < 16 else 'cg'}.shared.global [%0], [%1], {nbytes}, %2;",
        f'"r"({shared("to")}), "l"(from), "r"(wanted ? {nbytes} : 0)',
    )


class CudaPrinter(GpuPrinter):
    helpers = _HELPERS
    spellings: ClassVar = {
        "kernel": "__global__ void __launch_bounds__({})",
        "group": "blockIdx.x",
        "thread": "threadIdx.x",
        "shared": "__shared__ __align__({})",
        "vector": "struct alignas({0}) Bytes{0} {{ unsigned {1}; }};",
        "workgroup_barrier": "__syncthreads()",
        "subgroup_barrier": "__syncwarp()",
        "shuffle": "__shfl_xor_sync(~0u, {}, {})",
        "fence": "__threadfence()",
        "ticket": "atomicInc({}, {})",
    }

    def prologue(self) -> None:
        super().prologue()
        if self.target.dependent_launch:
            self.ptx("griddepcontrol.launch_dependents")

    def primitive(self, node: Apply, args: list[str]) -> str:
        if node.dtype is F32 and self.target.async_copy:  # Both came with sm_80.
            match node:
                case Apply("max" | "min" as name):
                    return f"{self.use(f'{name}_nan')}({', '.join(args)})"
                case Apply("select", (condition, b, Apply("max" | "min", (_, same)))) if same is b:
                    if condition is mathlib.is_nan(b):
                        return args[2]
        return super().primitive(node, args)

    def conversion(self, old: DType, new: DType) -> str:
        if new is BF16 and self.target.unit_for(BF16.value).instruction:  # The instruction came with the unit.
            return self.use("cvt_to_bfloat")
        return super().conversion(old, new)

    def library_function(self, name: str, dtype: DType) -> str:
        return name if dtype is F64 else f"{name}f"

    def multiply_add(self, unit: MatrixUnit) -> str:
        return _mma(unit)

    def instruction(self, statement: k.Statement) -> None:
        match statement:
            case k.Copy(place, source, count):
                nbytes = count * place.dtype.itemsize
                cached = source.buffer.space == "weight" and source.buffer.nbytes <= _SMALL_WEIGHT_BYTES
                name = f"copy_async{nbytes}{'_cached' * cached}"
                self.use(name, _copy_async(name, nbytes, cached=cached))
                self.call(name, place, source, self.guard(source))
            case k.CpAsyncCommit():
                self.ptx("cp.async.commit_group")
            case k.CpAsyncWait(pending):
                self.ptx(f"cp.async.wait_group {pending}")
            case k.GridDependencyWait():
                self.ptx("griddepcontrol.wait")
            case k.Ldmatrix(place, source, count, transposed):
                name = f"load_blocks{count}{'_transposed' * transposed}"
                self.use(name, _load_blocks(name, count, transposed=transposed))
                self.call(name, place, source)
            case _:
                super().instruction(statement)

    def ptx(self, instruction: str) -> None:
        self.line(f'asm volatile("{instruction};" ::: "memory");')
