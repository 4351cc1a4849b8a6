"""Cooperative matrices as desktop GPUs have them, in subgroups of 32 and 64 lanes. lavapipe has only 8.

The targets are Vulkan's profiles, but the source is CUDA for the simulator, with the matrix unit in plain C++.
"""

from dataclasses import replace

from trivet.compiler.codegen import LANGUAGES
from trivet.compiler.codegen.cuda import CudaPrinter
from trivet.compiler.ir.kernel import ClearFragment, Mma, MoveFragment
from trivet.targets import named


class _Printer(CudaPrinter):
    """An opaque fragment lives wholly in its subgroup's last lane, so code that assumed any layout would fail."""

    def declaration(self, buffer):
        if not buffer.fragment:
            return super().declaration(buffer)
        size = buffer.fragment[0].m
        return f"float {buffer.name}[{buffer.size}][{size}][{size}];"

    def instruction(self, statement):
        match statement:
            case Mma(unit, c, a, b):
                product = f"{self.place(c)}[r][c] += {self.place(a)}[r][k] * {self.place(b)}[c][k]"
                self._each_element(f"for (int k = 0; k < {unit.k}; k++) {product}")
            case ClearFragment(place):
                self._each_element(f"{self.place(place)}[r][c] = 0")
            case MoveFragment(place, source, stride, transposed):
                element = f"[c * {stride} + r]" if transposed else f"[r * {stride} + c]"
                if place.buffer.fragment:
                    widen = self.use("half_to_float")
                    self._each_element(f"{self.place(place)}[r][c] = {widen}((&{self.place(source)}){element})")
                else:
                    self._each_element(f"(&{self.place(place)}){element} = {self.place(source)}[r][c]")
            case _:
                super().instruction(statement)

    def _each_element(self, statement):
        lanes, size = self.target.subgroup, self.target.units[0].m
        loops = f"for (int r = 0; r < {size}; r++) for (int c = 0; c < {size}; c++)"
        self.line(f"if (threadIdx.x % {lanes} == {lanes - 1}) {loops} {statement};")


LANGUAGES["imagined"] = LANGUAGES["cuda"]._replace(printer=_Printer)


CHIPS = [
    replace(named(profile), name=name, backend="imagined", binding_bytes=None)
    for name, profile in [("opaque32", "vulkan-wave32-48k-16x16x16"), ("opaque64", "vulkan-wave64-64k-16x16x16")]
]
