"""Independent launches side by side: what a plan says that each must follow is enough, and is no more than that."""

import graphlib
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import networks
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import FP32_ERROR, Case, assert_close
from trivet.compiler import levels
from trivet.runtime import Executable
from trivet.runtime.backends.vulkan import commands, recording
from trivet.targets import named

HOPPER = named("sm_90")


def towers(count, depth, rows=4, width=20):
    """Chains of matmuls on one input, joined by a Concat. At this width the first of each are not merged."""
    nodes = [f"t{i}_{j} = MatMul({f't{i}_{j - 1}' if j else 'x'}, w{i})" for i in range(count) for j in range(depth)]
    nodes += [f"c = Concat<axis=1>({', '.join(f't{i}_{depth - 1}' for i in range(count))})", "y = Softmax(c)"]
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.normal(0, width**-0.5, (width, width)).astype(np.float32) for i in range(count)}
    return Case(";".join(nodes), {"x": (rows, width)}, weights)


def deep_products():
    """Each is deep enough to be split between workgroups, and so needs counters."""
    nodes = "y0 = MatMul(a, v); y1 = MatMul(b, w)"
    return Case(nodes, {"a": (2, 2048), "b": (2, 2048), "v": (2048, 32), "w": (2048, 32)})


def ancestors(launches):
    found = []
    for launch in launches:
        found.append({*launch.depends_on}.union(*(found[earlier] for earlier in launch.depends_on)))
    return found


def shuffled(launches, rng):
    """In a random order that respects `depends_on`, which leans to running one branch far ahead."""
    sorter, ready = graphlib.TopologicalSorter({i: launch.depends_on for i, launch in enumerate(launches)}), []
    sorter.prepare()
    while sorter.is_active():
        ready += sorter.get_ready()
        index = ready.pop(rng.choice([-1, -1, rng.randrange(len(ready))]))
        sorter.done(index)
        yield launches[index]


@pytest.mark.parametrize("network", [networks.detector, lambda: towers(6, 7)])
def test_every_order_that_a_plan_allows_is_right(network, monkeypatch):
    """The CPU runs the list as it stands, so it is given a GPU's levels and then other orders of them."""
    monkeypatch.setattr(levels, "_is_small", lambda task, target: task.problem.template != "attention")
    case, backend, rng, orders = network(), BACKENDS["cpu"], random.Random(0), set()
    with backend.open() as device:
        artifact = backend.compile(device, case.model, case.feeds)
        (plan,) = artifact.plans
        for _ in range(12):
            orders.add(order := tuple(shuffled(plan.launches, rng)))
            with Executable(device, artifact, replace(plan, launches=order)) as executable:
                executable.run({name: 0 * array for name, array in case.feeds.items()})  # Spoil what memory held.
                for name, output in executable.run(case.feeds).items():
                    assert_close(output, case.expected[name], FP32_ERROR)
    assert len(orders) > 1


def test_launches_that_may_meet_have_their_own_counters_and_scratch():
    first, second = deep_products().check(BACKENDS["gfx942"]).launches
    assert first.depends_on == second.depends_on == ()
    for space in "counters", "arena":
        (a,), (b,) = ([each for each in launch.arguments if each.space == space] for launch in (first, second))
        assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset


def test_branches_meet_only_at_their_join():
    steps = levels.arrange(towers(3, 2).tasks(HOPPER), HOPPER)
    assert [step.depends_on for step in steps] == [(), (), (), (0,), (1,), (2,), (3, 4, 5)]


def test_long_branches_stay_close_and_no_edge_is_implied_by_others():
    steps = levels.arrange(towers(6, 12).tasks(HOPPER), HOPPER)
    before = ancestors(steps)
    assert not any(a in before[b] for step in steps for a, b in itertools.permutations(step.depends_on, 2))
    for a, b in itertools.combinations(range(len(steps)), 2):
        assert a in before[b] or steps[b].levels.start in steps[a].levels
    assert max(len(step.levels) for step in steps) == 4


@pytest.mark.parametrize(("target", "rows"), [("cpu", 4), ("sm_90", 1 << 18)])
def test_large_launches_and_those_of_a_cpu_are_a_chain(target, rows):
    tasks = towers(2, 2, rows).tasks(named(target))
    steps = levels.arrange(tasks, named(target))
    assert all(step.task is task for step, task in zip(steps, tasks, strict=True))
    assert [(step.depends_on, len(step.levels)) for step in steps] == [((), 1), *(((i,), 1) for i in range(4))]


def test_vulkan_has_a_barrier_only_between_waves(monkeypatch):
    found = []
    monkeypatch.setattr(recording, "barriers", lambda *given: found.append(commands.barriers(*given)) or found[-1])
    nodes = "a = MatMul(x, v); y0 = MatMul(a, v); b = MatMul(x, w); y1 = MatMul(b, w)"
    Case(nodes, {"x": (4, 6)}, {"v": (6, 6), "w": (6, 6)}).check(BACKENDS["lavapipe_plain"])
    assert found == [{2}]
