"""Quantised weights of float matmuls and of embeddings stay packed, on every back end."""

import ml_dtypes
import numpy as np
import pytest

from tests.helpers.backends import BACKENDS, Cpu
from tests.helpers.microsoft import Model, below, floats, integers
from tests.helpers.packed import n_bits_layer, n_bits_weights
from trivet.compiler.graph import ops
from trivet.compiler.ir import Var, evaluate
from trivet.compiler.kernels.contract import ContractProblem
from trivet.targets import named


def dequantised(nodes, codes, scales, zeros, plain, rows=40):
    """`nodes` make `w` of the three operands. It must be `plain`, which is the oracle's weight."""
    weights = dict(codes=codes, scales=scales, zeros=zeros, plain=plain.astype(np.float32))
    meaning = "y = MatMul(x, plain)"
    return Model(f"{nodes}; y = MatMul(x, w)", dict(x=(rows, len(plain))), weights, meaning=meaning, opset=23)


def blocked(dtype, k, n, block, axis=0):
    least, most = (
        (-6, 6) if "float" in np.dtype(dtype).name else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    )
    grid = [k, n]
    grid[axis] = -(-grid[axis] // block)
    codes, scales = integers(least, most + 1, k, n, dtype=dtype), floats(*grid, deviation=1 / most)
    zeros = np.zeros(grid, dtype) if "float" in np.dtype(dtype).name else integers(least, most + 1, *grid, dtype=dtype)
    scale, zero = (x.astype(np.float32).repeat(block, axis)[:k, :n] for x in (scales, zeros))
    node = f"w = DequantizeLinear<axis={axis}, block_size={block}>(codes, scales, zeros)"
    return dequantised(node, codes, scales, zeros, (codes.astype(np.float32) - zero) * scale)


def per_channel(dtype):
    codes, scales, zeros = integers(-8, 8, 24, 72, dtype=dtype), floats(24), integers(-2, 2, 24, dtype=dtype)
    plain = ((codes.astype(np.float32).T - zeros.astype(np.float32)) * scales).astype(np.float32)
    return dequantised(
        "d = DequantizeLinear<axis=0>(codes, scales, zeros); w = Transpose(d)", codes, scales, zeros, plain
    )


def per_tensor():
    codes = integers(0, 256, 64, 24, dtype=np.uint8)
    plain = (codes - np.float32(120)) * np.float32(0.01)
    return dequantised("w = DequantizeLinear(codes, scales, zeros)", codes, np.float32(0.01), np.uint8(120), plain)


MODELS = {
    "4 bits": lambda: n_bits_layer([40], 40, 256),
    "4 bits, ragged": lambda: n_bits_layer([35], 21, 75, block=16, zeros="packed"),
    "4 bits, float zero points": lambda: n_bits_layer([33], 24, 192, block=64, zeros="floats"),
    "2 bits": lambda: n_bits_layer([40], 16, 256, bits=2, block=128, zeros="packed"),
    "8 bits": lambda: n_bits_layer([40], 24, 160, bits=8, zeros="packed"),
    "int4": lambda: blocked(ml_dtypes.int4, 100, 24, 32),
    "uint4, an odd block": lambda: blocked(ml_dtypes.uint4, 96, 24, 24),
    "int8": lambda: blocked(np.int8, 64, 24, 16),
    "fp8": lambda: blocked(ml_dtypes.float8_e4m3fn, 64, 24, 32),
    "float4": lambda: blocked(ml_dtypes.float4_e2m1fn, 64, 24, 32),
    "int8 for each channel": lambda: per_channel(np.int8),
    "int4 for each channel": lambda: per_channel(ml_dtypes.int4),
    "one scale": per_tensor,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.dealt(4)
def test_a_matmul_unpacks_its_weights(backend, name):
    for precision in [None, "fp16"] if backend.gpu else ["fp16" if backend.emulated else None]:
        plan = MODELS[name]().check(backend, precision)
        assert not [launch for launch in plan.launches[:-1] if "DequantizeLinear" in launch.ops]


def test_blocks_across_the_rows():
    blocked(ml_dtypes.int4, 24, 64, 16, axis=1).check(Cpu())


@pytest.mark.parametrize("name", ["4 bits", "4 bits, float zero points", "8 bits"])
def test_pairs_of_halves_for_cooperative_matrices(name):
    MODELS[name]().check(BACKENDS["lavapipe_cooperative"], "fp16")


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("run", "lanes", "vector"), [(1, 1, 4), (2, 1, 4), (4, 1, 4), (2, 4, 4), (2, 4, 1)])
def test_a_layout_finds_what_it_packed(bits, run, lanes, vector):
    layout = ops.CodeLayout(bits, run, lanes, vector)
    codes, k = integers(0, 2**bits, 3, 2 * layout.span, dtype=np.uint8), Var("k", 2 * layout.span)
    word, shift = layout.locate(k)
    back = layout.position(word, shift % (32 // run) // bits, shift // (32 // run))
    word, shift, back = (evaluate(x, {k: np.arange(k.capacity)}) for x in (word, shift, back))
    np.testing.assert_array_equal(layout.pack(codes)[:, word] >> shift & 2**bits - 1, codes)
    np.testing.assert_array_equal(back, np.arange(k.capacity))


def weight_bytes(case, target, precision=None):
    """Of the distinct weights that the launches read."""
    blocks = {block for task in case.tasks(named(target), precision) for block in task.blocks if block.contents}
    return sum(map(len, {block.contents.pack().tobytes() for block in blocks}))


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942", "vulkan"])
@pytest.mark.parametrize(("k", "bits", "zeros"), [(576, 4, None), (1024, 4, "packed"), (512, 2, None), (96, 8, None)])
def test_weights_are_no_larger_than_in_the_file(target, k, bits, zeros):
    node, weights = n_bits_weights(64, k, bits, zeros=zeros)
    case = Model(f"y = {node}", dict(x=(4, k)), weights).at({})
    assert weight_bytes(case, target) <= 1.05 * sum(x.nbytes for x in weights.values())


@pytest.mark.parametrize("target", ["cpu", "sm_90", "vulkan"])
def test_a_tied_embedding_keeps_one_copy(target):
    node, weights = n_bits_weights(128, 128)
    gather = "t = Reshape(w, rows); s = Reshape(w_scales, rows); x = @GatherBlockQuantized<block_size=32>(t, i, s)"
    model = Model(f"{gather}; y = {node}", dict(i=below(128, 5, dtype=np.int64)), weights | dict(rows=[128, -1]))
    assert weight_bytes(model.at({}), target, "fp16") == 128 * (64 + 4 * 2)
    model.check(BACKENDS["lavapipe_plain" if target == "vulkan" else target], "fp16")


@pytest.mark.parametrize(
    ("node", "x", "shape", "axis"),
    [
        ("Conv<pads=[1,1,1,1]>(x, w)", (1, 32, 5, 6), (64, 32, 3, 3), 0),
        ("MatMul(x, w)", (3, 5, 128), (3, 128, 48), 2),
        ("Gather(w, x)", below(6, 5), (6, 16, 128), 1),
    ],
)
def test_filters_and_batches_of_matrices_keep_their_width(node, x, shape, axis):
    weights = dict(codes=integers(-8, 8, *shape, dtype=ml_dtypes.int4), scales=floats(shape[axis]))
    model = Model(f"w = DequantizeLinear<axis={axis}>(codes, scales); y = {node}", dict(x=x), weights, opset=21)
    assert max(weight_bytes(model.at({}), target, "fp16") for target in ("cpu", "sm_90")) < 0.55 * weights["codes"].size
    model.check(Cpu())


def test_siblings_merge():
    sizes = dict(q=(32, 32, None), k=(16, 32, None), v=(16, 32, "packed"), other=(16, 16, None))
    parts = {name: n_bits_weights(n, 64, 4, block, zeros, f"w{name}") for name, (n, block, zeros) in sizes.items()}
    nodes = "; ".join(f"{name} = {node}; y{i} = Softmax({name})" for i, (name, (node, _)) in enumerate(parts.items()))
    model = Model(nodes, dict(x=(5, 64)), {k: v for _, weights in parts.values() for k, v in weights.items()})
    problems = [task.problem for task in model.at({}).tasks(named("sm_90"))]
    assert sorted(x.shape.n for x in problems if isinstance(x, ContractProblem) and x.packed) == [16, 64]
    model.check(Cpu())


def test_columns_in_gptqs_order_stay_packed():
    node, weights = n_bits_weights(16, 96)
    groups = np.random.default_rng(0).permutation(np.arange(96, dtype=np.int32) // 32)
    model = Model(f"y = {node[:-1]}, _, groups)", dict(x=(5, 96)), weights | dict(groups=groups))
    assert model.at({}).tasks(named("cpu"))[-1].problem.packed.block == 32
    model.check(Cpu())


def test_scales_that_fp16_would_spoil_stay_fp32():
    node, weights = n_bits_weights(16, 64, bits=8)
    weights |= dict(w_scales=weights["w_scales"] / 2**14, large=2.0**14)
    Model(f"t = {node}; y = Mul(t, large)", dict(x=(5, 64)), weights).check(Cpu(), "fp16")
