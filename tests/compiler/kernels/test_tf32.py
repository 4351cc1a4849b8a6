"""Floats on the matrix units: three TF32 products by default, and one with `precision="tf32"`."""

import hashlib
import json
import random
from dataclasses import replace

import numpy as np
import pytest

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.mainloop_cases import CASES, FEATURES
from tests.helpers.oracle import Case, relative_l2
from tests.helpers.template_cases import CASES as TEMPLATE_CASES
from trivet.compiler.cache import Cache
from trivet.compiler.kernels import Problem
from trivet.compiler.kernels.contract import ContractProblem, MultistageGemm, PatchConv, WarpSpecializedGemm
from trivet.compiler.kernels.contract.multistage import Tf32x3MultistageGemm
from trivet.compiler.kernels.contract.tf32x3 import Tf32x3WarpSpecializedGemm
from trivet.compiler.tuning import records
from trivet.targets import named

THREE_PRODUCTS = [Tf32x3MultistageGemm, Tf32x3WarpSpecializedGemm]
ONE_PRODUCT = [MultistageGemm, WarpSpecializedGemm]


@pytest.fixture(params=["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    """Gives a case's outputs, under a schedule of one loop that is drawn from those that are wanted."""
    default = Problem.schedules

    def run(case, loop, precision=None, wanted=lambda schedule: True, processors=3, **options):
        def schedules(problem, target):
            if not isinstance(problem, ContractProblem):
                return default(problem, target)
            space = [s for each in problem.mainloops for s in each.space(problem, target) if type(s) is loop]
            return [random.Random(request.node.name).choice([*filter(wanted, space)] or pytest.skip("not this chip"))]

        monkeypatch.setattr(Problem, "schedules", schedules)
        return BACKENDS[request.param].with_processors(processors).run(case.model, case.feeds, precision, **options)[0]

    return run


def product(a, b):
    return Case("y = Gemm<transB=1>(a, b)", dict(a=np.float32(a), b=np.float32(b)))


@pytest.mark.parametrize("case", ["late residual", "ragged", "batch", "strided", "1-D"])
@pytest.mark.parametrize("loop", THREE_PRODUCTS)
def test_three_products_agree_as_fp32_does(run, loop, case):
    case = CASES[case]()
    case.check_outputs(run(case, loop))


@pytest.mark.parametrize("feature", ["ping-pong", "setmaxnreg", "split-K"])
def test_features_of_the_warp_specialized_loop(run, feature):
    case, processors = CASES["late residual"](), 132 if feature == "split-K" else 1
    case.check_outputs(run(case, Tf32x3WarpSpecializedGemm, None, FEATURES[feature], processors))


@pytest.mark.parametrize("precision", [None, "tf32"])
@pytest.mark.parametrize("case", ["strided", "wide stem"])
def test_patches(run, case, precision):
    case = CASES[case]()
    assert relative_l2(run(case, PatchConv, precision)["y"], case.expected["y"]) < (5e-4 if precision else 1e-6)


@pytest.mark.parametrize("loop", THREE_PRODUCTS)
def test_a_long_sum_is_not_shrunk(run, loop):
    """A unit that truncated every partial sum would lose 1e-4 of it, and a deep model would add up such losses."""
    a, b = np.random.default_rng(0).uniform(1, 4, (2, 16, 4096)).astype(np.float32)
    errors = run(product(a, b), loop, wanted=lambda s: s.split_k == 1)["y"] / (np.float64(a) @ np.float64(b).T) - 1
    assert abs(errors).max() < 2e-6
    assert abs(errors.mean()) < 2e-7


@pytest.mark.parametrize("loop", THREE_PRODUCTS)
def test_special_values_are_those_of_fma(run, loop):
    most = np.finfo(np.float32).max
    values = np.float32([0, 1, 0.3, 0.5, 4097, 1e-18, 1.0001e30, 1.9999e30, most / 3, most, np.inf, np.nan])
    column = np.zeros((2 * len(values), 32), np.float32)
    column[:, 5] = *values, *-values
    case = product(column, column)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(case, loop)["y"], np.outer(column[:, 5], column[:, 5]), rtol=1e-6)


@pytest.mark.parametrize("loop", ONE_PRODUCT)
def test_tf32_rounds_its_operands_to_nearest(run, loop):
    given = np.float32([1 + 3 * 2**-12, -1 - 3 * 2**-12, 1 + 2**-12, 3e38, np.inf, np.nan, 0, 1e-30])
    exponents = np.float64(2) ** np.floor(np.log2(np.where(np.isfinite(given) & (given != 0), abs(given), 1)) - 10)
    a, b = np.zeros((2, 9, 32), np.float32)
    a[:, 3] = b[:, 3] = *given, 1
    found = run(product(a, b), loop, "tf32")["y"]
    for line in found[:-1, -1], found[-1, :-1]:
        np.testing.assert_array_equal(line, np.float32(np.rint(given / exponents) * exponents))


@pytest.mark.parametrize("case", ["layer", "ragged", "strided"])
@pytest.mark.parametrize("loop", ONE_PRODUCT)
def test_one_product(run, loop, case):
    case = CASES[case]()
    assert 1e-5 < relative_l2(run(case, loop, "tf32")["y"], case.expected["y"]) < 5e-4


@pytest.mark.parametrize("case", ["transposed operands", "attention", "ragged attention"])
@pytest.mark.parametrize("chip", ["sm_90", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_product_by_default_schedule(chip, case):
    case = TEMPLATE_CASES[case]()
    outputs, plan = BACKENDS[chip].run(case.model, case.feeds, "tf32")
    assert plan.precision == "tf32"
    assert 1e-5 < relative_l2(outputs["y"], case.expected["y"]) < 1e-3


def test_a_node_can_be_kept_in_fp32():
    case = CASES["ragged"]()
    case.model.graph.node[0].name = "dense"
    case.check_outputs(BACKENDS["sm_90"].run(case.model, case.feeds, "tf32", keep_fp32=["dense"])[0])


@pytest.mark.parametrize(("name", "gains"), [("sm_80", True), ("sm_100", True), ("sm_89", False), ("sm_120", False)])
def test_three_products_are_the_default_only_where_they_gain(name, gains):
    (task,) = product(np.ones((512, 512)), np.ones((512, 512))).tasks(target := replace(named(name), processors=8))
    assert isinstance(task.problem.schedules(target)[0], Tf32x3MultistageGemm) == gains


def test_a_record_of_the_first_release_still_picks_fma(tmp_path):
    target, signature = (
        named("sm_90"),
        "contract 1x512x512x512 input:float32[262144] input:float32[262144] output:float32[262144] 4 0 0",
    )
    path = tmp_path / "tuning" / "sm_90" / f"{hashlib.sha256(signature.encode()).hexdigest()[:32]}.v1.json"
    path.parent.mkdir(parents=True)
    schedule = dict(rows=64, columns=32, depth=32, subgroups_m=2, subgroups_n=2, stages=3, split=1)
    path.write_text(json.dumps({"format": "trivet-tuning", "version": 1, "schedule": schedule}))
    (task,) = product(np.ones((512, 512)), np.ones((512, 512))).tasks(target)
    chosen = records.recall(Cache(tmp_path), target, task.problem, task.problem.schedules(target))
    assert chosen == MultistageGemm(*schedule.values())


def test_without_a_unit_it_is_plain_fp32(caplog):
    case = CASES["ragged"]()
    artifact = trivet.compile(case.model, "cpu", precision="tf32")
    assert [plan.precision for plan in artifact.plans] == [None]
    assert "no matrix unit for tf32" in caplog.text
    with trivet.load(artifact, "cpu", precision="tf32") as session:
        case.check_outputs(session.run(case.feeds))
