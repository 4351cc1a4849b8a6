"""How much room a plan leaves for a size that the data decides, if nothing bounds it."""

from collections import defaultdict
from collections.abc import Mapping

from trivet.compiler.graph import ops
from trivet.compiler.graph.control.blocks import Program, blocks_in
from trivet.compiler.graph.control.trace import Trace
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import Expr, Symbol, as_expr, measures_in, substitute, symbols_in
from trivet.compiler.ir.traverse import postorder

_MOST_ELEMENTS = 1 << 25  # Of one tensor.
_LEAST_ROOM = 4


def adjust_rooms(program: Program, trace: Trace) -> bool:
    """Free the counters that take no memory, and cut the room if tensors would be huge. Says whether it did either."""
    blocks = list(blocks_in(program))
    live = (trace.measures[symbol] for block in blocks for symbol in block.defined)
    if not (guessed := {x.symbol for x in live if x.most is None and x.node.node not in trace.limits}):
        return False
    tensors = [x for block in blocks for x in block.graph.tensors()]
    sizes = {x.size for x in tensors if not _is_windows(x)}
    sizes |= {output.start + output.tensor.size for block in blocks for output in block.outputs}
    assigned: dict[Symbol, list[Expr]] = defaultdict(list)
    for symbol, size in (pair for block in blocks for pair in block.sizes.items()):
        assigned[symbol].append(size)
    sizing = postorder(measures_in(*sizes), lambda symbol: measures_in(*assigned[symbol]))

    def largest(room: int) -> int:
        at: dict[Symbol, int] = {}
        for symbol, measure in trace.measures.items():  # Each comes after those that bound it.
            entries = [_estimate(size, at) for size in assigned[symbol]]
            if symbol in guessed:
                at[symbol] = max([room, *entries[:1]])  # A loop has room for the state that it starts with.
            else:
                most = _estimate(as_expr(symbol.hi if measure.most is None else measure.most), at)
                at[symbol] = min(most, max(entries, default=most))
        return max((_estimate(size, at) for size in sizes if isinstance(size, Expr)), default=0)

    before, room = (trace.room, len(trace.endless)), _LEAST_ROOM
    budget = max(_MOST_ELEMENTS, 4 * largest(1))
    while room < trace.room and largest(2 * room) <= budget:
        room *= 2
    trace.room = room
    loops = {symbol: trace.measures[symbol].node for symbol in guessed & trace.counters}
    trace.endless |= {*loops.values()} - {loops[symbol] for symbol in sizing if symbol in loops}
    return (trace.room, len(trace.endless)) != before


def lessen_room(trace: Trace) -> bool:
    """Cut the room, in case it is too much for a node that has failed. Says whether there was any to cut."""
    if trace.room == _LEAST_ROOM or all(measure.most is not None for measure in trace.measures.values()):
        return False
    trace.room = max(trace.room // 8, _LEAST_ROOM)
    return True


def _is_windows(x: Tensor) -> bool:
    """An image's windows are never stored."""
    while isinstance(x.op, ops.View) and not isinstance(x.op, ops.Im2col):
        (x,) = x.inputs
    return isinstance(x.op, ops.Im2col)


def _estimate(size: Expr, at: Mapping[Symbol, int]) -> int:
    """Its upper bound, if its symbols were no greater than these."""
    lesser: dict[Expr, Expr] = {
        x: Symbol(x.number, x.name, x.lo, max(min(at[x], x.hi), x.lo), x.source) for x in symbols_in(size) if x in at
    }
    return substitute(size, lesser).hi
