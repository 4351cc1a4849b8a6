"""A round of a sort on a CPU, whose one thread takes a whole merge and so need not search for each element's rank."""

from dataclasses import dataclass

from trivet.compiler.ir import I32, ZERO, Expr, ceil_div, minimum, select
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.ordering import MergeProblem, PerThreadSchedule, let_index
from trivet.targets import Target


@dataclass(frozen=True)
class CpuMergeProblem(MergeProblem):
    """For keys of one letter."""

    def build(self, target: Target, s: PerThreadSchedule) -> Kernel:
        (height, width), span = self.label.shape, self.op.run * self.op.ways
        per_row, together = ceil_div(width, span), ceil_div(8 * s.iterations, span)
        b = Builder(self.template, target, self.parameters, ceil_div(height * per_row, together), 1)
        for i in b.serial(together):
            with b.when(b.group * together + i < height * per_row):
                number = b.let("number", b.group * together + i, height * per_row)
                row, merge = b.let("row", number // per_row, height), b.let("merge", number % per_row, per_row)
                length = b.let("length", minimum(width - merge * span, span), span + 1)
                (self._count_ranks if self.op.run == 1 else self._take_heads)(b, row, merge, length)
        return b.finish()

    def _count_ranks(self, b: Builder, row: Expr, merge: Expr, length: Expr) -> None:
        """Compare each key with all the others at once."""
        ways = self.op.ways
        keys, ranks = b.private("keys", self.key.value.dtype, ways), b.private("ranks", I32, ways)
        b.fill(keys, 0)
        b.fill(ranks, 0)
        for i in b.serial(length):
            b.store(keys[i], self.key(row, self._column(b, merge, i), ZERO))
        for other in b.serial(length):
            theirs = b.let("theirs", keys[other])
            for i in b.vector(ways):
                tie_won = (other.to(I32) < i.to(I32)) & ~self.goes_before(keys[i], theirs)
                b.store(ranks[i], ranks[i] + (self.goes_before(theirs, keys[i]) | tie_won).to(I32))
        for i in b.serial(length):
            with b.when(ranks[i] < self.op.kept):
                self._place(b, row, merge, let_index(b, "rank", ranks[i], self.op.kept), i)

    def _take_heads(self, b: Builder, row: Expr, merge: Expr, length: Expr) -> None:
        """Take the first of the runs' heads, again and again. A run that is used up leaves their list."""
        run, ways = self.op.run, self.op.ways
        keys, heads = b.private("keys", self.key.value.dtype, ways), b.private("heads", I32, ways)
        live, best = b.private("live", I32, 1)[0], b.private("best", I32, 1)[0]
        least = b.private("least", keys.dtype, 1)[0]

        def advance(way: Expr, head: Expr) -> None:
            b.store(heads[way], head)
            b.store(keys[way], self.key(row, self._column(b, merge, head), ZERO))

        b.store(live, (length + run - 1) // run)
        for way in b.serial(ceil_div(length, run)):
            advance(way, way * run)
        for rank in b.serial(minimum(length, self.op.kept)):
            b.store(best, 0)
            b.store(least, keys[0])
            for i in b.serial(others := let_index(b, "others", live - 1, ways)):
                wins = b.let("wins", self.goes_before(keys[i + 1], least))
                b.store(best, select(wins, (i + 1).to(I32), best))
                b.store(least, select(wins, keys[i + 1], least))
            way = let_index(b, "way", best, ways)
            head = let_index(b, "head", heads[way], run * ways)
            self._place(b, row, merge, rank, head)
            used_up = b.let("used_up", ((head + 1) % run).equals(0) | (head + 1 >= length))
            with b.when(~used_up):
                advance(way, head + 1)
            with b.when(used_up):
                b.store(live, live - 1)
                for i in b.serial(b.let("later", others - way, ways)):
                    for column in keys, heads:
                        b.store(column[way + i], column[way + i + 1])

    def _column(self, b: Builder, merge: Expr, offset: Expr) -> Expr:
        return b.let("column", merge * self.op.run * self.op.ways + offset, self.label.shape[1])

    def _place(self, b: Builder, row: Expr, merge: Expr, rank: Expr, offset: Expr) -> None:
        place = b.let("place", merge * self.op.kept + rank, self.store.parameters[1].size)
        self.write(b, row, place, self.label(row, self._column(b, merge, offset)))
