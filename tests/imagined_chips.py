"""Chips that no back end serves yet, so that the templates are held to what Vulkan and ROCm will ask of them.

Their source is CUDA's, but for the matrix unit, which is spelt here in plain C++ for the simulator.
"""

from dataclasses import replace

from trivet.codegen import LANGUAGES
from trivet.codegen.cuda import CudaPrinter
from trivet.ir.kernel import ClearFragment, MoveFragment, MultiplyAdd
from trivet.targets import LaneLayout, Layouts, MatrixUnit, named
from trivet.targets.units import element, fma, lane

_OPERAND = LaneLayout((lane(16),), (lane(4, 16), element(4)))
_MFMA = MatrixUnit(
    "mfma", 16, 16, 16, 64, "float16", Layouts(_OPERAND, _OPERAND, LaneLayout((lane(4, 16), element(4)), (lane(16),)))
)

# The lanes pool their operands, and then each computes its own four sums.
_MFMA_MODEL = """
static void mfma(float *c, half *a, half *b) {
  static float left[16][16][16], right[16][16][16];
  int s = threadIdx.x / 64, r = threadIdx.x % 16, g = threadIdx.x / 16 % 4;
  for (int i = 0; i < 4; i++) left[s][r][4 * g + i] = half_to_float(a[i]), right[s][r][4 * g + i] = half_to_float(b[i]);
  __syncwarp();
  for (int i = 0; i < 4; i++) for (int k = 0; k < 16; k++) c[i] += left[s][4 * g + i][k] * right[s][r][k];
  __syncwarp();
}"""


class _Printer(CudaPrinter):
    """An opaque fragment lives wholly in its subgroup's last lane, so code that assumed any layout would fail."""

    def declaration(self, buffer):
        if not buffer.fragment:
            return super().declaration(buffer)
        size = buffer.fragment[0].m
        return f"float {buffer.name}[{buffer.size}][{size}][{size}];"

    def instruction(self, statement):
        match statement:
            case MultiplyAdd(unit, c, a, b) if unit is _MFMA:
                self.line(f"{self.use('mfma', _MFMA_MODEL)}(&{self.place(c)}, &{self.place(a)}, &{self.place(b)});")
            case MultiplyAdd(unit, c, a, b):
                product = f"{self.place(c)}[r][c] += {self.place(a)}[r][k] * {self.place(b)}[c][k]"
                self._each_cell(f"for (int k = 0; k < {unit.k}; k++) {product}")
            case ClearFragment(place):
                self._each_cell(f"{self.place(place)}[r][c] = 0")
            case MoveFragment(place, source, stride, transposed):
                cell = f"[c * {stride} + r]" if transposed else f"[r * {stride} + c]"
                if place.buffer.fragment:
                    widen = self.use("half_to_float")
                    self._each_cell(f"{self.place(place)}[r][c] = {widen}((&{self.place(source)}){cell})")
                else:
                    self._each_cell(f"(&{self.place(place)}){cell} = {self.place(source)}[r][c]")
            case _:
                super().instruction(statement)

    def _each_cell(self, statement):
        lanes, size = self.target.subgroup, self.target.units[0].m
        loops = f"for (int r = 0; r < {size}; r++) for (int c = 0; c < {size}; c++)"
        self.line(f"if (threadIdx.x % {lanes} == {lanes - 1}) {loops} {statement};")


LANGUAGES["imagined"] = LANGUAGES["cuda"]._replace(printer=_Printer)


def _chip(name, unit, **limits):
    units = unit, fma(unit.lanes)
    return replace(named("sm_75"), name=name, isa=name, backend="imagined", subgroup=unit.lanes, units=units, **limits)


CHIPS = [
    _chip("opaque8", MatrixUnit("opaque", 8, 8, 8, 8, "float16"), shared_bytes=32 << 10, max_threads=128),
    _chip("opaque32", MatrixUnit("opaque", 16, 16, 16, 32, "float16"), shared_bytes=48 << 10),
    _chip("wave64", _MFMA),
]
