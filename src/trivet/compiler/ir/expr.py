"""Scalar expressions.

Expressions are immutable and interned, so equal ones are the same object: `is` compares them, and a common
subexpression is a shared node. Every integer expression knows its bounds. Operators simplify as they build.
"""

from __future__ import annotations

import os
import threading
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from trivet.compiler.ir.dtypes import BOOL, INDEX, DType

if TYPE_CHECKING:
    from trivet.targets import MatrixUnit

Operand: TypeAlias = "Expr | int | float"
Space: TypeAlias = Literal["weight", "input", "output", "workspace", "counters", "faults", "shared", "private"]

_interned: weakref.WeakValueDictionary[tuple[object, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()
os.register_at_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)


def _operator(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: simplify.apply(op, self, other)


def _reflected(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: simplify.apply(op, other, self)


class Expr:
    __slots__ = ("__weakref__", "args", "dtype", "free", "hi", "label", "lo", "order")

    args: tuple[Expr, ...]
    dtype: DType
    lo: int  # Inclusive bounds, for an integer.
    hi: int
    free: frozenset[Var]
    label: str  # With the class, type and arguments, this is the key that the expression is interned by.
    order: tuple[int, int]  # A sort key that puts outer variables first. It is the same in every process.

    @classmethod
    def _intern(
        cls, dtype: DType, args: tuple[Expr, ...], bounds: tuple[int, int], label: str, **fields: object
    ) -> Self:
        key: tuple[object, ...] = cls, dtype, args, label
        found: Self | None = _interned.get(key)
        if found is not None:
            return found
        node = object.__new__(cls)
        node.dtype, node.args, (node.lo, node.hi), node.label = dtype, args, bounds, label
        for name, value in fields.items():
            setattr(node, name, value)
        node.free = frozenset([node]) if isinstance(node, Var) else frozenset().union(*(arg.free for arg in args))
        depth = max((var.depth for var in node.free), default=-1)
        node.order = depth, hash((zlib.crc32(label.encode()), *(arg.order[1] for arg in args)))
        with _interning:
            winner: Self = _interned.setdefault(key, node)  # Another thread may have made it meanwhile.
        return winner

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle it as a flat table, operands first, so that depth is no limit. Unpickling interns it again."""
        from trivet.compiler.ir.traverse import walk

        numbers = {node: number for number, node in enumerate(walk([self]))}
        table = []
        for node in numbers:
            fields = {name: getattr(node, name) for name in node.__slots__}
            operands = [numbers[arg] for arg in node.args]
            table.append((type(node), node.dtype, operands, (node.lo, node.hi), node.label, fields))
        return _from_table, (table,)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the kernel runs")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")

    def __floordiv__(self, divisor: int) -> Expr:
        return simplify.apply("floordiv", self, divisor)

    def __mod__(self, divisor: int) -> Expr:
        return simplify.apply("mod", self, divisor)

    def __neg__(self) -> Expr:
        return simplify.apply("neg", self)

    def __abs__(self) -> Expr:
        return simplify.apply("abs", self)

    def __invert__(self) -> Expr:
        return simplify.apply("not", self)

    def equals(self, other: Operand) -> Expr:
        return simplify.apply("eq", self, other)

    def to(self, dtype: DType) -> Expr:
        return simplify.cast(self, dtype)


def _from_table(table: list[tuple[type[Expr], DType, list[int], tuple[int, int], str, dict[str, object]]]) -> Expr:
    nodes: list[Expr] = []
    for cls, dtype, operands, bounds, label, fields in table:
        nodes.append(cls._intern(dtype, tuple(nodes[number] for number in operands), bounds, label, **fields))
    return nodes[-1]


class Const(Expr):
    __slots__ = __match_args__ = ("value",)
    value: int | float

    def __new__(cls, value: float, dtype: DType = INDEX) -> Self:
        if dtype.is_float:
            with np.errstate(over="ignore"):
                value = float(dtype.numpy.type(value))
            bounds = dtype.limits
        else:
            value = int(value)
            bounds = value, value
        return cls._intern(dtype, (), bounds, repr(value), value=value)

    def __repr__(self) -> str:
        return repr(self.value)


class Var(Expr):
    """A named value. An index variable lies in `range(extent)`; `depth` grows from outer variables to inner ones."""

    __slots__ = ("depth", "name")
    __match_args__ = ("name",)
    name: str
    depth: int

    def __new__(cls, name: str, extent: int | None = None, dtype: DType = INDEX, depth: int = 0) -> Self:
        bounds = dtype.limits if extent is None else (0, extent - 1)
        return cls._intern(dtype, (), bounds, f"{name} {extent} {depth}", name=name, depth=depth)

    @property
    def extent(self) -> int:
        return self.hi + 1

    def __repr__(self) -> str:
        return self.name


class Sum(Expr):
    """An affine index: `constant` plus each argument times its coefficient. Build one with operators."""

    __slots__ = ("coefficients", "constant")
    coefficients: tuple[int, ...]
    constant: int

    def __new__(cls, atoms: tuple[Expr, ...], coefficients: tuple[int, ...], constant: int) -> Self:
        ends = [sorted((c * atom.lo, c * atom.hi)) for atom, c in zip(atoms, coefficients, strict=True)]
        bounds = constant + sum(lo for lo, _ in ends), constant + sum(hi for _, hi in ends)
        label = f"{coefficients} {constant}"
        return cls._intern(INDEX, atoms, bounds, label, coefficients=coefficients, constant=constant)

    def __repr__(self) -> str:
        terms = [f"{c}*{atom}" for atom, c in zip(self.args, self.coefficients, strict=True)]
        return f"({' + '.join(terms)} + {self.constant})"


class Apply(Expr):
    """A primitive of `semantics.PRIMITIVES`, a `cast` or a `bitcast`. Build one with `apply`."""

    __slots__ = ("op",)
    __match_args__ = ("op", "args")
    op: str

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: DType, bounds: tuple[int, int] | None = None) -> Self:
        return cls._intern(dtype, args, bounds or dtype.limits, op, op=op)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Assert(Expr):
    """`value`. Wherever that is computed and `violated` holds, the kernel writes `evidence` to fault word `site`."""

    __slots__ = ("site",)
    site: int

    def __new__(cls, value: Expr, violated: Expr, evidence: Expr, site: int) -> Self:
        return cls._intern(value.dtype, (value, violated, evidence), (value.lo, value.hi), f"assert {site}", site=site)

    @property
    def value(self) -> Expr:
        return self.args[0]

    @property
    def violated(self) -> Expr:
        return self.args[1]

    @property
    def evidence(self) -> Expr:
        return self.args[2]

    def __repr__(self) -> str:
        return f"({self.value} unless {self.violated})"


@dataclass(frozen=True)
class Buffer:
    """A flat array. Its `space` says where it lives and, in global memory, who may write it.

    `weight` never changes, `input` was written by earlier kernels, and `output` is written by this one. `workspace` and
    `counters` belong to this launch, which finds the counters zero and must leave them so. The host reads `faults`.
    """

    name: str
    dtype: DType
    size: int
    space: Space
    fragment: tuple[MatrixUnit, Literal["a", "b", "c"]] | None = None  # Its elements are opaque fragments.

    @property
    def read_only(self) -> bool:
        return self.space in ("weight", "input")

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, index: Expr | int) -> Load:
        return Load(self, Const(index) if isinstance(index, int) else index, TRUE)


class Load(Expr):
    """`buffer[index]`, or zero without touching memory where `guard` is false. Statements also use it as a place."""

    __slots__ = __match_args__ = ("buffer",)
    buffer: Buffer

    def __new__(cls, buffer: Buffer, index: Expr, guard: Expr) -> Self:
        role = buffer.fragment and (buffer.fragment[0].name, buffer.fragment[1])
        label = f"{buffer.name} {buffer.size} {buffer.space} {role}"
        return cls._intern(buffer.dtype, (index, guard), buffer.dtype.limits, label, buffer=buffer)

    @property
    def index(self) -> Expr:
        return self.args[0]

    @property
    def guard(self) -> Expr:
        return self.args[1]

    def __repr__(self) -> str:
        return f"{self.buffer.name}[{self.index}{'' if self.guard is TRUE else f' if {self.guard}'}]"


TRUE, FALSE, ZERO = Const(1, BOOL), Const(0, BOOL), Const(0)

from trivet.compiler.ir import simplify  # noqa: E402 (it builds on the classes above, whose operators call it)
