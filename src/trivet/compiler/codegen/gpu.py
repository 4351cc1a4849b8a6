"""What CUDA and HIP have in common: C++ kernels that take pointers, and shared memory that the launch sizes."""

from abc import abstractmethod
from typing import ClassVar

from trivet.compiler.codegen.c_family import CFamilyPrinter
from trivet.compiler.ir import F32, Buffer, DType, Load
from trivet.compiler.ir import kernel as k
from trivet.targets import MatrixUnit
from trivet.targets.tensor_map import SWIZZLE_ALIGNMENT


class GpuPrinter(CFamilyPrinter):
    syntax: ClassVar[dict[str, str]]
    """A format string for each construct. A dialect's `helpers` must also include `fast_exp2` and `fast_rcp`."""

    @abstractmethod
    def library_function(self, name: str, dtype: DType) -> str:
        """The name of a function of C's mathematics library."""

    @abstractmethod
    def mma_helper(self, unit: MatrixUnit) -> str:
        """The definition of a function of pointers to C, A and B, named as the unit is."""

    def render(self, construct: str, *operands: object) -> str:
        """The text of a construct in `syntax`. If it calls a helper, that is defined."""
        text = self.syntax[construct].format(*operands)
        for name in self.helpers:
            if self.syntax[construct].startswith(name):
                self.use(name)
        return text

    def signature(self) -> str:
        return f'extern "C" {self.attributes()} {self.kernel.name}({", ".join(self.parameters())})'

    def attributes(self) -> str:
        return self.render("kernel", self.kernel.thread.capacity)

    def parameters(self) -> list[str]:
        # No `__restrict__`: it would let loads move ahead of the wait for the previous kernel.
        return [self.pointer_type(buffer) + buffer.name for buffer in self.kernel.parameters]

    def call(self, function: str, *arguments: Load | str | int) -> None:
        """A load among the arguments stands for its address."""
        texts = [f"&{self.place(x)}" if isinstance(x, Load) else str(x) for x in arguments]
        self.line(f"{function}({', '.join(texts)});")

    def prologue(self) -> None:
        self.define(self.kernel.group, self.render("group"))
        self.define(self.kernel.thread, self.render("thread"))
        if self.kernel.shared:
            alignment = SWIZZLE_ALIGNMENT if self.kernel.maps else 16
            self.line(f"extern {self.render('shared', alignment)} unsigned char shared[];")

    def declaration(self, buffer: Buffer) -> str:
        return f"alignas(16) {self.type(buffer.dtype)} {buffer.name}[{buffer.size}];"

    def loop_hint(self, loop: k.For) -> str:
        return "#pragma unroll 1" if loop.kind == "serial" else "#pragma unroll"

    def vector_type(self, nbytes: int) -> str:
        if nbytes <= 4:
            return self.type(DType(f"uint{8 * nbytes}"))
        return self.use(f"Bytes{nbytes}", self.render("vector", nbytes, ", ".join("xyzw"[: nbytes // 4])))

    def zero_vector(self, vector: str) -> str:
        return f"{vector}{{}}" if vector.startswith("Bytes") else "0"

    def function(self, name: str, dtype: DType) -> str:
        if dtype is F32 and name in ("exp2", "rcp"):
            return self.use(f"fast_{name}")
        return self.library_function(name, dtype)

    def instruction(self, statement: k.Statement) -> None:
        match statement:
            case k.Barrier(scope):
                self.line(f"{self.render(f'{scope}_barrier')};")
            case k.Shuffle(var, value, mask):
                carried = self.type(var.dtype) if var.dtype.itemsize >= 4 else "int"
                self.define(var, self.render("shuffle", f"({carried})({self.text(value)})", mask))
            case k.Fence():
                self.line(f"{self.render('fence')};")
            case k.AtomicIncrement(var, counter):
                self.define(var, self.render("atomic_inc", f"(unsigned *)&{self.place(counter)}", f"{var.hi}u"))
            case k.Mma(unit, c, a, b):
                self.call(self.use(unit.name, self.mma_helper(unit)), c, a, b)
            case _:
                raise NotImplementedError(statement)
