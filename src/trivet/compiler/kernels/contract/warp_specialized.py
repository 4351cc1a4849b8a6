"""Hopper's mainloop: a persistent, warp-specialised GEMM with TMA and `wgmma`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trivet.compiler.ir import (
    ZERO,
    Const,
    DType,
    Expr,
    Index,
    Load,
    ceil_div,
    inside,
    loads,
    minimum,
    product,
    smaller,
    substitute,
    unflatten,
)
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.kernels.contract.epilogue import (
    Epilogue,
    TileStores,
    converts_bare_sum,
    guarded_stores,
    registers_for,
    split_addends,
    warm_scales,
)
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.contract.warp_specialized_schedule import WarpSpecializedSchedule
from trivet.compiler.kernels.mma import AccumulatorIndex
from trivet.compiler.kernels.tiles import Tile, TileLayout
from trivet.compiler.kernels.vectors import copy_vector, fetch, fetch_stores, is_weight, write
from trivet.compiler.kernels.warp_specialization import (
    TmaPipeline,
    WarpgroupMma,
    strided_count,
)
from trivet.targets import Target


@dataclass(frozen=True)
class WarpSpecializedGemm(WarpSpecializedSchedule):
    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        group = Workgroup(self, problem, target)
        self.roles.emit(group.b, group.init, Producer(group).emit, lambda subgroup: Consumer(group, subgroup).emit())
        return group.b.finish()


class Workgroup:
    """What the producer and the consumers share. A `step` counts on through all the tiles, and `k` within one."""

    def __init__(self, s: WarpSpecializedSchedule, problem: ContractProblem, target: Target) -> None:
        self.s, self.problem = s, problem
        self.grid = grid = s.grid(problem, target, largest=True)
        batch, m, n, _ = problem.extents
        self._tiles = batch, ceil_div(m, s.block_m * s.multicast), ceil_div(n, s.block_n)
        clusters = smaller(product(self._tiles), grid.clusters)  # With fewer than the most, each has one tile.
        launch = problem.parameters, clusters * s.cluster, s.roles.subgroups * target.subgroup
        self.b = b = Builder(problem.template, target, *launch, cluster=s.cluster, occupancy=s.occupancy)
        warm_scales(b, problem)
        self.cluster_id, self.rank = b.group // s.cluster, b.group % s.cluster
        lhs = TileLayout(target, problem.dtype.storage, s.block_m, s.block_k, swizzled=True)
        rhs, per_stage = s.rhs_tiles(problem, target)
        self._lhs = lhs.allocate(b, "lhs", s.stages * s.boxes_per_stage)
        self.rhs = rhs.allocate(b, "rhs", (grid.steps if s.resident_weights else s.stages) * per_stage)
        self.pipeline = TmaPipeline(b, s.stages, grid.iterations * grid.steps, 4 * s.warpgroups, s.multicast)
        self._mbarriers = b.shared("mbarriers", DType.U64, s.pingpong_sets + 1)
        self.one_shot = self._mbarriers[s.pingpong_sets]  # For resident weights, or for split-K's partial sums.

    def init(self) -> None:
        b, s = self.b, self.s
        self.pipeline.init()
        with b.when(b.lane.equals(0)):
            for n in range(s.pingpong_sets if s.pingpong_sets > 1 else 0):
                b.emit(w.MbarrierInit(self.order_wait(Const(n)).mbarrier, 4 * s.warpgroups))
            if s.resident_weights or s.split_k > 1:
                b.emit(w.MbarrierInit(self.one_shot, 1))

    def order_wait(self, n: Expr) -> w.MbarrierWait:
        """Ping-pong's order barrier: the wait until the other set has issued all the MMAs of tile `n - 1`."""
        return w.MbarrierWait(self._mbarriers[n % self.s.pingpong_sets], (n - 1) // self.s.pingpong_sets)

    def tile_count(self, start: Expr, every: int) -> Expr:
        """How many tiles this workgroup has, from its tile number `start` on and taking one in `every`."""
        clusters = self.grid.clusters
        return strided_count(product(self._tiles), self.cluster_id + start * clusters, every * clusters)

    def tile_origin(self, n: Expr) -> Index:
        """The matrix, row and column where this workgroup's nth tile starts."""
        s, tile = self.s, self.b.let("tile", self.cluster_id + n * self.grid.clusters, self.grid.tiles)
        matrix, row, column = unflatten(tile, self._tiles)
        if self.problem.backwards:
            row = self.b.let("row", self._tiles[1] - 1 - row, self._tiles[1])
        return matrix, (row * s.multicast + self.rank % s.multicast) * s.block_m, column * s.block_n

    def operands(self, step: Expr, k: Expr, box: Expr) -> tuple[Tile, Tile]:
        """Where one box of each operand lies in shared memory."""
        s, stage = self.s, step % self.s.stages
        rhs_stage = k if s.resident_weights else stage
        return self._lhs.stage(stage * s.boxes_per_stage + box), self.rhs.stage(rhs_stage * s.boxes_per_stage + box)


class Producer:
    def __init__(self, group: Workgroup) -> None:
        self._group, b, s, problem = group, group.b, group.s, group.problem
        assert problem.tma_operands is not None
        self._lhs, rhs = problem.tma_operands
        self._rhs = replace(rhs, vector_width=s.vector_width(problem), parts=s.multicast)
        self._lhs_map = b.tensor_map(self._lhs.tensor_map(problem.parameters, s.block_m, s.block_k))
        self._rhs_map = b.tensor_map(self._rhs.tensor_map(problem.parameters, s.block_n, s.block_k))

    def emit(self) -> None:
        """The first stages get their weights while the previous kernel is still running, and their inputs after it."""
        group, b, s, pipeline = self._group, self._group.b, self._group.s, self._group.pipeline
        steps, origin = group.grid.steps, group.tile_origin(ZERO)
        first_steps, rhs_is_weight = min(s.stages, steps), is_weight(group.problem.rhs.value)
        if s.resident_weights:
            b.emit(w.MbarrierArrive(group.one_shot, Const(s.resident_bytes(group.problem, steps))))
            for k in b.serial(steps):
                self._load(origin, k, k, rhs=True)
        for k in b.unrolled(first_steps):
            pipeline.producer_acquire(k, s.loaded_bytes(group.problem))
            self._load(origin, k, k, rhs=rhs_is_weight and not s.resident_weights)
        b.grid_dependency_wait()
        for k in b.unrolled(first_steps):
            self._load(origin, k, k, lhs=True, rhs=not rhs_is_weight)
        for n in b.serial(group.tile_count(ZERO, 1)) if group.grid.iterations * steps > first_steps else ():
            origin = group.tile_origin(n)
            for k in b.serial(steps):
                step = n * steps + k
                with b.when(step >= first_steps):
                    pipeline.producer_acquire(step, s.loaded_bytes(group.problem))
                    self._load(origin, step, k, lhs=True, rhs=not s.resident_weights)
        pipeline.producer_tail(group.tile_count(ZERO, 1) * steps)

    def _load(self, origin: Index, step: Expr, k: Expr, *, lhs: bool = False, rhs: bool = False) -> None:
        group, b, s, grid = self._group, self._group.b, self._group.s, self._group.grid
        (matrix, row, column), full = origin, group.pipeline.full(step)
        for box in b.unrolled(s.boxes_per_stage):
            number = (group.rank % s.split_k * grid.steps + k) * s.boxes_per_stage + box
            segment, start = number // grid.boxes_per_segment, number % grid.boxes_per_segment * s.block_k
            left, right = group.operands(step, k, box)
            if lhs:
                at = self._lhs.coordinates(matrix, row, segment, start)
                b.emit(w.TmaLoad(left.at(ZERO, ZERO), full, self._lhs_map, *at))
            if rhs:  # With multicast, each workgroup loads its share of the box for the whole cluster.
                part, first_k = group.rank % s.multicast, segment * self._lhs.segment + start
                place = right.at(part * (s.block_n // s.multicast), ZERO)
                coordinates = self._rhs.part_coordinates(matrix, column, first_k, part, s.block_n)
                mbarrier = group.one_shot if s.resident_weights else full
                b.emit(w.TmaLoad(place, mbarrier, self._rhs_map, coordinates, multicast=s.multicast))


class Consumer:
    def __init__(self, group: Workgroup, subgroup: Expr) -> None:
        self._group, self._b, self._s = group, b, s = group, group.b, group.s
        self._pingpong_set = subgroup // (4 * s.warpgroups)
        self._subgroup = b.let("member", subgroup % (4 * s.warpgroups), 4 * s.warpgroups)  # Within its set.
        self._mma = self._make_mma()
        self._index = AccumulatorIndex(b, self._mma, s.vector_width(group.problem))
        self._accumulator = self._mma.accumulator(self._index.i, self._index.j)
        self._addends, self._store = split_addends(group.problem.store)

    def _make_mma(self) -> WarpgroupMma:
        return WarpgroupMma(self._b, self._group.problem.dtype, self._subgroup, self._s.wgmmas_m, self._s.block_n)

    def emit(self) -> None:
        sets = self._s.pingpong_sets
        for iteration in self._b.serial(self._group.tile_count(self._pingpong_set, sets)):
            self._compute_tile(iteration * sets + self._pingpong_set)

    def _compute_tile(self, number: Expr) -> None:
        b, s, index, (_, m, n, _) = self._b, self._s, self._index, self._group.problem.domain
        matrix, top, left = self._group.tile_origin(number)

        def locate(row: Expr, column: Expr) -> Index:
            return top + row, left + self._mma.permute_column(column, index.elem.capacity)

        def stores(row: Expr, column: Expr, total: Expr) -> list[Store]:
            at = locate(row, column)
            return guarded_stores(self._store, (matrix, *at), total, inside(at, (m, n)))

        addends = [addend.predicated(matrix, *locate(index.row, index.column)) for addend in self._addends]
        epilogue: Epilogue | SplitKEpilogue
        if s.split_k == 1:
            epilogue = Epilogue(b, self._mma, index, stores)
        else:
            epilogue = SplitKEpilogue(self._group, self._subgroup, index, self._accumulator, stores)
        self._mma.clear()
        self._add(addends, is_weight)
        b.grid_dependency_wait()
        self._add(addends, lambda addend: not is_weight(addend))
        self._prefetch(epilogue, number)
        if s.pingpong_sets > 1:  # An mbarrier's wait sees only parity, so a set that ran ahead would get stale tiles.
            b.emit(self._group.order_wait(number))
        if s.resident_weights:
            b.emit(w.MbarrierWait(self._group.one_shot, ZERO))
        self._mainloop(number)
        epilogue.write()

    def _prefetch(self, epilogue: "Epilogue | SplitKEpilogue", number: Expr) -> None:
        if isinstance(epilogue, Epilogue):
            epilogue.prefetch()

    def _add(self, addends: list[Expr], chosen: Callable[[Expr], bool]) -> None:
        """Add some of the addends to the accumulators. With split-K, only the first slice does."""
        b, index = self._b, self._index
        with b.when((self._group.rank % self._s.split_k).equals(0)):
            for addend in filter(chosen, addends):
                for _ in b.nest(index.vector, index.i):
                    (value,) = fetch(b, [addend], index.elem)
                    for _ in b.vector(index.elem):
                        b.store(self._accumulator, self._accumulator + value)

    def _mainloop(self, number: Expr) -> None:
        """The loop over K, for this workgroup's tile of that number."""
        group, b, s, mma = self._group, self._b, self._s, self._mma
        steps, pipeline, first = group.grid.steps, group.pipeline, number * group.grid.steps

        def issue(k: Expr) -> None:
            pipeline.consumer_wait(first + k)
            mma.fence()
            for box in b.unrolled(s.boxes_per_stage):
                mma.multiply(*group.operands(first + k, k, box))
            mma.commit()

        # ptxas can hoist the epilogue's conversion of an accumulator above the final wait, which gives wrong results.
        # It detects that hazard only if no other `wgmma.wait_group` follows the last `wgmma`. So the last step is
        # peeled off the loop, and has no partial wait. See also `WarpgroupMma.add_zero`.
        for k in b.serial(steps - 1):
            issue(k)
            if pipeline.needs_release:  # This step's MMAs stay in flight, and the previous step's stage is free.
                mma.wait(1)
                with b.when(k > 0):
                    pipeline.consumer_release(first + k - 1)
        issue(Const(steps - 1))
        self._pass_turn(number)
        mma.wait()
        for last in range(steps)[-2:]:
            pipeline.consumer_release(first + last)
        if s.split_k == 1 and self._accumulator.dtype.is_float and converts_bare_sum(self._store):
            mma.add_zero()

    def _pass_turn(self, number: Expr) -> None:
        """Let the other set of a ping-pong start the next tile."""
        if self._s.pingpong_sets > 1:
            with self._b.when(self._b.lane.equals(0)):
                self._b.emit(w.MbarrierArrive(self._group.order_wait(number + 1).mbarrier))


class SplitKEpilogue:
    """Reduces through distributed shared memory. Rank `piece % split_k` adds a piece's parts, in a fixed order."""

    def __init__(
        self, group: Workgroup, subgroup: Expr, index: AccumulatorIndex, own: Load, stores: TileStores
    ) -> None:
        self._group, self._subgroup, self._index, self._own = group, subgroup, index, own
        b, slices, subgroups, width = group.b, group.s.split_k, 4 * group.s.warpgroups, index.elem.capacity
        self._pieces = group.s.pieces(group.problem)
        self._round = b.var("round", ceil_div(self._pieces, slices * subgroups))
        self._piece = (self._round * subgroups + subgroup) * slices + group.rank  # The one that this subgroup stores.
        self._received = b.private("received", own.dtype, slices * width)
        first, *others = (self._received[n * width + index.elem] for n in range(slices))
        variables = index.i, index.vector, subgroup
        position = unflatten(
            minimum(self._piece, self._pieces - 1), (index.i.capacity, index.vector.capacity, subgroups)
        )
        row, column = (substitute(x, dict(zip(variables, position, strict=True))) for x in (index.row, index.column))
        self._stores = stores(row, column, sum(others, start=first))

    def prefetch_within(self, registers: int) -> None:
        operands = [x for x in loads(*(store.value for store in self._stores)) if x.buffer.read_only]
        if sum(registers_for(x, self._round, self._index.elem) for x in operands) <= registers:
            self._stores = fetch_stores(self._group.b, self._stores, self._index.elem, self._round)

    def write(self) -> None:
        group, b, index, elem, pieces = self._group, self._group.b, self._index, self._index.elem, self._pieces
        slices, width, subgroups = group.s.split_k, elem.capacity, 4 * group.s.warpgroups
        chunk = min(width, 4)  # One `st.async` sends up to four sums.
        parts = b.shared("parts", self._own.dtype, ceil_div(pieces, slices) * slices * 32 * width)

        def chunk_start(piece: Expr, sender: Expr, elem: Expr) -> Expr:
            return (((piece // slices * slices + sender) * width // chunk + elem // chunk) * 32 + b.lane) * chunk

        with b.when(b.thread.equals(0)):
            b.emit(w.MbarrierArrive(group.one_shot, strided_count(pieces, group.rank, slices) * (slices * 128 * width)))
        vector = b.private("vector", self._own.dtype, width)
        for _ in b.nest(index.i, index.vector):
            piece = (index.i * index.vector.capacity + index.vector) * subgroups + self._subgroup
            for _ in b.vector(elem):
                b.store(vector[elem], self._own)
            for n in b.unrolled(width // chunk):
                place = parts[chunk_start(piece, group.rank, n * chunk)]
                b.emit(w.StoreAsync(place, group.one_shot, vector[n * chunk], chunk, piece % slices))

        b.emit(w.MbarrierWait(group.one_shot, ZERO, sent=True))
        for _ in b.unrolled(self._round):
            with b.when(self._piece < pieces):
                for sender in b.unrolled(slices):
                    source = parts[chunk_start(self._piece, sender, elem) + elem % chunk]
                    copy_vector(b, self._received[sender * width + elem], source, elem)
                write(b, self._stores, elem)
