"""Working out a plan's extents from the shapes of a run's inputs."""

import ctypes
import functools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from trivet.runtime.artifact.plan import Formula, Plan, Size

_INT_BITS = 128  # A longer integer is no result. Otherwise a few damaged formulas could fill all memory.
_INT_LIMIT = 1 << _INT_BITS - 1

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "shl": lambda x, count: x << min(count, _INT_BITS),
    "bit_length": int.bit_length,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": lambda x: round(x),
    "sqrt": math.sqrt,
    "cast": lambda x: x,
}
"""What a formula may compute. One that has no result, as a division by zero has none, gives 0."""

_TYPES: dict[str, Callable[[Any], Any]] = {"int": int, "float32": lambda x: ctypes.c_float(x).value, "float64": float}


_INLINE = {
    "add": "x if least <= (x := {0} + {1}) < limit else 0",
    "mul": "x if least <= (x := {0} * {1}) < limit else 0",
    "floordiv": "{0} // {1} if {1} else 0",
    "mod": "{0} % {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{1} if {0} < {1} else {0}",
    "lt": "1 if {0} < {1} else 0",
    "le": "1 if {0} <= {1} else 0",
    "eq": "1 if {0} == {1} else 0",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "0 if {0} else 1",
    "select": "{1} if {0} else {2}",
    "shl": "x if 0 <= {1} < 128 and least <= (x := {0} << {1}) < limit else 0",
    "bit_length": "{0}.bit_length()",
}
"""The commonest operations, on integers, as Python."""


class Extents:
    """The value of each of a plan's sizes in one run. A number stands for itself. Measures default to their most."""

    def __init__(self, plan: Plan, shapes: Mapping[str, Sequence[int]], measured: Sequence[int] | None = None) -> None:
        self._plan, places = plan, (axis.places[0] for axis in plan.axes)
        self._symbols = [shapes[name][position] for name, position in places]
        self._symbols += [measure.most for measure in plan.measures] if measured is None else measured

    @functools.cached_property
    def values(self) -> Sequence[int]:
        plan = self._plan
        if (evaluate := _evaluators.get(id(plan))) is None:
            evaluate = _evaluators[id(plan)] = functools.lru_cache(1)(_evaluator(plan))
            weakref.finalize(plan, _evaluators.pop, id(plan), None)
        return evaluate(*self._symbols)

    def __getitem__(self, size: Size) -> int:
        return self.values[number_of(size)] if isinstance(size, str) else size


def number_of(extent: str) -> int:
    return int(extent.removeprefix("e"))


_Evaluator = Callable[..., Sequence[int]]

_evaluators: dict[int, _Evaluator] = {}
"""By the identity of a live plan, which is slow to hash. Each keeps its last result: choosing a plan needs it too."""


def _evaluator(plan: Plan) -> _Evaluator:
    """A function from the axes' sizes to all extents.

    A detector has a thousand formulas, and interpreting them would take several times as long as its run on a GPU. So
    they are written as straight-line Python. No text of the plan's goes into that, only numbers.
    """
    symbols = len(plan.axes) + len(plan.measures)
    names = [f"e{index}" for index in range(symbols + len(plan.formulas))]
    variables, integers = dict(zip(names, names, strict=True)), set(names[:symbols])
    given: list[object] = []

    def refer(thing: object) -> str:
        if type(thing) is int:
            return f"({thing:d})"
        given.append(thing)
        return f"given[{len(given) - 1}]"

    lines = [f"def evaluate({', '.join(names[:symbols])}):"]
    for name, formula in zip(names[symbols:], plan.formulas, strict=True):
        operands = [variables[x] if isinstance(x, str) else refer(x) for x in formula.operands]
        integers |= {name} if formula.dtype == "int" else set()
        if formula.op in _INLINE and all(type(x) is int or x in integers for x in (name, *formula.operands)):
            lines.append(f" {name} = {_INLINE[formula.op].format(*operands)}")
        else:
            lines.append(f" {name} = {refer(functools.partial(_apply, formula))}({', '.join(operands)})")
    namespace: dict[str, Any] = {"given": given, "least": -_INT_LIMIT, "limit": _INT_LIMIT}
    exec("\n".join([*lines, f" return [{', '.join(names)}]"]), namespace)
    return cast(_Evaluator, namespace["evaluate"])


def _apply(formula: Formula, *operands: float) -> float:
    try:
        value: float = _TYPES[formula.dtype](OPERATIONS[formula.op](*operands))
    except (ArithmeticError, ValueError):
        return 0
    return value if formula.dtype != "int" or -_INT_LIMIT <= value < _INT_LIMIT else 0


def misfit(plan: Plan, shapes: Mapping[str, Sequence[int]]) -> str:
    """Why the plan can't serve inputs of these shapes, as a clause. It is empty if the plan can."""
    open_places = {place: axis.name for axis in plan.axes for place in axis.places}
    for spec in plan.inputs:
        shape = shapes[spec.name]
        sizes = enumerate(zip(shape, spec.shape, strict=False))
        if len(shape) != len(spec.shape) or any(a != b and (spec.name, i) not in open_places for i, (a, b) in sizes):
            taken = ", ".join(open_places.get((spec.name, i), str(size)) for i, size in enumerate(spec.shape))
            return f"it takes another shape of {spec.name!r}, [{taken}]"
    for axis in plan.axes:
        size, *others = sorted({shapes[name][position] for name, position in axis.places})
        if others:
            return f"it takes one size for the axis {axis.name!r}, and got both {size} and {others[0]}"
        if not axis.least <= size <= axis.most:
            taken = f"{axis.least} to {axis.most}" if axis.least < axis.most else f"only {axis.most}"
            reason = f", as {axis.fixed_by} needs that size when compiling" * bool(axis.fixed_by)
            return f"it takes {taken} for the axis {axis.name!r}{reason}, and got {size}"
    if not plan.guards:
        return ""
    extents = Extents(plan, shapes)
    return next((f"{x.node} needs {x.condition}" for x in plan.guards if not extents[x.holds]), "")
