"""Combining values within a thread and across threads, always in the same order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from trivet.compiler.ir import I32, Buffer, Expr, ceil_div
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import AtomicIncrement, Fence

Combine = Callable[[Expr, Expr], Expr]


def pairwise(combine: Combine, values: Sequence[Expr]) -> Expr:
    """Combine as a balanced tree, which is shorter than a chain and rounds less."""
    half = len(values) // 2
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:])) if half else values[0]


def horizontal(b: Builder, combine: Combine, vector: Buffer) -> Expr:
    """Combine the elements of a private vector, which this may overwrite. A CPU folds it in half again and again."""
    count = vector.size
    while b.target.is_cpu and count >= 8 and count % 2 == 0:
        count //= 2
        for i in b.vector(count):
            b.store(vector[i], combine(vector[i], vector[count + i]))
    return pairwise(combine, [vector[i] for i in range(count)])


def all_reduce(b: Builder, combine: Combine, values: Sequence[Expr], threads: int, stride: int = 1) -> list[Expr]:
    """Combine each value over `threads` threads that lie `stride` apart. Each of them gets the results.

    Butterfly shuffles do it within a subgroup, and shared memory between subgroups.
    """
    values = [b.let("part", value) for value in values]
    while threads > 1 and (stride < b.target.subgroup or not b.target.subgroup_ops):
        values = [b.let("part", combine(value, b.shuffle(value, stride))) for value in values]
        threads, stride = threads // 2, stride * 2
    if threads == 1:
        return values
    parts = b.shared("parts", values[0].dtype, len(values) * b.threads)
    for i, value in enumerate(values):
        b.store(parts[i * b.threads + b.thread], value)
    b.barrier()
    first = b.thread - b.thread // stride % threads * stride
    return [
        b.let("whole", pairwise(combine, [parts[i * b.threads + first + n * stride] for n in range(threads)]))
        for i in range(len(values))
    ]


@contextlib.contextmanager
def last_to_arrive(b: Builder, workgroups: int) -> Iterator[None]:
    """Of each so many adjacent workgroups, only the last to get here enters the block. It sees what all have stored."""
    counters = b.scratch("counters", I32, ceil_div(b.group.capacity, workgroups))
    tickets = b.shared("ticket", I32, 1)
    # An MI300's dies have an L2 cache each, and a fence there covers only its own wavefront's accesses.
    all_threads_fence = b.target.backend == "rocm"
    if all_threads_fence:
        b.emit(Fence())
    b.barrier()
    with b.when(b.thread.equals(0)):
        ticket = b.var("ticket", workgroups)
        b.emit(Fence())
        b.emit(AtomicIncrement(ticket, counters[b.group // workgroups]))
        b.emit(Fence())
        b.store(tickets[0], ticket)
    b.barrier()
    with b.when(tickets[0].equals(workgroups - 1)):
        if all_threads_fence:
            b.emit(Fence())
        yield
