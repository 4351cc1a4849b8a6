"""Sizes, branches and loops that the data decides.

Each makes a *statement*, and gives symbols and tensors that stand for its results. Lowering goes on with those as with
any others, and `blocks.py` then cuts the graph at the statements.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self, TypeVar

from trivet.compiler.graph import assumptions, build, ops, symbolic
from trivet.compiler.graph.assumptions import FixAxesError, decide, require
from trivet.compiler.graph.tensor import Output, Tensor, serials, set_origin, topological
from trivet.compiler.graph.trace import DEFAULT_ROOM, Region, Statement, Trace
from trivet.compiler.ir import (
    BOOL,
    I64,
    TRUE,
    U32,
    Const,
    DType,
    Expr,
    NotStaticError,
    Shape,
    Size,
    Symbol,
    as_expr,
    as_size,
    capacity,
    equal,
    larger,
    measures_in,
    select,
    symbols_in,
)
from trivet.compiler.ir.expr import Source
from trivet.compiler.ir.measures import word_of

MOST_TRIPS = 2**31 - 1
_MOST_FOLDED, _MOST_UNROLLED = 1 << 10, 1 << 14
_MOST_SUMMED = 8  # Measures that a kernel adds up for itself, to find where its piece of a Concat starts.

_T = TypeVar("_T")
Arm = Callable[[], Sequence[Tensor]]
Body = Callable[..., tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]]
"""From the counter, the condition and the state, to the next condition, the next state and the scan outputs."""


class Variable(str):
    """The name of a buffer that is none of the model's inputs and outputs, but that blocks read and write as those."""

    space: Literal["arena", "measures", "random"]
    offset: int

    def __new__(cls, name: str = "", space: Literal["arena", "measures", "random"] = "arena", offset: int = 0) -> Self:
        variable = super().__new__(cls, name or f"\0{next(serials)}")
        variable.space, variable.offset = space, offset
        return variable

    def read(self, shape: Shape, dtype: DType) -> Tensor:
        return build.make(ops.Input(self), [], shape, dtype)

    def write(self, x: Tensor, start: Size = 0) -> Output:
        return Output(self, x, x.dtype, start)


_RANDOM = Variable("\0random", "random")


class CannotRollError(ValueError):
    """A loop's iterations differ in more than their sizes, and their number is not known."""


@dataclass
class Edge:
    """What is handed over where control passes from one region to another. Those of `sizes` are assigned at once."""

    stores: list[Output] = field(default_factory=list)
    sizes: dict[Symbol, Expr] = field(default_factory=dict)


@dataclass(eq=False)
class Measurement(Statement):
    symbol: Symbol
    store: Output


@dataclass(eq=False)
class Derivation(Statement):
    """A size of this region's measurements, which is assigned as soon as they are made."""

    symbol: Symbol
    value: Expr


@dataclass(eq=False)
class Branch(Statement):
    condition: Expr
    arms: Sequence[tuple[Region, Edge]]


class Carried(NamedTuple):
    initial: Tensor
    current: Tensor
    following: Tensor
    final: Tensor


@dataclass(eq=False)
class Loop(Statement):
    body: Region
    going: Expr  # Whether there is another iteration.
    trips: Size | None  # Their number, if it is known at the start.
    entry: Edge
    latch: Edge  # At the end of an iteration.
    copies: list[Output]  # These come between the latch's stores and its sizes.
    exit: Edge
    carried: list[Carried] = field(default_factory=list)
    stacked: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each scan output, inside and after.


def _trace() -> Trace:
    trace = assumptions.current()
    assert isinstance(trace, Trace), "Lower the model with `lower_ranges`."
    return trace


def random_state() -> Tensor:
    """Two words of the session's entropy, and two of the number of the run."""
    return _RANDOM.read((4,), U32)


def counters() -> list[Size]:
    """The iteration of each loop around this point."""
    trace = assumptions.current()
    return list(trace.region.counters) if isinstance(trace, Trace) else []


def once(key: Hashable, make: Callable[[], _T]) -> _T:
    """`make()`, or what it gave for this key in this region or one around it."""
    memo = _trace().region.memo
    if key not in memo:
        memo[key] = make()
    result: _T = memo[key]
    return result


# ---- Sizes ----


def measure(count: Tensor, most: Size | None = None, least: int | None = 0, *, on_host: bool = False) -> Size:
    """An integer tensor of one element as a size. It is clamped to `most` and `least`, and then stays on the device.

    With no `most`, the host reads it, and a value that is negative (unless `least` is None) or too large ends the run.
    """
    count = build.reshape(count, ())
    if (known := symbolic.elements_of(count)) is not None:
        return symbolic.to_size(known[0])
    trace, count = _trace(), build.cast(count, I64)
    if most is not None:
        assert least is not None
        count = build.elementwise("min", build.elementwise("max", count, least), most)

    def define() -> Size:
        set_origin([count], trace.node)
        symbol = trace.new_measure("host" if on_host or most is None else "device", least, most)
        word = Variable(space="measures", offset=8 * word_of(symbol))
        trace.definitions[symbol] = Measurement(trace.region, symbol, word.write(count))
        return _unless_fixed(symbol)

    return once(("measure", least, _value_number(count)), define)


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """`build.concat`. Where there are many pieces of measured sizes, each one's start becomes a measure.

    The kernels that write the pieces then differ only in their arguments, as they do for a detector's 90 classes.
    """
    whole = build.concat(pieces, axis)
    if whole in pieces or not isinstance(whole.op, ops.Concat) or len(measures_in(whole.shape[axis])) <= _MOST_SUMMED:
        return whole
    op = ops.Concat(axis, tuple(_derived(start) for _, start in whole.op.pieces(whole)))
    filled = all(build.scalar_of(x) is not None for x in whole.inputs)  # One kernel can then choose among the numbers.
    return build.make(ops.InlineConcat(op) if filled else op, whole.inputs, whole.shape)


def _derived(size: Size) -> Size:
    trace = _trace()
    statements = [trace.definitions.get(symbol) for symbol in symbols_in(size)]
    if not statements or not all(isinstance(x, Measurement) and x.region is trace.region for x in statements):
        return size

    def define() -> Size:
        value = as_expr(size)
        symbol = trace.new_measure("device", value.lo, value.hi, value)
        trace.definitions[symbol] = Derivation(trace.region, symbol, value)
        return _unless_fixed(symbol)

    return once(("derived", size), define)


def _value_number(x: Tensor) -> int:
    """It is equal for tensors that are computed alike. Exporters repeat a mask's NonZero for each use."""
    numbers, table = _trace().top.memo.setdefault("value numbers", ({}, {}))
    for each in topological([x], lambda each: each not in numbers):
        if each not in numbers:
            key = each.op, each.shape, each.dtype, *map(numbers.__getitem__, each.inputs)
            numbers[each] = table.setdefault(key, len(table))
    return int(numbers[x])


def _unless_fixed(symbol: Symbol) -> Size:
    trace = _trace()
    if symbol.name not in trace.fixed:
        return as_size(symbol)
    trace.check(symbol.equals(trace.fixed[symbol.name]))
    return trace.fixed[symbol.name]


def truth(condition: Tensor, source: Source = "host") -> Expr:
    """A boolean tensor of one element as a condition on symbols."""
    condition = build.cast(build.reshape(condition, ()), BOOL)
    if (known := symbolic.elements_of(condition)) is not None:
        return known[0]
    return equal(measure(condition, 1, on_host=source == "host"), 1)


# ---- Branches ----


def branch(
    condition: Tensor, then: Arm, otherwise: Arm, why_invalid: Callable[[Exception], str] = lambda _: ""
) -> list[Tensor]:
    """Only the arm that is taken runs. A condition on axes alone gets a plan for each arm, as do arms of unlike ranks.

    An arm may have no result at these shapes, as `why_invalid` tells from its error. A run that takes it then fails.
    """
    test, arms = truth(condition), (then, otherwise)
    if not measures_in(test):
        return list(arms[not decide(test)]())
    trace, regions, results = _trace(), list[Region](), list[Sequence[Tensor]]()
    for number, taken in enumerate((test, ~test)):
        regions.append(trace.region.inner(taken))
        try:
            with trace.inside(regions[-1]):
                results.append(arms[number]())
        except Exception as error:
            if not (reason := why_invalid(error)):
                raise
            require(~taken, f"it takes a branch that has no result for these shapes. {reason}".rstrip("."))
            return list(arms[1 - number]())
    require(len(results[0]) == len(results[1]), "its branches differ in their number of results")
    pairs = list(zip(*results, strict=True))
    require(all(a.dtype is b.dtype for a, b in pairs), "its branches differ in their types")
    if any(a.rank != b.rank for a, b in pairs):
        return list(arms[not decide(test)]())
    edges = Edge(), Edge()
    statement = Branch(trace.region, test, list(zip(regions, edges, strict=True)))

    @functools.cache
    def phi(a: Size, b: Size) -> Size:
        if a == b and not _is_inside(a, regions[0]):
            return a
        ends = as_expr(a), as_expr(b)
        symbol = trace.new_measure("device", min(x.lo for x in ends), max(x.hi for x in ends), select(test, *ends))
        trace.definitions[symbol] = statement
        for edge, size in zip(edges, ends, strict=True):
            edge.sizes[symbol] = size
        return _unless_fixed(symbol)

    merged = []
    set_origin(itertools.chain(*results), trace.node)
    for a, b in pairs:
        variable = Variable()
        edges[0].stores.append(variable.write(a))
        edges[1].stores.append(variable.write(b))
        merged.append(variable.read(tuple(map(phi, a.shape, b.shape)), a.dtype))
    trace.definitions |= dict.fromkeys(merged, statement)
    return merged


def _is_inside(size: Size, region: Region) -> bool:
    """Whether it is defined in a region that has just been lowered. A loop's own symbols have no statement."""
    definitions = _trace().definitions
    return any(x in definitions and definitions[x].serial > region.serial for x in measures_in(size))


# ---- Loops ----


def loop(
    trips: Size | None, condition: Tensor | None, state: Sequence[Tensor], body: Body, most_unrolled: int = 16
) -> tuple[list[Tensor], list[Tensor]]:
    """The last state, and each scan output stacked. The body is compiled once, unless it has few trips or folds.

    It is also unrolled if the iterations differ in more than their sizes, as when one needs its number as a number.
    """
    condition = build.constant(True) if condition is None else condition
    trips = None if trips is None else larger(trips, 0)
    few = isinstance(trips, int) and 0 < trips <= most_unrolled
    if few or (not isinstance(trips, Expr) and trips != 0 and all(map(symbolic.is_known, state))):
        with contextlib.suppress(CannotRollError, NotStaticError):
            return unroll(trips, condition, state, body if few else _folding(body))
    rolled = _RolledLoop(trips, condition, state, body)
    try:
        return rolled.lower()
    except FixAxesError as error:
        if rolled.own.isdisjoint(error.symbols):
            raise
    except CannotRollError:
        pass
    return unroll(trips, condition, state, body)


def _folding(body: Body) -> Body:
    """The same, for as long as it computes constants."""

    def fold(trip: int, *operands: Tensor) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        again, state, outputs = body(trip, *operands)
        if trip == _MOST_FOLDED or not all(map(symbolic.is_known, (*state, *outputs))):
            raise CannotRollError
        return again, state, outputs

    return fold


def unroll(
    trips: Size | None, condition: Tensor, state: Sequence[Tensor], body: Body
) -> tuple[list[Tensor], list[Tensor]]:
    trace, steps = _trace(), list[Sequence[Tensor]]()
    around = trace.region.counters
    for trip in itertools.count() if trips is None else range(trips):
        if isinstance(condition.op, ops.Symbolic):
            raise NotStaticError(condition.op.values[0])
        if (known := build.value_of(condition)) is None or trip == _MOST_UNROLLED:
            raise CannotRollError
        if not known.item():
            break
        try:
            trace.region.counters = *around, trip
            condition, state, outputs = body(trip, condition, *state)
        finally:
            trace.region.counters = around
        steps.append(outputs)
    if not steps:  # Only the body knows the shapes of its scan outputs.
        return list(state), [build.full((0, *x.shape), 0, x.dtype) for x in body(0, condition, *state)[2]]
    return list(state), [
        build.concat([build.reshape(x, (1, *x.shape)) for x in each], 0) for each in zip(*steps, strict=True)
    ]


class _RolledLoop:
    """A carried size is taken to be invariant. If it is not, it becomes a measure, and the body is lowered again."""

    def __init__(self, trips: Size | None, condition: Tensor, state: Sequence[Tensor], body: Body) -> None:
        self._trace, self._trips, self._state, self._body = _trace(), trips, state, body
        self._condition, self._entered = condition, truth(condition, "device") & self._allows(Const(0))
        self._varying: set[tuple[int, int]] = set()  # Each is a tensor of the state and one of its axes.
        self._most = trips if trips is not None and capacity(trips) < MOST_TRIPS else None
        self.own: set[Symbol] = set()

    def lower(self) -> tuple[list[Tensor], list[Tensor]]:
        while (results := self._attempt()) is None:
            pass
        return results

    def _allows(self, counter: Expr) -> Expr:
        return TRUE if self._trips is None else counter < self._trips

    def _attempt(self) -> tuple[list[Tensor], list[Tensor]] | None:
        trace, entry, latch = self._trace, Edge(), Edge()
        flag = trace.new_measure("device", 0, 1, select(self._entered, Const(1), 0))
        counter = trace.new_measure("device", 0, self._most)
        if self._trips is not None:  # Inside, it is less than the trips.
            column = trace.points[:, counter.number]
            column[:] = column.clip(max=trace.values(as_expr(larger(self._trips - 1, 0))))
        entry.sizes = {flag: select(self._entered, Const(1), 0), counter: Const(0)}
        region = trace.region.inner(going := flag.equals(1), counter)
        variables, carried = [Variable() for _ in self._state], []
        for number, (variable, x) in enumerate(zip(variables, self._state, strict=True)):
            shape = list(x.shape)
            for axis in (axis for axis in range(x.rank) if (number, axis) in self._varying):
                shape[axis] = symbol = trace.new_measure("device", 0, None, room=capacity(x.shape[axis]))
                entry.sizes[symbol] = as_expr(x.shape[axis])
            carried.append(variable.read(tuple(shape), x.dtype))
            entry.stores.append(variable.write(x))
        self.own |= entry.sizes.keys()
        with trace.inside(region):
            again, updated, outputs = self._body(counter, build.full(self._condition.shape, True, BOOL), *carried)
            continues = truth(again, "device")
        if not self._is_settled(carried, updated, continues):
            return None

        latch.sizes = {flag: select(continues & self._allows(counter + 1), Const(1), 0), counter: counter + 1}
        copies = []
        for variable, old, new in zip(variables, carried, updated, strict=True):
            latch.sizes |= {a: as_expr(b) for a, b in zip(old.shape, new.shape, strict=True) if a in entry.sizes}  # type: ignore[misc]
            if new is not old:
                latch.stores.append((following := Variable()).write(new))
                copies.append(variable.write(following.read(new.shape, new.dtype)))
        stacks = [Variable() for _ in outputs]
        latch.stores += [stack.write(x, counter * x.size) for stack, x in zip(stacks, outputs, strict=True)]
        trips = None
        if continues is TRUE and self._trips is not None:
            trips = as_size(select(self._entered, as_expr(self._trips), 0))
        statement = Loop(trace.region, region, going, trips, entry, latch, copies, Edge())

        @functools.cache
        def after(size: Size) -> Size:
            """Checks of the symbol that stands for it after the loop are then not made in every iteration."""
            if not (_is_inside(size, region) or entry.sizes.keys() & measures_in(size)):
                return size
            inner = as_expr(size)
            symbol = trace.new_measure("device", inner.lo, inner.hi, None if size is counter else inner)
            trace.definitions[symbol] = statement
            statement.exit.sizes[symbol] = select(counter > 0, inner, inner.lo) if _is_inside(size, region) else inner
            return _unless_fixed(symbol)

        count = trips if trips is not None and self._most is not None else after(counter)
        finals = [v.read(tuple(map(after, x.shape)), x.dtype) for v, x in zip(variables, carried, strict=True)]
        stacked = [v.read((count, *map(after, x.shape)), x.dtype) for v, x in zip(stacks, outputs, strict=True)]
        trace.definitions |= dict.fromkeys(finals + stacked, statement)
        statement.carried += map(Carried, self._state, carried, updated, finals)
        statement.stacked += zip(outputs, stacked, strict=True)
        set_origin([*self._state, *updated, *outputs], trace.node)
        return finals, stacked

    def _is_settled(self, carried: Sequence[Tensor], updated: Sequence[Tensor], continues: Expr) -> bool:
        """Whether the body bore out what was assumed in lowering it. If not, less is assumed from now on."""
        before = len(self._varying), self._most
        require([x.dtype for x in carried] == [x.dtype for x in updated], "its body changes the type of its state")
        for number, (old, new) in enumerate(zip(carried, updated, strict=True)):
            if old.rank != new.rank:
                raise CannotRollError
            self._varying |= {(number, axis) for axis in range(old.rank) if old.shape[axis] != new.shape[axis]}
        if continues is not TRUE and self._most is not None and capacity(self._most) > DEFAULT_ROOM:
            self._most = None  # It is only a limit, for which there may be no room.
        return (len(self._varying), self._most) == before
