"""From a model to a plan: graph, passes, fusion, a problem for each kernel, schedules, binaries, waves, memory."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trivet.compiler.binaries import Binary, KernelCompiler
from trivet.compiler.cache import Cache
from trivet.compiler.codegen import Toolchain, toolchain_for
from trivet.compiler.frontend import Model
from trivet.compiler.frontend.names import require_nodes
from trivet.compiler.graph import Graph, Tensor, ops, rows
from trivet.compiler.graph.fusion import Fusion
from trivet.compiler.graph.passes import optimise
from trivet.compiler.graph.passes.precision import DRY_RUN, dry_run, half_for
from trivet.compiler.graph.storage import Block, Storage
from trivet.compiler.ir import Shape, round_up
from trivet.compiler.ir.semantics import Array
from trivet.compiler.kernels import Problem, Schedule, Task, lower
from trivet.compiler.kernels.attention import widest_head
from trivet.compiler.memory import Memory
from trivet.compiler.tuning import records
from trivet.compiler.tuning.tuner import Tuning, tune
from trivet.compiler.waves import Step, arrange
from trivet.errors import ModelError
from trivet.runtime.artifact import ALIGNMENT, Argument, Artifact, Assertion, Launch, Plan, TensorSpec
from trivet.runtime.artifact.weights import weight_key
from trivet.runtime.signature import Variant, batched_inputs
from trivet.targets import Target

_SCRATCH_SPACES: dict[str, Any] = {"workspace": "arena", "counters": "counters", "faults": "faults"}


def compile_plan(
    model: Model,
    target: Target,
    shapes: Mapping[str, Shape],
    *,
    values: Mapping[str, Array] | None = None,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    cache: Cache,
    toolchain: Toolchain | None = None,
    tuning: Tuning | None = None,
) -> Artifact:
    """An artifact with one plan. Each kernel takes the schedule on record for it, or else its default."""
    if keep_fp32:
        require_nodes(model, keep_fp32)
    graph = model.to_graph(shapes, values)
    tasks = tasks_of(graph, target, precision, keep_fp32)
    inputs = tuple(TensorSpec(spec.name, spec.dtype, tuple(shapes[spec.name])) for spec in model.inputs)
    built = link(tasks, inputs, output_specs(graph), target, cache=cache, toolchain=toolchain, tuning=tuning)
    recorded = Variant(shapes, values or {}).recorded
    plan = replace(built.plans[0], precision=precision, values=recorded, keep_fp32=tuple(keep_fp32))
    plan = _with_proof_of_rows(plan, model, graph, shapes, values)
    return Artifact(model.inputs, model.outputs, (plan,), built.binaries, built.sources, built.weights)


def _with_proof_of_rows(
    plan: Plan, model: Model, graph: Graph, shapes: Mapping[str, Shape], values: Mapping[str, Array] | None
) -> Plan:
    """Note whether callers may share the plan: its rows are independent, and each is treated as a lone row is."""
    batched = opened = batched_inputs(model.inputs, model.deciding)
    if not batched and len(first := {spec.shape[:1] for spec in plan.outputs} - {(), (1,)}) == 1:  # A fixed batch.
        batched = tuple(s.name for s in model.inputs if s.shape[:1] in first and s.name not in model.deciding)
    if len(counts := {shapes[name][0] for name in batched}) != 1:
        return plan
    (count,) = counts
    why_unbatchable, fingerprint = rows.why_unbatchable(graph, batched, count), rows.fingerprint(graph, batched, count)
    if opened and count > 1 and not why_unbatchable:
        with suppress(ModelError):  # Exporters leave the axis open in models that fix its size.
            lone = model.to_graph({**shapes, **{name: (1, *shapes[name][1:]) for name in batched}}, values)
            if rows.fingerprint(lone, batched, 1) != fingerprint:
                why_unbatchable = "its results depend on the size of the batch"
    return replace(plan, why_unbatchable=why_unbatchable, row_fingerprint=fingerprint)


def link(
    tasks: list[Task],
    inputs: tuple[TensorSpec, ...],
    outputs: tuple[TensorSpec, ...],
    target: Target,
    *,
    cache: Cache,
    toolchain: Toolchain | None = None,
    tuning: Tuning | None = None,
) -> Artifact:
    """Build the tasks' kernels, and make a plan of them."""
    binaries = _binaries(tasks, KernelCompiler(target, toolchain or toolchain_for(target), cache), cache, tuning)
    linked = _Linker(target, arrange(tasks, target), binaries)
    memory = linked.memory
    sizes = memory.arena.nbytes, memory.arena.live_bytes, memory.counters.nbytes
    output_offsets = tuple(memory.output_offsets.get(spec.name, 0) for spec in outputs if memory.output_offsets)
    plan = Plan(target.name, target.isa, None, inputs, outputs, linked.launches, *sizes, output_offsets=output_offsets)
    plan = replace(plan, assertions=tuple(linked.assertions))
    if memory.input_offsets:
        plan = replace(plan, input_offsets=tuple(memory.input_offsets.get(spec.name) for spec in inputs))
    return Artifact(inputs, outputs, (plan,), linked.code, linked.sources, linked.weights)


def output_specs(graph: Graph) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(output.name, output.dtype.value, output.tensor.shape) for output in graph.outputs)


def optimised(graph: Graph, target: Target, precision: str | None, keep_fp32: Sequence[str]) -> Graph:
    unit, half = target.unit_for("float16"), half_for(precision, target)
    matrix_unit = unit if unit.instruction and not target.is_cpu else None
    graph = optimise(graph, half=half, keep_fp32=keep_fp32, widest_head=widest_head(target), matrix_unit=matrix_unit)
    return dry_run(graph) if precision == DRY_RUN else graph


def tasks_of(graph: Graph, target: Target, precision: str | None, keep_fp32: Sequence[str] = ()) -> list[Task]:
    """The launches that compute a graph, in order."""
    graph = optimised(graph, target, precision, keep_fp32)
    fusion = Fusion(graph)
    storage = Storage(graph, fusion)
    return [lower(group, fusion, storage, target) for group in fusion.groups]


def _binaries(
    tasks: list[Task], compiler: KernelCompiler, cache: Cache, tuning: Tuning | None
) -> dict[Problem[Any], Binary]:
    target, problems = compiler.target, list(dict.fromkeys(task.problem for task in tasks))
    chosen: dict[str, Schedule] = {}

    def job(problem: Problem[Any]) -> tuple[Problem[Any], Schedule]:
        if problem.signature not in chosen:
            schedules = problem.schedules(target)
            chosen[problem.signature] = records.recall(cache, target, problem, schedules) or schedules[0]
        return problem, chosen[problem.signature]

    binaries = dict(zip(problems, compiler.build_all(map(job, problems)), strict=True))
    if tuning:
        for problem, (schedule, seconds) in tune(tasks, binaries, compiler, tuning).items():
            records.remember(cache, target, problem, schedule, seconds, tuning.device.info.description)
            chosen[problem.signature] = schedule
        changed = [problem for problem in problems if binaries[problem].schedule != chosen[problem.signature]]
        binaries |= zip(changed, compiler.build_all(map(job, changed)), strict=True)
    return binaries


class _Linker:
    """Gives each launch its memory, and gathers the code and weights that the launches refer to."""

    def __init__(self, target: Target, steps: Sequence[Step], binaries: Mapping[Problem[Any], Binary]) -> None:
        self.code: dict[str, bytes] = {}
        self.sources: dict[str, str] = {}
        self.weights: dict[str, Array] = {}
        self.assertions: list[Assertion] = []
        self._target = target
        self._keys: dict[Block, str] = {}
        built = [binaries[step.task.problem] for step in steps]
        blocks = [_blocks(step.task, binary) for step, binary in zip(steps, built, strict=True)]
        self.memory = Memory(target, steps, blocks)
        self.launches = tuple(map(self._launch, steps, built, blocks))

    def _launch(self, step: Step, binary: Binary, blocks: Sequence[Block]) -> Launch:
        task, key = step.task, hashlib.sha256(binary.code).hexdigest()
        self.code[key], self.sources[key] = binary.code, binary.source
        return Launch(
            binary=key,
            entry=binary.entry,
            grid=binary.groups,
            threads=binary.threads,
            shared_bytes=binary.shared_bytes,
            arguments=tuple(argument for block in blocks for argument in self._arguments(block, task)),
            maps=binary.maps,
            depends_on=step.depends_on,
            dependent_launch=self._target.dependent_launch,
            template=task.problem.template,
            summary="x".join(map(str, task.problem.sizes)),
            ops=tuple(origin.kind for origin in task.origins),
            schedule=str(binary.schedule),
            flops=task.problem.flops,
            traffic_bytes=task.traffic_bytes,
        )

    def _fault_words(self, task: Task, count: int) -> Argument:
        """Each launch has its own, so that launches can share a kernel."""
        offset = round_up(4 * self.assertions[-1].word + 4, ALIGNMENT) if self.assertions else 0
        self.assertions += [_assertion(x, offset // 4 + site) for site, x in enumerate(task.asserted[:count])]
        return Argument("faults", 4 * count, "", offset)

    def _arguments(self, block: Block, task: Task) -> list[Argument]:
        if block.space == "faults":
            return [self._fault_words(task, block.size)]
        if block.contents is not None and block not in self._keys:
            contents = block.contents.reshape(-1)
            self._keys[block] = weight_key(contents)
            self.weights.setdefault(self._keys[block], contents)
        space, key = block.space, self._keys.get(block, block.name)
        if space in ("input", "output") and block in self.memory.offsets:
            space, key = "arena", ""
        start = self.memory.offsets.get(block, 0)
        return [Argument(space, size, key, start + offset) for offset, size in self._target.pages(block.nbytes)]


def _assertion(subject: Tensor, word: int) -> Assertion:
    if isinstance(op := subject.op, ops.Checked):
        assert subject.origin is not None
        return Assertion(word, "index", subject.origin.kind, subject.origin.node, bounds=(op.valid[0], op.valid[-1]))
    first, *_ = subject.narrowed
    return Assertion(word, "overflow", first.kind, first.node, keep_fp32=tuple(x.node for x in subject.narrowed))


def _blocks(task: Task, binary: Binary) -> list[Block]:
    """The task's own, and new ones for the binary's scratch memory."""
    scratch = binary.parameters[len(task.blocks) :]
    return [*task.blocks, *(Block(_SCRATCH_SPACES[buffer.space], buffer.dtype, buffer.size) for buffer in scratch)]
