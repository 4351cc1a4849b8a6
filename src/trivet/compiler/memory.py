"""Where a plan's blocks lie: in the arena, which may also hold the inputs and outputs, or among the counters."""

from collections import Counter
from collections.abc import Sequence

from trivet.compiler.graph.arena import Arena, plan_arena
from trivet.compiler.graph.storage import Block
from trivet.compiler.ir import round_up
from trivet.compiler.waves import Step
from trivet.runtime.artifact import ALIGNMENT
from trivet.targets import Target

WORTHWHILE_BYTES = 32 << 20
"""The inputs lie in the arena if that saves this much. A run then destroys them, which makes timing it slower."""


class Memory:
    """For steps that use these blocks: their tasks' own, and then any scratch memory."""

    def __init__(self, target: Target, steps: Sequence[Step], blocks: Sequence[Sequence[Block]]) -> None:
        self._target = target
        hosts = {} if target.is_cpu else _in_place(steps)
        waves: list[list[Block]] = [[] for _ in steps]
        for step, used in zip(steps, blocks, strict=True):
            for wave in step.waves:
                waves[wave] += [hosts.get(block, block) for block in used]
        inputs, outputs = (
            list(dict.fromkeys(block for used in blocks for block in used if block.space == space))
            for space in ("input", "output")
        )
        # Every launch leaves its counters at zero, so they are reused just as the arena is.
        self.counters, self.arena = self._pack(waves, "counters"), self._pack(waves, "arena")
        if outputs and (lodging := self._pack([*waves, outputs], "arena", "output")).nbytes <= self.arena.nbytes:
            self.arena = lodging
        apart = sum(block.nbytes for block in inputs + outputs if block not in self.arena.offsets)
        if sum(block.nbytes for block in inputs) >= WORTHWHILE_BYTES:
            lodging = self._pack([inputs, *waves, outputs], "arena", "input", "output")
            if lodging.nbytes + WORTHWHILE_BYTES <= self.arena.nbytes + apart:
                self.arena = lodging
        self.offsets = self.arena.offsets | self.counters.offsets
        self.offsets |= {block: self.offsets[host] for block, host in hosts.items()}
        self.input_offsets, self.output_offsets = (
            {block.name: self.offsets[block] for block in ends if block in self.offsets} for ends in (inputs, outputs)
        )

    def _pack(self, waves: Sequence[Sequence[Block]], *spaces: str) -> Arena:
        return plan_arena([[block for block in wave if block.space in spaces] for wave in waves], self._aligned)

    def _aligned(self, offset: int, nbytes: int) -> int:
        """The first place in the arena, from `offset` on, where every argument of a block of this size can be bound."""
        offset, limit = round_up(offset, ALIGNMENT), self._target.allocation_bytes
        if limit and offset // limit != (offset + nbytes - 1) // limit:
            return round_up(offset, self._target.binding_bytes or limit)
        return offset


def _in_place(steps: Sequence[Step]) -> dict[Block, Block]:
    """The results that can overwrite a residual, each with the first block to have had that memory.

    That takes a matmul which runs alone, is the residual's last reader, and is the result's only writer.
    """
    last = {block: step for step in steps for block in step.task.blocks}
    writers = Counter(
        block
        for task in (step.task for step in steps)
        for block, buffer in zip(task.blocks, task.problem.parameters, strict=True)
        if not buffer.read_only
    )
    hosts: dict[Block, Block] = {}
    for step in steps:
        if step.alone and (pair := step.task.problem.overwritable()):
            result, residual = (step.task.blocks[step.task.problem.parameters.index(buffer)] for buffer in pair)
            if result.space == residual.space == "arena" and last[residual] is step and writers[result] == 1:
                hosts[result] = hosts.get(residual, residual)
    return hosts
