"""The matrix-vector mainloop, and what only it can fuse."""

import random

import numpy as np
import pytest

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.mainloop_cases import layer, weights
from tests.helpers.microsoft import Model, floats
from tests.helpers.oracle import Case
from tests.helpers.packed import n_bits_layer, n_bits_weights
from trivet.compiler.kernels import Problem
from trivet.compiler.kernels.contract import ContractProblem
from trivet.compiler.kernels.contract.gemv.mainloop import Gemv
from trivet.targets import named


@pytest.fixture
def any_gemv(request, monkeypatch):
    """Each product on a GPU gets a schedule of this loop, drawn at random."""
    default = Problem.schedules

    def schedules(problem, target):
        if not isinstance(problem, ContractProblem) or target.is_cpu:
            return default(problem, target)
        space = list(Gemv.space(problem, target))
        spills = target.few_registers and not problem.fusions  # Then the multistage loop takes it.
        assert space or spills or problem.shape.m > 8  # Only a matrix unit takes more.
        return [random.Random(request.node.name).choice(space)] if space else default(problem, target)

    monkeypatch.setattr(Problem, "schedules", schedules)


LAYERS = {
    "one row": lambda: layer(1, 80, 1024),
    "ragged": lambda: layer(3, 43, 200),
    "many rounds": lambda: layer(7, 18, 2312),
    "short": lambda: layer(2, 5, 8),
    "two fragments of rows": lambda: layer(13, 40, 320),
    "batch": lambda: Case("y = MatMul(a, w)", dict(a=(3, 2, 96)), dict(w=weights(3, 96, 24))),
}


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.dealt(11)
def test_layers(chip, name, precision, any_gemv):
    LAYERS[name]().check(chip, precision)


def gated(rows, width=72, hidden=40, norm="n = RMSNormalization(x, gamma)"):
    nodes = f"""{norm}; g = MatMul(n, gate); u = MatMul(n, up); s = Sigmoid(g); a = Mul(g, s); h = Mul(a, u)
        d = MatMul(h, down); y = Add(x, d)"""
    matrices = dict(gate=weights(hidden, width).T, up=weights(width, hidden), down=weights(width, hidden).T)
    return Case(nodes, dict(x=(*rows, width)), dict(gamma=floats(width), beta=(width,), **matrices), opset=23)


def projected(tail, rows=2, n=96, k=64, inputs=(), **constants):
    nodes = f"p = MatMul(x, w); t = Add(p, bias); {tail}"
    return Case(nodes, dict(x=(rows, 1, k), **dict(inputs)), dict(w=weights(n, k).T, bias=(n,), **constants), opset=23)


def rotary(attributes, pairs=8):
    """Queries and keys are turned, and values are not."""
    turn = "y{0} = RotaryEmbedding<num_heads={1}, " + attributes + ">(t{0}, cos, sin)"
    tail = f"t0, t1, v = Split<axis=2>(t, parts); {turn.format(0, 4)}; {turn.format(1, 1)}; y2 = Relu(v)"
    return projected(tail, inputs=dict(cos=(2, 1, pairs), sin=(2, 1, pairs)), parts=[64, 16, 16])


ROTATE_HALF = """
    h = Reshape(t, heads); low, high = Split<axis=2, num_outputs=2>(h); negated = Neg(high)
    turned = Concat<axis=2>(negated, low); a = Mul(h, cos); b = Mul(turned, sin); y = Add(a, b)"""

FUSED = {  # With the launches that each takes.
    "gated": (lambda: gated((1, 1)), 2),
    "gated, with many rounds": (lambda: gated((2, 2), width=1096, hidden=22 * 4), 2),
    "layer norm": (lambda: gated((3,), norm="n = LayerNormalization(x, gamma, beta)"), 2),
    "gate and values in one matrix": (
        lambda: projected("g, u = Split<axis=2, num_outputs=2>(t); a = Gelu(g); y = Mul(u, a)", n=42),
        1,
    ),
    "rotary halves": (lambda: rotary("interleaved=0"), 2),  # One gives the sines their signs.
    "rotary neighbours": (lambda: rotary("interleaved=1"), 2),
    "rotate_half": (lambda: projected(ROTATE_HALF, inputs=dict(cos=(2, 1, 32), sin=(2, 1, 32)), heads=[2, 3, 32]), 1),
    "thirds are no pairs": (
        lambda: projected("a, b, c = Split<axis=2, num_outputs=3>(t); d = Mul(a, b); y = Sub(d, c)"),
        2,
    ),
    "another row is no partner": (lambda: projected("a, b = Split<axis=0, num_outputs=2>(t); y = Sub(a, b)"), 2),
}


@pytest.mark.parametrize("name", FUSED)
def test_launches(name):
    make, launches = FUSED[name]
    assert len(make().kernels()) == launches


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.dealt(11)
def test_fusions(chip, name, precision, any_gemv):
    FUSED[name][0]().check(chip, precision)


PACKED = {
    "4 bits": lambda: n_bits_layer([1], 40, 1280),
    "4 bits, short spans": lambda: n_bits_layer([3], 24, 576, zeros="packed"),
    "4 bits, ragged": lambda: n_bits_layer([5], 21, 75, block=16, zeros="packed"),
    "4 bits, float zero points": lambda: n_bits_layer([2], 24, 384, block=64, zeros="floats"),
    "2 bits": lambda: n_bits_layer([2], 16, 512, bits=2, block=256, zeros="packed"),
    "8 bits": lambda: n_bits_layer([8], 24, 160, bits=8),
    "one block": lambda: n_bits_layer([1], 24, 128, bits=8, block=128),
}


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", PACKED)
@pytest.mark.dealt(11)
def test_packed_weights(chip, name, precision, any_gemv):
    PACKED[name]().check(chip, precision)


def packed_gating(*rows):
    (gate, gates), (up, ups) = (n_bits_weights(24, 192, zeros="packed", name=name) for name in ("gates", "ups"))
    nodes = f"x = RMSNormalization(r, gamma); g = {gate}; u = {up}; a = Tanh(g); y = Mul(a, u)"
    return Model(nodes, dict(r=("m", 192)), gates | ups | dict(gamma=(192,)), tuple(dict(m=m) for m in rows), opset=23)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.dealt(4)
def test_fusions_take_packed_weights_and_run_time_rows(backend, precision):
    packed_gating(4, 1, 3).check_ranges(backend, precision)


def test_run_time_rows_choose_among_the_mainloops():
    n_bits_layer([32, 1, 2, 9, 17], 48, 256).check_ranges(BACKENDS["sm_90"], "fp16")


@pytest.mark.parametrize("target", ["sm_90", "vulkan"])
def test_plans_for_few_rows_and_for_many_have_the_same_weights(target):
    def stored(case):
        tasks = case.tasks(named(target), "fp16")
        return len(tasks), {x.contents.pack().tobytes() for task in tasks for x in task.blocks if x.contents}

    for few, many in (gated((1,)), gated((64,))), (packed_gating().at(dict(m=m)) for m in (1, 64)):
        (fewer, these), (more, those) = stored(few), stored(many)
        assert fewer < more
        assert these == those


@pytest.mark.dealt(4)
def test_rows_are_rounded_only_once_they_are_normalised(backend):
    """A residual stream has outliers beyond the range of fp16, and rows that are below it."""
    x = np.random.default_rng(0).standard_normal((2, 64), np.float32) * np.float32([[1], [1e-9]])
    x[0, 5] = 3e6
    nodes = "n = RMSNormalization<epsilon=1e-30>(x, gamma); y = MatMul(n, w)"
    case = Case(nodes, dict(x=x), dict(gamma=(64,), w=weights(24, 64).T), opset=23)
    assert len(case.kernels("fp16")) == 1
    case.check(backend, "fp16")


def random_tail(rng, n):
    """Pointwise ops of the product's columns, cut and moved about. Only some of them make pairs."""
    nodes, constants, widths = [], dict(flat=[0, 1, -1]), {"t": n}

    def sliced(name, x, start, stop, step=1, axis=2):
        constants.update({f"{name}_{i}": [value] for i, value in enumerate((start, stop, axis, step))})
        nodes.append(f"{name} = Slice({x}, {name}_0, {name}_1, {name}_2, {name}_3)")

    def moved(name, width):
        x = rng.choice([x for x, whole in widths.items() if whole >= width])
        step = rng.choice([1, 1, 2]) if widths[x] >= 2 * width else 1
        start = rng.randrange(widths[x] // (width * step)) * width * step + rng.randrange(step)
        sliced(name, x, start, start + width * step, step)
        if rng.random() < 0.3:
            constants[f"{name}_shape"] = [0, -1, 2, rng.choice([1, 3, width // 2])]
            nodes.append(f"{name}a = Reshape({name}, {name}_shape)")
            sliced(f"{name}b", f"{name}a", -1, -9, -1)
            nodes.append(f"{name}c = Reshape({name}b, flat)")
            return f"{name}c"
        return name

    for i in range(3):
        width = rng.choice([n, n // 2, n // 2, n // 4])
        nodes.append(f"v{i} = {rng.choice(['Mul', 'Sub'])}({moved(f'a{i}', width)}, {moved(f'b{i}', width)})")
        nodes.append(f"y{i} = Tanh(v{i})")
        widths[f"v{i}"] = width
    return "; ".join(nodes), constants


@pytest.mark.parametrize("seed", range(6))
def test_random_epilogues(seed, any_gemv):
    tail, constants = random_tail(random.Random(seed), 48)
    projected(tail, rows=1 + seed % 3, n=48, k=16, **constants).check(BACKENDS["lavapipe_subgroups"])


def test_a_fused_product_has_a_schedule_where_all_of_them_spill():
    """In a subgroup of 8, a lane holds very many inputs for each vector of 2-bit weights."""
    nodes = "n = LayerNormalization(x, g); y = com.microsoft.MatMulNBits<K=48, N=8, bits=2, block_size=16>(n, w, s)"
    weights = {"g": (48,), "w": np.random.default_rng(0).integers(0, 256, (8, 3, 4), np.uint8), "s": (24,)}
    Case(nodes, {"x": (3, 48)}, weights).check(BACKENDS["lavapipe_subgroups"])


def test_a_run_time_size_takes_this_loop_for_no_more_rows_than_an_exact_one_may():
    model = Case("y = MatMul(x, w)", {"x": (1, 768)}, {"w": (768, 768)}).model
    for tensor in *model.graph.input, *model.graph.output:
        tensor.type.tensor_type.shape.dim[0].dim_param = "rows"
    (plan,) = trivet.compile(model, "sm_90", precision="fp16", max_shapes={"x": (16384, 768)}).plans
    assert [launch.summary for launch in plan.launches if "lanes_k" in launch.schedule] == ["1x<=32x768x768"]


def test_one_fractional_zero_point_for_all_blocks_is_not_rounded():
    nodes = "y = com.microsoft.MatMulNBits<K=64, N=8, bits=4, block_size=32>(x, w, s, z)"
    codes = np.random.default_rng(0).integers(0, 256, (8, 2, 16), np.uint8)
    weights = {"w": codes, "s": (16,), "z": np.full(16, 7.3, np.float32)}
    Case(nodes, {"x": (1, 64)}, weights).check(BACKENDS["lavapipe_plain"])
