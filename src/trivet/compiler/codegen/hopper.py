"""The CUDA printer with the statements of `ir/warpgroups.py` added. Every NVIDIA target is printed by it."""

from trivet.compiler.codegen.cuda import CudaPrinter
from trivet.compiler.codegen.ptx import (
    INLINE,
    MMA_TYPES,
    REGISTERS,
    Register,
    bind,
    bind_words,
    shared_address,
    vector,
    volatile_asm,
)
from trivet.compiler.ir import ZERO, Load
from trivet.compiler.ir import kernel as k
from trivet.compiler.ir import warpgroups as w

_MBAR = "unsigned long long *mbar"
_MBAR_OPERAND = f'"r"({shared_address("mbar")})'
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def _mbarrier_wait(order: str) -> tuple[str, str, str]:
    loop = f"{{ .reg .pred p; again: mbarrier.try_wait.parity{order}.shared.b64 p, [%0], %1; @!p bra again; }}"
    return f"{_MBAR}, int parity", loop, f'{_MBAR_OPERAND}, "r"(parity)'


_WRAPPERS = {  # The parameters, instruction and inputs of each function.
    "mbarrier_init": (f"{_MBAR}, int count", "mbarrier.init.shared.b64 [%0], %1;", f'{_MBAR_OPERAND}, "r"(count)'),
    "arrive": (_MBAR, "mbarrier.arrive.shared.b64 _, [%0];", _MBAR_OPERAND),
    "arrive_in_cluster": (
        f"{_MBAR}, int rank",
        "mbarrier.arrive.shared::cluster.b64 _, [%0];",
        '"r"(map_shared_rank(mbar, rank))',
    ),
    "arrive_expect_tx": (
        f"{_MBAR}, int bytes",
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;",
        f'{_MBAR_OPERAND}, "r"(bytes)',
    ),
    "mbarrier_wait": _mbarrier_wait(""),
    "mbarrier_wait_cluster": _mbarrier_wait(".acquire.cluster"),
    "prefetch_tensormap": ("const TensorMap &map", "prefetch.tensormap [%0];", '"l"(&map)'),
}
_HELPERS = {
    "TensorMap": "struct alignas(64) TensorMap { unsigned long long opaque[16]; };",
    "map_shared_rank": f"""\
{INLINE} unsigned map_shared_rank(void *pointer, int rank) {{
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"({shared_address("pointer")}), "r"(rank));
  return address;
}}""",
    **{name: volatile_asm(name, *parts) for name, parts in _WRAPPERS.items()},
}


def _fence_operands(kind: Register) -> str:
    return f"""\
template <int N> {INLINE} void fence_operands({kind.c} (&registers)[N]) {{
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+{kind.constraint}"(registers[i]) :: "memory");
}}"""


def _tma_load(name: str, axes: int, im2col_axes: int, multicast: int) -> str:
    coordinates, offsets = [f"c{i}" for i in range(axes)], [f"t{i}" for i in range(im2col_axes)]
    shorts = [f"(unsigned short){value}" for value in offsets + [str(2**multicast - 1)] * (multicast > 1)]
    mode = ".im2col" * bool(offsets)
    opcode = f"cp.async.bulk.tensor.{axes}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    operands = f"[%0], [%1, {vector(3, axes)}], [%2]" + f", {vector(3 + axes, im2col_axes)}" * bool(offsets)
    if multicast > 1:
        opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, %{3 + axes + im2col_axes}"
    inputs = f'"r"({shared_address("to")})', '"l"(&map)', _MBAR_OPERAND, bind("r", coordinates), bind("h", shorts)
    parameters = ", ".join(["void *to", _MBAR, "const TensorMap &map", *(f"int {x}" for x in coordinates + offsets)])
    return volatile_asm(name, parameters, f"{opcode} {operands};", ", ".join(filter(None, inputs)))


def _st_async(name: str, count: int, kind: Register) -> str:
    opcode = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{count}.{kind.ptx}"
    addresses = bind("r", ["map_shared_rank(to, rank)", "map_shared_rank(mbar, rank)"])
    values = bind(kind.constraint, (f"from[{i}]" for i in range(count)))
    parameters = f"{kind.c} *to, {_MBAR}, const {kind.c} *from, int rank"
    return volatile_asm(name, parameters, f"{opcode} [%0], {vector(2, count)}, [%1];", f"{addresses}, {values}")


def _matrix_descriptor(name: str, swizzle_bytes: int) -> str:
    """The descriptor of a shared operand of `wgmma`: its address, the stride between groups of 8 rows, and its swizzle.

    The address, the stride and `offset` are in units of 16 bytes.
    """
    upper = _SWIZZLE_MODES[swizzle_bytes] << 30 | 8 * swizzle_bytes // 16
    return f"""\
{INLINE} unsigned long long {name}(const void *tiles, unsigned offset) {{
  return {upper:#x}ull << 32 | (({shared_address("tiles")} & 0x3ffff) / 16 + 0x10000 + offset);
}}"""


def _wgmma(statement: w.Wgmma) -> tuple[str, str]:
    """Its wrapper's name and definition.

    The immediates say whether to accumulate, to negate neither float operand and, for halves, to transpose shared ones.
    """
    n, count, dtype = statement.n, statement.n // 2, statement.b.dtype
    in_registers = statement.a.buffer.space == "private"
    if in_registers:
        parameter, inputs, operands = "void *a", bind_words("r", "a", 4), f"{vector(count, 4)}, %{count + 4}"
    else:
        parameter, inputs, operands = "unsigned long long a", '"l"(a)', f"%{count}, %{count + 1}"
    transposes = [*[False] * (not in_registers), statement.transposed] if dtype.is_half else []
    immediates = ", ".join(
        str(int(flag)) for flag in (statement.accumulates, *[True] * 2 * dtype.is_float, *transposes)
    )
    sums, lhs = REGISTERS[statement.c.dtype], dtype if in_registers else statement.a.dtype
    opcode = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // dtype.itemsize}.{sums.ptx}.{MMA_TYPES[lhs]}.{MMA_TYPES[dtype]}"
    )
    suffix = "_trans" * statement.transposed + "_first" * (not statement.accumulates)
    name = f"wgmma_n{n}_{'rs' if in_registers else 'ss'}{suffix}"
    return name, volatile_asm(
        name,
        f"{sums.c} *c, {parameter}, unsigned long long b",
        f"{opcode} {vector(0, count)}, {operands}, {immediates};",
        f'{inputs}, "l"(b)',
        bind(f"+{sums.constraint}", (f"c[{i}]" for i in range(count))),
    )


class HopperPrinter(CudaPrinter):
    helpers = {**CudaPrinter.helpers, **_HELPERS}  # noqa: RUF012

    def attributes(self) -> str:
        kernel = self.kernel
        if not kernel.occupancy:
            return super().attributes()
        cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" * (kernel.cluster > 1)
        return self.render("kernel", f"{kernel.thread.capacity}, {kernel.occupancy}") + cluster

    def parameters(self) -> list[str]:
        maps = [f"const __grid_constant__ {self.use('TensorMap')} map{i}" for i in range(len(self.kernel.maps))]
        return super().parameters() + maps

    def instruction(self, statement: k.Statement) -> None:
        match statement:
            case w.Uniform(var, value):
                self.define(var, f"__shfl_sync(~0u, {self.text(value)}, 0)")
            case w.SetMaxRegisters(count, more):
                self.ptx(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count}")
            case w.Exit():
                self.line("return;")
            case k.Barrier("cluster"):
                self.ptx("barrier.cluster.arrive.relaxed")
                self.ptx("barrier.cluster.wait")
            case w.MbarrierInit(mbarrier, arrivals):
                self.call(self.use("mbarrier_init"), mbarrier, arrivals)
            case w.MbarrierInitFence():
                self.ptx("fence.mbarrier_init.release.cluster")
            case w.MbarrierArrive(mbarrier, nbytes, rank):
                if rank is not None:
                    self.call(self.use("arrive_in_cluster"), mbarrier, self.text(rank))
                elif nbytes is ZERO:
                    self.call(self.use("arrive"), mbarrier)
                else:
                    self.call(self.use("arrive_expect_tx"), mbarrier, self.text(nbytes))
            case w.MbarrierWait(mbarrier, phase, cluster_scope):
                self.call(self.use("mbarrier_wait" + "_cluster" * cluster_scope), mbarrier, self.text(phase % 2))
            case w.PrefetchTensorMap(number):
                self.call(self.use("prefetch_tensormap"), f"map{number}")
            case w.TmaLoad(place, mbarrier, number, coordinates, offsets, multicast):
                suffix = "_im2col" * bool(offsets) + f"_multicast{multicast}" * (multicast > 1)
                name = f"tma_load_{len(coordinates)}d{suffix}"
                self.use(name, _tma_load(name, len(coordinates), len(offsets), multicast))
                self.call(name, place, mbarrier, f"map{number}", *map(self.text, coordinates + offsets))
            case w.StoreAsync(place, mbarrier, source, count, rank):
                name = f"st_async_v{count}"
                self.use(name, _st_async(name, count, REGISTERS[place.dtype]))
                self.call(name, place, mbarrier, source, self.text(rank))
            case w.AsyncProxyFence():
                self.ptx("fence.proxy.async.shared::cta")
            case w.WgmmaFence():
                self.ptx("wgmma.fence.sync.aligned")
            case w.Wgmma(c, a, b, _, swizzle_bytes):
                left = a if a.buffer.space == "private" else self._descriptor(a, swizzle_bytes)
                self.call(self.use(*_wgmma(statement)), c, left, self._descriptor(b, swizzle_bytes))
            case w.WgmmaCommit():
                self.ptx("wgmma.commit_group.sync.aligned")
            case w.WgmmaWait(pending):
                self.ptx(f"wgmma.wait_group.sync.aligned {pending}")
            case w.FenceOperands(registers):
                self.use(f"fence_{registers.dtype.value}", _fence_operands(REGISTERS[registers.dtype]))
                self.call("fence_operands", registers.name)
            case _:
                super().instruction(statement)

    def _descriptor(self, tile: Load, swizzle_bytes: int) -> str:
        name = f"matrix_descriptor_sw{swizzle_bytes}"
        self.use(name, _matrix_descriptor(name, swizzle_bytes))
        return f"{name}({tile.buffer.name}, {self.text(tile.index // (16 // tile.dtype.itemsize))})"
