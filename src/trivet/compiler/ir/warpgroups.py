"""The statements of a chip with warpgroups, as Hopper is.

There, a copy engine moves boxes of an array into shared memory, and four subgroups together multiply them where they
lie. Both work in the background, and say that they are done through *signals*: elements of a shared array of uint64.
A signal goes through numbered phases. One ends when all its arrivals are in, and all the bytes that they announced.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from trivet.compiler.ir.expr import ZERO, Buffer, Expr, Load, Var
from trivet.compiler.ir.indexing import Index

# ---- Roles ----


@dataclass(frozen=True)
class Uniform:
    """`Let`, for an index that all lanes agree on. What follows from it can then be computed once for all of them."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class SetMaxRegisters:
    """Each thread of the warpgroup gives up registers, or waits for `more`, until it has `count`."""

    count: int
    more: bool


@dataclass(frozen=True)
class Exit:
    """End this thread."""


# ---- Signals ----


@dataclass(frozen=True)
class MbarrierInit:
    mbarrier: Load
    arrivals: int


@dataclass(frozen=True)
class MbarrierInitFence:
    """Show the signals that this thread has set up to the copy engine and, after a barrier, to the cluster."""


@dataclass(frozen=True)
class MbarrierArrive:
    """Arrive at a signal and announce `nbytes`; or arrive at the same signal of a `member` of the cluster."""

    mbarrier: Load
    nbytes: Expr = ZERO
    member: Expr | None = None


@dataclass(frozen=True)
class MbarrierWait:
    """Wait for the end of a phase. Only its parity counts, so on a new signal the wait for phase -1 is over."""

    mbarrier: Load
    phase: Expr
    sent: bool = False  # What it stands for came by `StoreAsync`.


# ---- Copies ----


@dataclass(frozen=True)
class PrefetchTensorMap:
    map: int


@dataclass(frozen=True)
class TmaLoad:
    """Start to copy the box at `corner` of one of the kernel's tensor maps. A map of windows also takes a `tap`.

    It lands at the same place, and counts towards the same signal, in each of the cluster's first `members`, if
    there are several.
    """

    place: Load
    mbarrier: Load
    map: int
    corner: Index
    tap: Index = ()
    members: int = 1


@dataclass(frozen=True)
class StoreAsync:
    """Start to copy `count` floats from registers to the shared memory of a `member`, towards its `mbarrier`."""

    place: Load
    mbarrier: Load
    source: Load
    count: int
    member: Expr


# ---- Products ----


@dataclass(frozen=True)
class WgmmaFence:
    """Open a batch of `Wgmma`. Until it has been awaited, nothing else may touch its sums."""


@dataclass(frozen=True)
class Wgmma:
    """The warpgroup starts `c += a * b`, for 16 of the depth of 64 rows of `a` and of `columns` rows of `b`.

    A row is a line of a shared tile, or for a `transposed` `b` a place in each line. `a` may instead be registers.
    """

    c: Load
    a: Load
    b: Load
    columns: int
    line_bytes: int
    transposed: bool


@dataclass(frozen=True)
class WgmmaCommit:
    """Close a batch."""


@dataclass(frozen=True)
class WgmmaWait:
    """Wait until at most `pending` batches are still in flight."""

    pending: int


@dataclass(frozen=True)
class FenceOperands:
    """Keep the native compiler, which takes a product to be done once it starts, from moving work on these floats."""

    floats: Buffer


WarpgroupStatement: TypeAlias = (
    Uniform
    | SetMaxRegisters
    | Exit
    | MbarrierInit
    | MbarrierInitFence
    | MbarrierArrive
    | MbarrierWait
    | PrefetchTensorMap
    | TmaLoad
    | StoreAsync
    | WgmmaFence
    | Wgmma
    | WgmmaCommit
    | WgmmaWait
    | FenceOperands
)
