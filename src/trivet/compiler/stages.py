"""Laying a program out as stages, between which the host steers.

Reading the measures stalls the device, so the host does it only where it must: to take a branch, to end a loop, to
choose among kernels or encode a tensor map, or where launching for the capacity would start too many idle workgroups.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trivet.compiler.binaries import Binary
from trivet.compiler.graph.control.blocks import Block, If, Program, While, blocks_in
from trivet.compiler.ir import TRUE, Expr, Size, Symbol, as_expr, capacity, measures_in
from trivet.compiler.kernels import Problem, Task

_MOST_IDLE_WORKGROUPS = 1 << 13
_MOST_REPEATED_LAUNCHES = 1 << 12  # A loop with no more in all is recorded whole.


@dataclass(frozen=True, eq=False)
class Segment:
    """Tasks that start once the previous segment has ended. The host does not know the `unread` measures then."""

    tasks: Sequence[Task]
    unread: frozenset[Symbol]


@dataclass(eq=False)
class Draft:
    """A `Stage` of a plan, with segments for its launches."""

    segments: list[Segment] = field(default_factory=list)  # One may come several times.
    needs: set[Symbol] = field(default_factory=set)
    reads: bool = False
    when: Expr = TRUE
    repeats: Size = 1
    then: Draft | None = None  # By default, the next.
    otherwise: Draft | None = None


class Stager:
    def __init__(
        self,
        program: Program,
        tasks: Mapping[Block, Sequence[Task]],
        assignments: Mapping[Block, Task],
        binaries: Mapping[Problem[Any], Binary],
        output_sizes: Iterable[Size],
    ) -> None:
        self._tasks, self._assignments, self._binaries = tasks, assignments, binaries
        self._unread: frozenset[Symbol] = frozenset()
        self.stages = [Draft()]
        self.segments: list[Segment] = []
        self.loops: list[range] = []  # The segments of each.
        self._add(program)
        self._know(set(measures_in(*output_sizes)))

    def _add(self, program: Program) -> None:
        for item in program:
            if isinstance(item, Block):
                self._add_block(item)
            elif isinstance(item, If):
                self._add_branch(item)
            else:
                first = len(self.segments)
                self._add_loop(item)
                self.loops.append(range(first, len(self.segments)))

    def _add_block(self, block: Block) -> None:
        self._know(self._needs(block))
        grids = (self._binaries[problem].groups for task in self._tasks[block] for _, problem in task.alternatives)
        self.stages[-1].needs |= {x for grid in grids for x in measures_in(grid)} - self._unread
        for tasks in self._tasks[block], [self._assignments[block]] if block in self._assignments else []:
            if tasks:
                self.segments.append(Segment(tasks, self._unread))
                self.stages[-1].segments.append(self.segments[-1])
        self._unread |= {*block.defined}

    def _add_branch(self, branch: If) -> None:
        test = self._open_on(branch.condition)
        unread = self._unread
        self._add(branch.then)
        last, after_then, self._unread = self.stages[-1], self._unread, unread
        test.otherwise = self._open()
        self._add(branch.otherwise)
        last.then = self._open()
        self._unread |= after_then

    def _add_loop(self, loop: While) -> None:
        blocks = list(blocks_in(loop.body))
        varying = {symbol for block in blocks for symbol in block.defined}
        needs = {symbol for block in blocks for symbol in self._needs(block)}
        if loop.trips is None or blocks != loop.body or needs & varying:
            self._unread |= varying
            head = self._open_on(loop.condition)
            self._add(loop.body)
            self.stages[-1].then = head
            head.otherwise, self._unread = self._open(), frozenset()
            return
        self._know(needs | {*measures_in(loop.trips)})
        launches = sum(len(task.alternatives) for block in blocks for task in self._tasks[block]) + 1
        self._unread |= varying
        if isinstance(loop.trips, int) and 0 < launches * loop.trips <= _MOST_REPEATED_LAUNCHES:
            first = len(self.stages[-1].segments)
            self._add(loop.body)
            self.stages[-1].segments[first:] *= loop.trips
            return
        test = self._open_on(as_expr(loop.trips) > 0)
        self._add(loop.body)
        self.stages[-1].repeats = loop.trips
        self.stages[-1].needs |= {*measures_in(loop.trips)}
        test.otherwise = self._open()

    def _needs(self, block: Block) -> set[Symbol]:
        """The measures that the host must know to launch the block."""
        sizes: list[Size] = []
        for when, problem in (each for task in self._tasks[block] for each in task.alternatives):
            binary = self._binaries[problem]
            sizes += [when, *binary.extents, *(size for each in binary.maps for size in each.row)]
            if capacity(binary.groups) > _MOST_IDLE_WORKGROUPS or not binary.measures:
                sizes.append(binary.groups)
            sizes += [x for x in measures_in(binary.groups) if x.source == "host"]
        return set(measures_in(*sizes))

    def _know(self, measures: set[Symbol]) -> None:
        if measures & self._unread:
            stage = self.stages[-1]
            (self._open() if stage.segments else stage).reads = True
            self._unread = frozenset()
        self.stages[-1].needs |= measures

    def _open(self) -> Draft:
        self.stages.append(Draft())
        return self.stages[-1]

    def _open_on(self, condition: Expr) -> Draft:
        """A stage that only tests. What follows it gets no sizes unless it runs, since they may then make no sense."""
        stage = self._open()
        self._know(set(measures_in(condition)))
        stage.when = condition
        self._open()
        return stage
