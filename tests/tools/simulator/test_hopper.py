"""The simulator's clusters, mbarriers, TMA and wgmma: NumPy's answers, and each planted fault named."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.helpers.simulated import DEVICE, TARGET, download, launch, load, upload
from trivet.errors import ToolchainError
from trivet.targets.tensor_map import TensorMap
from trivet.tools.simulator import SimulationError

PRELUDE = r"""
typedef unsigned short half;
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
#define INLINE static __device__ __forceinline__
INLINE void init(unsigned bar, int n) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(bar), "r"(n)); }
INLINE void fence_init() { asm volatile("fence.mbarrier_init.release.cluster;"); }
INLINE void arrive(unsigned bar) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(bar)); }
INLINE void arrive_expect_tx(unsigned bar, int n) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(bar), "r"(n));
}
INLINE void wait(unsigned bar, int phase) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], %1; "
               "@!p bra again; }" :: "r"(bar), "r"(phase & 1) : "memory");
}
INLINE unsigned mapa(unsigned at, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(rank));
  return at;
}
INLINE void arrive_in(unsigned bar, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(mapa(bar, rank)));
}
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE void cluster_sync() { cluster_arrive(), cluster_wait(); }
INLINE void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;"); }
template <int n> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(n)); }
template <int n> INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(n)); }
template <int n> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(n)); }
INLINE unsigned long long descriptor(unsigned at, unsigned long long swizzle) {
  return (at & 0x3FFFF) / 16 | swizzle / 2 << 32 | (swizzle == 128 ? 1ull : swizzle == 64 ? 2ull : 3ull) << 62;
}
"""


def registers(first, count):
    return "{" + ", ".join(f"%{first + n}" for n in range(count)) + "}"


def tma_load(to, tensor_map, bar, coordinates, offsets=(), mask=None):
    mode, operands = "", f"[%0], [%1, {registers(3, len(coordinates))}], [%2]"
    inputs = [f'"r"({to})', f'"l"(&{tensor_map})', f'"r"({bar})', *(f'"r"({x})' for x in coordinates)]
    if offsets:
        mode, operands = ".im2col", f"{operands}, {registers(len(inputs), len(offsets))}"
        inputs += [f'"h"((half){x})' for x in offsets]
    opcode = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    if mask is not None:
        opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, %{len(inputs)}"
        inputs.append(f'"h"((half){mask})')
    return f'asm volatile("{opcode} {operands};" :: {", ".join(inputs)} : "memory");'


def wgmma(columns, a, b):
    count = columns // 2
    sums = ", ".join(f'"+f"(c[{n}])' for n in range(count))
    return f"""asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {registers(0, count)}, "
        "%{count}, %{count + 1}, 1, 1, 1, 0, 0;" : {sums} : "l"({a}), "l"({b}));"""


def st_async(to, bar, *values):
    inputs = ", ".join(f'"f"({value})' for value in values)
    return f"""asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{len(values)}.f32 "
        "[%0], {registers(2, len(values))}, [%1];" :: "r"({to}), "r"({bar}), {inputs});"""


def kernel(body, pointers, maps=1, threads=384, cluster=2):
    """The mbarriers lie from `bar` on, and data from `data` on, which is byte 1024."""
    parameters = [pointers, *(f"const __grid_constant__ TensorMap map{n}" for n in range(maps))]
    return f"""{PRELUDE}
extern "C" __global__ void __launch_bounds__({threads}, 1) __cluster_dims__({cluster}, 1, 1)
subject({", ".join(parameters)}) {{
  extern __shared__ __align__(1024) unsigned char shared[];
  const unsigned bar = __cvta_generic_to_shared(shared), data = bar + 1024;
  const int t = threadIdx.x, warp = __shfl_sync(~0u, t / 32, 0), rank = blockIdx.x % {cluster};
  {body}
}}"""


def run(loaded, inputs, out, maps, **options):
    spans = [upload(array) for array in (*inputs, out)]
    launch(loaded, *spans, maps=maps, **{"grid": 2, "threads": 384, "shared": 16384, **options})
    return download(spans[-1], out.dtype).reshape(out.shape)


def tensor_map_of(array, box, argument=0, **windows):
    return TensorMap(argument, 0, array.shape[::-1], array.strides[-2::-1], box, **windows)


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.uint16).reshape(shape)


COPIES = [(axes, 0) for axes in range(2, 6)] + [(axes, axes - 2) for axes in range(3, 6)]
DUMP = kernel(
    "init(bar, 1); arrive_expect_tx(bar, at[1]);"
    + "".join(
        f"if (at[0] == {n}) "
        + tma_load(
            "data + 384", "map0", "bar", [f"at[{2 + i}]" for i in range(axes)], [f"at[{7 + i}]" for i in range(taps)]
        )
        for n, (axes, taps) in enumerate(COPIES)
    )
    + "wait(bar, 0); for (int i = 0; i < at[1] / 2; ++i) out[i] = ((half *)(shared + 1024 + 384))[i];",
    "const half *in, const int *at, half *out",
    cluster=1,
)


def loaded_rows(array, tensor_map, coordinates, offsets=()):
    """What one TMA load leaves at byte 384 of a swizzle's pattern, with the swizzle undone."""
    rows, chunks = np.prod(tensor_map.box[1:]), tensor_map.box[0] // 8
    at = np.zeros(10, np.int32)
    at[:2] = COPIES.index((len(coordinates), len(offsets))), rows * chunks * 16
    at[2 : 2 + len(coordinates)], at[7 : 7 + len(offsets)] = coordinates, offsets
    found = run(load(DUMP), (array, at), np.zeros((rows, chunks, 8), np.uint16), [tensor_map], grid=1, threads=1)
    row = np.arange(rows)[:, None]
    return found[row, np.arange(chunks) ^ (3 + row * chunks // 8) % chunks].reshape(rows, -1)


@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize("axes", [2, 3, 4, 5])
def test_a_box_is_swizzled_and_filled_with_zeros(axes, width):
    whole = numbered(*(3, 2, 4, 9, 48)[-axes:])
    array, box = whole[..., :43], (width, 7, 3, 2, 2)[:axes]
    for coordinates in (0, 0, 0, 0, 0), (-8, -3, 2, -1, 2), (32, 4, -1, 1, 1), (0, 20, 0, 0, 0):
        slices = [np.arange(start, start + size) for start, size in zip(coordinates, box, strict=False)][::-1]
        clamped = [np.clip(x, -1, size) + 1 for x, size in zip(slices, array.shape, strict=True)]
        expected = np.pad(array, 1)[np.ix_(*clamped)].reshape(-1, width)
        np.testing.assert_array_equal(loaded_rows(whole, tensor_map_of(array, box), coordinates[:axes]), expected)


@pytest.mark.parametrize(
    "image",  # For each axis, innermost first: its size, taps, step, dilation, and padding before and after.
    [
        [(19, 3, 2, 3, 4, 1)],
        [(7, 3, 1, 1, 1, 1), (5, 3, 1, 1, 1, 1)],
        [(10, 2, 3, 2, 0, 2), (7, 3, 2, 1, 2, 0)],
        [(5, 2, 2, 1, 1, 0), (3, 1, 1, 1, 0, 0), (4, 2, 1, 2, 1, 1)],
    ],
)
def test_im2col_gives_the_windows_of_a_convolution(image):
    sizes, taps, steps, dilations, before, after = map(np.array, zip(*image, strict=True))
    array, reach = numbered(2, *sizes[::-1], 24), (taps - 1) * dilations
    corners = {"steps": tuple(steps), "lower": tuple(-before), "upper": tuple(after - reach)}
    padded = np.pad(array, [(0, 0), *zip(before[::-1], after[::-1], strict=True), (0, 16)])
    counts = (sizes + before + after - reach - 1) // steps + 1
    for tap in itertools.product(*map(range, taps)):
        offsets = tap * dilations
        pixels = [offset + step * np.arange(count) for offset, step, count in zip(offsets, steps, counts, strict=True)]
        windows = padded[np.ix_(range(2), *pixels[::-1], range(8, 40))].reshape(-1, 32)
        for first in 0, 5, len(windows) - 3:
            batch, *place = np.unravel_index(first, (2, *counts[::-1]))
            coordinates = 8, *(place[::-1] * steps - before), batch
            actual = loaded_rows(array, tensor_map_of(array, (32, 24), **corners), coordinates, offsets)
            np.testing.assert_array_equal(actual, np.pad(windows, [(0, 24), (0, 0)])[first : first + 24])


PIPELINE_FAULTS = {
    "no wait for the copies": "too many arrivals",
    "a stage read too soon": "a race",
    "a stage released too soon": "a race",
    "sums read too soon": "a race",
    "no closing barrier": "accessed workgroup ., which has ended",
    "no opening barrier": "uninitialised .* mbarrier, at byte 0 of workgroup 1",
}


def pipeline(columns, swizzle):
    """Two workgroups of 64 rows each share the second operand. `*fault` counts from one in PIPELINE_FAULTS."""
    depth, stage = swizzle // 2, 8192 + 256 * swizzle
    return kernel(
        f"""const unsigned empty = bar + 16;
        if (t == 0) init(bar, 1), init(bar + 8, 1), init(empty, 8), init(empty + 8, 8), fence_init();
        __syncthreads();
        if (*fault != 6) cluster_sync();
        if (warp == 4) {{
          if (t != 128) return;
          asm volatile("prefetch.tensormap [%0];" :: "l"(&map0));
          asm volatile("griddepcontrol.wait;");
          for (int k = 0; k < 5; ++k) {{
            const unsigned to = data + k % 2 * {stage}, full = bar + k % 2 * 8;
            wait(empty + k % 2 * 8, k / 2 - 1);
            arrive_expect_tx(full, {(64 + columns) * swizzle});
            {tma_load("to", "map0", "full", [f"k * {depth}", "blockIdx.x * 64"])}
            if (rank == 0) {tma_load("to + 8192", "map1", "full", [f"k * {depth}", "0"], mask=3)}
          }}
          return;
        }}
        asm volatile("griddepcontrol.wait;");
        float c[{columns // 2}] = {{}};
        for (int k = 0; k < 5; ++k) {{
          const unsigned from = data + k % 2 * {stage};
          if (*fault != 1 && (*fault != 2 || k)) wait(bar + k % 2 * 8, k / 2);
          fence();
          for (int j = 0; j < {swizzle}; j += 32)
            {wgmma(columns, f"descriptor(from + j, {swizzle})", f"descriptor(from + 8192 + j, {swizzle})")}
          commit();
          if (*fault == 2) wait(bar + k % 2 * 8, k / 2);
          wgmma_wait<1>();
          const int done = *fault == 3 ? k : k - 1;
          if (done >= 0 && t % 32 < 2) arrive_in(empty + done % 2 * 8, t % 32);
        }}
        if (*fault != 4) wgmma_wait<0>();
        for (int i = 0; i < {columns // 2}; ++i) {{
          asm volatile("" : "+f"(c[i]) :: "memory");
          const int row = blockIdx.x * 64 + warp * 16 + t % 32 / 4 + i / 2 % 2 * 8;
          out[row * {columns} + i / 4 * 8 + t % 4 * 2 + i % 2] = c[i];
        }}
        wgmma_wait<0>();
        if (*fault != 5) cluster_sync();""",
        "const half *left, const half *right, const int *fault, float *out",
        maps=2,
    )


def multiply(columns, swizzle, fault=0):
    rng, depth = np.random.default_rng(0), 5 * swizzle // 2 - 8
    left, right = (rng.standard_normal((rows, depth)).astype(np.float16) for rows in (256, columns))
    maps = tensor_map_of(left, (swizzle // 2, 64)), tensor_map_of(right, (swizzle // 2, columns), argument=1)
    options = {"grid": 4, "threads": 160, "shared": 1024 + 2 * (8192 + 256 * swizzle), "dependent_launch": True}
    out = np.zeros((256, columns), np.float32)
    actual = run(load(pipeline(columns, swizzle)), (left, right, np.int32([fault])), out, maps, **options)
    return actual, left.astype(np.float64) @ right.T


@pytest.mark.parametrize(("columns", "swizzle"), [(8, 32), (72, 64), (256, 128)])
def test_a_pipeline_of_multicast_stages_multiplies(columns, swizzle):
    np.testing.assert_allclose(*multiply(columns, swizzle), atol=1e-4)


@pytest.mark.parametrize("name", PIPELINE_FAULTS)
def test_planted_fault_in_a_pipeline(name):
    with pytest.raises(SimulationError, match=PIPELINE_FAULTS[name]):
        multiply(8, 32, 1 + list(PIPELINE_FAULTS).index(name))


def test_st_async_exchanges_partial_sums_in_a_cluster():
    source = kernel(
        f"""if (t == 0) init(bar, 1), arrive_expect_tx(bar, 8 * 32 * 24), fence_init();
        cluster_sync();
        for (int owner = 0; owner < 8; ++owner) {{
          const float *x = in + ((rank * 8 + owner) * 32 + t) * 6;
          const unsigned to = mapa(data + (rank * 32 + t) * 32, owner), its_bar = mapa(bar, owner);
          {st_async("to", "its_bar", "x[0]", "x[1]", "x[2]", "x[3]")}
          {st_async("to + 16", "its_bar", "x[4]", "x[5]")}
        }}
        wait(bar, 0);
        for (int i = 0; i < 48; ++i)
          out[(rank * 32 + t) * 6 + i % 6] += ((float *)shared)[256 + i / 6 * 256 + t * 8 + i % 6];
        """,
        "const float *in, float *out",
        maps=0,
        cluster=8,
    )
    parts = numbered(8, 8, 32, 6).astype(np.float32)
    np.testing.assert_array_equal(run(load(source), [parts], 0 * parts[0], [], grid=8, threads=32), parts.sum(0))


def in_thread_0(body):
    return f"if (t == 0) {{ {body} }}"


def box(to="data", coordinates=(0, 0), tensor_map="map0", **options):
    return tma_load(to, tensor_map, "bar", coordinates, **options)


def wgmma_group(a="descriptor(data, 128)", before="fence();", after="commit(); wgmma_wait<0>();"):
    return f"{before} {wgmma(8, a, 'descriptor(data, 128)')} {after}"


# Each workgroup starts with one mbarrier, for one arrival. map0 is tiled, with boxes of 1024 bytes; map1 is im2col.
FAULTS = {
    "missing arrival": (
        "if (warp == 1) wait(bar, 0); else cluster_sync();",
        r"threads 0 to 31 of workgroup 0 wait in barrier\.cluster\.wait .* 64 more threads.*\n"
        r".*threads 32 to 63 of workgroup 0 wait in mbarrier\.try_wait.* byte 0, whose phase 0 lacks 1 of 1 arrivals",
    ),
    "missing bytes": (
        in_thread_0(f"arrive_expect_tx(bar, 1040); {box()} wait(bar, 0);"),
        "0 of 1 arrivals and 16 bytes",
    ),
    "extra arrival": (in_thread_0("arrive_expect_tx(bar, 16); arrive(bar);"), "too many arrivals"),
    "uninitialised barrier": ("wait(bar + 8, 1);", "uninitialised or overwritten mbarrier, at byte 8"),
    "overwritten barrier": (
        in_thread_0("shared[3] = 0; arrive(bar);"),
        "uninitialised or overwritten mbarrier, at byte 0",
    ),
    "barrier made twice": (in_thread_0("init(bar, 1);"), "barrier at byte 0 again"),
    "barrier for no one": (in_thread_0("init(bar + 8, in[0] - 1);"), "a count of 0"),
    "unpublished barrier": (
        in_thread_0("init(bar + 8, 1);")
        + "cluster_sync();"
        + in_thread_0("arrive_in(bar + 8, 1 - rank);")
        + "cluster_sync();",
        r"before a fence\.mbarrier_init",
    ),
    "local form, remote barrier": ("arrive(mapa(bar, 1 - rank));", "outside its own workgroup"),
    "no such rank": ("arrive_in(bar, 2);", "rank 2, in a cluster of 2"),
    "ended workgroup": (in_thread_0("arrive_in(bar, 1 - rank);"), "accessed workgroup ., which has ended"),
    "cluster wait in_thread_0": ("cluster_wait();", r"without a barrier\.cluster\.arrive"),
    "two cluster arrivals": ("cluster_arrive(); cluster_arrive();", r"again without a barrier\.cluster\.wait"),
    "barrier in another rank": (st_async("mapa(data, 1)", "mapa(bar, 0)", "1.f", "1.f"), "but an mbarrier in 0"),
    "tma_load in flight": (
        in_thread_0(f"arrive_expect_tx(bar, 1024); {box()}"),
        "copies in flight to it: .* byte 0 for cp.async.bulk",
    ),
    "misaligned box": (box("data + 64"), "misaligned shared address, byte 1088"),
    "box past shared": (box("bar + 15872"), "byte 15872 of shared memory, which has 16384 bytes"),
    "misaligned coordinate": (box(coordinates=(4, 0)), "misaligned first coordinate, 4"),
    "wrong kind of map": (box(coordinates=(0, 0, 0, 0), tensor_map="map1"), "a map of 4 axes, for im2col"),
    "not a map": (box(tensor_map="in[0]"), "not one of the kernel's tensor maps"),
    "window out of bounds": (
        box(coordinates=(0, -2, 0, 0), tensor_map="map1", offsets=(0, 0)),
        "coordinate -2 on axis 1",
    ),
    "offset out of range": (
        box(coordinates=(0, 0, 0, 0), tensor_map="map1", offsets=(0, 256)),
        "offset 256, outside 0 to 255",
    ),
    "multicast past the cluster": (box(mask=4), "rank 2, in a cluster of 2"),
    "no fence": (wgmma_group(before=""), r"without a wgmma\.fence"),
    "no commit": (wgmma_group(after="wgmma_wait<0>();"), r"no wgmma\.wait_group of warp 0"),
    "part of a warpgroup": (f"if (warp) {{ {wgmma_group()} }}", "warps 0 and 1 of one warpgroup differ"),
    "descriptor for each lane": (wgmma_group("descriptor(data + t % 2 * 32, 128)"), "differ between lanes"),
    "misaligned operand": (wgmma_group("descriptor(data + 128, 128)"), "misaligned operand, at byte 1152"),
    "operand past shared": (wgmma_group("descriptor(bar + 9216, 128)"), "byte 16384 of shared memory"),
    "no swizzle": (wgmma_group("descriptor(data, 128) << 2 >> 2"), "has no swizzle"),
    "too many registers": (
        "if (warp < 4) setmaxnreg_dec<40>(); else setmaxnreg_inc<240>();",
        "the totals exceed the workgroup's 64512",
    ),
    "an increase to fewer registers": ("setmaxnreg_inc<160>();", "160 registers, when it has 168"),
}
CORRECT = """if (warp < 4) { setmaxnreg_dec<40>(); return; }
  setmaxnreg_inc<232>();
  __syncthreads();
  out[blockIdx.x * 384 + t] = __shfl_sync(~0u, t, 3);"""
FAULTY = kernel(
    "float c[4] = {}; if (t == 0) init(bar, 1), fence_init(); cluster_sync();"
    + "".join(f"\nif (*which == {n}) {{ {body} }}" for n, (body, _) in enumerate([*FAULTS.values(), (CORRECT, "")])),
    "const half *in, const int *which, int *out",
    maps=2,
)
IMAGE = numbered(1, 4, 4, 64)
TILED_MAP = tensor_map_of(IMAGE.reshape(16, 64), (64, 8))
IM2COL_MAP = tensor_map_of(IMAGE, (64, 8), steps=(1, 1), lower=(-1, -1), upper=(-1, -1))


def run_faulty(name, maps=(TILED_MAP, IM2COL_MAP), **options):
    loaded = load(FAULTY, check_with_nvrtc=False)  # NVRTC refuses a wgmma that is misused like this.
    which = np.int32([[*FAULTS, "correct"].index(name)])
    return run(loaded, (IMAGE, which), np.zeros((2, 384), np.int32), maps, **options)


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault(name):
    with pytest.raises(SimulationError, match=FAULTS[name][1]):
        run_faulty(name)


def test_warpgroups_reallocate_registers_and_end_separately():
    thread = np.arange(384)
    np.testing.assert_array_equal(run_faulty("correct"), [(thread // 32 * 32 + 3) * (thread >= 128)] * 2)
    with pytest.raises(SimulationError, match="in a warpgroup of 32 threads"):
        run_faulty("correct", threads=160)


@pytest.mark.parametrize("name", ["tma_load in flight", "no commit"])
def test_a_thread_that_issues_tma_or_wgmma_must_wait_for_the_previous_kernel(name):
    with pytest.raises(SimulationError, match=r"ended without griddepcontrol\.wait"):
        run_faulty(name, dependent_launch=True)


@pytest.mark.parametrize(
    ("tensor_map", "changes", "message"),
    [
        (TILED_MAP, {"shape": (64,)}, "has 1 axes"),
        (TILED_MAP, {"shape": (64, 17)}, "reaches from byte 0 to 2176 of argument 0, which has 2048"),
        (TILED_MAP, {"offset": -16}, "reaches from byte -16"),
        (TILED_MAP, {"offset": 8}, "not a multiple of 16"),
        (TILED_MAP, {"argument": 3}, "the launch has 3"),
        (TILED_MAP, {"strides": (120,)}, "multiple of 16 bytes"),
        (TILED_MAP, {"box": (64, 257)}, "must be 1 to 256"),
        (TILED_MAP, {"box": (48, 8)}, "rows of 96 bytes"),
        (IM2COL_MAP, {"steps": (9, 1)}, "must be 1 to 8"),
        (IM2COL_MAP, {"lower": (-129, 0)}, "must be -128 to 127"),
        (IM2COL_MAP, {"upper": (0,)}, "takes 2 numbers"),
        (IM2COL_MAP, {"upper": (0, -5)}, "no windows"),
    ],
)
def test_impossible_maps_are_refused(tensor_map, changes, message):
    with pytest.raises(SimulationError, match=f"tensor map 1 .*{message}"):
        run_faulty("correct", (TILED_MAP, dataclasses.replace(tensor_map, **changes)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"grid": 3}, "don't make clusters of 2"), ({"maps": ()}, "0 tensor maps, and must have 2")],
)
def test_impossible_launches_are_refused(options, message):
    with pytest.raises(SimulationError, match=message):
        run_faulty("correct", **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("{%0, %1,", "{%1, %0,", "of one array"), ("1, 0, 0;", "1, 1, 0;", "not transposed")],
)
def test_other_forms_of_wgmma_are_refused(old, new, message):
    with pytest.raises(ToolchainError, match=message):
        DEVICE.build(kernel(wgmma_group().replace(old, new), "float *c"), TARGET)
