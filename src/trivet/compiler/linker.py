"""Linking: turn tasks and their binaries into a plan, with an order and an address for everything."""

import functools
import hashlib
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from trivet.compiler.assignments import Assignments
from trivet.compiler.binaries import Binary
from trivet.compiler.cache import SHARED_BYTES
from trivet.compiler.formulas import FormulaTable, describe
from trivet.compiler.frontend.axes import RangedGraph
from trivet.compiler.graph import Graph, Origin, Tensor, ops
from trivet.compiler.graph.control.blocks import Block
from trivet.compiler.graph.control.statements import Variable
from trivet.compiler.graph.storage import Packing, StorageBlock
from trivet.compiler.ir import Const, Expr, as_expr, capacity, is_static, measures_in, round_up, select
from trivet.compiler.ir.measures import word_of
from trivet.compiler.ir.semantics import Array
from trivet.compiler.kernels import Problem, Task
from trivet.compiler.kernels.assertions import Subject
from trivet.compiler.kernels.assign import AssignProblem
from trivet.compiler.kernels.cliffs import Roofline
from trivet.compiler.levels import OrderedTask, arrange
from trivet.compiler.memory import MemoryPlan
from trivet.compiler.stages import Segment, Stager
from trivet.runtime.artifact import ALIGNMENT, Argument, Artifact, Assertion, Launch, Plan, TensorSpec
from trivet.runtime.artifact.plan import Cliff, Guard, Measure, Stage
from trivet.runtime.artifact.weights import weight_key
from trivet.targets import Target
from trivet.targets.cpu import isa_needed

_PACKED_AT_ONCE = 4  # Weights. Packing one takes all the cores, but hashing it takes only one.
_SCRATCH_SPACES: dict[str, Any] = {"workspace": "arena"}


def link(
    tasks: Sequence[Task],
    binaries: Mapping[Problem[Any], Binary],
    inputs: tuple[TensorSpec, ...],
    outputs: tuple[TensorSpec, ...],
    target: Target,
) -> Artifact:
    """The plan of one block, whose sizes are all numbers."""
    linker = _Linker(target, [segment := Segment(tasks, frozenset())], [], binaries, FormulaTable(), ())
    linker.append(segment)
    return linker.artifact(inputs, outputs)


def link_ranges(
    tasks: Mapping[Block, Sequence[Task]],
    assignments: Assignments,
    binaries: Mapping[Problem[Any], Binary],
    declared: Sequence[TensorSpec],
    ranged: RangedGraph,
    target: Target,
    resident: Container[str],
) -> Artifact:
    """The plan of a program, for a range of sizes of the `declared` inputs. Large `resident` weights are left out."""
    numbers = [number for number, axis in enumerate(ranged.axes) if axis.places]
    measures = {measure.symbol: position for position, measure in enumerate(ranged.measures)}
    inputs = tuple(replace(spec, shape=tuple(map(capacity, ranged.shapes[spec.name]))) for spec in declared)
    shapes = [output.tensor.shape for output in ranged.graph.results]
    table = FormulaTable(numbers + [symbol.number for symbol in measures])
    # The guards' formulas come first, so that choosing a plan needs no others.
    guards = tuple(Guard(str(table.name(x)), node, describe(x)) for x, node in ranged.guards.items())
    stager = Stager(ranged.program, tasks, assignments.tasks, binaries, itertools.chain(*shapes))
    linker, stages = _Linker(target, stager.segments, stager.loops, binaries, table, resident), list[Stage]()
    positions = {draft: position for position, draft in enumerate(stager.stages)}
    for draft, position in positions.items():
        for segment in draft.segments:
            linker.append(segment)
        then, otherwise = (positions[x] if x else position + 1 for x in (draft.then, draft.otherwise))
        needs = tuple(sorted(map(measures.__getitem__, draft.needs)))
        sizes = table.name(select(draft.when, Const(1), 0)), table.name(draft.repeats)
        stages.append(Stage(len(linker.launches), draft.reads, needs, *sizes, then, otherwise))
    built = linker.artifact(inputs, output_specs(ranged.graph))
    if not (numbers or measures):
        return built
    plan = replace(
        built.plans[0],
        axes=tuple(ranged.axes[number] for number in numbers),
        guards=guards,
        output_extents=tuple(tuple(map(table.name, shape)) for shape in shapes),
        measures=tuple(Measure(x.name, word_of(x), x.lo, x.hi) for x in measures),
        checks=tuple(replace(x, assertions=linker.asserted_before[n]) for n, x in enumerate(assignments.checks, 1)),
        stages=tuple(stages) if measures else (),
    )
    return replace(built, plans=(replace(plan, formulas=tuple(table.formulas), extent_words=tuple(table.words)),))


def output_specs(graph: Graph) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(x.name, x.dtype.value, tuple(map(capacity, x.tensor.shape))) for x in graph.results)


class _Linker:
    """Gives each launch its memory, and gathers the code and weights that the launches refer to."""

    def __init__(
        self,
        target: Target,
        segments: Sequence[Segment],
        loops: Sequence[range],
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
        self._keys = self._add_weights({block for each in segments for task in each.tasks for block in task.blocks})
        self.asserted_before: dict[int, int] = {}  # How many assertions precede each check, by its number.
        self._ends: tuple[int, ...] = ()  # The launches that nothing waits for yet.
        steps = [arrange(segment.tasks, target) for segment in segments]
        blocks = [
            [[_argument_blocks(x.task, binaries[problem]) for _, problem in x.task.alternatives] for x in each]
            for each in steps
        ]
        self.memory = MemoryPlan(target, steps, [[list(itertools.chain(*x)) for x in each] for each in blocks], loops)
        self._launches = dict(zip(segments, map(self._link, segments, steps, blocks), strict=True))

    def append(self, segment: Segment) -> None:
        launches, first = self._launches[segment], len(self.launches)
        self.launches += [replace(x, depends_on=tuple(first + i for i in x.depends_on) or self._ends) for x in launches]
        awaited = {earlier for launch in launches for earlier in launch.depends_on}
        self._ends = tuple(first + index for index in range(len(launches)) if index not in awaited)

    def artifact(self, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> Artifact:
        memory, target = self.memory, self._target
        sizes = memory.arena.nbytes, memory.arena.live_bytes, memory.counters.nbytes
        isa = max((binary.isa for binary in self._binaries.values()), key=len, default=isa_needed(target))
        plan = replace(
            Plan(target.name, isa, None, inputs, outputs, tuple(self.launches), *sizes),
            assertions=tuple(self.assertions),
            output_offsets=tuple(memory.output_offsets.get(spec.name, 0) for spec in outputs if memory.output_offsets),
            input_offsets=tuple(memory.input_offsets.get(spec.name) for spec in inputs if memory.input_offsets),
        )
        return Artifact(inputs, outputs, (plan,), self.code, self.sources, self.weights)

    def _link(
        self, segment: Segment, steps: Sequence[OrderedTask], blocks: Sequence[Sequence[Sequence[StorageBlock]]]
    ) -> list[Launch]:
        """The segment's launches, numbered from its own first."""
        launches: list[Launch] = []
        lasts: list[int] = []  # The last launch of each step.
        for step, each in zip(steps, blocks, strict=True):
            if isinstance(assignment := step.task.problem, AssignProblem):
                self.asserted_before |= {number: len(self.assertions) for number, _ in assignment.checks}
            # A task's launches form a chain. All but one are skipped, and a skipped launch passes its waits on.
            depends_on = tuple(lasts[earlier] for earlier in step.depends_on)
            for (when, problem), used in zip(step.task.alternatives, each, strict=True):
                grid = self._binaries[problem].groups
                grid = grid if segment.unread.isdisjoint(measures_in(grid)) else capacity(grid)
                launches.append(self._launch(step.task, select(when, as_expr(grid), 0), problem, used, depends_on))
                depends_on = (len(launches) - 1,)
            lasts += depends_on
        return launches

    def _launch(
        self, task: Task, grid: Expr, problem: Problem[Any], blocks: Sequence[StorageBlock], depends_on: tuple[int, ...]
    ) -> Launch:
        binary, name = self._binaries[problem], self._formulas.name
        key = hashlib.sha256(binary.code).hexdigest()
        self.code[key], self.sources[key] = binary.code, binary.source
        return Launch(
            binary=key,
            entry=binary.entry,
            grid=name(grid),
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
        if isinstance(variable := block.name, Variable) and variable.space != "arena":
            return [Argument(variable.space, block.nbytes, "", variable.offset)]
        space, key = block.space, self._keys.get(block, block.name)
        if space in ("input", "output") and block in self.memory.offsets:
            space, key = "arena", ""
        start = self.memory.offsets.get(block, 0)
        return [Argument(space, size, key, start + offset) for offset, size in self._target.pages(block.nbytes)]

    def _add_weights(self, blocks: Iterable[StorageBlock]) -> dict[StorageBlock, str]:
        """Their keys. The largest go first, so that their temporaries are gone before the others fill the memory."""
        packings = {x: x.contents for x in sorted(blocks, key=lambda x: -x.nbytes) if x.contents}
        with ThreadPoolExecutor(_PACKED_AT_ONCE) as pool:
            return dict(zip(packings, pool.map(self._add_weight, packings.values()), strict=True))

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
