"""From a model to a plan: graph, passes, fusion, a problem for each kernel, schedules, binaries, and linking."""

import hashlib
import itertools
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from trivet.compiler.assignments import Assignments
from trivet.compiler.batching import with_batching_facts
from trivet.compiler.binaries import Binary, KernelCompiler, Progress
from trivet.compiler.cache import Cache
from trivet.compiler.codegen import Toolchain, toolchain_for
from trivet.compiler.frontend import Model
from trivet.compiler.frontend.axes import RangedGraph, lower_ranges
from trivet.compiler.frontend.names import require_nodes
from trivet.compiler.graph import Graph
from trivet.compiler.graph.control.blocks import Block, blocks_in
from trivet.compiler.graph.fusion import Fusion
from trivet.compiler.graph.passes import run_passes
from trivet.compiler.graph.storage import Storage
from trivet.compiler.ir.semantics import Array
from trivet.compiler.kernels import Problem, Schedule, Task, lower
from trivet.compiler.kernels.directions import alternate_directions
from trivet.compiler.kernels.dispatch import dispatch
from trivet.compiler.linker import link_ranges
from trivet.compiler.tuning import records
from trivet.compiler.tuning.tuner import TuningOptions, tune
from trivet.errors import UnsupportedError
from trivet.runtime.artifact import Artifact, Axis
from trivet.runtime.signature import Variant, undecided
from trivet.targets import Target


def compile_plan(
    model: Model,
    target: Target,
    shapes: Mapping[str, tuple[int, ...]],
    *,
    axes: Sequence[Axis] = (),
    exhaustive: bool = False,
    values: Mapping[str, Array] | None = None,
    seen: Mapping[str, int] | None = None,
    limits: Mapping[str, int] | None = None,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    cache: Cache,
    toolchain: Toolchain | None = None,
    tuning: TuningOptions | None = None,
    progress: Progress | None = None,
    resident: Container[str] = (),
) -> Artifact:
    """An artifact with a plan that serves `shapes`. If it is `exhaustive`, it may need a few to serve all of `axes`.

    It may lack the `resident` weights, which the caller has already.
    """
    if keep_fp32 or limits:
        require_nodes(model, [*keep_fp32, *(limits or ())])
    parts: list[Artifact] = []
    precision = target.effective(precision)
    recorded = Variant(shapes, values or {}).recorded
    lowered = lower_ranges(model.lowerer(values), shapes, axes, exhaustive=exhaustive, seen=seen, limits=limits)
    with _remembering_weights(model, cache):
        for ranged in _requiring_values([name for name in model.deciding if name not in (values or {})], lowered):
            blocks = _tasks_by_block(ranged, target, precision, keep_fp32)
            tasks = [task for each in blocks.values() for task in each]
            assignments = Assignments(ranged)
            binaries = build_binaries(tasks, target, cache, toolchain, None if parts else tuning, progress)
            binaries |= build_binaries(list(assignments.tasks.values()), target, cache, toolchain)
            built = link_ranges(blocks, assignments, binaries, model.inputs, ranged, target, resident)
            plan = replace(built.plans[0], precision=precision, values=recorded, keep_fp32=tuple(keep_fp32))
            plan = with_batching_facts(replace(plan, quantize=model.quantize), model, ranged, values)
            parts.append(replace(built, inputs=model.inputs, outputs=model.outputs, plans=(plan,)))
    return Artifact.merge(parts)


def _requiring_values(missing: Sequence[str], lowered: Iterator[RangedGraph]) -> Iterator[RangedGraph]:
    """Deciding inputs that have no value are read when the plan runs, unless a node needs them before."""
    try:
        for ranged in lowered:
            if missing and ranged.assumptions.fixed:
                raise undecided(missing[0])
            yield ranged
    except UnsupportedError as error:
        if missing:
            raise undecided(missing[0]) from error
        raise


def _tasks_by_block(
    ranged: RangedGraph, target: Target, precision: str | None, keep_fp32: Sequence[str]
) -> dict[Block, list[Task]]:
    blocks, trace = {}, ranged.assumptions
    for block in blocks_in(ranged.program):
        with trace.active(), trace.inside(block.region):
            blocks[block] = tasks_of(block.graph, target, precision, keep_fp32)
    if not (symbols := ranged.symbols):
        return blocks
    dispatched = iter(dispatch([task for each in blocks.values() for task in each], target, symbols, ranged.sample()))
    return {block: list(itertools.islice(dispatched, len(tasks))) for block, tasks in blocks.items()}


@contextmanager
def _remembering_weights(model: Model, cache: Cache) -> Iterator[None]:
    """A process that took its first plan from the cache takes what was learnt of the weights from there too."""
    key = hashlib.sha256(f"{model.digest} {cache.fingerprint}".encode()).hexdigest()
    model.facts.update(known := json.loads(cache.get("facts", key) or "{}"))
    yield
    if len(model.facts) > len(known):
        cache.put("facts", key, json.dumps(model.facts.copy()).encode())


def optimise(graph: Graph, target: Target, precision: str | None, keep_fp32: Sequence[str]) -> Graph:
    return run_passes(graph, target, target.effective(precision), keep_fp32)


def tasks_of(graph: Graph, target: Target, precision: str | None, keep_fp32: Sequence[str] = ()) -> list[Task]:
    """The launches that compute a graph, in order."""
    return lower_groups(Storage(Fusion(optimise(graph, target, precision, keep_fp32))), target)


def lower_groups(storage: Storage, target: Target) -> list[Task]:
    return list(alternate_directions((lower(group, storage, target) for group in storage.fusion.groups), target))


def build_binaries(
    tasks: list[Task],
    target: Target,
    cache: Cache,
    toolchain: Toolchain | None = None,
    tuning: TuningOptions | None = None,
    progress: Progress | None = None,
) -> dict[Problem[Any], Binary]:
    """A binary for each distinct problem, with the schedule that tuning finds, or that is on record, or the default."""
    compiler = KernelCompiler(target, toolchain or toolchain_for(target), cache)
    tasks = [replace(task, problem=problem) for task in tasks for _, problem in task.alternatives]
    problems = list(dict.fromkeys(task.problem for task in tasks))
    chosen: dict[str, Schedule] = {}

    def with_schedule(problem: Problem[Any]) -> tuple[Problem[Any], Schedule]:
        if problem.signature not in chosen:
            if problem.default and problem.default in (schedules := problem.space(target)):
                schedules = [problem.default, *schedules]  # Ranking the others would take far longer.
            else:
                schedules = problem.schedules(target)
            chosen[problem.signature] = records.recall(cache, target, problem, schedules) or schedules[0]
        return problem, chosen[problem.signature]

    binaries = dict(zip(problems, compiler.build_all(map(with_schedule, problems), progress), strict=True))
    if tuning:
        for problem, (schedule, seconds) in tune(tasks, binaries, compiler, tuning).items():
            records.remember(cache, target, problem, schedule, seconds, tuning.device.info.description)
            chosen[problem.signature] = schedule
        changed = [problem for problem in problems if binaries[problem].schedule != chosen[problem.signature]]
        binaries |= zip(changed, compiler.build_all(map(with_schedule, changed)), strict=True)
    return binaries
