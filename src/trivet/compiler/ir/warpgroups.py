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
class SetRegisters:
    """Each thread of the warpgroup gives up registers, or waits for `more`, until it has `count`."""

    count: int
    more: bool


@dataclass(frozen=True)
class Exit:
    """End this thread."""


# ---- Signals ----


@dataclass(frozen=True)
class InitSignal:
    signal: Load
    arrivals: int


@dataclass(frozen=True)
class PublishSignals:
    """Show the signals that this thread has set up to the copy engine and, after a barrier, to the cluster."""


@dataclass(frozen=True)
class Arrive:
    """Arrive at a signal and announce `nbytes`; or arrive at the same signal of a `member` of the cluster."""

    signal: Load
    nbytes: Expr = ZERO
    member: Expr | None = None


@dataclass(frozen=True)
class AwaitSignal:
    """Wait for the end of a phase. Only its parity counts, so on a new signal the wait for phase -1 is over."""

    signal: Load
    phase: Expr
    sent: bool = False  # What it stands for came by `Send`.


# ---- Copies ----


@dataclass(frozen=True)
class PrefetchMap:
    map: int


@dataclass(frozen=True)
class CopyBox:
    """Start to copy the box at `corner` of one of the kernel's tensor maps. A map of windows also takes a `tap`.

    It lands at the same place, and counts towards the same signal, in each of the cluster's first `members`, if
    there are several.
    """

    place: Load
    signal: Load
    map: int
    corner: Index
    tap: Index = ()
    members: int = 1


@dataclass(frozen=True)
class Send:
    """Start to copy `count` floats from registers to the shared memory of a `member`, towards its `signal`."""

    place: Load
    signal: Load
    source: Load
    count: int
    member: Expr


# ---- Products ----


@dataclass(frozen=True)
class BeginProducts:
    """Open a batch of `MultiplyTiles`. Until it has been awaited, nothing else may touch its sums."""


@dataclass(frozen=True)
class MultiplyTiles:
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
class CommitProducts:
    """Close a batch."""


@dataclass(frozen=True)
class AwaitProducts:
    """Wait until at most `pending` batches are still in flight."""

    pending: int


@dataclass(frozen=True)
class Pin:
    """Keep the native compiler, which takes a product to be done once it starts, from moving work on these floats."""

    floats: Buffer


WarpgroupStatement: TypeAlias = (
    Uniform
    | SetRegisters
    | Exit
    | InitSignal
    | PublishSignals
    | Arrive
    | AwaitSignal
    | PrefetchMap
    | CopyBox
    | Send
    | BeginProducts
    | MultiplyTiles
    | CommitProducts
    | AwaitProducts
    | Pin
)
