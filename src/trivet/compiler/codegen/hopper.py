"""CUDA for a chip with warpgroups: the statements of `ir/warpgroups.py` as TMA, `wgmma` and `mbarrier`."""

from trivet.compiler.codegen.cuda import CudaPrinter
from trivet.compiler.codegen.ptx import HALVES, INLINE, bind, effect, shared, vector, words
from trivet.compiler.ir import ZERO, Load
from trivet.compiler.ir import kernel as k
from trivet.compiler.ir import warpgroups as w

_SIGNAL = "unsigned long long *signal"
_AT_SIGNAL = f'"r"({shared("signal")})'
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def _await_signal(name: str, order: str) -> str:
    loop = f"{{ .reg .pred p; again: mbarrier.try_wait.parity{order}.shared.b64 p, [%0], %1; @!p bra again; }}"
    return effect(name, f"{_SIGNAL}, int parity", loop, f'{_AT_SIGNAL}, "r"(parity)')


_HELPERS = {
    "TensorMap": "struct alignas(64) TensorMap { unsigned long long opaque[16]; };",
    "in_member": f"""\
{INLINE} unsigned in_member(void *pointer, int member) {{
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"({shared("pointer")}), "r"(member));
  return address;
}}""",
    "init_signal": effect(
        "init_signal", f"{_SIGNAL}, int count", "mbarrier.init.shared.b64 [%0], %1;", f'{_AT_SIGNAL}, "r"(count)'
    ),
    "arrive": effect("arrive", _SIGNAL, "mbarrier.arrive.shared.b64 _, [%0];", _AT_SIGNAL),
    "arrive_at": effect(
        "arrive_at",
        f"{_SIGNAL}, int member",
        "mbarrier.arrive.shared::cluster.b64 _, [%0];",
        '"r"(in_member(signal, member))',
    ),
    "announce": effect(
        "announce",
        f"{_SIGNAL}, int bytes",
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;",
        f'{_AT_SIGNAL}, "r"(bytes)',
    ),
    "await_signal": _await_signal("await_signal", ""),
    "await_sent": _await_signal("await_sent", ".acquire.cluster"),
    "prefetch_map": effect("prefetch_map", "const TensorMap &map", "prefetch.tensormap [%0];", '"l"(&map)'),
    "pin": f"""\
template <int N> {INLINE} void pin(float (&sums)[N]) {{
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i]) :: "memory");
}}""",
}


def _copy_box(name: str, rank: int, taps: int, members: int) -> str:
    corner, tap = [f"c{i}" for i in range(rank)], [f"t{i}" for i in range(taps)]
    shorts = [f"(unsigned short){value}" for value in tap + [str(2**members - 1)] * (members > 1)]
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{'.im2col' * bool(taps)}.mbarrier::complete_tx::bytes"
    operands = f"[%0], [%1, {vector(3, rank)}], [%2]" + f", {vector(3 + rank, taps)}" * bool(taps)
    if members > 1:
        opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, %{3 + rank + taps}"
    inputs = f'"r"({shared("to")})', '"l"(&map)', _AT_SIGNAL, bind("r", corner), bind("h", shorts)
    parameters = ", ".join(["half *to", _SIGNAL, "const TensorMap &map", *(f"int {value}" for value in corner + tap)])
    return effect(name, parameters, f"{opcode} {operands};", ", ".join(filter(None, inputs)))


def _send(name: str, count: int) -> str:
    opcode = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{count}.f32"
    places = bind("r", ["in_member(to, member)", "in_member(signal, member)"])
    values = bind("f", (f"from[{i}]" for i in range(count)))
    parameters = f"float *to, {_SIGNAL}, const float *from, int member"
    return effect(name, parameters, f"{opcode} [%0], {vector(2, count)}, [%1];", f"{places}, {values}")


def _describe(name: str, line_bytes: int) -> str:
    """The descriptor of an operand: its address, the distance between groups of 8 lines, and its swizzle.

    Addresses and distances count in 16 bytes, as does `offset`.
    """
    upper = _SWIZZLE_MODES[line_bytes] << 30 | 8 * line_bytes // 16
    return f"""\
{INLINE} unsigned long long {name}(const half *tiles, unsigned offset) {{
  return {upper:#x}ull << 32 | (({shared("tiles")} & 0x3ffff) / 16 + 0x10000 + offset);
}}"""


def _multiply(name: str, columns: int, half: str, *, held: bool, transposed: bool) -> str:
    """After the operands: add to the sums, negate neither operand, and whether to transpose each shared one."""
    count = columns // 2
    if held:
        parameter, inputs, operands = "half *a", words("r", "a", 4), f"{vector(count, 4)}, %{count + 4}, 1, 1, 1"
    else:
        parameter, inputs, operands = "unsigned long long a", '"l"(a)', f"%{count}, %{count + 1}, 1, 1, 1, 0"
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{half}.{half}"
    return effect(
        name,
        f"float *c, {parameter}, unsigned long long b",
        f"{opcode} {vector(0, count)}, {operands}, {int(transposed)};",
        f'{inputs}, "l"(b)',
        bind("+f", (f"c[{i}]" for i in range(count))),
    )


class HopperPrinter(CudaPrinter):
    helpers = {**CudaPrinter.helpers, **_HELPERS}  # noqa: RUF012

    def attributes(self) -> str:
        kernel = self.kernel
        if not kernel.occupancy:
            return super().attributes()
        cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" * (kernel.cluster > 1)
        return self.spell("kernel", f"{kernel.thread.extent}, {kernel.occupancy}") + cluster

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
                self.call(self.use("init_signal"), mbarrier, arrivals)
            case w.MbarrierInitFence():
                self.ptx("fence.mbarrier_init.release.cluster")
            case w.MbarrierArrive(mbarrier, nbytes, member):
                if member is not None:
                    self.call(self.use("arrive_at"), mbarrier, self.text(member))
                elif nbytes is ZERO:
                    self.call(self.use("arrive"), mbarrier)
                else:
                    self.call(self.use("announce"), mbarrier, self.text(nbytes))
            case w.MbarrierWait(mbarrier, phase, sent):
                self.call(self.use("await_sent" if sent else "await_signal"), mbarrier, self.text(phase % 2))
            case w.PrefetchTensorMap(number):
                self.call(self.use("prefetch_map"), f"map{number}")
            case w.TmaLoad(place, mbarrier, number, corner, tap, members):
                name = f"copy_{'windows' if tap else 'box'}{len(corner)}{f'_to{members}' * (members > 1)}"
                self.use(name, _copy_box(name, len(corner), len(tap), members))
                self.call(name, place, mbarrier, f"map{number}", *map(self.text, corner + tap))
            case w.StoreAsync(place, mbarrier, source, count, member):
                name = self.use(f"send{count}", _send(f"send{count}", count))
                self.call(name, place, mbarrier, source, self.text(member))
            case w.WgmmaFence():
                self.ptx("wgmma.fence.sync.aligned")
            case w.Wgmma(c, a, b, columns, line_bytes, transposed):
                held = a.buffer.space == "private"
                name = f"wgmma{columns}{'_held' * held}{'_transposed' * transposed}"
                self.use(name, _multiply(name, columns, HALVES[b.dtype], held=held, transposed=transposed))
                self.call(name, c, a if held else self._descriptor(a, line_bytes), self._descriptor(b, line_bytes))
            case w.WgmmaCommit():
                self.ptx("wgmma.commit_group.sync.aligned")
            case w.WgmmaWait(pending):
                self.ptx(f"wgmma.wait_group.sync.aligned {pending}")
            case w.FenceOperands(floats):
                self.call(self.use("pin"), floats.name)
            case _:
                super().instruction(statement)

    def _descriptor(self, corner: Load, line_bytes: int) -> str:
        name = self.use(f"describe{line_bytes}", _describe(f"describe{line_bytes}", line_bytes))
        return f"{name}({corner.buffer.name}, {self.text(corner.index // 8)})"
