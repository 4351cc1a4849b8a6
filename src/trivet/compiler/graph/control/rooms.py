"""How much room a plan leaves for a size that the data decides, if nothing bounds it."""

import numpy as np

from trivet.compiler.graph import ops
from trivet.compiler.graph.control.blocks import Program, blocks_in
from trivet.compiler.graph.control.trace import Trace
from trivet.compiler.ir import Expr, evaluate, measures_in, symbols_in

_MOST_ELEMENTS = 1 << 25  # Of one tensor.
_LEAST_ROOM, _AMPLE_ROOM = 4, 1 << 30


def adjust_rooms(program: Program, trace: Trace) -> bool:
    """Give ample room where it takes no memory, and less where tensors would be huge. Says whether anything changed."""
    guessed = {x.symbol for x in trace.measures.values() if x.most is None and x.node.node not in trace.limits}
    if not guessed:
        return False
    blocks = list(blocks_in(program))
    tensors = [x for block in blocks for x in block.graph.tensors()]
    stored = [x.size for x in tensors if not isinstance(x.op, ops.View)]
    stored += [output.start + output.tensor.size for block in blocks for output in block.outputs]
    sizing = set(measures_in(*stored, *(size for x in tensors for size in x.shape)))
    for _ in blocks:
        assigned = (size for block in blocks for symbol, size in block.sizes.items() if symbol in sizing)
        if sizing >= (sources := set(measures_in(*assigned))):
            break
        sizing |= sources

    def largest(room: int) -> int:
        at = {x: np.array(room if x in guessed else x.hi) for x in symbols_in(*stored)}
        return max((int(evaluate(size, at)) for size in set(stored) if isinstance(size, Expr)), default=0)

    before, room = (trace.room, len(trace.rooms)), _LEAST_ROOM
    budget = max(_MOST_ELEMENTS, 4 * largest(1))
    while room < trace.room and largest(2 * room) <= budget:
        room *= 2
    trace.room = room
    trace.rooms |= {symbol.name: _AMPLE_ROOM for symbol in guessed - sizing}
    return (trace.room, len(trace.rooms)) != before
