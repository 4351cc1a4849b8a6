"""Matmuls of small integers, which every device must get exactly right."""

import numpy as np

from trivet.errors import OutOfMemoryError, ToolchainError
from trivet.runtime import Device
from trivet.tools.doctor.probes.dut import SkipError
from trivet.tools.doctor.probes.gpu import GpuUnderTest

_ROUNDS = 8192  # Few enough for a sum to stay exact in fp32.
_CHAINS = 4  # Independent accumulators, which keep the tensor core's pipeline full.
_THREADS = 256
_OPERAND_WORDS = 32 * 8  # For each lane: four registers of A, two of B, and two unused.


class RegisterMatmul:
    """Measures peak MMA throughput: every warp multiplies the same two fragments repeatedly, with no memory traffic. It
    needs only NVIDIA's driver. Each launch adds the bits of its accumulators to a total, so all are checked.
    """

    def __init__(self, dut: GpuUnderTest, capability: int, processors: int) -> None:
        self._dut, self._launches = dut, 0
        self._grid = min(8 * processors, dut.nbytes // (32 * _THREADS))
        self._count = _OPERAND_WORDS + self._grid * _THREADS * 4
        k = 16 if capability >= 80 else 8 if capability >= 75 else 0
        self.dtype = "float16" if k else "float32"
        self.method = f"{f'mma.m16n8k{k}' if k else 'fma'} on registers"
        self.flops = self._grid * _THREADS * _ROUNDS * _CHAINS * 4 * 2 * (k or 1)
        operands = np.random.default_rng(0).integers(-3, 4, (32, 8, 2) if k else (32, 8)).astype(self.dtype)
        sums = _CHAINS * _ROUNDS * _lane_products(operands, k) + sum(range(_CHAINS))
        self._bits = sums.astype(np.float32).view(np.uint32).ravel()
        words = np.zeros(self._count, np.uint32)
        words[:_OPERAND_WORDS] = operands.ravel().view(np.uint32)
        dut.write(words)
        self._function = dut.function(register_ptx(capability, k), "multiply")

    def time(self) -> float:
        dut = self._dut
        self._launches += 1
        return dut.time(lambda: dut.launch(self._function, self._grid, _THREADS, dut.addresses["first"], _ROUNDS))

    def correct(self) -> bool:
        """Whether every launch since the last call gave the right result."""
        words = self._dut.read("first", self._count)
        totals = words[_OPERAND_WORDS:].reshape(-1, len(self._bits))
        correct = bool((totals == self._bits * np.uint32(self._launches)).all())
        totals[:], self._launches = 0, 0
        self._dut.write(words)
        return correct


def _lane_products(operands: np.ndarray, k: int) -> np.ndarray:
    """What one instruction adds to each lane's four accumulators."""
    values = operands.astype(np.float64)
    if not k:
        return values[:, :4] * values[:, 4:5]
    halves = k // 8
    # Lane 4g + t holds, for each half h of K, elements 2t + e of A's rows g + 8r and of B's column g.
    a = values[:, : 2 * halves].reshape(8, 4, halves, 2, 2)
    b = values[:, 4 : 4 + halves].reshape(8, 4, halves, 2)
    c = np.einsum("gthre,nthe->grn", a, b)
    return np.asarray(c.reshape(8, 2, 4, 2).transpose(0, 2, 1, 3).reshape(32, 4))  # A lane gets columns 2t + e.


def register_ptx(capability: int, k: int) -> bytes:
    """`k` is the K of the `mma` instruction, or 0 for a card without tensor cores."""
    chains = [[f"c{4 * chain + i}" for i in range(4)] for chain in range(_CHAINS)]
    if k:
        version, operands = ("7.0", "{x0, x1, x2, x3}, {x4, x5}") if k == 16 else ("6.5", "{x0, x1}, {x4}")
        sums = ["{" + ", ".join(chain) + "}" for chain in chains]
        work = [f"mma.sync.aligned.m16n8k{k}.row.col.f32.f16.f16.f32 {c}, {operands}, {c};" for c in sums]
    else:
        version, work = "6.0", [f"fma.rn.f32 {c}, x{i}, x4, {c};" for chain in chains for i, c in enumerate(chain)]
    start = [f"mov.f32 {c}, {number}.0;" for number, chain in enumerate(chains) for c in chain]
    gather = [f"add.rn.f32 c{i}, c{i}, {c};" for chain in chains[1:] for i, c in enumerate(chain)]
    total = [f"mov.b32 i, c{i}; red.global.add.u32 [place + {4 * (_OPERAND_WORDS + i)}], i;" for i in range(4)]
    return f"""
.version {version}
.target sm_{ {16: 80, 8: 75}.get(k, min(capability, 50)) }
.address_size 64
.visible .entry multiply(.param .u64 words, .param .u32 rounds) {{
    .reg .u64 base, place;
    .reg .b32 x<6>, i, block, left;
    .reg .f32 c<{4 * _CHAINS}>;
    .reg .pred more;
    ld.param.u64 base, [words];
    ld.param.u32 left, [rounds];
    cvta.to.global.u64 base, base;
    mov.u32 i, %laneid;
    mad.wide.u32 place, i, 32, base;
    ld.global.v4.b32 {{x0, x1, x2, x3}}, [place];
    ld.global.v2.b32 {{x4, x5}}, [place + 16];
    {" ".join(start)}
again:
    {" ".join(work)}
    sub.u32 left, left, 1;
    setp.ne.u32 more, left, 0;
    @more bra again;
    {" ".join(gather)}
    mov.u32 block, %ctaid.x;
    mov.u32 i, %tid.x;
    mad.lo.u32 i, block, {_THREADS}, i;
    mad.wide.u32 place, i, 16, base;
    {" ".join(total)}
    ret;
}}
""".encode()


class CompiledMatmul:
    """A square matmul from Trivet's own compiler, untuned."""

    def __init__(self, device: Device) -> None:
        import onnx

        from trivet import api

        halves = any(unit.operand == "float16" for unit in device.info.targets[0].units)
        size = 256 if device.info.software else 4096 if halves else 2048
        self.dtype = "float16" if halves else "float32"
        self.method, self.flops = f"Trivet's matmul of size {size}", 2 * size**3
        rng = np.random.default_rng(0)
        x, w = rng.integers(-1, 2, (2, size, size), np.int8)
        self._vector = rng.integers(1, 4, size).astype(np.float32)
        self._expected = x @ (w @ self._vector)  # Freivalds' check, which needs no reference matmul.
        levels = np.array([0, 1, -1], self.dtype)
        self._feeds = {"x": levels[x]}
        kind = f"{'float16' if halves else 'float'}[{size}, {size}]"
        model = onnx.parser.parse_model(f'<opset_import: ["": 20]> g ({kind} x) => ({kind} y) {{ y = MatMul(x, w) }}')
        model.ir_version = 9
        model.graph.initializer.append(onnx.numpy_helper.from_array(levels[w], "w"))
        try:
            self._session = api.load(model, device)
        except (ToolchainError, OutOfMemoryError) as error:
            raise SkipError(str(error)) from error
        self._executable = self._session.executable({"x": x.shape})
        self._executable.run(self._feeds)

    def time(self) -> float:
        return self._executable.time()

    def correct(self) -> bool:
        """Run it once more, and check the result."""
        y = self._executable.run(self._feeds)["y"]
        return bool(np.array_equal(y.astype(np.float32) @ self._vector, self._expected))
