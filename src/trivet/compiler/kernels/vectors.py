"""Vectorised memory accesses.

A template states its loads and stores for one element of a vector, whose index is the variable `elem`. These functions
move the whole vector between memory and registers, in the widest accesses that the index expressions prove safe.
"""

import functools
import math
from collections.abc import Callable, Sequence

from trivet.compiler.ir import (
    F32,
    I32,
    INDEX,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    flatten,
    loads,
    stride,
    substitute,
    walk,
)
from trivet.compiler.ir.affine import alignment, terms_of
from trivet.compiler.ir.assertions import conjuncts
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Copy, Store
from trivet.compiler.ir.simd import MaskedCopy, TransposeBlock
from trivet.compiler.kernels.problem import LoadFunction, powers_of_two
from trivet.targets import Target

_INNERMOST = 1 << 20  # A loop depth beyond that of any variable of a kernel.


def _piece(access: Load, elem: Var, piece: Expr, width: int, target: Target) -> Load | None:
    """Where the vector's piece of that number starts, if every piece of `width` elements can be one access."""
    offset = Var("offset", width, depth=_INNERMOST + 1)
    index, guard = (substitute(part, {elem: piece * width + offset}) for part in access.args)
    index -= offset
    aligned = target.is_cpu or alignment(index) % width == 0
    return Load(access.buffer, index, guard) if aligned and offset not in index.free | guard.free else None


def access_width(target: Target, elem: Var, *accesses: Load) -> int:
    """How many elements of each of the accesses can move together."""
    most = target.vector_bytes // max(access.dtype.itemsize for access in accesses)
    for count in reversed(powers_of_two(2, math.gcd(elem.capacity, most))):
        piece = Var("piece", elem.capacity // count, depth=_INNERMOST)
        if all(_piece(access, elem, piece, count, target) is not None for access in accesses):
            return count
    return 1


def copy_vector(b: Builder, place: Load, source: Load, elem: Var, *, is_async: bool = False) -> None:
    """Copy the vector `source` to `place`, with `cp.async` if `is_async`.

    A CPU moves a vector that a guard may cut short in one access where it is whole, and else under a mask or in pieces.
    """
    guard, plain = place.guard & source.guard, [Load(x.buffer, x.index, TRUE) for x in (place, source)]
    width = functools.partial(access_width, b.target, elem)
    if not (b.target.is_cpu and _is_convex(guard, elem) and width(*plain) > width(place, source)):
        return _copy_pieces(b, place, source, elem, is_async=is_async)
    whole = all_of(substitute(guard, {elem: Const(end)}) for end in (0, elem.hi))
    with b.when(whole):
        _copy_pieces(b, plain[0], plain[1], elem, is_async=is_async)
    with b.when(~whole):
        fills_register = width(*plain) == elem.capacity == b.target.vector_bytes // place.dtype.itemsize
        if fills_register and place.dtype is F32 and b.target.vector_bytes > 16 and TRUE in (place.guard, source.guard):
            return _copy_masked(b, place, source, elem)
        return _copy_pieces(b, place, source, elem, is_async=is_async)


def _copy_masked(b: Builder, place: Load, source: Load, elem: Var) -> None:
    """AVX2 and AVX-512 can load or store just those lanes of a register whose guard holds."""
    mask = b.private("mask", I32, elem.capacity)
    for _ in b.vector(elem):
        b.store(mask[elem], -(place.guard & source.guard).to(I32))
    to, origin = (x.buffer[substitute(x.index, {elem: ZERO})] for x in (place, source))
    b.emit(MaskedCopy(to, origin, mask, masks_source=place.guard is TRUE))


def _is_convex(guard: Expr, elem: Var) -> bool:
    """Whether it holds for a whole vector if it does at both ends, since it only compares linear functions."""
    return elem in guard.free and all(
        isinstance(part, Apply)
        and part.op == "lt"
        and part.args[0].dtype is INDEX
        and all(atom is elem or elem not in atom.free for side in part.args for atom in terms_of(side)[0])
        for part in conjuncts(guard)
        if elem in part.free
    )


def _copy_pieces(b: Builder, place: Load, source: Load, elem: Var, *, is_async: bool) -> None:
    count = access_width(b.target, elem, place, source)
    for piece in b.unrolled(elem.capacity // count):
        to, origin = (_piece(access, elem, piece, count, b.target) for access in (place, source))
        assert to is not None
        assert origin is not None
        b.emit(Copy(to, origin, count, is_async) if count > 1 or is_async else Store(to, origin))


def is_weight(value: Expr) -> bool:
    """Whether `value` reads nothing but weights, so that it need not wait for the previous kernel."""
    return all(node.buffer.space == "weight" for node in walk([value]) if isinstance(node, Load))


def fetch(b: Builder, values: Sequence[Expr], elem: Var, *loops: Var, weights_only: bool = False) -> list[Expr]:
    """Load now what `values` read from global memory, for the whole vector and every iteration of `loops`.

    It returns the same values, rewritten to read the registers that were loaded.
    """
    registers: dict[Expr, Expr] = {}
    for load in loads(*values):
        if load.buffer.space in ("private", "shared") or (weights_only and not is_weight(load)):
            continue
        varying = [var for var in (*loops, elem) if var in load.free]
        shape = [var.capacity for var in varying]
        registers[load] = place = b.private("loaded", load.dtype, math.prod(shape))[flatten(varying, shape)]
        for _ in b.nest(*(var for var in varying if var is not elem)):
            if elem in load.free:
                copy_vector(b, place, load, elem)
            else:
                b.store(place, load)
    return [substitute(value, registers) for value in values]


def fetch_stores(b: Builder, stores: list[Store], elem: Var, *loops: Var, weights_only: bool = False) -> list[Store]:
    """`fetch` for the values of stores."""
    values = fetch(b, [store.value for store in stores], elem, *loops, weights_only=weights_only)
    return [Store(store.place, value) for store, value in zip(stores, values, strict=True)]


def write(b: Builder, stores: Sequence[Store], elem: Var) -> None:
    """Perform the stores for the whole vector."""
    stores = [Store(store.place, store.value.to(store.place.dtype)) for store in stores]
    computed = fetch_stores(b, [store for store in stores if not isinstance(store.value, Load)], elem)
    results = [b.private("result", store.place.dtype, elem.capacity)[elem] for store in computed]
    for _ in b.vector(elem):
        for result, store in zip(results, computed, strict=True):
            b.store(result, store.value)
    for result, store in zip(results, computed, strict=True):
        copy_vector(b, store.place, result, elem)
    for store in stores:
        if isinstance(store.value, Load):
            copy_vector(b, store.place, store.value, elem)


def write_transposed(b: Builder, stores: Sequence[Store], down: Var, across: Var) -> None:
    """Perform the stores for a square block, on a CPU. Vectors are computed along `down`, and stored along `across`."""
    width = down.capacity
    blocks = [b.private("block", store.place.dtype, width * width) for store in stores]
    for _ in b.over(across):
        write(b, [Store(block[across * width + down], x.value) for block, x in zip(blocks, stores, strict=True)], down)
    for block in blocks:
        b.emit(TransposeBlock(block, width))
    for _ in b.over(down):
        for block, store in zip(blocks, stores, strict=True):
            copy_vector(b, store.place, block[down * width + across], across)


def largest_load(value: Expr) -> Load | None:
    return max(loads(value), key=lambda load: load.buffer.size, default=None)


def is_contiguous(value: Expr, along: Var) -> bool:
    """Whether the largest operand of `value` has stride 1 along this variable."""
    largest = largest_load(value)
    return largest is not None and stride(largest.index, along) == 1


def contiguous_run(element: Callable[[Expr], Expr], length: int) -> int | None:
    """How many of a line's elements at a time lie together under one guard, as a pixel's channels do, if 4 or more."""
    for run in (n for n in range(length - length % 4, 0, -4) if length % n == 0):
        elem = Var("elem", run, depth=_INNERMOST + 1)
        load = largest_load(element(Var("run", length // run, depth=_INNERMOST) * run + elem))
        if load is not None and elem not in (load.index - elem).free | load.guard.free:
            return run
    return None


def is_column_major(load: LoadFunction) -> bool:
    """Whether a matrix, whose last two coordinates are its row and column, is contiguous down its columns."""
    *_, row, column = load.parameters
    return is_contiguous(load.value, row) and not is_contiguous(load.value, column)
