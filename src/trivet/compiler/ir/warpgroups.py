"""The statements that Hopper adds: mbarriers, TMA, `wgmma`, and what warp specialisation needs.

The tensor memory accelerator (TMA) copies a box of a tensor into shared memory, and a warpgroup of four subgroups
multiplies tiles straight from there. Both are asynchronous. A copy reports its completion to an mbarrier, which is an
element of a shared array of uint64. An mbarrier goes through numbered phases, and a phase is complete when all its
arrivals have been made and all the bytes that they expect have been written.
"""

from __future__ import annotations

from dataclasses import dataclass

from trivet.compiler.ir.expr import ZERO, Buffer, Expr, Load, Var
from trivet.compiler.ir.indexing import Index
from trivet.compiler.ir.kernel import Statement


@dataclass(frozen=True)
class Uniform(Statement):
    """A `Let` of an index that is equal in all lanes, which lets ptxas compute with it once for the whole subgroup."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class SetMaxRegisters(Statement):
    """`setmaxnreg`: each thread of the warpgroup releases registers, or waits for `more`, until it has `count`."""

    count: int
    more: bool


@dataclass(frozen=True)
class Exit(Statement):
    """End this thread."""


@dataclass(frozen=True)
class MbarrierInit(Statement):
    mbarrier: Load
    arrivals: int


@dataclass(frozen=True)
class MbarrierInitFence(Statement):
    """Make the mbarriers that this thread has initialised visible to TMA and, after a barrier, to the cluster."""


@dataclass(frozen=True)
class MbarrierArrive(Statement):
    """Arrive and expect `nbytes` more (`expect_tx`), or arrive at the same mbarrier in the cluster's rank `member`."""

    mbarrier: Load
    nbytes: Expr = ZERO
    member: Expr | None = None


@dataclass(frozen=True)
class MbarrierWait(Statement):
    """Wait until a phase is complete. Only its parity counts, so on a new mbarrier a wait for phase -1 returns."""

    mbarrier: Load
    phase: Expr
    sent: bool = False  # The data came by `StoreAsync`, so the wait must acquire at cluster scope.


@dataclass(frozen=True)
class PrefetchTensorMap(Statement):
    map: int


@dataclass(frozen=True)
class TmaLoad(Statement):
    """`cp.async.bulk.tensor`: start to copy the box at `coordinates` of one of the kernel's tensor maps.

    It is written to the same place, and counted by the same mbarrier, in the cluster's first `multicast` workgroups.
    """

    place: Load
    mbarrier: Load
    map: int
    coordinates: Index
    im2col_offsets: Index = ()  # The filter tap, for an im2col map.
    multicast: int = 1


@dataclass(frozen=True)
class StoreAsync(Statement):
    """`st.async`: start to copy `count` words from registers to the shared memory and mbarrier of another `rank`."""

    place: Load
    mbarrier: Load
    source: Load
    count: int
    rank: Expr


@dataclass(frozen=True)
class AsyncProxyFence(Statement):
    """Order this thread's ordinary accesses to shared memory before later ones by TMA or `wgmma`."""


@dataclass(frozen=True)
class WgmmaFence(Statement):
    """Start a group of `Wgmma`. Nothing else may touch their accumulators until the group has been waited for."""


@dataclass(frozen=True)
class Wgmma(Statement):
    """The warpgroup starts `c += a * b`, with M = 64, N = `n` and 32 bytes of K. Floats are read as TF32.

    The operands are shared tiles, swizzled over rows of `swizzle_bytes`, except that `a` may be in registers. Both
    are K-major, unless `b` is `transposed`, which only halves can be.
    """

    c: Load
    a: Load
    b: Load
    n: int
    swizzle_bytes: int
    transposed: bool
    accumulates: bool = True  # If not, it is `c = a * b`.


@dataclass(frozen=True)
class WgmmaCommit(Statement):
    """Close a group of `Wgmma`."""


@dataclass(frozen=True)
class WgmmaWait(Statement):
    """Wait until at most `pending` groups are still in flight."""

    pending: int


@dataclass(frozen=True)
class FenceOperands(Statement):
    """Keep the native compiler from moving accesses to these words past here. It takes `wgmma` to be synchronous."""

    registers: Buffer
