"""Where a plan's blocks lie: in the arena, which may also hold the inputs and outputs, or among the counters."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from trivet.compiler.graph.arena import Arena, plan_arena
from trivet.compiler.graph.control.statements import Variable
from trivet.compiler.graph.storage import BlockSpace, StorageBlock
from trivet.compiler.ir import round_up
from trivet.compiler.levels import OrderedTask
from trivet.runtime.artifact import ALIGNMENT
from trivet.targets import Target

WORTHWHILE_BYTES = 32 << 20
"""The inputs go in the arena if that saves this much. A run then overwrites them, so a benchmark must upload again."""


class MemoryPlan:
    """The offset of each block. `blocks` has those that each step of each segment uses, including its scratch memory.

    Segments run one after another, and those of each of the `loops` run again.
    """

    def __init__(
        self,
        target: Target,
        steps: Sequence[Sequence[OrderedTask]],
        blocks: Sequence[Sequence[Sequence[StorageBlock]]],
        loops: Sequence[range],
    ) -> None:
        self._target = target
        aliases = _named_aliases(block for segment in blocks for used in segment for block in used)
        named = set(aliases.values())
        for each in () if target.is_cpu else steps:
            aliases |= _in_place_aliases(each)
        segments = [_blocks_by_level(*each, aliases) for each in zip(steps, blocks, strict=True)]
        for loop in loops:  # What one iteration leaves under a name, the next may read.
            kept = [block for number in loop for level in segments[number] for block in level if block in named]
            segments[loop[0]][0] += kept
            segments[loop[-1]][-1] += kept
        levels = [level for segment in segments for level in segment]
        inputs, outputs = _in_space(levels, "input"), _in_space(levels, "output")
        self.counters = self._pack(levels, "counters")  # Every launch leaves them at zero, so they can be reused too.
        self.arena = self._choose_arena(levels, inputs, outputs)
        self.offsets = self.arena.offsets | self.counters.offsets
        self.offsets |= {
            result: self.offsets[original] for result, original in aliases.items() if original in self.offsets
        }
        self.input_offsets, self.output_offsets = self._offsets_by_name(inputs), self._offsets_by_name(outputs)

    def _choose_arena(
        self, levels: list[list[StorageBlock]], inputs: list[StorageBlock], outputs: list[StorageBlock]
    ) -> Arena:
        """The outputs go in the arena if it does not grow. Inputs and outputs both do if that saves enough."""
        arena = self._pack(levels, "arena")
        if outputs and (with_outputs := self._pack([*levels, outputs], "arena", "output")).nbytes <= arena.nbytes:
            arena = with_outputs
        if sum(block.nbytes for block in inputs) < WORTHWHILE_BYTES:
            return arena
        outside = sum(block.nbytes for block in inputs + outputs if block not in arena.offsets)
        with_both = self._pack([inputs, *levels, outputs], "arena", "input", "output")
        return with_both if with_both.nbytes + WORTHWHILE_BYTES <= arena.nbytes + outside else arena

    def _offsets_by_name(self, blocks: Sequence[StorageBlock]) -> dict[str, int]:
        return {block.name: self.offsets[block] for block in blocks if block in self.offsets}

    def _pack(self, levels: Sequence[Sequence[StorageBlock]], *spaces: str) -> Arena:
        return plan_arena([_in_space([level], *spaces) for level in levels], self._aligned)

    def _aligned(self, offset: int, nbytes: int) -> int:
        """The first offset, from this one on, that is aligned and where the device can bind a block of this size."""
        offset, limit = round_up(offset, ALIGNMENT), self._target.allocation_bytes
        if limit and offset // limit != (offset + nbytes - 1) // limit:
            return round_up(offset, self._target.binding_bytes or limit)
        return offset


def _in_space(uses: Sequence[Sequence[StorageBlock]], *spaces: str) -> list[StorageBlock]:
    return list(dict.fromkeys(block for used in uses for block in used if block.space in spaces))


def _blocks_by_level(
    steps: Sequence[OrderedTask], blocks: Sequence[Sequence[StorageBlock]], aliases: dict[StorageBlock, StorageBlock]
) -> list[list[StorageBlock]]:
    """The blocks that may be in use during each level of concurrent launches."""
    levels: list[list[StorageBlock]] = [[] for _ in steps]
    for step, used in zip(steps, blocks, strict=True):
        for level in step.levels:
            levels[level] += [aliases.get(block, block) for block in used]
    return levels


def _named_aliases(blocks: Iterable[StorageBlock]) -> dict[StorageBlock, StorageBlock]:
    """One block for all that stand for the same input, output or variable. It is as large as the largest."""
    groups: dict[tuple[BlockSpace, str], list[StorageBlock]] = defaultdict(list)
    for block in blocks:
        if block.space in ("input", "output"):
            groups[block.name.space if isinstance(block.name, Variable) else block.space, block.name].append(block)
    aliases: dict[StorageBlock, StorageBlock] = {}
    for (space, _), group in groups.items():
        aliases |= dict.fromkeys(group, replace(max(group, key=lambda block: block.nbytes), space=space))
    return aliases


def _in_place_aliases(steps: Sequence[OrderedTask]) -> dict[StorageBlock, StorageBlock]:
    """Each result that can overwrite a residual, with the block that first owned that memory.

    This needs a matmul that runs alone, is the residual's last reader, and is the result's only writer.
    """
    last = {block: step for step in steps for block in step.task.blocks}
    writers = Counter(
        block
        for task in (step.task for step in steps)
        for block, buffer in zip(task.blocks, task.problem.parameters, strict=True)
        if not buffer.read_only
    )
    aliases: dict[StorageBlock, StorageBlock] = {}
    for step in steps:
        if step.exclusive and (pair := step.task.problem.overwritable()):
            result, residual = (step.task.blocks[step.task.problem.parameters.index(buffer)] for buffer in pair)
            if result.space == residual.space == "arena" and last[residual] is step and writers[result] == 1:
                aliases[result] = aliases.get(residual, residual)
    return aliases
