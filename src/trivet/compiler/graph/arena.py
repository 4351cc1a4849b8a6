"""The memory plan: blocks whose lifetimes don't overlap share the bytes of one arena."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph.storage import Block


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
    load = np.zeros(len(steps), np.int64)
    for block, life in lives.items():
        load[life.start : life.stop] += sizes[block]

    def first_fit(order: list[Block]) -> Arena:
        # Thousands of blocks may be alive at once, so each is compared with all before it in a few array operations.
        births, deaths, starts, ends = placed = np.zeros((4, len(order)), np.int64)
        for count, block in enumerate(order):
            life, size = lives[block], sizes[block]
            rivals = np.flatnonzero((births[:count] < life.stop) & (deaths[:count] > life.start))
            rivals = rivals[starts[rivals].argsort(kind="stable")]
            floors = np.maximum.accumulate(np.append(0, ends[rivals]))
            ceilings = np.append(starts[rivals], np.iinfo(np.int64).max)
            gaps = ((aligned(int(floors[i]), size), ceilings[i]) for i in np.flatnonzero(ceilings - floors >= size))
            offset = next(start for start, ceiling in gaps if start + size <= ceiling)
            placed[:, count] = life.start, life.stop, offset, offset + size
        return Arena(dict(zip(order, starts.tolist(), strict=True)), int(ends.max(initial=0)), int(load.max(initial=0)))

    # No one greedy order always packs well: try the largest first, those of the fullest steps first, and the
    # longest-lived first.
    orders = [
        sorted(lives, key=lambda block: -sizes[block]),
        sorted(lives, key=lambda block: (-load[lives[block].start : lives[block].stop].max(), -sizes[block])),
        sorted(lives, key=lambda block: -sizes[block] * len(lives[block])),
    ]
    return min(map(first_fit, orders), key=lambda arena: arena.nbytes)
