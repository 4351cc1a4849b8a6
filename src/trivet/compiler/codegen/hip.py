"""Header-free HIP: Clang's attributes and its built-in functions for AMD GPUs, with no device library."""

from typing import ClassVar

from trivet.compiler.codegen.c_family import bfloat_helpers
from trivet.compiler.codegen.gpu import GpuPrinter
from trivet.compiler.ir import BF16, F16, F32, F64, Buffer, DType, elementary, loads
from trivet.compiler.ir import kernel as k
from trivet.errors import UnsupportedError
from trivet.targets import MatrixUnit, amd
from trivet.targets.units import FP8, FP8_FNUZ, INT8, in_bfloat16, in_pairs

_INLINE = "static inline __attribute__((device, always_inline))"


def _barrier(name: str, scope: str, wait: str) -> str:
    """AMD's barriers only make threads wait. It is the fences that order memory."""
    return f"""\
#define {name}() \\
  (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "{scope}"), {wait}(), \\
   __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "{scope}"))"""


_HELPERS = {
    "half": "typedef unsigned short half;",
    "bits_to_float": f"{_INLINE} float bits_to_float(int x) {{ return __builtin_bit_cast(float, x); }}",
    "bits_to_int": f"{_INLINE} int bits_to_int(float x) {{ return __builtin_bit_cast(int, x); }}",
    "half_to_float": f"{_INLINE} float half_to_float(half x) {{ return __builtin_bit_cast(_Float16, x); }}",
    "float_to_half": f"{_INLINE} half float_to_half(float x) {{ return __builtin_bit_cast(half, (_Float16)x); }}",
    **bfloat_helpers(_INLINE),
    "fast_exp2": f"{_INLINE} float fast_exp2(float x) {{ return __builtin_amdgcn_exp2f(x); }}",
    "fast_rcp": f"{_INLINE} float fast_rcp(float x) {{ return __builtin_amdgcn_rcpf(x); }}",
    "sync_workgroup": _barrier("sync_workgroup", "workgroup", "__builtin_amdgcn_s_barrier"),
    "sync_wavefront": _barrier("sync_wavefront", "wavefront", "__builtin_amdgcn_wave_barrier"),
    "fence_operands": f"""\
template <class T, int count> {_INLINE} void fence_operands(T (&values)[count]) {{
  #pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" :: "v"(values[i]));
}}""",
    # `ds_swizzle` needs no register for an address, but stays within 32 lanes.
    "shuffle_xor": f"""\
template <int mask, class T> {_INLINE} T shuffle_xor(T value) {{
  int words[sizeof(T) / 4];
  __builtin_memcpy(words, &value, sizeof value);
  for (int &word : words) {{
    if constexpr (mask < 32) word = __builtin_amdgcn_ds_swizzle(word, mask << 10 | 31);
    else word = __builtin_amdgcn_ds_bpermute(4 * (__builtin_amdgcn_workitem_id_x() % 64 ^ mask), word);
  }}
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}}""",
}


def _mfma(name: str) -> str:
    return f"__builtin_amdgcn_mfma_{name}({{}}, {{}}, {{}}, 0, 0, 0)"


def _wmma(name: str) -> str:
    return f"__builtin_amdgcn_wmma_{name}({{}}, {{}}, {{}})"


def _integer_wmma(unit: MatrixUnit, suffix: str) -> str:
    """A flag before each operand says whether it is signed, and the last that the sums do not saturate."""
    lhs, rhs = (str(name == "int8").lower() for name in unit.operands)
    return f"__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32{suffix}({lhs}, {{}}, {rhs}, {{}}, {{}}, false)"


def _fp8_names(unit: MatrixUnit) -> str:
    return "_".join("fp8" if "e4m3" in str(name) else "bf8" for name in unit.operands)


_MMA_BUILTINS = {
    amd.MFMA: _mfma("f32_16x16x16f16"),
    amd.MFMA_XF32: _mfma("f32_16x16x8_xf32"),
    amd.MFMA_I8: _mfma("i32_16x16x16i8"),
    amd.MFMA_K32: _mfma("i32_16x16x32_i8"),
    amd.WMMA_RDNA3: _wmma("f32_16x16x16_f16_w32"),
    amd.WMMA_RDNA4: _wmma("f32_16x16x16_f16_w32_gfx12"),
    in_bfloat16(amd.MFMA): _mfma("f32_16x16x16bf16_1k"),
    in_bfloat16(amd.WMMA_RDNA3): _wmma("f32_16x16x16_bf16_w32"),
    in_bfloat16(amd.WMMA_RDNA4): _wmma("f32_16x16x16_bf16_w32_gfx12"),
    **{unit: _integer_wmma(unit, "") for unit in in_pairs(amd.WMMA_RDNA3, INT8)},
    **{unit: _integer_wmma(unit, "_gfx12") for unit in in_pairs(amd.WMMA_RDNA4, INT8)},
    **{x: _mfma(f"f32_16x16x32_{_fp8_names(x)}") for family in (FP8, FP8_FNUZ) for x in in_pairs(amd.MFMA_K32, family)},
    **{unit: _wmma(f"f32_16x16x16_{_fp8_names(unit)}_w32_gfx12") for unit in in_pairs(amd.WMMA_RDNA4, FP8)},
}
_MMA_ELEMENTS = {F16: "_Float16", BF16: "short", F32: "float"}  # Clang takes a bfloat16 as its bits.
_FP64_BUILTINS = ("fabs", "floor", "ceil", "rint", "sqrt", "fmod")


def _accumulator(statement: k.Statement) -> Buffer | None:
    """The private array of 32- or 64-bit values that a statement accumulates into, if any."""
    match statement:
        case k.Mma(_, c):
            return c.buffer
        case k.Store(place, value) if place.buffer.space == "private" and place.dtype.itemsize >= 4:
            return place.buffer if place in loads(value) else None
    return None


class HipPrinter(GpuPrinter):
    helpers = _HELPERS
    # Clang would use the hardware's approximations of these, which are imprecise, and wrong for a negative base.
    expansions: ClassVar = {("pow", F32): elementary.power, ("sin", F32): elementary.sin, ("cos", F32): elementary.cos}
    syntax: ClassVar = {
        "kernel": "__attribute__((global, amdgpu_flat_work_group_size({0}, {0}))) void",
        "group": "__builtin_amdgcn_workgroup_id_x()",
        "thread": "__builtin_amdgcn_workitem_id_x()",
        "shared": "__attribute__((shared, aligned({})))",
        "vector": "typedef unsigned Bytes{0} __attribute__((vector_size({0})));",
        "workgroup_barrier": "sync_workgroup()",
        "subgroup_barrier": "sync_wavefront()",
        "shuffle": "shuffle_xor<{1}>({0})",
        # The agent is the whole GPU. Where it has several L2 caches, this writes back and invalidates the workgroup's.
        "fence": '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent")',
        "atomic_inc": '__builtin_amdgcn_atomic_inc32({}, {}, __ATOMIC_RELAXED, "agent")',
    }

    _unrolling = False

    def loop(self, loop: k.For) -> None:
        """Print a loop. After a nest of unrolled loops, an empty `asm` forces its accumulators to be computed.

        Otherwise LLVM sinks the arithmetic past later branches to its uses, but leaves the loads of shared memory
        where they are. Every operand of a tile is then live at once, and registers spill.
        """
        if self._unrolling or loop.kind == "serial":
            super().loop(loop)
            return
        self._unrolling = True
        super().loop(loop)
        self._unrolling = False
        for buffer in dict.fromkeys(filter(None, map(_accumulator, k.statements(loop.body)))):
            self.line(f"{self.use('fence_operands')}({buffer.name});")

    def library_function(self, name: str, dtype: DType) -> str:
        if dtype is F64 and name not in _FP64_BUILTINS:
            raise UnsupportedError(
                f"The model needs `{name}` in float64, which Trivet "
                f"can't compile for {self.target.name} without AMD's device library. "
                "Cast that operator's inputs to float32, or use the device 'cpu'."
            )
        return f"__builtin_{name}{'' if dtype is F64 else 'f'}"

    def mma_helper(self, unit: MatrixUnit) -> str:
        assert unit.layouts is not None
        lhs, rhs = (DType(name).storage for name in unit.operands)
        sums, nbytes = "float" if lhs.is_float else "int", unit.layouts.a.elements * lhs.itemsize
        signature = f"{_INLINE} void {unit.name}({sums} *c, {self.type(lhs)} *a, {self.type(rhs)} *b)"
        if not unit.instruction:
            dot = "__builtin_amdgcn_sdot4(((int *)a)[i], ((int *)b)[i], *c, false)"
            return f"{signature} {{\n  for (int i = 0; i < {nbytes // 4}; ++i) *c = {dot};\n}}"
        if lhs.itemsize == 1 and unit.name.startswith("mfma"):  # It takes its bytes as one integer.
            operand = f"{'int' if nbytes == 4 else 'long'} Operand"
        else:
            element, size = _MMA_ELEMENTS.get(lhs, "int"), lhs.itemsize
            operand = f"{element} Operand __attribute__((vector_size({nbytes}), aligned({size if size > 1 else 4})))"
        return f"""\
{signature} {{
  typedef {operand};
  typedef {sums} Sums __attribute__((vector_size({4 * unit.layouts.c.elements}), aligned(4)));
  *(Sums *)c = {_MMA_BUILTINS[unit].format("*(Operand *)a", "*(Operand *)b", "*(Sums *)c")};
}}"""
