"""Which launches run side by side. A small one leaves most of a GPU idle, so independent ones share a *wave*."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trivet.compiler.graph.storage import Block
from trivet.compiler.kernels import Task
from trivet.targets import Target

SMALL_BYTES = 128 << 10
"""A launch with less work than this for each processor may run beside others. With 0, every plan is a chain."""

_FLOPS_PER_BYTE = 200  # About what a GPU computes while it moves a byte.
_WIDTH = 4  # The most launches in a wave.
_DRIFT = 4  # A launch waits for all that is this many waves before it, or no long branch could reuse its memory.


@dataclass(frozen=True)
class Step:
    task: Task
    depends_on: tuple[int, ...]  # The fewest earlier steps that imply all those that it must wait for.
    waves: range  # From its own to the last that may run beside it. Its memory is its own for all of these.
    alone: bool  # It follows every earlier step, and every later one follows it.


def arrange(tasks: Sequence[Task], target: Target) -> list[Step]:
    """The tasks wave by wave, which is also a valid serial order."""
    sources = _sources(tasks)
    alone = [not _is_small(task, target) for task in tasks]
    waves = _waves(sources, alone)
    order = [(wave, task) for wave, members in enumerate(waves) for task in members]
    positions = {task: position for position, (_, task) in enumerate(order)}

    # A set of steps is an integer, with a bit for each.
    ancestors: list[int] = []
    depends_on: list[tuple[int, ...]] = []
    before: list[int] = []  # For each wave, the steps of earlier ones.
    fence = 0  # The steps up to the last that runs alone.
    for wave, members in enumerate(waves):
        before.append((1 << len(ancestors)) - 1)
        for task in members:
            needed = before[wave] if alone[task] else fence | before[max(wave - _DRIFT + 1, 0)]
            direct, implied = _reduce(needed | sum(1 << positions[source] for source in sources[task]), ancestors)
            depends_on.append(direct)
            ancestors.append(implied)
            if alone[task]:
                fence = (1 << len(ancestors)) - 1

    def last_beside(step: int) -> int:
        near = range(step, min(step + _DRIFT * _WIDTH, len(order)))
        return max(order[other][0] for other in near if not ancestors[other] >> step & 1)

    return [
        Step(tasks[task], depends_on[i], range(wave, last_beside(i) + 1), alone[task])
        for i, (wave, task) in enumerate(order)
    ]


def _is_small(task: Task, target: Target) -> bool:
    work = task.traffic_bytes + task.problem.flops // _FLOPS_PER_BYTE
    return not target.is_cpu and work < SMALL_BYTES * target.processors


def _sources(tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, the earlier ones that write a block that it reads.

    No element is written twice, so a writer need not wait for a block's other writers, or for its earlier readers.
    """
    writers: dict[Block, list[int]] = defaultdict(list)
    sources = []
    for index, task in enumerate(tasks):
        uses = list(zip(task.blocks, task.problem.parameters, strict=True))
        sources.append({writer for block, buffer in uses if buffer.read_only for writer in writers[block]})
        for block in (block for block, buffer in uses if not buffer.read_only):
            writers[block].append(index)
    return sources


def _waves(sources: Sequence[set[int]], alone: Sequence[bool]) -> list[list[int]]:
    """Each task takes the first wave that has room after its sources. None passes a task that runs alone."""
    waves: list[list[int]] = []
    taken: list[int] = []
    first = 0
    for task, needs in enumerate(sources):
        wave = len(waves) if alone[task] else max([first, *(taken[source] + 1 for source in needs)])
        while wave < len(waves) and len(waves[wave]) == _WIDTH:
            wave += 1
        if wave == len(waves):
            waves.append([])
        waves[wave].append(task)
        taken.append(wave)
        if alone[task]:
            first = wave + 1
    return waves


def _reduce(needed: int, ancestors: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """The fewest steps that imply the needed ones, and all that they imply."""
    direct, implied = [], 0
    while rest := needed & ~implied:
        latest = rest.bit_length() - 1
        direct.append(latest)
        implied |= ancestors[latest] | 1 << latest
    return tuple(reversed(direct)), implied
