"""Wide memory accesses.

A template states its loads and stores for one element, in terms of a `lane` variable. These functions move a whole
vector of lanes between memory and registers, in the widest accesses that the index expressions prove safe.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from trivet.compiler.ir import Expr, Load, Var, flatten, loads, stride, substitute, walk
from trivet.compiler.ir.affine import alignment
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Copy, Store
from trivet.compiler.kernels.problem import powers_of_two
from trivet.targets import Target

_PIECE_DEPTH = 1 << 20


def _piece(access: Load, lane: Var, piece: Expr, width: int, target: Target) -> Load | None:
    """Where piece number `piece` of the vector starts, if every piece of `width` lanes can be one access."""
    offset = Var("offset", width, depth=_PIECE_DEPTH + 1)
    index, guard = (substitute(part, {lane: piece * width + offset}) for part in access.args)
    index -= offset
    aligned = target.is_cpu or alignment(index) % width == 0
    return Load(access.buffer, index, guard) if aligned and offset not in index.free | guard.free else None


def width(target: Target, lane: Var, *accesses: Load) -> int:
    """How many lanes of each of the accesses can move together."""
    most = target.vector_bytes // max(access.dtype.itemsize for access in accesses)
    for count in reversed(powers_of_two(2, math.gcd(lane.extent, most))):
        piece = Var("piece", lane.extent // count, depth=_PIECE_DEPTH)
        if all(_piece(access, lane, piece, count, target) is not None for access in accesses):
            return count
    return 1


def transfer(b: Builder, place: Load, source: Load, lane: Var, *, background: bool = False) -> None:
    """Copy every lane of `source` to `place`."""
    count = width(b.target, lane, place, source)
    for piece in b.unrolled(lane.extent // count):
        to, origin = (_piece(access, lane, piece, count, b.target) for access in (place, source))
        assert to is not None
        assert origin is not None
        b.emit(Copy(to, origin, count, background) if count > 1 or background else Store(to, origin))


def is_weight(value: Expr) -> bool:
    """Whether `value` reads nothing but weights, so that it need not wait for the previous kernel."""
    return all(node.buffer.space == "weight" for node in walk([value]) if isinstance(node, Load))


def fetch(b: Builder, values: Sequence[Expr], lane: Var, *loops: Var, weights_only: bool = False) -> list[Expr]:
    """Load now what `values` read from global memory, for every lane and every turn of `loops`.

    The same values come back, reading registers instead.
    """
    registers: dict[Expr, Expr] = {}
    for load in loads(*values):
        if load.buffer.space in ("private", "shared") or (weights_only and not is_weight(load)):
            continue
        varying = [var for var in (*loops, lane) if var in load.free]
        shape = [var.extent for var in varying]
        registers[load] = place = b.private("loaded", load.dtype, math.prod(shape))[flatten(varying, shape)]
        for _ in b.nest(*(var for var in varying if var is not lane)):
            if lane in load.free:
                transfer(b, place, load, lane)
            else:
                b.store(place, load)
    return [substitute(value, registers) for value in values]


def fetch_stores(b: Builder, stores: list[Store], lane: Var, *loops: Var, weights_only: bool = False) -> list[Store]:
    """`fetch` for the values of stores."""
    values = fetch(b, [store.value for store in stores], lane, *loops, weights_only=weights_only)
    return [Store(store.place, value) for store, value in zip(stores, values, strict=True)]


def write(b: Builder, stores: Sequence[Store], lane: Var) -> None:
    """Perform the stores for every lane."""
    stores = [Store(store.place, store.value.to(store.place.dtype)) for store in stores]
    computed = fetch_stores(b, [store for store in stores if not isinstance(store.value, Load)], lane)
    results = [b.private("result", store.place.dtype, lane.extent)[lane] for store in computed]
    for _ in b.vector(lane):
        for result, store in zip(results, computed, strict=True):
            b.store(result, store.value)
    for result, store in zip(results, computed, strict=True):
        transfer(b, store.place, result, lane)
    for store in stores:
        if isinstance(store.value, Load):
            transfer(b, store.place, store.value, lane)


def largest_load(value: Expr) -> Load | None:
    return max(loads(value), key=lambda load: load.buffer.size, default=None)


def steps_by_one(value: Expr, along: Var) -> bool:
    """Whether the largest operand of `value` lies in memory along this variable."""
    largest = largest_load(value)
    return largest is not None and stride(largest.index, along) == 1
