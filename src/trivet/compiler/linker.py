"""Linking: turn tasks and their binaries into a plan, with an order and an address for everything."""

import functools
import hashlib
import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trivet.compiler.binaries import Binary
from trivet.compiler.cache import SHARED_BYTES
from trivet.compiler.formulas import FormulaTable, describe
from trivet.compiler.frontend.axes import RangedGraph
from trivet.compiler.graph import Graph, Origin, Tensor, ops
from trivet.compiler.graph.storage import Packing, StorageBlock
from trivet.compiler.ir import Expr, as_expr, capacity, is_static, round_up, select
from trivet.compiler.ir.semantics import Array
from trivet.compiler.kernels import Problem, Task
from trivet.compiler.kernels.assertions import Subject
from trivet.compiler.kernels.cliffs import Roofline
from trivet.compiler.levels import OrderedTask, arrange
from trivet.compiler.memory import MemoryPlan
from trivet.runtime.artifact import ALIGNMENT, Argument, Artifact, Assertion, Launch, Plan, TensorSpec
from trivet.runtime.artifact.plan import Cliff, Guard
from trivet.runtime.artifact.weights import weight_key
from trivet.targets import Target

_SCRATCH_SPACES: dict[str, Any] = {"workspace": "arena"}


def link(
    tasks: Sequence[Task],
    binaries: Mapping[Problem[Any], Binary],
    inputs: tuple[TensorSpec, ...],
    outputs: tuple[TensorSpec, ...],
    target: Target,
    formulas: FormulaTable | None = None,
    resident: Container[str] = (),
) -> Artifact:
    """Any extents that the plan names are added to `formulas`. Large weights that are `resident` are left out."""
    linked = _Linker(target, arrange(tasks, target), binaries, formulas or FormulaTable(), resident)
    memory, launches = linked.memory, tuple(linked.launches)
    sizes = memory.arena.nbytes, memory.arena.live_bytes, memory.counters.nbytes
    output_offsets = tuple(memory.output_offsets.get(spec.name, 0) for spec in outputs if memory.output_offsets)
    plan = Plan(target.name, target.isa, None, inputs, outputs, launches, *sizes, output_offsets=output_offsets)
    plan = replace(plan, assertions=tuple(linked.assertions))
    if memory.input_offsets:
        plan = replace(plan, input_offsets=tuple(memory.input_offsets.get(spec.name) for spec in inputs))
    return Artifact(inputs, outputs, (plan,), linked.code, linked.sources, linked.weights)


def link_ranges(
    tasks: Sequence[Task],
    binaries: Mapping[Problem[Any], Binary],
    declared: Sequence[TensorSpec],
    ranged: RangedGraph,
    target: Target,
    resident: Container[str],
) -> Artifact:
    """`link`, and tell the plan which sizes of the `declared` inputs it takes, and what it gives for each."""
    numbers = [number for number, axis in enumerate(ranged.axes) if axis.places]
    inputs = tuple(replace(spec, shape=tuple(map(capacity, ranged.shapes[spec.name]))) for spec in declared)
    table = FormulaTable(numbers)  # The guards' formulas come first, so that choosing a plan needs no others.
    guards = tuple(Guard(str(table.name(x)), node, describe(x)) for x, node in ranged.guards.items())
    built = link(tasks, binaries, inputs, output_specs(ranged.graph), target, table, resident)
    if not numbers:
        return built
    plan = replace(
        built.plans[0],
        axes=tuple(ranged.axes[number] for number in numbers),
        guards=guards,
        output_extents=tuple(tuple(map(table.name, output.tensor.shape)) for output in ranged.graph.outputs),
    )
    return replace(built, plans=(replace(plan, formulas=tuple(table.formulas), extent_words=tuple(table.words)),))


def output_specs(graph: Graph) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(x.name, x.dtype.value, tuple(map(capacity, x.tensor.shape))) for x in graph.outputs)


class _Linker:
    """Gives each launch its memory, and gathers the code and weights that the launches refer to."""

    def __init__(
        self,
        target: Target,
        steps: Sequence[OrderedTask],
        binaries: Mapping[Problem[Any], Binary],
        formulas: FormulaTable,
        resident: Container[str],
    ) -> None:
        self.code: dict[str, bytes] = {}
        self.sources: dict[str, str] = {}
        self.weights: dict[str, Array] = {}
        self.assertions: list[Assertion] = []
        self.launches: list[Launch] = []
        self._target, self._formulas, self._binaries, self._resident = target, formulas, binaries, resident
        self._keys: dict[StorageBlock, str] = {}
        blocks = [[_argument_blocks(x.task, binaries[problem]) for _, problem in x.task.alternatives] for x in steps]
        self.memory = MemoryPlan(target, steps, [list(itertools.chain(*each)) for each in blocks])
        lasts: list[int] = []  # The last launch of each step.
        for step, each in zip(steps, blocks, strict=True):
            # A task's launches form a chain. All but one are skipped, and a skipped launch passes its waits on.
            depends_on = tuple(lasts[earlier] for earlier in step.depends_on)
            for (when, problem), used in zip(step.task.alternatives, each, strict=True):
                self.launches.append(self._launch(step.task, when, problem, used, depends_on))
                depends_on = (len(self.launches) - 1,)
            lasts += depends_on

    def _launch(
        self, task: Task, when: Expr, problem: Problem[Any], blocks: Sequence[StorageBlock], depends_on: tuple[int, ...]
    ) -> Launch:
        binary, name = self._binaries[problem], self._formulas.name
        key = hashlib.sha256(binary.code).hexdigest()
        self.code[key], self.sources[key] = binary.code, binary.source
        return Launch(
            binary=key,
            entry=binary.entry,
            grid=name(select(when, as_expr(binary.groups), 0)),
            threads=binary.threads,
            shared_bytes=binary.shared_bytes,
            arguments=tuple(argument for block in blocks for argument in self._arguments(block, task, binary)),
            maps=tuple(each.with_sizes(name) for each in binary.maps),
            depends_on=depends_on,
            dependent_launch=self._target.dependent_launch,
            template=problem.template,
            summary="x".join(f"{'<=' * (not is_static(size))}{capacity(size)}" for size in problem.extents),
            ops=tuple(origin.kind for origin in task.origins),
            schedule=str(binary.schedule),
            flops=name(problem.flops),
            traffic_bytes=name(task.traffic_bytes),
            cliffs=tuple(
                Cliff(x.kind, x.reason) for x in Roofline(task, problem, binary.counters, self._target).cliffs()
            ),
        )

    def _fault_words(self, task: Task, count: int) -> Argument:
        """Each launch gets fault words of its own, as an argument, so that launches can share a kernel."""
        offset = round_up(4 * self.assertions[-1].word + 4, ALIGNMENT) if self.assertions else 0
        self.assertions += [self._assertion(x, offset // 4 + site) for site, x in enumerate(task.asserted[:count])]
        return Argument("faults", 4 * count, "", offset)

    def _arguments(self, block: StorageBlock, task: Task, binary: Binary) -> list[Argument]:
        if block.space == "faults":
            return [self._fault_words(task, block.capacity)]
        if block.space == "extents":
            return [self._formulas.argument(binary.extents)]
        if block.contents is not None and block not in self._keys:
            self._keys[block] = self._add_weight(block.contents)
        space, key = block.space, self._keys.get(block, block.name)
        if space in ("input", "output") and block in self.memory.offsets:
            space, key = "arena", ""
        start = self.memory.offsets.get(block, 0)
        return [Argument(space, size, key, start + offset) for offset, size in self._target.pages(block.nbytes)]

    def _add_weight(self, packing: Packing) -> str:
        """Its key, which takes packing and hashing only the first time that a plan of the model needs it."""
        pack = functools.cache(packing.pack)
        key = packing.constant.fact(f"key {packing.dtype!r}", lambda: weight_key(pack()))
        small = packing.constant.count * packing.dtype.itemsize < SHARED_BYTES
        if key not in self.weights and (small or key not in self._resident):
            self.weights[key] = pack()
        return key

    def _assertion(self, subject: Subject, word: int) -> Assertion:
        match subject:
            case Tensor(ops.Checked(start, stop), origin=Origin(op, node)):
                return Assertion(word, "index", op, node, bounds=tuple(map(self._formulas.name, (start, stop - 1))))
            case (Origin(op, node), *_) as origins:
                return Assertion(word, "overflow", op, node, keep_fp32=tuple({x.node: None for x in origins}))
        raise AssertionError(subject)


def _argument_blocks(task: Task, binary: Binary) -> list[StorageBlock]:
    """The task's blocks, and then new ones for the binary's scratch memory."""
    scratch = binary.parameters[len(task.blocks) :]
    return [*task.blocks, *(StorageBlock(_SCRATCH_SPACES.get(x.space, x.space), x.dtype, x.size) for x in scratch)]
