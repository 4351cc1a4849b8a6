"""Each template, on every kind of chip, under its default schedule and under others drawn from its space."""

import random

import numpy as np
import pytest

from backends import BACKENDS
from oracle import Case
from trivet.kernels import Problem
from trivet.kernels.attention import widest_head
from trivet.kernels.contract.tiled import Tiled
from trivet.targets import named

ATTENTION = """
    kt = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, kt); scaled = Mul(s, scale); biased = Add(scaled, mask)
    p = Softmax(biased); y = MatMul(p, v)"""

CASES = {
    "map": lambda: Case(
        "t = Mul(a, b); u = Transpose<perm=[1,0,2]>(t); y = Add(u, c)", dict(a=(5, 9, 24), b=(9, 1), c=(24,))
    ),
    "map with a tail": lambda: Case("y = Sub(a, b)", dict(a=(1031,), b=(1031,))),
    "softmax": lambda: Case("t = Add(a, b); y = Softmax(t)", dict(a=(7, 200), b=(200,))),
    "norm of long rows": lambda: Case("y = LayerNormalization(x, w, b)", dict(x=(3, 4104)), dict(w=(4104,), b=(4104,))),
    "softmax across rows": lambda: Case("y = Softmax<axis=1>(x)", dict(x=(2, 37, 24))),
    "sum across rows": lambda: Case("y = ReduceSum(x, axes)", dict(x=(150, 40)), dict(axes=[0])),
    "pooling": lambda: Case(
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", dict(x=(1, 16, 9, 11))
    ),
    "depthwise": lambda: Case("y = Conv<group=24, pads=[1,1,1,1]>(x, w)", dict(x=(1, 24, 6, 7)), dict(w=(24, 1, 3, 3))),
    "dilated depthwise": lambda: Case(
        "t = Conv<group=6, pads=[4,2,4,2], dilations=[2,1], strides=[1,2]>(x, w, b); y = Relu(t)",
        dict(x=(2, 6, 5, 24)),
        dict(w=(6, 1, 5, 5), b=(6,)),
    ),
    "transposing map": lambda: Case("t = Transpose<perm=[0,2,1]>(a); y = Sub(t, b)", dict(a=(3, 48, 20), b=(48,))),
    "matmul with an epilogue": lambda: Case(
        "t = Gemm<transB=1>(a, w, b); u = Add(t, r); y = Relu(u)",
        dict(a=(70, 136), r=(70, 96)),
        dict(w=(96, 136), b=(96,)),
    ),
    "ragged matmul": lambda: Case("y = MatMul(a, b)", dict(a=(2, 19, 37), b=(2, 37, 21))),
    "transposed operands": lambda: Case("y = Gemm<transA=1>(a, b)", dict(a=(72, 40), b=(72, 48))),
    "deep matmul": lambda: Case(
        "t = MatMul(a, w); y = Tanh(t)",
        dict(a=(20, 1024)),
        dict(w=np.random.default_rng(1).normal(0, 0.02, (1024, 32)).astype(np.float32)),
    ),
    "convolution": lambda: Case(
        "y = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w, b)", dict(x=(2, 16, 9, 6)), dict(w=(24, 16, 3, 3), b=(24,))
    ),
    "stem": lambda: Case(
        "y = Conv<pads=[2,2,2,2], strides=[2,2]>(x, w)", dict(x=(1, 3, 14, 12)), dict(w=(16, 3, 5, 5))
    ),
    "attention": lambda: Case(
        ATTENTION, dict(q=(1, 2, 40, 32), k=(1, 2, 72, 32), v=(1, 2, 72, 32), mask=(1, 1, 1, 72)), dict(scale=0.17)
    ),
    "ragged attention": lambda: Case(
        ATTENTION, dict(q=(2, 1, 9, 20), k=(2, 1, 37, 20), v=(2, 1, 37, 12), mask=(9, 37)), dict(scale=0.2)
    ),
}


def use_schedules(monkeypatch, choose):
    monkeypatch.setattr(Problem, "schedules", lambda problem, target: [choose(problem.space(target))])


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.dealt(3)
def test_default_schedule(chip, name, precision):
    CASES[name]().check(chip, precision)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CASES)
@pytest.mark.dealt(3)
def test_any_schedule(chip, name, seed, monkeypatch):
    use_schedules(monkeypatch, random.Random(f"{name} {seed}").choice)
    CASES[name]().check(chip, "fp16" if seed else None)


@pytest.mark.parametrize("seed", range(4))
def test_any_schedule_of_a_scan(seed, monkeypatch):
    use_schedules(monkeypatch, random.Random(seed).choice)
    Case("y = CumSum<exclusive=1>(x, axis)", dict(x=(37, 148)), dict(axis=seed % 2)).check(BACKENDS["gfx1100"])


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_split_depth_repeats_bit_for_bit(chip, precision, monkeypatch):
    use_schedules(
        monkeypatch, lambda space: max(space, key=lambda schedule: isinstance(schedule, Tiled) and schedule.split)
    )
    case = CASES["deep matmul"]()
    plan = case.check(chip, precision)
    assert (plan.counter_bytes > 0) == (plan.target != "cpu")
    first, second = (chip.run(case.model, case.feeds, precision)[0]["y"] for _ in range(2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
@pytest.mark.dealt(2)
def test_matmul_of_other_types(chip, dtype):
    a, b = (np.random.default_rng(0).integers(-3000, 3000, shape).astype(dtype) for shape in [(13, 41), (41, 10)])
    case = Case("y = MatMul(a, b)", dict(a=a, b=b))
    np.testing.assert_array_equal(chip.run(case.model, case.feeds)[0]["y"], a @ b)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", ["sm_75", "gfx1030", "gfx1100", "vulkan", "vulkan-wave64-32k-8x32x32", "cpu"])
def test_awkward_sizes_have_a_schedule_within_the_targets_limits(name, precision):
    target = named(name)
    wide = widest_head(target)
    cases = [Case("y = MatMul(a, b)", dict(a=(m, k), b=(k, n))) for m, n, k in [(1, 1, 1), (700, 1, 3), (3, 300, 1100)]]
    cases += [Case("y = LogSoftmax<axis=0>(x)", dict(x=shape)) for shape in [(2, 1), (900, 64)]]
    nodes = "t = Transpose(q); s = MatMul(t, k); p = Softmax(s); y = MatMul(p, v)"
    cases += [Case(nodes, dict(q=(d, n), k=(d, n), v=(n, d))) for d, n in [(wide, 70), (wide + 1, 9), (1, 2)]]
    for task in (task for case in cases for task in case.tasks(target, precision)):
        schedules = task.problem.schedules(target)
        for kernel in (task.problem.build(target, schedule) for schedule in (schedules[0], schedules[-1])):
            assert kernel.shared_bytes <= target.shared_bytes
            assert kernel.thread.extent <= target.max_threads
