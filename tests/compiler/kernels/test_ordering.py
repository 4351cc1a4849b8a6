"""Scans, TopK and the scatters, against NumPy and plain loops."""

from contextlib import closing

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import assert_close
from trivet.compiler.frontend import read_model
from trivet.compiler.pipeline import tasks_of
from trivet.errors import InputError, ModelError
from trivet.runtime import Executable
from trivet.targets import named

CPU = BACKENDS["cpu"]
COMBINE = dict(none=lambda _, new: new, add=np.add, mul=np.multiply, max=np.maximum, min=np.minimum)


def model_of(nodes, feeds, expected, weights=(), opset=26):
    def declare(arrays):
        return [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in arrays]

    graph = parser.parse_graph(f"case () => () {{ {nodes.replace(';', ' ')} }}")
    graph.input.extend(declare(feeds.items()))
    graph.output.extend(declare(expected.items()))
    graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in dict(weights).items())
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def check(backend, nodes, feeds, expected, weights=(), error=0, opset=26):
    outputs, plan = backend.run(model_of(nodes, feeds, expected, weights, opset), feeds)
    for name, array in expected.items():
        assert_close(outputs[name], array, error)
    return plan


def numbers(shape, dtype=np.float32, most=9, seed=0):
    """Small whole numbers, so that there are ties and sums are exact."""
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(dtype)


def scanned(x, axis, function, exclusive, reverse):
    x = np.flip(x, axis) if reverse else x
    y = function.accumulate(np.insert(x, 0, function.identity, axis), axis, x.dtype)
    y = np.delete(y, -1 if exclusive else 0, axis)
    return np.flip(y, axis) if reverse else y


SCANS = [((3, 1300), 1, np.float16, 0, 0), ((37, 5, 6), 0, np.int64, 1, 1)]


@pytest.mark.parametrize(("shape", "axis", "dtype", "exclusive", "reverse"), SCANS)
def test_running_sum(backend, shape, axis, dtype, exclusive, reverse):
    x = numbers(shape, dtype)
    nodes = f"s = CumSum<exclusive={exclusive}, reverse={reverse}>(x, axis); y = Neg(s)"
    check(backend, nodes, dict(x=x), dict(y=-scanned(x, axis, np.add, exclusive, reverse)), dict(axis=axis))


@pytest.mark.parametrize(("length", "exclusive", "reverse"), [(45, 1, 0), (66000, 0, 1)])
def test_running_product_of_an_input_and_of_a_constant(length, exclusive, reverse):
    x = np.where(numbers((2, length)) < 0, -1, 1).astype(np.float32)
    x[:, :9] *= 2
    op, y = f"CumProd<exclusive={exclusive}, reverse={reverse}>", scanned(x, 1, np.multiply, exclusive, reverse)
    check(CPU, f"y0 = {op}(x, axis); y1 = {op}(w, axis)", dict(x=x), dict(y0=y, y1=y), dict(axis=1, w=x))


def top(x, k, axis, largest):
    """Python's sort is stable even in reverse."""

    def order(line):
        return sorted(
            range(len(line)), key=lambda i: (line[i] != line[i], line[i] == line[i] and line[i]), reverse=largest
        )[:k]

    indices = np.apply_along_axis(lambda line: np.array(order(line.tolist()), np.int64), axis, x)
    return dict(y0=np.take_along_axis(x, indices, axis), y1=indices)


@pytest.mark.parametrize(
    ("shape", "axis", "k", "dtype", "largest"),
    [((2, 700), 1, 90, np.float32, True), ((2, 9, 3), 1, 9, np.int64, False)],
)
def test_top_k_breaks_ties_by_index_and_puts_nan_highest(backend, shape, axis, k, dtype, largest):
    x = numbers(shape, dtype) * (1 << 33 if dtype is np.int64 else 1)
    if dtype is not np.int64:
        x.flat[::23], x.flat[5::31], x.flat[7::29] = np.nan, np.inf, -np.inf
    nodes = f"y0, y1 = TopK<axis={axis}, largest={int(largest)}>(x, k)"
    check(backend, nodes, dict(x=x), top(x, k, axis, largest), dict(k=[k]))


@pytest.mark.parametrize(
    ("length", "k", "largest"), [(8400, 300, True), (50257, 50, False), (1, 1, True), (5, 0, True)]
)
def test_top_k_at_real_sizes_takes_few_launches(length, k, largest):
    x = numbers((1, length), most=3000)
    x[:, 4::997] = np.nan
    nodes, expected = f"y0, y1 = TopK<largest={int(largest)}>(x, k)", top(x, k, 1, largest)
    assert len(check(CPU, nodes, dict(x=x), expected, dict(k=[k])).launches) <= 6
    check(CPU, nodes, {}, expected, dict(k=[k], x=x))


def scattered(data, places, updates, reduction):
    """One update after another, at the index that `places` gives for each of its own."""
    result, given = data.copy(), {}
    for source, place in places:
        given.setdefault(tuple(i % size for i, size in zip(place, data.shape, strict=False)), []).append(
            updates[source]
        )
    for place, values in given.items():
        if reduction == "mean":
            total = sum(np.asarray(value).astype(object) for value in (data[place], *values))
            result[place] = total / (len(values) + 1) if data.dtype.kind == "f" else total // (len(values) + 1)
        for value in values if reduction != "mean" else ():
            result[place] = COMBINE[reduction](result[place], value)
    return result


def by_elements(table, axis):
    return [(i, (*i[:axis], table[i], *i[axis + 1 :])) for i in np.ndindex(table.shape)]


def by_slices(table):
    return [(i, table[i]) for i in np.ndindex(table.shape[:-1])]


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_repeated_updates_are_combined_in_order_bit_for_bit(backend, reduction):
    rng = np.random.default_rng(0)
    x, u, v = (rng.standard_normal(shape, np.float32) for shape in [(5, 7, 4), (4, 70, 3), (2, 9, 4)])
    i, j = rng.integers(-6, 6, u.shape, np.int32), rng.integers(-2, 2, (2, 9, 2))
    nodes = f"""y0 = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)
        y1 = ScatterND<reduction="{reduction}">(x, j, v)"""
    expected = dict(y0=scattered(x, by_elements(i, 1), u, reduction), y1=scattered(x, by_slices(j), v, reduction))
    check(backend, nodes, dict(x=x, i=i, j=j, u=u, v=v), expected)


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("mul", np.int32), ("max", np.uint8), ("add", bool), ("mean", np.float32), ("mean", np.int64), ("none", np.int8)],
)
def test_other_reductions_with_given_and_constant_indices(reduction, dtype):
    x, u, i = numbers((6, 3), dtype), numbers((8, 3), dtype, seed=1), numbers((8, 1), np.int64, most=2)
    if dtype is np.int64:
        x, u = x * 10**18, u * 10**18
    op, y = f'ScatterND<reduction="{reduction}">', scattered(x, by_slices(i), u, reduction)
    nodes = f"""y0 = {op}(x, i, u); y1 = {op}(x, known, u); wide = Expand(i, shape)
        y2 = ScatterElements<reduction="{reduction}">(x, wide, u)"""
    error = 1e-6 * (reduction == "mean")
    check(CPU, nodes, dict(x=x, i=i, u=u), dict(y0=y, y1=y, y2=y), dict(known=i, shape=[8, 3]), error)


def test_the_oldest_scatter_and_a_scatter_of_nothing():
    x, u, i = numbers((3, 5)), numbers((1, 2), seed=1), np.array([[4, 1]])
    feeds, y = dict(x=x, i=i, u=u, j=i[:0], v=u[:0]), scattered(x, by_elements(i, 1), u, "none")
    check(CPU, "y0 = Scatter<axis=1>(x, i, u); y1 = Scatter(x, j, v)", feeds, dict(y0=y, y1=x), opset=10)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [6, 0]), ("circular", [25, 4])])
def test_tensor_scatter(mode, starts):
    cache, update = numbers((2, 2, 9, 8)), numbers((2, 2, 3, 8), seed=1)
    y = cache.copy()
    for batch, start in enumerate(starts):
        y[batch][:, (start + np.arange(3)) % 9] = update[batch]
    feeds = dict(cache=cache, update=update, starts=np.array(starts))
    check(CPU, f'y = TensorScatter<mode="{mode}">(cache, update, starts)', feeds, dict(y=y))


def test_a_scatter_into_a_large_cache_copies_it_once():
    cache = np.broadcast_to(np.float16(0), (8, 4096, 1024))
    feeds = dict(x=cache, i=np.zeros((8, 2), np.int64), u=cache[:, 0])
    graph = read_model(model_of("y = ScatterND(x, i, u)", feeds, dict(y=cache))).to_graph(
        {name: array.shape for name, array in feeds.items()}
    )
    *small, copy = tasks_of(graph, named("sm_90"), None)
    assert copy.problem.template == "map"
    assert sum(task.traffic_bytes for task in small) < cache.nbytes / 100


def test_launches_can_be_run_again():
    x, i = numbers((80,)), numbers((80,), np.int64)
    nodes = 's = CumSum(x, axis); t, order = TopK(s, k); y = ScatterElements<reduction="add">(x, i, t)'
    y = scattered(x, by_elements(i, 0), np.sort(x.cumsum())[::-1], "add")
    feeds = dict(x=x, i=i)
    with CPU.open() as device:
        artifact = CPU.compile(device, model_of(nodes, feeds, dict(y=y), dict(axis=0, k=[80])), feeds)
        with closing(Executable(device, artifact, artifact.plans[0])) as executable:
            executable.time_launches()
            assert_close(executable.run(feeds)["y"], y, 0)


def test_the_vendors_compilers_build_every_template():
    x, i = numbers((3, 80), np.float16), numbers((3, 70), np.int64)
    nodes = 's = CumSum(x, axis); t, order = TopK(s, k); y = ScatterElements<axis=1, reduction="add">(x, i, t)'
    artifact = trivet.compile(model_of(nodes, dict(x=x, i=i), dict(y=x), dict(axis=1, k=[70])), ["sm_90", "gfx942"])
    for plan in artifact.plans:
        assert {launch.template for launch in plan.launches} >= {"scan", "merge", "tally", "accumulate"}
    assert all(binary.startswith(b"\x7fELF") for binary in artifact.binaries.values())


BAD_INDICES = [
    ("y = Gather(x, i)", [[0, 5]], (1, 2, 3)),
    ("j = Cast<to=6>(i); k = Transpose(j); y = Gather<axis=1>(x, k)", [[-4, 0]], (5, 2, 1)),
    ("y = GatherElements<axis=1>(x, i)", [[2, 3]], (1, 2)),
    ("y = GatherND(x, i)", [[4, 2], [3, 3]], (2,)),
    ("y = ScatterElements(x, i, x)", np.full((5, 3), 2**40), (5, 3)),
    ("y = ScatterND(x, i, x)", [[0], [1], [2], [3], [-6]], (5, 3)),
    ("y = TensorScatter<axis=1>(x, x, i)", [0, 0, 1, 0, 0], (5, 3)),
    ('y = TensorScatter<axis=1, mode="circular">(x, x, i)', [0, 0, -1, 7, 0], (5, 3)),
    ("y = TensorScatter<axis=1>(x, x, i)", [0, 0, -1, 0, 0], (5, 3)),
]


@pytest.mark.parametrize(("nodes", "indices", "shape"), BAD_INDICES)
def test_an_index_out_of_range_is_refused_in_an_input_or_a_constant(nodes, indices, shape, tmp_path):
    x, i, outputs = numbers((5, 3)), np.array(indices), dict(y=numbers(shape))
    trivet.compile(model_of(nodes, dict(x=x, i=i), outputs), ["cpu"]).save(tmp_path / "model.trivet")
    with trivet.load(tmp_path / "model.trivet", "cpu") as session:
        with pytest.raises(InputError, match="node 'y' got the index"):
            session.run(dict(x=x, i=i))
        assert session.run(dict(x=x, i=0 * i))["y"].shape == shape
    with pytest.raises(ModelError, match="out of range"):
        trivet.compile(model_of(nodes, dict(x=x), outputs, dict(i=i)), ["cpu"])
