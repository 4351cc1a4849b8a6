"""What a profiler would count in a kernel, estimated from its IR by following a sample of its subgroups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trivet.compiler.ir import Buffer, Const, Expr, Load, Point, Var, evaluate, loads, substitute, value_at, walk
from trivet.compiler.ir.kernel import Copy, For, If, Kernel, Let, Mma, Statement, expressions, statements
from trivet.compiler.ir.measures import block_at
from trivet.compiler.ir.semantics import Array
from trivet.compiler.ir.warpgroups import TmaLoad, Uniform, Wgmma
from trivet.targets import Target

SECTOR_BYTES, LINE_BYTES = 32, 128
"""A cache moves sectors, and looks up one line at a time."""

_SAMPLES = 32


class Access(NamedTuple):
    """Threads load or store this many adjacent bytes of a buffer."""

    buffer: Buffer
    nbytes: int


@dataclass(frozen=True)
class Requests:
    """A request is one access by one subgroup. These are totals over a launch."""

    count: float = 0
    nbytes: float = 0  # Lanes that share an address count once.
    sectors: float = 0
    lines: float = 0

    def __add__(self, other: "Requests") -> "Requests":
        return Requests(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Counters:
    workgroups: int = 0
    uses_matrix_unit: bool = False
    uses_tma: bool = False
    requests: dict[Access, Requests] = field(default_factory=dict)  # To global memory, apart from TMA's.


def counters_of(kernel: Kernel, target: Target, point: Point) -> Counters:
    """With run-time axes at the sizes of `point`. Data reads as zeros, so a gather looks better than it is."""
    if target.is_cpu:
        return Counters()
    body, sampler = list(statements(kernel.body)), _Sampler(kernel, target, point)
    sampler.run(kernel.body, sampler.launch)
    return Counters(
        sampler.workgroups,
        any(isinstance(x, Wgmma) or (isinstance(x, Mma) and x.unit.instruction) for x in body),
        any(isinstance(x, TmaLoad) for x in body),
        dict(sampler.requests),
    )


def _accesses(statement: Statement) -> list[tuple[Load, int]]:
    """What it loads from and stores to global memory, each with its number of elements."""
    vectors = (statement.place, statement.source) if isinstance(statement, Copy) else ()
    found = (x for x in walk(expressions(statement)) if isinstance(x, Load))
    return [
        (x, statement.count if isinstance(statement, Copy) and x in vectors else 1)
        for x in found
        if x.buffer.space in ("input", "output", "weight")
    ]


class _Sampler:
    """Runs the index arithmetic of a few subgroups, each for one random iteration of every loop.

    A value has a row for each subgroup and a column for each lane. A *weight* is how many executions one stands for.
    """

    def __init__(self, kernel: Kernel, target: Target, point: Point) -> None:
        self._random = np.random.default_rng(0)
        self._extents = {kernel.parameters[-1]: np.array([value_at(x, point) for x in kernel.extents])}
        self._extents |= {x: block_at(kernel.measures, point) for x in kernel.parameters if x.space == "measures"}
        self._values: dict[Var, Array] = defaultdict(lambda: np.zeros((), int))
        self.requests: dict[Access, Requests] = defaultdict(Requests)
        self.workgroups = value_at(kernel.group.size, point)
        subgroups = -(-kernel.thread.capacity // target.subgroup)
        threads = self._draw(subgroups) * target.subgroup + np.arange(target.subgroup)
        self._values |= {kernel.group: self._draw(self.workgroups), kernel.thread: threads}
        self.launch = (threads < kernel.thread.capacity) * (self.workgroups * subgroups / _SAMPLES)

    def run(self, body: Sequence[Statement], weight: Array) -> None:
        for statement in body:
            match statement:
                case For(var, iterations, _, inner) if _touches_memory(inner):
                    self._values[var] = self._draw(times := self._value(iterations).clip(0))
                    self.run(inner, weight * times)
                case If(condition, inner) if _touches_memory(inner):
                    self.run(inner, weight * self._value(condition))
                case Let(var, value) | Uniform(var, value) if not var.dtype.is_float:
                    self._values[var] = self._value(value)
            for load, elements in _accesses(statement):
                self._request(load, elements * load.dtype.itemsize, weight)

    def _request(self, load: Load, nbytes: int, weight: Array) -> None:
        weight = weight * self._value(load.guard)
        addresses, times = self._value(load.index).astype(np.int64) * load.dtype.itemsize, weight.max(axis=1)
        addresses = np.sort(np.where(weight > 0, addresses, -LINE_BYTES), axis=1)

        def distinct(unit: int) -> float:
            steps = np.diff(addresses // unit, axis=1, prepend=-LINE_BYTES // unit)
            return float(np.count_nonzero(steps, axis=1) @ times)

        requests = Requests(float(times.sum()), nbytes * distinct(1), distinct(SECTOR_BYTES), distinct(LINE_BYTES))
        self.requests[Access(load.buffer, nbytes)] += requests

    def _draw(self, size: Array | int) -> Array:
        """One from each equal part of the range, so that a rare branch is neither missed nor overrated by much."""
        fractions = (self._random.permutation(_SAMPLES) + self._random.random(_SAMPLES)) / _SAMPLES
        return (fractions[:, None] * size).astype(np.int64)

    def _value(self, value: Expr) -> Array:
        data: dict[Expr, Expr] = {
            x: Const(0, x.dtype) for x in loads(value) if x.buffer.space not in ("extents", "measures")
        }
        return evaluate(substitute(value, data) if data else value, self._values, self._extents)


def _touches_memory(body: Sequence[Statement]) -> bool:
    return any(map(_accesses, statements(body)))
