"""The statements of a kernel. A `Load` that a statement writes to names a place, and its guard is the write's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trivet.compiler.ir.dtypes import INDEX
from trivet.compiler.ir.expr import Buffer, Expr, Load, Sum, Var
from trivet.compiler.ir.traverse import walk
from trivet.compiler.ir.warpgroups import WarpgroupStatement
from trivet.targets import MatrixUnit, TensorMap


@dataclass(frozen=True)
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Store:
    place: Load
    value: Expr


@dataclass(frozen=True)
class Copy:
    """Move `count` adjacent elements in one access. A false guard on `source` gives zeros.

    A copy in the `background` goes from global to shared memory, and lands once `CpAsyncWait` says so.
    """

    place: Load
    source: Load
    count: int
    background: bool = False


@dataclass(frozen=True)
class For:
    """A loop. An `unrolled` one may index private arrays; the turns of a `vector` one are independent as well."""

    var: Var
    extent: Expr
    kind: Literal["serial", "unrolled", "vector"]
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class If:
    condition: Expr
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Barrier:
    """Wait for the other threads of the scope. Within a workgroup, also see what they wrote to shared memory."""

    scope: Literal["cluster", "workgroup", "subgroup"] = "workgroup"


@dataclass(frozen=True)
class Shuffle:
    """Set `var` to the `value` of the lane whose number differs from this one's by the bits of `mask`."""

    var: Var
    value: Expr
    mask: int


@dataclass(frozen=True)
class CpAsyncCommit:
    """Close a batch of background copies."""


@dataclass(frozen=True)
class CpAsyncWait:
    """Wait until at most `pending` of this thread's batches are still in flight."""

    pending: int


@dataclass(frozen=True)
class GridDependencyWait:
    """Wait for earlier kernels. Until then, a kernel touches nothing in global memory but weights."""


@dataclass(frozen=True)
class Fence:
    """Order this thread's accesses to global memory, as other workgroups see them."""


@dataclass(frozen=True)
class AtomicIncrement:
    """Atomically set `var` to a counter's value and advance it; after `var.extent` tickets it is zero again."""

    var: Var
    counter: Load


@dataclass(frozen=True)
class Ldmatrix:
    """The subgroup loads `count` blocks of 8 x 8 halves. Lane `8 * i + j` gives the address of row j of block i."""

    place: Load
    source: Load
    count: int
    transposed: bool


@dataclass(frozen=True)
class MoveFragment:
    """Load an opaque fragment from shared memory or store it there. `stride` parts the rows of A, B[n, k] or C.

    If `transposed`, rows are adjacent and `stride` parts the columns.
    """

    place: Load
    source: Load
    stride: int
    transposed: bool = False


@dataclass(frozen=True)
class ClearFragment:
    place: Load


@dataclass(frozen=True)
class Mma:
    """`c += a * b` on a unit. Each operand is an opaque fragment, or the first of this lane's elements."""

    unit: MatrixUnit
    c: Load
    a: Load
    b: Load


Statement: TypeAlias = (
    Let
    | Store
    | Copy
    | For
    | If
    | Barrier
    | Shuffle
    | CpAsyncCommit
    | CpAsyncWait
    | GridDependencyWait
    | Fence
    | AtomicIncrement
    | Ldmatrix
    | MoveFragment
    | ClearFragment
    | Mma
    | WarpgroupStatement
)


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement of `body`, nested ones too."""
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)


def expressions(statement: Statement) -> list[Expr]:
    """The expressions that a statement itself holds."""
    parts = (part for value in vars(statement).values() for part in (value if isinstance(value, tuple) else [value]))
    return [part for part in parts if isinstance(part, Expr)]


@dataclass(frozen=True)
class Kernel:
    """A body that each thread of each workgroup runs. `group` and `thread` number them; their extents count them."""

    name: str
    group: Var
    thread: Var
    parameters: tuple[Buffer, ...]
    private: tuple[Buffer, ...]
    shared: dict[Buffer, int]  # Offsets in bytes.
    shared_bytes: int
    body: tuple[Statement, ...]
    maps: tuple[TensorMap, ...] = ()  # It takes these after its parameters.
    cluster: int = 1  # This many adjacent workgroups run together, and can reach each other's shared memory.
    occupancy: int | None = None  # This many must fit on a processor at once.


def index_reach(kernel: Kernel) -> int:
    """The largest magnitude of any index in a kernel, or of any partial sum of one."""

    def reach(node: Expr) -> int:
        if isinstance(node, Sum):
            terms = zip(node.args, node.coefficients, strict=True)
            return abs(node.constant) + sum(abs(coefficient) * reach(atom) for atom, coefficient in terms)
        return max(-node.lo, node.hi)

    nodes = walk(root for statement in statements(kernel.body) for root in expressions(statement))
    return max((reach(node) for node in nodes if node.dtype is INDEX), default=0)
