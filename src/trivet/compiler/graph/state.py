"""Reading and updating state. Its first axis is of *slots*, each of which belongs to one sequence."""

from collections.abc import Sequence

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import DType, Shape, is_static, static


def declare(name: str, shape: Shape, dtype: DType, *, exact: bool = False) -> Tensor:
    return Tensor(ops.State(name, exact), (), shape, dtype)


def rows(state: Tensor, slots: Tensor) -> Tensor:
    """The rows that a vector of slots names."""
    return build.index_select(state, 0, slots)


def in_place(x: Tensor) -> bool:
    """Whether it is `rows` of a state, which `append` then updates where they lie."""
    whole_rows = x.op == ops.Gather((None, *range(1, x.rank)))
    return whole_rows and isinstance(x.inputs[0].op, ops.State | ops.Updated)


def update(state: Tensor, new: Tensor, places: Sequence[Tensor | None]) -> Tensor:
    """`state` with `new` written into it. For each axis, `places` has the positions, or None for all in their order.

    If `new` is a slice along the latter, the kernel that computes the whole of it stores that part.
    """
    starts, tables = [0] * state.rank, [build.conform(x, new.shape) for x in places if x]
    if isinstance(op := new.op, ops.Slice) and is_static(*op.starts) and set(op.steps) == {1}:
        (whole,) = new.inputs
        cut = [axis for axis in range(new.rank) if new.shape[axis] != whole.shape[axis]]
        if not any(places[axis] or any(x.shape[axis] != 1 for x in tables) for axis in cut):
            new, starts = whole, [-static(start) for start in op.starts]
    op = ops.Deposit(tuple(None if x else axis for axis, x in enumerate(places)), tuple(starts), state.shape)
    return Tensor(ops.Updated(), (state, Tensor(op, (new, *tables), new.shape, new.dtype)), state.shape, state.dtype)


def append(past: Tensor, new: Tensor, starts: Tensor) -> Tensor:
    """Rows of a cache [slots, heads, capacity, head], with the `new` tokens of each written from its start on."""
    assert in_place(past)
    (cache, slots), (batch, _, tokens, _) = past.inputs, new.shape
    offsets = build.reshape(build.arange(tokens, starts.dtype), (1, 1, tokens, 1))
    positions = build.add(build.reshape(starts, (batch, 1, 1, 1)), offsets)
    return past.with_inputs(update(cache, new, [slots, None, positions, None]), slots)
