"""Packing an arena: blocks whose lifetimes don't overlap share bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph.storage import StorageBlock


@dataclass(frozen=True)
class Arena:
    offsets: dict[StorageBlock, int]
    nbytes: int
    live_bytes: int  # The most that is alive at one step: a lower bound on `nbytes`.


def plan_arena(steps: Sequence[Sequence[StorageBlock]], aligned: Callable[[int, int], int]) -> Arena:
    """Place the blocks that each step uses. A block lives from the first step that uses it to the last.

    `aligned(offset, nbytes)` is the first offset, from the given one on, where a block may start.
    """
    spans: dict[StorageBlock, range] = {}
    for step, blocks in enumerate(steps):
        for block in blocks:
            spans[block] = range(spans[block].start if block in spans else step, step + 1)
    sizes = {block: aligned(block.nbytes, 1) for block in spans}
    live = np.zeros(len(steps), np.int64)  # The bytes in use at each step.
    for block, span in spans.items():
        live[span.start : span.stop] += sizes[block]

    def first_fit(order: list[StorageBlock]) -> Arena:
        # Thousands of blocks may be alive at once, so each is compared with all before it in a few array operations.
        firsts, lasts, starts, ends = placed = np.zeros((4, len(order)), np.int64)
        for count, block in enumerate(order):
            span, size = spans[block], sizes[block]
            overlapping = np.flatnonzero((firsts[:count] < span.stop) & (lasts[:count] > span.start))
            overlapping = overlapping[starts[overlapping].argsort(kind="stable")]
            floors = np.maximum.accumulate(np.append(0, ends[overlapping]))
            ceilings = np.append(starts[overlapping], np.iinfo(np.int64).max)
            gaps = ((aligned(int(floors[i]), size), ceilings[i]) for i in np.flatnonzero(ceilings - floors >= size))
            offset = next(start for start, ceiling in gaps if start + size <= ceiling)
            placed[:, count] = span.start, span.stop, offset, offset + size
        return Arena(dict(zip(order, starts.tolist(), strict=True)), int(ends.max(initial=0)), int(live.max(initial=0)))

    # No one greedy order always packs well: try the largest first, those of the fullest steps first, and the
    # longest-lived first.
    orders = [
        sorted(spans, key=lambda block: -sizes[block]),
        sorted(spans, key=lambda block: (-live[spans[block].start : spans[block].stop].max(), -sizes[block])),
        sorted(spans, key=lambda block: -sizes[block] * len(spans[block])),
    ]
    return min(map(first_fit, orders), key=lambda arena: arena.nbytes)
