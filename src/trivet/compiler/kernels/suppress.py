"""The template of non-maximum suppression: one round, which decides a *panel* of each row's candidates.

Whether a candidate is kept depends on those kept before it, so a GPU parts the work in two. First a workgroup for each
32 candidates finds which boxes overlap them: those kept in earlier rounds, and the better ones of the panel. That makes
a triangular matrix of bits. The last workgroup to finish then sweeps the matrix, a word at a time.

A CPU compares each candidate with just the boxes that it has kept, a vector at a time.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trivet.compiler.graph import ops
from trivet.compiler.ir import (
    F32,
    I32,
    U32,
    Buffer,
    Const,
    Expr,
    Load,
    Shape,
    Size,
    as_expr,
    capacity,
    ceil_div,
    guarded,
    maximum,
    minimum,
    round_up,
    select,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.combine import all_reduce, horizontal, last_to_arrive, pairwise
from trivet.compiler.kernels.ordering import let_index
from trivet.compiler.kernels.problem import LoadFunction, Problem, Schedule, powers_of_two
from trivet.compiler.kernels.vectors import copy_vector, write
from trivet.targets import Target

_WORD, _UNROLLED = 32, 8
_VECTORS_AT_ONCE = 8  # Of kept boxes, that a CPU compares before it looks whether any overlapped.


@dataclass(frozen=True)
class SuppressSchedule(Schedule):
    threads: int


@dataclass(frozen=True)
class SuppressProblem(Problem[SuppressSchedule]):
    """`store(row, column, the progress after this round)`, as `ops.Suppress` defines it."""

    template = "suppress"

    op: ops.Suppress
    boxes: LoadFunction
    bounds: LoadFunction
    progress: LoadFunction
    limit: Expr
    threshold: Expr

    @property
    def domain(self) -> Shape:
        return self.progress.shape[:1]

    def space(self, target: Target) -> list[SuppressSchedule]:
        """There is only one schedule, since the data decides the time."""
        return [SuppressSchedule(powers_of_two(1, min(max(self.op.panel, 64), 256, target.max_threads))[-1])]

    def estimate(self, target: Target, s: SuppressSchedule) -> float:
        return self.sizes[0]

    def build(self, target: Target, s: SuppressSchedule) -> Kernel:
        (rows,), workgroups = self.extents, 1 if target.is_cpu else ceil_div(self.op.panel, _WORD)
        b = Builder(self.template, target, self.parameters, rows * workgroups, s.threads)
        b.grid_dependency_wait()
        if target.is_cpu:
            _Greedy(b, self, b.group).emit()
        else:
            _BitMatrix(b, self, workgroups).emit()
        return b.finish()


class _Box(NamedTuple):
    left: Expr
    top: Expr
    right: Expr
    bottom: Expr

    @property
    def area(self) -> Expr:
        return (self.right - self.left) * (self.bottom - self.top)

    def intersection(self, other: _Box) -> _Box:
        return _Box(*map(maximum, self[:2], other[:2]), *map(minimum, self[2:], other[2:]))

    @property
    def is_proper(self) -> Expr:
        return (self.left < self.right) & (self.top < self.bottom)

    def over_union(self, other: _Box) -> Expr:
        """For two boxes whose intersection is proper."""
        shared = self.intersection(other).area
        return shared / (self.area + other.area - shared)


class _Round:
    """What both methods know of their row."""

    def __init__(self, b: Builder, problem: SuppressProblem, row: Expr) -> None:
        self.b, self.problem, self.op, self.row = b, problem, problem.op, row
        self.most = problem.progress.shape[1] - self.op.KEPT
        self.threshold = b.let("threshold", problem.threshold)
        self.limit = let_index(b, "limit", problem.limit, self.most + 1)
        self.earlier = let_index(b, "earlier", problem.progress(row, Const(self.op.COUNT)), self.most + 1)
        self.decided = b.let("decided", problem.progress(row, Const(self.op.DECIDED)))
        self.first = b.let("first", problem.bounds(row) + self.decided)
        waiting = select(self.earlier < self.limit, problem.bounds(row + 1) - self.first, 0)
        self.length = let_index(b, "length", waiting, self.op.panel + 1)

    def position(self, candidate: Expr) -> Expr:
        return self.first + candidate.to(I32)

    def kept_earlier(self, number: Expr) -> Expr:
        return self.b.let("kept", self.problem.progress(self.row, self.op.KEPT + number))

    def box(self, position: Expr) -> _Box:
        b, boxes = self.b, self.problem.boxes
        at = let_index(b, "box", position, boxes.shape[0])
        x, y, u, v = (b.let("side", boxes(at, Const(i))) for i in range(4))
        if self.op.centred:
            return _Box(*(b.let("side", side) for side in (x - u * 0.5, y - v * 0.5, x + u * 0.5, y + v * 0.5)))
        # A NaN must stay in the box, so that its area is one too and it overlaps nothing.
        sides = select(x < u, x, u), select(y < v, y, v), select(x < u, u, x), select(y < v, v, y)
        return _Box(*(b.let("side", side) for side in sides))

    def write(self, column: Size, value: Expr) -> None:
        write(self.b, self.problem.store(self.row, as_expr(column), value.to(I32)), self.b.var("elem", 1))

    def keep(self, number: Expr, position: Expr) -> None:
        self.write(self.op.KEPT + number, position)

    def finish(self, count: Expr) -> None:
        self.write(self.op.DECIDED, self.decided + self.length.to(I32))
        self.write(self.op.COUNT, minimum(count, self.limit.to(I32)))


class _Greedy(_Round):
    def __init__(self, b: Builder, problem: SuppressProblem, row: Expr) -> None:
        super().__init__(b, problem, row)
        self._lanes = b.target.vector_bytes // F32.itemsize
        self._room = round_up(capacity(self.most), _VECTORS_AT_ONCE * self._lanes)
        self._kept = b.scratch("workspace", F32, b.group.capacity * 4 * self._room)
        self._count = b.private("count", I32, 1)[0]

    def emit(self) -> None:
        b = self.b
        b.store(self._count, 0)
        for number in b.serial(self.earlier):
            position = self.kept_earlier(number)
            self._append(position, self.box(position))
        for candidate in b.serial(self.length):
            with b.when(self._count < self.limit.to(I32)):
                box = self.box(self.position(candidate))
                with b.when(self._survives(box)):
                    self._append(self.position(candidate), box)
        self.finish(self._count)

    def _sides(self, number: Expr) -> list[Load]:
        return [self._kept[(4 * self.row + side) * self._room + number] for side in range(4)]

    def _append(self, position: Expr, box: _Box) -> None:
        number = let_index(self.b, "number", self._count, self.most)
        for place, side in zip(self._sides(number), box, strict=True):
            self.b.store(place, side)
        self.keep(number, position)
        self.b.store(self._count, self._count + 1)

    def _survives(self, box: _Box) -> Expr:
        b, block = self.b, _VECTORS_AT_ONCE * self._lanes
        count = let_index(b, "count", self._count, self.most + 1)
        overlapped, hits = b.private("overlapped", I32, 1)[0], b.private("hits", I32, self._lanes)
        b.store(overlapped, 0)
        for i in b.serial(ceil_div(count, block)):
            with b.when(overlapped.equals(0)):
                b.fill(hits, 0)
                for vector in b.serial(_VECTORS_AT_ONCE):
                    start = i * block + vector * self._lanes
                    rest = b.let("rest", (count - start).to(I32))
                    for lane in b.vector(self._lanes):
                        other = _Box(*self._sides(start + lane))
                        hit = box.intersection(other).is_proper & (box.over_union(other) > self.threshold)
                        b.store(hits[lane], hits[lane] | (hit & (lane.to(I32) < rest)).to(I32))
                b.store(overlapped, horizontal(b, operator.or_, hits))
        return overlapped.equals(0)


class _BitMatrix(_Round):
    """Bit `j` of word `w` stands for the panel's candidate `32 * w + j`. A panel has no more words than threads."""

    def __init__(self, b: Builder, problem: SuppressProblem, words: int) -> None:
        super().__init__(b, problem, b.group // words)
        assert words <= b.threads
        self._words, self._word = words, b.group % words
        self._removed = b.scratch("workspace", U32, b.group.capacity)  # By the boxes of earlier rounds.
        self._matrix = b.scratch("workspace", U32, b.group.capacity * words * _WORD)

    def emit(self) -> None:
        b = self.b
        for number in self._share(self.earlier, self._word * b.threads + b.thread, self._words * b.threads):
            self.keep(number, self.kept_earlier(number))
        with b.when(self._word * _WORD < self.length):
            self._compare()
        with last_to_arrive(b, self._words):
            self._sweep()

    def _share(self, count: Expr, start: Expr, step: int) -> Iterator[Expr]:
        """A loop over this thread's share of `range(count)`."""
        for i in self.b.serial(ceil_div(count, step)):
            with self.b.when(i * step + start < count):
                yield self.b.let("item", i * step + start, count.hi)

    def _removed_by(self, candidate: Expr, word: Expr) -> Load:
        """A word's bits for four adjacent candidates are one vector, and the next word's follow it."""
        return self._matrix[
            ((self.row * self._words * _WORD + candidate) // 4 * self._words + word) * 4 + candidate % 4
        ]

    def _compare(self) -> None:
        """Fill this workgroup's column of the matrix."""
        b, start = self.b, self._word * _WORD
        own, bits = b.shared("candidates", F32, 4 * _WORD), b.private("bits", U32, 1)[0]
        with b.when(b.thread < _WORD):
            for i, side in enumerate(self.box(self.position(start + b.thread))):
                b.store(own[4 * (b.thread % _WORD) + i], side)
        b.barrier()

        b.store(bits, 0)
        for number in self._share(self.earlier, b.thread, b.threads):
            self._mark_overlaps(bits, own, self.box(self.kept_earlier(number)))
        (removed,) = all_reduce(b, operator.or_, [bits], b.threads)
        end = b.let("end", minimum(start + _WORD, self.length), self.op.panel + 1)
        with b.when(b.thread.equals(0)):
            past_the_end = Const(0xFFFFFFFE, U32) << (end - start - 1).to(U32)
            b.store(self._removed[b.group], removed | past_the_end)

        for candidate in self._share(end, b.thread, b.threads):
            b.store(bits, 0)
            self._mark_overlaps(bits, own, self.box(self.position(candidate)))
            b.store(self._removed_by(candidate, self._word), bits)

    def _mark_overlaps(self, bits: Load, own: Buffer, box: _Box) -> None:
        b = self.b
        for outer in b.serial(_WORD // _UNROLLED):
            for inner in b.unrolled(_UNROLLED):
                j = outer * _UNROLLED + inner
                other = _Box(*(own[4 * j + side] for side in range(4)))
                with b.when(box.intersection(other).is_proper):
                    b.store(bits, bits | (box.over_union(other) > self.threshold).to(U32) << j.to(U32))

    def _sweep(self) -> None:
        """Each thread holds a word of the removed candidates. In turn, each decides its own and tells the others."""
        b, live = self.b, ceil_div(self.length, _WORD)
        removed, count = b.private("removed", U32, 1)[0], b.private("count", I32, 1)[0]
        column, verdicts = b.private("column", U32, _WORD), b.shared("verdicts", U32, self._words)
        word, elem = b.thread % self._words, b.var("elem", 4)
        b.store(removed, self._removed[self.row * self._words + word])
        b.store(count, self.earlier)
        for turn in b.serial(live):
            with b.when(count < self.limit.to(I32)):
                undecided = (b.thread >= turn) & (b.thread < live)
                for i in b.unrolled(_WORD // 4):
                    source = guarded(self._removed_by(turn * _WORD + 4 * i + elem, word), undecided)
                    assert isinstance(source, Load)
                    copy_vector(b, column[4 * i + elem], source, elem)
                with b.when(b.thread.equals(turn)):
                    for j in range(_WORD - 1):  # A candidate removes only later ones.
                        later = column[j] & (0xFFFFFFFE << j & 0xFFFFFFFF)
                        b.store(removed, select(_has_bit(removed, j), removed, removed | later))
                    b.store(verdicts[turn], ~removed)
                b.barrier()
                kept = b.let("kept", verdicts[turn])
                theirs = [select(_has_bit(kept, j), column[j], 0) for j in range(_WORD)]
                b.store(removed, removed | pairwise(operator.or_, theirs))
                self._list(kept, turn, count)
                b.store(count, count + _population(kept))
        with b.when(b.thread.equals(0)):
            self.finish(count)

    def _list(self, kept: Expr, turn: Expr, count: Expr) -> None:
        """The last threads, which are the likeliest to hold no word, add a word's kept candidates to the result."""
        b, j = self.b, self.b.thread % _WORD
        with b.when((b.thread >= b.threads - _WORD) & _has_bit(kept, j)):
            number = b.let("number", count + _population(kept & ((Const(1, U32) << j.to(U32)) - 1)))
            with b.when(number < self.limit.to(I32)):
                self.keep(let_index(b, "number", number, self.most), self.position(turn * _WORD + j))


def _has_bit(word: Expr, bit: Size) -> Expr:
    return ~(word & Const(1, U32) << as_expr(bit, U32)).equals(0)


def _population(word: Expr) -> Expr:
    """How many bits are set, by sums over ever wider fields."""
    pairs = word - (word >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(I32)
