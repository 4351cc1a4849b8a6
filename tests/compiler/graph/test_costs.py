"""Stores, layouts and types that are chosen by their cost. Each plan's structure is checked, and a small one is run."""

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import Case, assert_close
from trivet.compiler.frontend import read_model
from trivet.compiler.ir import stride
from trivet.compiler.pipeline import tasks_of
from trivet.targets import named

CPU, HOPPER = BACKENDS["cpu"], BACKENDS["sm_90"]


def problems(case, precision="fp16", **shapes):
    """The case's problems on Hopper, at other sizes if those are given."""
    model = type(case.model).FromString(case.model.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()
    graph = read_model(model).to_graph({name: x.shape for name, x in case.feeds.items()} | shapes)
    return [task.problem for task in tasks_of(graph, named("sm_90"), precision)]


def templates(case, **shapes):
    return [problem.template for problem in problems(case, **shapes)]


def matmuls(case, **shapes):
    return [problem for problem in problems(case, **shapes) if problem.template == "contract"]


def group_norm(image, groups, channels, bias=0.0):
    """A convolution, and a GroupNorm as PyTorch exports it."""
    nodes = """c = Conv(x, w, b); r = Reshape(c, grouped); n = InstanceNormalization(r, ones, zeros)
        s = Shape(c); u = Reshape(n, s); m = Mul(u, gamma); y = Add(m, gamma)"""
    spatial = (1,) * len(image)
    weights = dict(w=(channels, 8, *spatial), b=np.full(channels, bias, np.float32), gamma=(channels, *spatial))
    weights |= dict(grouped=[0, groups, -1], ones=np.ones(groups, np.float32), zeros=np.zeros(groups, np.float32))
    return Case(nodes, dict(x=(2, 8, *image)), weights)


@pytest.mark.parametrize(("image", "groups", "channels"), [((64, 65), 2, 8), ((4099,), 8, 8), ((9, 7), 2, 20)])
def test_group_norm_of_a_channels_last_image(backend, image, groups, channels):
    group_norm(image, groups, channels).check(backend)


def test_group_norm_reads_whole_pixels_once_and_stays_in_halves():
    *_, pieces, merge, apply = problems(group_norm((4, 4), 32, 128), x=(1, 8, 512, 512))
    assert (pieces.template, merge.template, apply.template) == ("reduce", "reduce", "map")
    assert pieces.column_major
    assert pieces.parameters[0].dtype.is_half
    assert merge.sizes[0] == 32


def test_merged_moments_keep_a_small_variance_beside_a_large_mean():
    case = group_norm((70, 61), 2, 8, bias=1000.0)
    weights = {x.name: np.frombuffer(x.raw_data, np.float32) for x in case.model.graph.initializer}
    image = np.einsum("nchw,oc->nohw", case.feeds["x"], weights["w"].reshape(8, 8), dtype=np.float64)
    rows, gamma = image.reshape(2, 2, -1), weights["gamma"].reshape(8, 1, 1)
    normal = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    expected = (normal.reshape(image.shape) * gamma + gamma).astype(np.float32)
    assert_close(CPU.run(case.model, case.feeds, None)[0]["y"], expected, 1e-4)


@pytest.mark.parametrize(
    "node", ["ReduceMean(c, axes)", "ReduceMax(c, axes)", "Softmax<axis=2>(c)", "CumSum<reverse=1>(c, two)"]
)
def test_long_interleaved_rows(node):
    case = Case(f"c = Conv(x, w); y = {node}", dict(x=(2, 3, 8201)), dict(w=(8, 3, 1), axes=[2], two=2))
    assert sum(launch.template in ("reduce", "scan") for launch in case.check(CPU).launches) > 1


HUGE_CONSTANTS = {
    "a count": (True, "s = ReduceSum(a, axes); m = Div(s, huge); b = Sub(a, m)"),
    "limits": (True, "b = Clip(a, lowest, huge)"),
    "a lower limit": (True, "b = Max(lowest, a)"),
    "an upper limit": (True, "b = Min(a, huge)"),
    "a gate": (True, "m = Mul(a, huge); b = Sigmoid(m)"),
    "a clipped product": (True, "m = Mul(a, huge); b = Clip(m, minus_one, one)"),
    "a floor": (False, "b = Max(a, huge)"),
    "a ceiling": (False, "b = Clip(a, lowest, lowest)"),
    "a factor": (False, "b = Mul(a, huge)"),
    "a quotient that would underflow": (False, "b = Div(a, huge)"),
}


@pytest.mark.parametrize("name", HUGE_CONSTANTS)
def test_a_huge_constant_keeps_in_fp32_only_what_it_can_reach(name):
    halves, nodes = HUGE_CONSTANTS[name]
    weights = dict(w=(8, 8), axes=[1], huge=1e6, lowest=-3e30, one=1.0, minus_one=-1.0)
    case = Case(f"a = MatMul(x, w); {nodes}; y = MatMul(b, w)", dict(x=(5, 8)), weights)
    assert matmuls(case)[-1].dtype.is_half == halves
    case.check(CPU, "fp16")


VIEWS = {
    "upsampled": 'v = Resize(c, "", scales)',
    "reflected": 'v = Pad<mode="reflect">(c, pads)',
    "shuffled": "s = Reshape(c, pairs); t = Transpose<perm=[0,2,1,3]>(s); z = Shape(c); v = Reshape(t, z)",
    "with a border": "v = Pad(c, pads)",
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_large_convolution_reads_a_strided_image(name):
    weights = dict(first=(64, 8, 1, 1), w=(128, 64, 3, 3), scales=np.float32([1, 1, 2, 2]), pairs=[0, 2, 32, -1])
    nodes = f"c = Conv(x, first); {VIEWS[name]}; y = Conv<pads=[1,0,0,1]>(v, w)"
    case = Case(nodes, dict(x=(1, 8, 5, 6)), weights | dict(pads=[0, 0, 1, 0, 0, 0, 2, 1]))
    assert matmuls(case, x=(8, 8, 64, 64))[-1].tma_operands
    assert (templates(case, x=(8, 8, 64, 64))[-2] == "contract") == (name in ("shuffled", "with a border"))
    case.check(HOPPER, "fp16")


def test_a_small_view_is_not_copied():
    nodes = 'c = Conv(x, w); v = Resize(c, "", scales); y = Conv(v, w)'
    case = Case(nodes, dict(x=(1, 8, 4, 4)), dict(w=(8, 8, 3, 3), scales=np.float32([1, 1, 2, 2])))
    assert templates(case)[-2:] == ["contract", "contract"]


def test_tokens_that_are_folded_from_patches_keep_their_channels_adjacent():
    nodes = """c = Conv(x, first); a = Reshape(c, patches); t = Transpose<perm=[0,2,1,3]>(a); b = Reshape(t, planes)
        u = Transpose<perm=[0,3,2,1]>(b); tokens = Reshape(u, rows); n = LayerNormalization(tokens, gamma)
        m = MatMul(n, w); r = Add(tokens, m); k = LayerNormalization(r, gamma); y = MatMul(k, w)"""
    weights = dict(patches=[-1, 2, 3, 2], planes=[2, 16, 6, 4], rows=[8, 6, 16], first=(16, 8, 1, 1))
    case = Case(nodes, dict(x=(2, 8, 4, 6)), weights | dict(w=(16, 16), gamma=(16,)))
    assert templates(case)[1:] == ["contract", "reduce", "contract", "reduce", "contract"]
    assert all(problem.tma_operands for problem in matmuls(case))
    case.check(HOPPER, "fp16")


@pytest.mark.parametrize("second", ["Conv<pads=[1,1,1,1]>(r, w)", "Conv<strides=[2,1]>(r, w)"])
def test_an_odd_number_of_channels_is_padded_by_the_layer_that_computes_them(backend, second):
    nodes = f"c = Conv(x, first, b); e = Exp(c); r = Mul(e, gain); y = {second}"
    weights = dict(first=np.full((13, 8, 1, 1), 0.1, np.float32), b=(13,), gain=(13, 1, 1), w=(5, 13, 3, 3))
    case = Case(nodes, dict(x=(2, 8, 5, 6)), weights)
    first, last = problems(case)[-2:]
    assert (first.shape.n, last.shape.k, bool(last.tma_operands)) == (16, 9 * 16, True)
    case.check(backend, "fp16")


def test_a_roll_costs_no_kernel(backend):
    nodes = """a = MatMul(x, w); p = Slice(a, two, end, one); q = Slice(a, zero, two, one); r = Concat<axis=1>(p, q)
        y = Add(r, x)"""
    case = Case(nodes, dict(x=(2, 7, 8)), dict(w=(8, 8), zero=[0], one=[1], two=[2], end=[99]))
    assert len(case.check(backend).launches) == 1


def test_rotary_embeddings_are_one_matmul_and_a_map_each(backend):
    rotate = """{0} = MatMul(x, w{0}); {0}1 = Slice({0}, zero, half, last); {0}2 = Slice({0}, half, end, last)
        {0}n = Neg({0}2); {0}r = Concat<axis=-1>({0}n, {0}1); {0}c = Mul({0}, cos); {0}s = Mul({0}r, sin)
        {1} = Add({0}c, {0}s);"""
    weights = dict(wq=(8, 32), wk=(8, 32), cos=(5, 32), sin=(5, 32), zero=[0], half=[16], end=[32], last=[-1])
    case = Case(rotate.format("q", "y0") + rotate.format("k", "y1"), dict(x=(5, 8)), weights)
    assert [launch.template for launch in case.check(backend).launches] == ["contract", "map", "map"]


def test_a_square_is_not_stored_beside_its_root():
    nodes = "a = MatMul(x, w); s = Mul(a, a); n = ReduceSum(s, axes); y = Div(a, n)"
    case = Case(nodes, dict(x=(5, 8)), dict(w=(8, 8), axes=[0]))
    assert len(matmuls(case)[0].store.stores) == 1
    case.check(CPU)


def test_what_a_broadcast_would_compute_very_often_is_stored():
    case = Case("e = Erf(g); y = Mul(x, e)", dict(x=(3, 64), g=(64,)))
    assert (templates(case), templates(case, x=(100_000, 64))) == (["map"], ["map", "map"])


@pytest.mark.parametrize(("depth", "groups"), [(4, 8), (8, 2), (24, 2)])
def test_narrow_groups_are_merged_and_a_nan_spreads_no_further(backend, depth, groups):
    channels, x = depth * groups, np.random.default_rng(0).standard_normal((1, 8, 6, 7), np.float32)
    x[0, 3, 0, 1] = np.nan
    nodes = f"c = Conv(x, first); s = Sigmoid(c); y = Conv<group={groups}, pads=[1,1,1,1]>(s, w)"
    case = Case(nodes, dict(x=x), dict(first=(channels, 8, 1, 1), w=(channels, depth, 3, 3)))
    assert matmuls(case)[-1].shape.k % 16 == 0
    case.check(backend, "fp16")


@pytest.mark.parametrize("before", ["s = Identity(x)", "c = Conv(x, first); s = Sqrt(c)"])
def test_groups_stay_apart_where_one_channel_can_be_nan(before):
    x = np.ones((1, 16, 4, 4), np.float32)
    x[0, 5, 0, 0] = -1 if "Sqrt" in before else np.nan
    weights = dict(first=np.eye(16, dtype=np.float32)[..., None, None], w=(16, 4, 3, 3))
    Case(f"{before}; y = Conv<group=4>(s, w)", dict(x=x), weights).check(HOPPER, "fp16")


@pytest.mark.parametrize(("gain", "folds"), [(1.0, True), (1e-6, False)])
def test_a_batch_norm_folds_into_weights_that_halves_can_still_hold(gain, folds):
    nodes = "c = Conv(x, w, b); n = BatchNormalization(c, gamma, beta, mean, variance); y = Relu(n)"
    gamma, variance = np.float32([1, -2, 0.5, 0, 3]) * gain, np.float32([1, 2, 3, 4, 5])
    weights = dict(w=(5, 8, 3, 3), b=(5,), gamma=gamma, beta=gamma[::-1], mean=(5,), variance=variance)
    case = Case(nodes, dict(x=(2, 8, 4, 5)), weights)
    assert (len(matmuls(case)[0].parameters) == 4) == folds  # An image, weights, a bias and a result.
    case.check(CPU)
    case.check(HOPPER, "fp16")


def stores_columns_adjacently(problem):
    return all(stride(store.place.index, problem.store.parameters[2]) == 1 for store in problem.store.stores)


def test_a_pixel_shuffle_reorders_the_weights(backend):
    nodes = """c = Conv(x, first, b); d = DepthToSpace<blocksize=2, mode="CRD">(c); r = PRelu(d, slope)
        y = Conv(r, w)"""
    case = Case(nodes, dict(x=(2, 8, 3, 4)), dict(first=(64, 8, 1, 1), b=(64,), slope=(16, 1, 1), w=(3, 16, 3, 3)))
    assert stores_columns_adjacently(matmuls(case)[0])
    case.check(backend)


def test_mixing_tokens_swaps_the_operands(backend):
    nodes = """a = MatMul(x, w); t = Transpose<perm=[0,2,1]>(a); m = MatMul(t, mix); s = Add(m, b)
        u = Transpose<perm=[0,2,1]>(s); y = Add(a, u)"""
    case = Case(nodes, dict(x=(2, 9, 8)), dict(w=(8, 16), mix=(9, 9), b=(9,)))
    assert stores_columns_adjacently(matmuls(case)[-1])
    case.check(backend)


def test_values_times_transposed_weights_is_attention(backend):
    nodes = """t = Transpose<perm=[0,2,1]>(q); s = MatMul(t, k); p = Softmax(s); u = Transpose<perm=[0,2,1]>(p)
        y = MatMul(v, u)"""
    case = Case(nodes, dict(q=(2, 8, 11), k=(2, 8, 13), v=(2, 16, 13)))
    assert [launch.template for launch in case.check(backend).launches] == ["attention"]


def test_odd_channels_are_padded_through_a_depthwise_convolution():
    nodes = "c = Conv(x, first); d = Conv<group=13, pads=[1,1,1,1]>(c, taps); q = Div(d, gain); y = Conv(q, w)"
    weights = dict(first=(13, 8, 1, 1), taps=(13, 1, 3, 3), gain=np.full((13, 1, 1), 2, np.float32), w=(5, 13, 1, 1))
    case = Case(nodes, dict(x=(2, 8, 5, 6)), weights)
    assert [problem.shape.k for problem in matmuls(case)] == [8, 16]
    case.check(HOPPER, "fp16")


@pytest.mark.parametrize("chip", ["cpu", "sm_90"])
def test_a_large_depthwise_window_shares_its_loads(chip):
    case = Case("y = Conv<group=64, pads=[4,4,4,4]>(x, w)", dict(x=(1, 64, 28, 37)), dict(w=(64, 1, 9, 9)))
    assert case.check(BACKENDS[chip]).launches[-1].template == "stencil"
    assert problems(case)[-1].schedules(named("sm_90"))[0].windows_per_thread > 1


def test_a_model_in_halves_needs_no_precision_for_its_operands_to_be_aligned(backend):
    rng = np.random.default_rng(0)
    x, first, w = (rng.standard_normal(s).astype(np.float16) for s in [(1, 3, 9, 12), (12, 3, 4, 4), (5, 12, 1, 1)])
    case = Case("c = Conv<strides=[2,2]>(x, first); y = Conv(c, w)", dict(x=x), dict(first=first, w=w))
    assert matmuls(case, precision=None)[-1].tma_operands
    case.check(backend)


def test_a_doubled_image_is_convolved_at_its_own_size(backend):
    nodes = 'c = Conv(x, first); u = Resize(c, "", scales); d = Conv<pads=[1,1,1,1]>(u, w, b); y = Relu(d)'
    weights = dict(first=(8, 8, 1, 1), scales=np.float32([1, 1, 2, 2]), w=(64, 8, 3, 3), b=(64,))
    case = Case(nodes, dict(x=(2, 8, 3, 5)), weights)
    assert matmuls(case)[-1].shape == (1, 2 * 4 * 6, 4 * 64, 4 * 8)
    case.check(backend, "fp16")


def test_the_pieces_of_a_ragged_concat_are_stored_aligned():
    nodes = "c = Conv(x, first); j = Concat<axis=1>(z, c); y = Conv<pads=[1,1,1,1]>(j, w)"
    case = Case(nodes, dict(x=(1, 8, 4, 4), z=(1, 3, 4, 4)), dict(first=(32, 8, 1, 1), w=(128, 35, 3, 3)))
    first, last = matmuls(case, x=(8, 8, 64, 64), z=(8, 3, 64, 64))
    assert stride(first.store.stores[0].place.index, first.store.parameters[1]) == 32
    assert last.tma_operands


def test_sampling_coordinates_keep_their_digits():
    x, grid = np.random.default_rng(0).standard_normal((1, 2, 2, 5000), np.float32), np.zeros((1, 1, 40, 2), np.float32)
    grid[..., 0] = np.linspace(0, 0.9, 40)
    inputs, w = dict(x=x, flow=np.ones((1, 1, 40, 3), np.float32)), np.full((3, 2), 2**-9, np.float32)
    case = Case("p = MatMul(flow, w); g = Add(grid, p); y = GridSample(x, g)", inputs, dict(grid=grid, w=w))
    assert_close(CPU.run(case.model, case.feeds, "fp16")[0]["y"], case.expected["y"], 2e-3)


@pytest.mark.parametrize("steps", [["Tanh(t{})"], ["Transpose(t{})", "Pad(t{}, shift)"]])
def test_a_very_long_chain_between_matmuls(steps):
    chain = "".join(f"t{i + 1} = {steps[i % len(steps)].format(i)};" for i in range(1200))
    weights = dict(w=(13, 13), shift=[1, 0, -1, 0])
    assert len(matmuls(Case(f"t0 = MatMul(x, w); {chain} y = MatMul(t1200, w)", dict(x=(13, 13)), weights))) == 2


def test_a_dynamic_convolution_is_one_reduction_along_the_channels(backend):
    nodes = """a = MatMul(x, w); t = Transpose<perm=[0,2,1]>(a); g = Gather<axis=2>(t, windows)
        u = Transpose<perm=[0,2,1,3]>(g); r = Reshape(u, heads); y = MatMul(r, taps)"""
    weights = dict(w=(8, 32), windows=np.arange(64)[:, None] + np.arange(3), heads=[-1, 16, 3])
    case = Case(nodes, dict(x=(2, 66, 8), taps=(256, 3, 1)), weights)
    *_, projection, last = problems(case)
    assert (projection.template, last.template, last.column_major) == ("contract", "reduce", True)
    case.check(backend)
