"""The mainloops that unpack weights in registers, under schedules drawn from their spaces."""

import random

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import relative_l2
from tests.helpers.packed import n_bits_layer
from trivet.compiler.kernels import Problem
from trivet.compiler.kernels.contract import ContractProblem
from trivet.compiler.kernels.contract.unpacking_multistage import UnpackingMultistageGemm
from trivet.compiler.kernels.contract.unpacking_warp_specialized import UnpackingWarpSpecializedGemm

LAYERS = {
    "4 bits": dict(rows=[70], n=136, k=512),
    "a short last span": dict(rows=[19], n=70, k=168, block=16, zeros="packed"),
    "spans of 64": dict(rows=[40], n=128, k=320, block=64, zeros="floats"),
    "long blocks": dict(rows=[33], n=64, k=1024, block=256, zeros="packed"),
    "2 bits": dict(rows=[24], n=64, k=512, bits=2, zeros="packed"),
    "8 bits": dict(rows=[48], n=64, k=256, bits=8, zeros="packed"),
}
LOOPS = [
    pytest.param("sm_90", UnpackingWarpSpecializedGemm, id="sm_90-wgmma"),
    pytest.param("cuda", UnpackingWarpSpecializedGemm, id="cuda-wgmma", marks=pytest.mark.gpu),
    pytest.param("cuda", UnpackingMultistageGemm, id="cuda-mma", marks=pytest.mark.gpu),
]
HOPPER = LOOPS[:2]


def use(monkeypatch, loop, seed, where=lambda schedule: True):
    default = Problem.schedules

    def schedules(problem, target):
        if not isinstance(problem, ContractProblem):
            return default(problem, target)
        space = list(filter(where, loop.space(problem, target)))
        if not space and not target.warpgroups and loop is UnpackingWarpSpecializedGemm:
            pytest.skip("needs Hopper")
        return [random.Random(seed).choice(space)]

    monkeypatch.setattr(Problem, "schedules", schedules)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("chip", "loop"), LOOPS)
def test_any_schedule(chip, loop, name, monkeypatch):
    use(monkeypatch, loop, name)
    n_bits_layer(**LAYERS[name]).check(BACKENDS[chip], "fp16")


@pytest.mark.parametrize("name", LAYERS)
def test_any_schedule_on_mma_sync(name, monkeypatch):
    use(monkeypatch, UnpackingMultistageGemm, name)
    n_bits_layer(**LAYERS[name]).check(BACKENDS["sm_75" if name in ("4 bits", "long blocks") else "sm_90"], "fp16")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("chip", "loop"), HOPPER)
def test_bf16(chip, loop, bits, monkeypatch):
    use(monkeypatch, loop, bits)
    case = n_bits_layer([24], 64, 128, bits=bits, zeros="packed").at(dict(m=24))
    outputs, _ = BACKENDS[chip].run(case.model, case.feeds, "bf16")
    assert relative_l2(outputs["y"], case.expected["y"]) < 2 * np.sqrt(3) * 2**-9


@pytest.mark.parametrize("sets", [1, 2])
@pytest.mark.parametrize(("chip", "loop"), HOPPER)
def test_a_workgroup_takes_many_tiles(chip, loop, sets, monkeypatch):
    use(monkeypatch, loop, 0, lambda s: (s.pingpong_sets, s.split_k, s.block_n) == (sets, 1, 64))
    n_bits_layer([40], 448, 384).check(BACKENDS[chip].with_processors(2), "fp16")


@pytest.mark.parametrize(("chip", "loop"), HOPPER)
def test_split_k(chip, loop, monkeypatch):
    use(monkeypatch, loop, 0, lambda s: s.split_k == 3)
    n_bits_layer([20], 72, 1408).check(BACKENDS[chip], "fp16")


@pytest.mark.parametrize("chip", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_run_time_rows(chip):
    n_bits_layer([150, 1, 77], 128, 256).check_ranges(BACKENDS[chip], "fp16")
