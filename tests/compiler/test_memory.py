"""The arena's plan, and buffers that are too large for one binding."""

import itertools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import native, networks
from tests.helpers.backends import BACKENDS, device_index
from tests.helpers.oracle import FP16_ERROR, FP32_ERROR, Case, assert_close
from tests.helpers.validation import validated
from trivet.compiler import levels, memory
from trivet.compiler.cache import Cache
from trivet.compiler.frontend import read_model
from trivet.compiler.graph.arena import plan_arena
from trivet.compiler.graph.storage import StorageBlock
from trivet.compiler.ir import F32, round_up
from trivet.compiler.pipeline import compile_plan
from trivet.errors import OutOfMemoryError
from trivet.runtime import Executable
from trivet.runtime.backends.vulkan import VulkanDevice
from trivet.targets import named


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 11), st.integers(0, 11)), max_size=25))
def test_blocks_that_are_alive_together_never_overlap(requests):
    lives = {StorageBlock("arena", F32, size): sorted(ends) for size, *ends in requests}
    steps = [[block for block, ends in lives.items() if step in ends] for step in range(12)]
    arena = plan_arena(steps, lambda offset, nbytes: round_up(offset, 256))
    loads = [0]
    for step in range(12):
        alive = sorted((b for b, (first, last) in lives.items() if first <= step <= last), key=arena.offsets.get)
        assert all(arena.offsets[a] + a.nbytes <= arena.offsets[b] for a, b in itertools.pairwise(alive))
        assert all(arena.offsets[b] % 256 == 0 and arena.offsets[b] + b.nbytes <= arena.nbytes for b in alive)
        loads.append(sum(round_up(block.nbytes, 256) for block in alive))
    assert arena.live_bytes == max(loads) <= arena.nbytes


@pytest.mark.parametrize("network", [networks.detector, networks.encoder])
def test_tensors_larger_than_a_binding_in_an_arena_larger_than_an_allocation(network):
    """Vulkan's limits, scaled down until these small networks exceed them."""
    case, plain = network(), named("vulkan")
    page = 4096 if network is networks.detector else 1024
    target = replace(plain, binding_bytes=page, allocation_bytes=2 * page)
    shapes = {name: array.shape for name, array in case.feeds.items()}
    artifact = compile_plan(read_model(case.model), target, shapes, precision="fp16", cache=Cache())
    (plan,) = artifact.plans
    arguments = [argument for launch in plan.launches for argument in launch.arguments]
    assert max(argument.nbytes for argument in arguments) == page < plan.arena_bytes / 2
    index = device_index(native.lavapipe())
    with (
        validated(),
        closing(VulkanDevice(index, only=plain, staged=True, piece_bytes=2 * page)) as device,
        closing(Executable(device, artifact, plan)) as executable,
    ):
        for name, output in executable.run(case.feeds).items():
            assert_close(output, case.expected[name], FP16_ERROR)


@pytest.mark.parametrize("name", ["cpu", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("cuda", "rocm", "vulkan"))])
def test_too_little_memory_is_an_error_that_the_device_survives(name):
    backend, case = BACKENDS[name], networks.detector()
    with backend.open() as device:
        artifact = backend.compile(device, case.model, case.feeds)
        (plan,) = artifact.plans
        with pytest.raises(OutOfMemoryError, match="out of memory"):
            Executable(device, artifact, replace(plan, arena_bytes=4 * device.info.memory_bytes))
        with Executable(device, artifact, plan) as executable:
            assert_close(executable.run(case.feeds)["y1"], case.expected["y1"], FP32_ERROR)


def residual_blocks(tail):
    nodes = f"""
        x = MatMul(a, w); h = MatMul(x, w); t = MatMul(h, w); u = Add(t, x); g = MatMul(u, w); s = MatMul(g, w)
        v = Add(s, {tail}); y = MatMul(v, narrow)"""
    weights = np.random.default_rng(0).normal(0, 0.12, (64, 64)).astype(np.float32)
    return Case(nodes, dict(a=(192, 64)), dict(w=weights, narrow=weights[:, :16].copy()))


@pytest.mark.parametrize(("tail", "tensors"), [("u", 2), ("x", 3)])
def test_a_large_matmul_overwrites_a_residual_that_nothing_else_needs(backend, tail, tensors, monkeypatch):
    monkeypatch.setattr(levels, "SMALL_BYTES", 0)
    plan = residual_blocks(tail).check(backend, "fp16")
    if plan.target != "cpu" and not backend.vulkan:
        assert plan.arena_bytes // (192 * 64 * 2) == tensors


def test_outputs_lie_in_the_arena_only_where_that_is_free(backend):
    assert residual_blocks("u").check(backend).output_offsets
    assert not Case("t = Softmax(a); y = MatMul(t, w)", dict(a=(8, 16)), dict(w=(16, 64))).check(backend).output_offsets


def test_inputs_lie_in_the_arena_where_that_saves_enough(backend, monkeypatch):
    """`b` is read last, so it must outlast all that overwrites `a`; and nothing reads `unused`."""
    nodes = "s = MatMul(a, w); t = MatMul(s, wide); u = Relu(t); v = MatMul(u, narrow); y = Add(v, b)"
    case = Case(nodes, dict(a=(64, 64), unused=(64, 64), b=(64, 8)), dict(w=(64, 32), wide=(32, 96), narrow=(96, 8)))
    monkeypatch.setattr(levels, "SMALL_BYTES", 0)
    needs = []
    with backend.open() as device:
        for least, output_offsets in (memory.WORTHWHILE_BYTES, []), (1024, [True, False, True]):
            monkeypatch.setattr(memory, "WORTHWHILE_BYTES", least)
            artifact = backend.compile(device, case.model, case.feeds)
            assert [offset is not None for offset in artifact.plans[0].input_offsets] == output_offsets
            with Executable(device, artifact, artifact.plans[0]) as executable:
                for last in None, case.feeds:
                    assert_close(executable.run(case.feeds)["y"], case.expected["y"], FP32_ERROR)
                    executable.time(last)
                needs.append(executable.memory_bytes)
    assert needs[1] <= needs[0] - case.feeds["a"].nbytes
