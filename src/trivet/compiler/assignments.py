"""What follows a block's own kernels: assigning its sizes, and making each check once its last measure is known."""

from collections import defaultdict

from trivet.compiler.formulas import describe
from trivet.compiler.frontend.axes import RangedGraph
from trivet.compiler.graph.control.blocks import Block, blocks_in
from trivet.compiler.graph.storage import StorageBlock
from trivet.compiler.ir import I64, TRUE, Expr, Symbol, measures_in
from trivet.compiler.kernels import Task
from trivet.compiler.kernels.assign import AssignProblem, Fits
from trivet.runtime.artifact.plan import Check


class Assignments:
    def __init__(self, ranged: RangedGraph) -> None:
        self.checks: list[Check] = []
        self.tasks: dict[Block, Task] = {}
        blocks = list(blocks_in(ranged.program))
        defining: dict[Symbol, list[Block]] = defaultdict(list)
        for block in blocks:
            for symbol in block.defined:
                defining[symbol].append(block)
        order = {symbol: position for position, symbol in enumerate(defining)}
        due: dict[Block, dict[int, Expr | Fits]] = defaultdict(dict)

        def add(condition: Expr | Fits, latest: Symbol, check: Check) -> None:
            self.checks.append(check)
            for block in defining[latest]:
                due[block][len(self.checks)] = condition

        for number, measure in enumerate(ranged.measures):
            if measure.most is None:
                add(Fits(measure.symbol), measure.symbol, Check("capacity", str(measure.node), measure=number))
        for region in dict.fromkeys(block.region for block in blocks):
            for condition, check in region.checks.items():
                if condition is not TRUE:
                    reason = check.problem or describe(condition)
                    recorded = Check("required" if check.problem else "assumed", str(check.node), reason)
                    add(condition, max(measures_in(condition), key=order.__getitem__), recorded)
        for block in blocks:
            if block.sizes or due[block]:
                problem = AssignProblem.of(block.sizes, due[block])
                words = StorageBlock("measures", I64, problem.parameters[0].size)
                self.tasks[block] = Task(problem, (words,), (), 8 * len(block.sizes), (), "")
