"""The memory plan: blocks whose lifetimes don't overlap share the bytes of one arena."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trivet.graph.storage import Block


@dataclass(frozen=True)
class Arena:
    offsets: dict[Block, int]
    nbytes: int
    live_bytes: int  # The most that is alive at one step: a lower bound on `nbytes`.


def plan_arena(steps: Sequence[Sequence[Block]], aligned: Callable[[int, int], int]) -> Arena:
    """Place the blocks that each step uses. A block lives from the first step that uses it to the last.

    `aligned(offset, nbytes)` is the first offset, from the given one on, where a block may start.
    """
    lives: dict[Block, range] = {}
    for step, blocks in enumerate(steps):
        for block in blocks:
            lives[block] = range(lives[block].start if block in lives else step, step + 1)
    sizes = {block: aligned(block.nbytes, 1) for block in lives}
    load = [0] * len(steps)
    for block, life in lives.items():
        for step in life:
            load[step] += sizes[block]

    def first_fit(order: list[Block]) -> Arena:
        taken: list[list[tuple[int, int]]] = [[] for _ in steps]
        offsets: dict[Block, int] = {}
        for block in order:
            offset = 0
            for start, end in sorted({span for step in lives[block] for span in taken[step]}):
                if offset + sizes[block] <= start:
                    break
                offset = aligned(max(offset, end), sizes[block])
            offsets[block] = offset
            for step in lives[block]:
                taken[step].append((offset, offset + sizes[block]))
        return Arena(offsets, max((offsets[block] + sizes[block] for block in order), default=0), max(load, default=0))

    # No one greedy order always packs well: try the largest first, those of the fullest steps first, and the
    # longest-lived first.
    orders = [
        sorted(lives, key=lambda block: -sizes[block]),
        sorted(lives, key=lambda block: (-max(load[step] for step in lives[block]), -sizes[block])),
        sorted(lives, key=lambda block: -sizes[block] * len(lives[block])),
    ]
    return min(map(first_fit, orders), key=lambda arena: arena.nbytes)
