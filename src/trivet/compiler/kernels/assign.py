"""The assign template gives measures new values, and makes the checks that have become possible, in one thread."""

from dataclasses import dataclass

from trivet.compiler.ir import I32, I64, Buffer, Const, Expr, Shape, Symbol, measures_in, select, symbols_in
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.ir.measures import STATUS, computed, word_of, words_for
from trivet.compiler.kernels.problem import Problem, Schedule, StoreFunction
from trivet.targets import Target


@dataclass(frozen=True)
class Fits:
    """The check that a measure is within its range."""

    symbol: Symbol


@dataclass(frozen=True)
class AssignProblem(Problem[Schedule]):
    """The status becomes the number of the first of the `checks` that fails, with the new `sizes`."""

    template = "assign"

    sizes_assigned: tuple[tuple[Symbol, Expr], ...]
    checks: tuple[tuple[int, Expr | Fits], ...]

    @classmethod
    def of(cls, sizes: dict[Symbol, Expr], checks: dict[int, Expr | Fits]) -> "AssignProblem":
        involved = [*sizes, *sizes.values(), *(x.symbol if isinstance(x, Fits) else x for x in checks.values())]
        block = Buffer("output0", I64, words_for(measures_in(*involved)), "output")
        point = tuple((symbol, symbol.hi) for symbol in symbols_in(*involved))
        return cls(StoreFunction((), ()), (block,), tuple(sizes.items()), tuple(checks.items()), point=point)

    @property
    def domain(self) -> Shape:
        return (1,)

    def space(self, target: Target) -> list[Schedule]:
        return [Schedule()]

    def estimate(self, target: Target, schedule: Schedule) -> float:
        return 1

    def build(self, target: Target, schedule: Schedule) -> Kernel:
        b, (block,) = Builder(self.template, target, self.parameters, 1, 1), self.parameters

        def word(symbol: Symbol) -> Expr | None:
            return None if symbol.source == "axis" else block[word_of(symbol)]

        b.grid_dependency_wait()
        with b.when(block[STATUS].equals(0)):
            values = {symbol: b.let("size", computed(size, word)) for symbol, size in self.sizes_assigned}
            for symbol, value in values.items():
                b.store(block[word_of(symbol)], value)

            def updated(symbol: Symbol) -> Expr | None:
                return values[symbol] if symbol in values else word(symbol)

            status: Expr = Const(0, I32)
            for number, check in reversed(self.checks):
                if isinstance(check, Fits):
                    value = values.get(check.symbol, block[word_of(check.symbol)]).to(I64)
                    holds = (value >= check.symbol.lo) & (value <= check.symbol.hi)
                else:
                    holds = computed(check, updated)
                status = b.let("status", select(holds, status, number))
            if self.checks:
                b.store(block[STATUS], status)
        return b.finish()
