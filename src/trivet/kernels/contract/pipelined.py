"""The main loop of a chip with warpgroups, such as Hopper.

One thread, the producer, has the copy engine fill a ring of tiles. Consumer warpgroups multiply them where they lie,
and then run the epilogue. A workgroup stays for many tiles, so the ring never drains between them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from trivet.ir import F16, F32, ZERO, Const, DType, Expr, ceil_div, inside, substitute, unflatten
from trivet.ir import warpgroups as w
from trivet.ir.builder import Builder
from trivet.ir.kernel import Barrier, Kernel, Store
from trivet.kernels.contract.epilogue import Cells, Epilogue, Stores, split_addends
from trivet.kernels.contract.pipelined_space import SLAB, Pipeline
from trivet.kernels.contract.problem import Contraction
from trivet.kernels.product import Arithmetic, InLanes, Share
from trivet.kernels.tiles import Tile, TileShape
from trivet.kernels.vectors import fetch, is_weight, transfer, write
from trivet.targets import Target


@dataclass(frozen=True)
class Pipelined(Pipeline):
    def build(self, problem: Contraction, target: Target) -> Kernel:
        ring = _Ring(self, problem, target)
        b, subgroup = ring.b, ring.b.var("subgroup", self.subgroups)
        b.emit(w.Uniform(subgroup, b.subgroup))
        producer, first_producer = _Producer(ring), 4 * self.consumers
        with b.when(subgroup.equals(first_producer)):
            producer.prefetch_maps()
            ring.init_signals()
        b.barrier()
        if self.cluster > 1:
            b.emit(Barrier("cluster"))

        def begin(registers: int, *, more: bool) -> None:
            if self.moves_registers:
                b.emit(w.SetRegisters(registers, more))

        def end() -> None:
            if self.multicast > 1:  # The others may still arrive at this workgroup's signals.
                b.emit(Barrier("cluster"))

        with b.when(subgroup >= first_producer):
            begin(self.registers[0], more=False)
            with b.when(b.thread.equals(first_producer * target.subgroup)):
                producer.emit()
            end()
            b.emit(w.Exit())
        begin(self.registers[1], more=True)
        _Consumer(ring, b.let("consumer", subgroup, first_producer)).emit()
        end()
        return b.finish(cluster=self.cluster, occupancy=self.occupancy)


class _Ring:
    """What the two roles share. A workgroup numbers its steps on through all its tiles."""

    def __init__(self, s: Pipeline, problem: Contraction, target: Target) -> None:
        self.s, self.problem = s, problem
        self.work = work = s.work(problem, target)
        threads = s.subgroups * target.subgroup
        self.b = b = Builder(problem.template, target, problem.parameters, work.clusters * s.cluster, threads)
        self.first, self.member = b.group // s.cluster, b.group % s.cluster
        self.wraps = work.turns * work.steps > s.stages
        lhs, rhs = (TileShape(target, F16, lines, s.depth, swizzled=True) for lines in (s.rows, s.columns))
        self._lhs = lhs.allocate(b, "lhs", s.stages * s.boxes)
        self._rhs = rhs.allocate(b, "rhs", (work.steps if s.resident else s.stages) * s.boxes)
        # A stage is full or empty; then come the teams' turns, and one signal for resident weights or a split sum.
        self._signals = b.shared("signals", DType.U64, 2 * s.stages + s.teams + 1)
        self.once = self._signals[2 * s.stages + s.teams]

    def full(self, step: Expr) -> w.AwaitSignal:
        return w.AwaitSignal(self._signals[step % self.s.stages], step // self.s.stages)

    def empty(self, step: Expr) -> w.AwaitSignal:
        """The wait until the step that last had this one's stage is done with it."""
        return w.AwaitSignal(self._signals[self.s.stages + step % self.s.stages], step // self.s.stages - 1)

    def turn(self, n: Expr) -> w.AwaitSignal:
        """The wait until the loop of the tile before the nth has ended."""
        return w.AwaitSignal(self._signals[2 * self.s.stages + n % self.s.teams], (n - 1) // self.s.teams)

    def init_signals(self) -> None:
        b, s, team = self.b, self.s, 4 * self.s.groups
        with b.when(b.lane < s.stages):
            stage = b.let("stage", b.lane, s.stages)
            b.emit(w.InitSignal(self.full(stage).signal, 1))
            if self.wraps:
                b.emit(w.InitSignal(self.empty(stage).signal, team * s.multicast))
        with b.when(b.lane.equals(0)):
            for n in range(s.teams if s.teams > 1 else 0):
                b.emit(w.InitSignal(self.turn(Const(n)).signal, team))
            if s.resident or s.split > 1:
                b.emit(w.InitSignal(self.once, 1))
        b.emit(w.PublishSignals())

    def count(self, start: Expr, every: int) -> Expr:
        """How many tiles this workgroup has, from number `start` on and taking one in `every`."""
        stride = every * self.work.clusters
        return (self.work.tiles - self.first - start * self.work.clusters + stride - 1) // stride

    def corner(self, n: Expr) -> tuple[Expr, Expr, Expr]:
        """The matrix, row and column where this workgroup's nth tile starts."""
        s = self.s
        tile = self.b.let("tile", self.first + n * self.work.clusters, self.work.tiles)
        matrix, row, column = unflatten(tile, self.work.grid)
        return matrix, (row * s.multicast + self.member % s.multicast) * s.rows, column * s.columns

    def tiles(self, step: Expr, k: Expr, box: Expr) -> tuple[Tile, Tile]:
        """Where one box of each operand lies for a step, the kth of its tile."""
        s, stage = self.s, step % self.s.stages
        return self._lhs.slot(stage * s.boxes + box), self._rhs.slot((k if s.resident else stage) * s.boxes + box)


class _Producer:
    def __init__(self, ring: _Ring) -> None:
        self._ring, self._b, self._s = ring, ring.b, ring.s
        b, s, problem = ring.b, ring.s, ring.problem
        assert problem.boxes is not None
        self._lhs, self._rhs = problem.boxes[0], replace(problem.boxes[1], lanes=s.lanes(problem))
        self._maps = [
            b.tensor_map(operand.tensor_map(problem.parameters, lines, s.depth))
            for operand, lines in ((self._lhs, s.rows), (self._rhs, s.columns // s.multicast))
        ]

    def prefetch_maps(self) -> None:
        with self._b.when(self._b.lane.equals(0)):
            for number in self._maps:
                self._b.emit(w.PrefetchMap(number))

    def emit(self) -> None:
        ring, b, s = self._ring, self._b, self._s
        steps, corner = ring.work.steps, ring.corner(ZERO)
        first_steps = min(s.stages, steps)
        weights_first = is_weight(ring.problem.rhs.value)
        if s.resident:
            b.emit(w.Arrive(ring.once, Const(2 * s.columns * s.depth * s.boxes * steps)))
            for k in b.serial(steps):
                self._copy(corner, k, k, rhs=True)
        for k in b.unrolled(first_steps):
            self._announce(k)
            self._copy(corner, k, k, rhs=weights_first and not s.resident)
        b.await_inputs()
        for k in b.unrolled(first_steps):
            self._copy(corner, k, k, lhs=True, rhs=not weights_first)
        if ring.work.turns * steps == first_steps:
            return
        for n in b.counted(ring.count(ZERO, 1)):
            corner = ring.corner(n)
            for k in b.serial(steps):
                step = n * steps + k
                with b.when(step >= first_steps):
                    if ring.wraps:
                        b.emit(ring.empty(step))
                    self._announce(step)
                    self._copy(corner, step, k, lhs=True, rhs=not s.resident)

    def _announce(self, step: Expr) -> None:
        self._b.emit(w.Arrive(self._ring.full(step).signal, Const(self._s.stage_bytes)))

    def _copy(
        self, corner: tuple[Expr, Expr, Expr], step: Expr, k: Expr, *, lhs: bool = False, rhs: bool = False
    ) -> None:
        ring, b, s = self._ring, self._b, self._s
        (matrix, row, column), full = corner, ring.full(step).signal
        for box in b.unrolled(s.boxes):
            number = (ring.member % s.split * ring.work.steps + k) * s.boxes + box
            run, start = number // ring.work.chunks, number % ring.work.chunks * s.depth
            left, right = ring.tiles(step, k, box)
            if lhs:
                b.emit(w.CopyBox(left.at(ZERO, ZERO), full, self._maps[0], *self._lhs.corner(matrix, row, run, start)))
            if rhs:
                line = ring.member % s.multicast * (s.columns // s.multicast)
                at = self._rhs.corner(matrix, column + line, ZERO, run * self._lhs.run + start)
                signal = ring.once if s.resident else full
                b.emit(w.CopyBox(right.at(line, ZERO), signal, self._maps[1], *at, s.multicast))


class _GroupProduct(InLanes):
    """A warpgroup multiplies slabs, of which each subgroup gets 16 rows, laid out as its own matrix unit's would be."""

    def __init__(self, b: Builder, s: Pipeline, subgroup: Expr) -> None:
        self._first_row = subgroup // 4 * s.slabs * SLAB
        share = Share(self._first_row + subgroup % 4 * 16, ZERO, 16 * s.slabs, s.columns)
        super().__init__(b, Arithmetic.of(b.target, F16), s.columns, share)
        self.sums = self._cells

    def row(self, i: Expr) -> Expr:
        return super().row(i) + i // 2 * (SLAB - 16)

    def multiply(self, lhs: Tile, rhs: Tile) -> None:
        """Start to accumulate."""
        for step in self._steps(rhs):
            for slab in self._b.unrolled(self._down):
                operands = lhs.at(self._first_row + slab * SLAB, step * 16), rhs.at(ZERO, step * 16)
                self._b.emit(w.MultiplyTiles(self.cell(2 * slab, ZERO), *operands, self._columns, 2 * rhs.shape.depth))


class _Consumer:
    def __init__(self, ring: _Ring, consumer: Expr) -> None:
        self._ring, self._b, self._s = ring, b, s = ring, ring.b, ring.s
        self._team = consumer // (4 * s.groups)
        self._subgroup = b.let("member", consumer % (4 * s.groups), 4 * s.groups)
        self._product = _GroupProduct(b, s, self._subgroup)
        self._cells = Cells(b, self._product, s.lanes(ring.problem))
        self._addends, self._store = split_addends(ring.problem.store)

    def emit(self) -> None:
        ring, b, s = self._ring, self._b, self._s
        _, m, n, _ = ring.problem.shape
        for turn in b.counted(ring.count(self._team, s.teams)):
            number = turn * s.teams + self._team
            matrix, top, left = ring.corner(number)

            def index(row: Expr, column: Expr, top: Expr = top, left: Expr = left) -> tuple[Expr, Expr]:
                return top + row, left + self._product.gather(column, self._cells.lane.extent)

            def stores(row: Expr, column: Expr, total: Expr, matrix: Expr = matrix) -> list[Store]:
                return self._store(matrix, *index(row, column), total, where=inside(index(row, column), (m, n)))

            at = index(self._cells.row, self._cells.column)
            addends = [addend.within(matrix, *at) for addend in self._addends]
            epilogue = Epilogue(b, self._cells, stores)
            self._product.clear()
            self._add(addends, is_weight)
            b.await_inputs()
            self._add(addends, lambda addend: not is_weight(addend))
            if s.split == 1:
                epilogue.prefetch()
            self._multiply(number)
            if s.split == 1:
                epilogue.write()
            else:
                self._gather_sums(stores)

    def _add(self, addends: list[Expr], chosen: Callable[[Expr], bool]) -> None:
        b, c = self._b, self._cells
        with b.when((self._ring.member % self._s.split).equals(0)):
            for addend in filter(chosen, addends):
                for _ in b.nest(c.vector, c.i):
                    (value,) = fetch(b, [addend], c.lane)
                    for _ in b.vector(c.lane):
                        b.store(c.sum, c.sum + value)

    def _multiply(self, number: Expr) -> None:
        """The loop over the depth of this workgroup's tile of that number."""
        ring, b, s, sums = self._ring, self._b, self._s, self._product.sums
        steps = ring.work.steps
        if s.resident:
            b.emit(w.AwaitSignal(ring.once, ZERO))
        if s.teams > 1:  # A team that ran ahead would also take an earlier phase of a stage for its own.
            b.emit(ring.turn(number))
        for k in b.serial(steps):
            step = number * steps + k
            b.emit(ring.full(step))
            b.emit(w.BeginProducts(sums))
            for box in b.unrolled(s.boxes):
                self._product.multiply(*ring.tiles(step, k, box))
            b.emit(w.CommitProducts())
            if ring.wraps and steps > 1:  # This step's products stay in flight, so it is the last one's that are done.
                b.emit(w.AwaitProducts(sums, 1))
                with b.when(k > 0):
                    self._release(step - 1)
        if s.teams > 1:
            with b.when(b.lane.equals(0)):
                b.emit(w.Arrive(ring.turn(number + 1).signal))
        b.emit(w.AwaitProducts(sums, 0))
        if ring.wraps:
            self._release(number * steps + steps - 1)

    def _release(self, step: Expr) -> None:
        b, members = self._b, self._s.multicast
        with b.when(b.lane < members):
            b.emit(w.Arrive(self._ring.empty(step).signal, member=b.lane if members > 1 else None))

    def _gather_sums(self, stores: Stores) -> None:
        """Send each piece of a split sum to the workgroup that owns it, which adds the parts in a fixed order."""
        ring, b, s, c = self._ring, self._b, self._s, self._cells
        pieces, lanes = s.pieces(ring.problem), c.lane.extent
        shape = c.i.extent, c.vector.extent, 4 * s.groups  # Of the pieces.
        width = min(lanes, 4)
        parts = b.shared("parts", F32, ceil_div(pieces, s.split) * s.split * 32 * lanes)

        def part(piece: Expr, sender: Expr, lane: Expr) -> Expr:
            return (((piece // s.split * s.split + sender) * lanes // width + lane // width) * 32 + b.lane) * width

        with b.when(b.thread.equals(0)):
            owned = (pieces - ring.member + s.split - 1) // s.split
            b.emit(w.Arrive(ring.once, owned * (s.split * 128 * lanes)))
        vector = b.private("vector", F32, lanes)
        for _ in b.nest(c.i, c.vector):
            piece = (c.i * shape[1] + c.vector) * shape[2] + self._subgroup
            for _ in b.vector(c.lane):
                b.store(vector[c.lane], c.sum)
            for n in b.unrolled(lanes // width):
                place = parts[part(piece, ring.member, n * width)]
                b.emit(w.Send(place, ring.once, vector[n * width], width, piece % s.split))

        b.emit(w.AwaitSignal(ring.once, ZERO, sent=True))
        for turn in b.unrolled(ceil_div(pieces, s.split * shape[2])):
            piece = (turn * shape[2] + self._subgroup) * s.split + ring.member
            with b.when(piece < pieces):
                received = b.private("received", F32, s.split * lanes)
                for sender in b.unrolled(s.split):
                    source = parts[part(piece, sender, c.lane) + c.lane % width]
                    transfer(b, received[sender * lanes + c.lane], source, c.lane)
                total = sum((received[n * lanes + c.lane] for n in range(1, s.split)), start=received[c.lane] + 0)
                whose = dict(
                    zip((c.i, c.vector, self._subgroup), unflatten(b.let("piece", piece, pieces), shape), strict=True)
                )
                write(b, stores(substitute(c.row, whose), substitute(c.column, whose), total), c.lane)
