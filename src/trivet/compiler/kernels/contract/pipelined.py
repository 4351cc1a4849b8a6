"""The main loop of a chip with warpgroups, such as Hopper."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from trivet.compiler.ir import F32, ZERO, Const, DType, Expr, ceil_div, inside, substitute, unflatten
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.kernels.contract.epilogue import Cells, Epilogue, Stores, rounds_at_once, split_addends
from trivet.compiler.kernels.contract.pipelined_space import Pipeline
from trivet.compiler.kernels.contract.problem import Contraction
from trivet.compiler.kernels.tiles import Tile, TileShape
from trivet.compiler.kernels.vectors import fetch, is_weight, transfer, write
from trivet.compiler.kernels.warpgroups import Channel, GroupProduct, turns
from trivet.targets import Target


@dataclass(frozen=True)
class Pipelined(Pipeline):
    def build(self, problem: Contraction, target: Target) -> Kernel:
        ring = _Ring(self, problem, target)
        producer = _Producer(ring)
        self.crew.emit(ring.b, ring.set_up, producer.emit, lambda subgroup: _Consumer(ring, subgroup).emit())
        return ring.b.finish()


class _Ring:
    """What the two roles share. A workgroup numbers its steps on through all its tiles."""

    def __init__(self, s: Pipeline, problem: Contraction, target: Target) -> None:
        self.s, self.problem = s, problem
        self.work = work = s.work(problem, target)
        launch = work.clusters * s.cluster, s.crew.subgroups * target.subgroup
        self.b = b = Builder(
            problem.template, target, problem.parameters, *launch, cluster=s.cluster, occupancy=s.occupancy
        )
        self.first, self.member = b.group // s.cluster, b.group % s.cluster
        lhs, rhs = (TileShape(target, problem.dtype, lines, s.depth, swizzled=True) for lines in (s.rows, s.columns))
        self._lhs = lhs.allocate(b, "lhs", s.stages * s.boxes)
        self._rhs = rhs.allocate(b, "rhs", (work.steps if s.resident else s.stages) * s.boxes)
        self.channel = Channel(b, s.stages, work.turns * work.steps, 4 * s.groups, s.multicast)
        self._signals = b.shared("signals", DType.U64, s.teams + 1)
        self.once = self._signals[s.teams]  # For resident weights, or for the parts of a split sum.

    def set_up(self) -> None:
        b, s = self.b, self.s
        self.channel.set_up()
        with b.when(b.lane.equals(0)):
            for n in range(s.teams if s.teams > 1 else 0):
                b.emit(w.MbarrierInit(self.turn(Const(n)).mbarrier, 4 * s.groups))
            if s.resident or s.split > 1:
                b.emit(w.MbarrierInit(self.once, 1))

    def turn(self, n: Expr) -> w.MbarrierWait:
        """The wait until the loop of the tile before the nth has ended."""
        return w.MbarrierWait(self._signals[n % self.s.teams], (n - 1) // self.s.teams)

    def count(self, start: Expr, every: int) -> Expr:
        """How many tiles this workgroup has, from number `start` on and taking one in `every`."""
        return turns(self.work.tiles, self.first + start * self.work.clusters, every * self.work.clusters)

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

    def emit(self) -> None:
        ring, b, s = self._ring, self._b, self._s
        steps, corner = ring.work.steps, ring.corner(ZERO)
        first_steps = min(s.stages, steps)
        weights_first = is_weight(ring.problem.rhs.value)
        if s.resident:
            b.emit(w.MbarrierArrive(ring.once, Const(2 * s.columns * s.depth * s.boxes * steps)))
            for k in b.serial(steps):
                self._copy(corner, k, k, rhs=True)
        for k in b.unrolled(first_steps):
            ring.channel.acquire(k, s.stage_bytes)
            self._copy(corner, k, k, rhs=weights_first and not s.resident)
        b.grid_dependency_wait()
        for k in b.unrolled(first_steps):
            self._copy(corner, k, k, lhs=True, rhs=not weights_first)
        for n in b.counted(ring.count(ZERO, 1)) if ring.work.turns * steps > first_steps else ():
            corner = ring.corner(n)
            for k in b.serial(steps):
                step = n * steps + k
                with b.when(step >= first_steps):
                    ring.channel.acquire(step, s.stage_bytes)
                    self._copy(corner, step, k, lhs=True, rhs=not s.resident)
        ring.channel.drain(ring.count(ZERO, 1) * steps)

    def _copy(
        self, corner: tuple[Expr, Expr, Expr], step: Expr, k: Expr, *, lhs: bool = False, rhs: bool = False
    ) -> None:
        ring, b, s = self._ring, self._b, self._s
        (matrix, row, column), full = corner, ring.channel.full(step)
        for box in b.unrolled(s.boxes):
            number = (ring.member % s.split * ring.work.steps + k) * s.boxes + box
            run, start = number // ring.work.chunks, number % ring.work.chunks * s.depth
            left, right = ring.tiles(step, k, box)
            if lhs:
                b.emit(w.TmaLoad(left.at(ZERO, ZERO), full, self._maps[0], *self._lhs.corner(matrix, row, run, start)))
            if rhs:
                line = ring.member % s.multicast * (s.columns // s.multicast)
                at = self._rhs.corner(matrix, column + line, ZERO, run * self._lhs.run + start)
                mbarrier = ring.once if s.resident else full
                b.emit(w.TmaLoad(right.at(line, ZERO), mbarrier, self._maps[1], *at, s.multicast))


class _Consumer:
    def __init__(self, ring: _Ring, consumer: Expr) -> None:
        self._ring, self._b, self._s = ring, b, s = ring, ring.b, ring.s
        self._team = consumer // (4 * s.groups)
        self._subgroup = b.let("member", consumer % (4 * s.groups), 4 * s.groups)
        self._product = GroupProduct(b, ring.problem.dtype, self._subgroup, s.slabs, s.columns)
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
            b.grid_dependency_wait()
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
        ring, b, s, product = self._ring, self._b, self._s, self._product
        steps, channel, first = ring.work.steps, ring.channel, number * ring.work.steps
        if s.resident:
            b.emit(w.MbarrierWait(ring.once, ZERO))
        if s.teams > 1:  # A team that ran ahead would also take an earlier phase of a stage for its own.
            b.emit(ring.turn(number))

        def start(k: Expr) -> None:
            channel.receive(first + k)
            product.begin()
            for box in b.unrolled(s.boxes):
                product.multiply(*ring.tiles(first + k, k, box))
            product.commit()

        # ptxas moves a rounding up to where its operand is made, and notices that this is too early only if no wait
        # at all lies before it. So the last step stands outside the loop, and has no wait of its own.
        for k in b.serial(steps - 1):
            start(k)
            if channel.released:  # This step's products stay in flight; the last step's are done.
                product.wait(1)
                with b.when(k > 0):
                    channel.release(first + k - 1)
        start(Const(steps - 1))
        if s.teams > 1:
            with b.when(b.lane.equals(0)):
                b.emit(w.MbarrierArrive(ring.turn(number + 1).mbarrier))
        product.wait()
        for last in range(steps)[-2:]:
            channel.release(first + last)
        if s.split == 1 and rounds_at_once(self._store):
            product.renew()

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
            b.emit(w.MbarrierArrive(ring.once, owned * (s.split * 128 * lanes)))
        vector = b.private("vector", F32, lanes)
        for _ in b.nest(c.i, c.vector):
            piece = (c.i * shape[1] + c.vector) * shape[2] + self._subgroup
            for _ in b.vector(c.lane):
                b.store(vector[c.lane], c.sum)
            for n in b.unrolled(lanes // width):
                place = parts[part(piece, ring.member, n * width)]
                b.emit(w.StoreAsync(place, ring.once, vector[n * width], width, piece % s.split))

        b.emit(w.MbarrierWait(ring.once, ZERO, sent=True))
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
