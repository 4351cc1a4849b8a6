"""Which end of its rows a matmul starts from.

Of a tensor that outgrows the L2 cache, only the end that was last touched is still there. A kernel that starts from the
other end evicts all of that before it gets there, so consecutive kernels go to and fro.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from trivet.compiler.graph.assumptions import typical
from trivet.compiler.graph.storage import StorageBlock
from trivet.compiler.kernels.contract import ContractProblem
from trivet.compiler.kernels.lower import Task
from trivet.targets import Target

_LARGE_BYTES = 8 << 20  # A smaller tensor stays in the cache, among the others that its kernels touch.


def alternate_directions(tasks: Iterable[Task], target: Target) -> Iterator[Task]:
    went_backwards: dict[StorageBlock, bool] = {}
    for task in tasks:
        problem, large = task.problem, [x for x in task.blocks if not x.contents and _nbytes(x) >= _LARGE_BYTES]
        touched = max((x for x in large if x in went_backwards), key=_nbytes, default=None)
        if touched and not went_backwards[touched] and isinstance(problem, ContractProblem) and _turns(problem, target):
            went_backwards |= dict.fromkeys(large, True)
            yield replace(task, problem=replace(problem, backwards=True))
        else:
            went_backwards |= dict.fromkeys(large, False)
            yield task


def _turns(problem: ContractProblem, target: Target) -> bool:
    """Hopper's mainloops can. Only 8-bit layers were seen to gain."""
    return target.warpgroups and problem.dtype.itemsize == problem.domain[0] == 1 and bool(problem.tma_operands)


def _nbytes(block: StorageBlock) -> int:
    return typical(block.size) * block.dtype.itemsize
