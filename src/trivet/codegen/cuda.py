"""Header-free CUDA C++. Each instruction that the language has no word for is one line of PTX in a helper."""

from trivet.codegen.c_family import Printer
from trivet.ir import F32, F64, Buffer, DType
from trivet.ir import kernel as k
from trivet.targets import MatrixUnit

_INLINE = "static __device__ __forceinline__"
_SHARED = '"r"((unsigned)__cvta_generic_to_shared({}))'


def _unary(name: str, result: str, operand: str, instruction: str) -> str:
    out, into = ("h" if kind == "half" else "f" for kind in (result, operand))
    return (
        f"{_INLINE} {result} {name}({operand} x) "
        f'{{ {result} y; asm("{instruction} %0, %1;" : "={out}"(y) : "{into}"(x)); return y; }}'
    )


_HELPERS = {
    "half": "typedef unsigned short half;",
    "bits_to_float": f"{_INLINE} float bits_to_float(int x) {{ return __int_as_float(x); }}",
    "bits_to_int": f"{_INLINE} int bits_to_int(float x) {{ return __float_as_int(x); }}",
    "half_to_float": _unary("half_to_float", "float", "half", "cvt.f32.f16"),
    "float_to_half": _unary("float_to_half", "half", "float", "cvt.rn.f16.f32"),
    "fast_exp2": _unary("fast_exp2", "float", "float", "ex2.approx.ftz.f32"),
    "fast_rcp": _unary("fast_rcp", "float", "float", "rcp.approx.ftz.f32"),
}


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _words(constraint: str, array: str, count: int) -> str:
    """Bind pairs of halves to 32-bit operands."""
    return ", ".join(f'"{constraint}"(((unsigned *){array})[{i}])' for i in range(count))


def _mma(unit: MatrixUnit) -> str:
    assert unit.layouts is not None
    a, b, c = unit.layouts.a.elements // 2, unit.layouts.b.elements // 2, unit.layouts.c.elements
    sums = ", ".join(f'"+f"(c[{i}])' for i in range(c))
    return f"""\
{_INLINE} void {unit.name}(float *c, half *a, half *b) {{
  asm("mma.sync.aligned.m{unit.m}n{unit.n}k{unit.k}.row.col.f32.f16.f16.f32 "
      "{_operands(0, c)}, {_operands(c, a)}, {_operands(c + a, b)}, {_operands(0, c)};"
      : {sums}
      : {_words("r", "a", a)}, {_words("r", "b", b)});
}}"""


def _load_blocks(name: str, count: int, *, transposed: bool) -> str:
    return f"""\
{_INLINE} void {name}(half *to, const half *row) {{
  asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 {_operands(0, count)}, [%{count}];"
      : {_words("=r", "to", count)}
      : {_SHARED.format("row")} : "memory");
}}"""


def _copy_async(name: str, nbytes: int) -> str:
    """Where `wanted` is false it reads nothing, and writes zeros."""
    return f"""\
{_INLINE} void {name}(void *to, const void *from, bool wanted) {{
  asm volatile("cp.async.{"cg" if nbytes == 16 else "ca"}.shared.global [%0], [%1], {nbytes}, %2;"
      :: {_SHARED.format("to")}, "l"(from), "r"(wanted ? {nbytes} : 0) : "memory");
}}"""


class CudaPrinter(Printer):
    helpers = _HELPERS

    def signature(self) -> str:
        # No `__restrict__`: it would let loads move ahead of the wait for the previous kernel.
        parameters = ", ".join(self.pointer_type(buffer) + buffer.name for buffer in self.kernel.parameters)
        bounds = f"__launch_bounds__({self.kernel.thread.extent})"
        return f'extern "C" __global__ void {bounds} {self.kernel.name}({parameters})'

    def prologue(self) -> None:
        self.define(self.kernel.group, "blockIdx.x")
        self.define(self.kernel.thread, "threadIdx.x")
        if self.kernel.shared:
            self.line("extern __shared__ __align__(16) unsigned char shared[];")
        if self.target.dependent_launch:
            self._ptx("griddepcontrol.launch_dependents")

    def declaration(self, buffer: Buffer) -> str:
        return f"alignas(16) {self.type(buffer.dtype)} {buffer.name}[{buffer.size}];"

    def loop_hint(self, loop: k.For) -> str:
        return "#pragma unroll 1" if loop.kind == "serial" else "#pragma unroll"

    def vector_type(self, nbytes: int) -> str:
        if nbytes <= 4:
            return self.type(DType(f"uint{8 * nbytes}"))
        words = ", ".join("xyzw"[: nbytes // 4])
        return self.use(f"Bytes{nbytes}", f"struct alignas({nbytes}) Bytes{nbytes} {{ unsigned {words}; }};")

    def zero_vector(self, vector: str) -> str:
        return f"{vector}{{}}" if vector.startswith("Bytes") else "0"

    def function(self, name: str, dtype: DType) -> str:
        if dtype is F32 and name in ("exp2", "rcp"):
            return self.use(f"fast_{name}")
        return name if dtype is F64 else f"{name}f"

    def instruction(self, statement: k.Statement) -> None:
        match statement:
            case k.Barrier(scope):
                self.line("__syncthreads();" if scope == "workgroup" else "__syncwarp();")
            case k.Shuffle(var, value, mask):
                carried = self.type(var.dtype) if var.dtype.itemsize >= 4 else "int"
                self.define(var, f"__shfl_xor_sync(~0u, ({carried})({self.text(value)}), {mask})")
            case k.Copy(place, source, count):
                nbytes = count * place.dtype.itemsize
                name = self.use(f"copy_async{nbytes}", _copy_async(f"copy_async{nbytes}", nbytes))
                self.line(f"{name}(&{self.place(place)}, &{self.place(source)}, {self.guard(source)});")
            case k.CommitCopies():
                self._ptx("cp.async.commit_group")
            case k.AwaitCopies(pending):
                self._ptx(f"cp.async.wait_group {pending}")
            case k.AwaitInputs():
                self._ptx("griddepcontrol.wait")
            case k.Fence():
                self.line("__threadfence();")
            case k.TakeTicket(var, counter):
                self.define(var, f"atomicInc((unsigned *)&{self.place(counter)}, {var.hi}u)")
            case k.LoadBlocks(place, source, count, transposed):
                name = f"load_blocks{count}{'_transposed' * transposed}"
                self.use(name, _load_blocks(name, count, transposed=transposed))
                self.line(f"{name}(&{self.place(place)}, &{self.place(source)});")
            case k.MultiplyAdd(unit, c, a, b):
                self.line(f"{self.use(unit.name, _mma(unit))}(&{self.place(c)}, &{self.place(a)}, &{self.place(b)});")
            case _:
                raise NotImplementedError(statement)

    def _ptx(self, instruction: str) -> None:
        self.line(f'asm volatile("{instruction};" ::: "memory");')
