"""Cliffs: the reasons why a GPU kernel missed its fast path.

Each rule estimates the cycles that its cause would take by itself. It is reported only if those are well above what
the kernel's arithmetic and traffic need anyway. The rates are round numbers, since they only rank.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trivet.compiler.ir import F32, Apply, Expr, Load, divides, product, walk
from trivet.compiler.kernels.attention import AttentionProblem
from trivet.compiler.kernels.contract import ContractProblem
from trivet.compiler.kernels.counters import SECTOR_BYTES, Access, Counters, Requests
from trivet.compiler.kernels.lower import Task
from trivet.compiler.kernels.mma import MmaConfig
from trivet.compiler.kernels.problem import LoadFunction, Problem
from trivet.compiler.kernels.vectors import is_column_major, largest_load
from trivet.targets import Target

# What one processor does in a cycle.
_WGMMA_FLOPS, _MMA_FLOPS, _FMA_FLOPS, _SCALAR_OPS = 3000, 1500, 150, 64
_BYTES, _BYTES_ALONE = 16, 48  # Its share of the memory's bandwidth, and its own limit.
_REQUEST_CYCLES = 6  # To work out one access's address and issue it.
_SLOW_OPS = dict.fromkeys(("div", "rcp", "sqrt", "exp", "exp2", "log", "pow", "sin", "cos"), 8)

LAUNCH_CYCLES = 3000
_LEAST_SLOWDOWN, _LEAST_LOSS = 1.5, 4000


class Finding(NamedTuple):
    """A cliff, with its cost."""

    kind: str
    reason: str
    cycles: float  # What the launch would take if this were its only trouble.


@dataclass(frozen=True)
class Roofline:
    """One launch, beside what its target could do."""

    task: Task
    problem: Problem[Any]
    counters: Counters
    target: Target

    @property
    def cycles(self) -> float:
        """On the fast path."""
        return max(self._multiplying(self._matrix_flops), self._moving(self._bytes - self._fp32_bytes / 2))

    def cliffs(self) -> list[Finding]:
        """The steepest comes first."""
        if self.target.is_cpu:
            return []
        rules = self._fp32, self._matrix_unit, self._tma, self._accesses, self._workgroups, self._recomputation
        least = max(_LEAST_SLOWDOWN * self.cycles, max(self.cycles, LAUNCH_CYCLES) + _LEAST_LOSS)
        return sorted((x for rule in rules for x in rule() if x.cycles > least), key=lambda cliff: -cliff.cycles)

    # The rules.

    def _fp32(self) -> Iterator[Finding]:
        if self.task.why_fp32:
            multiplying = self._multiplying(self._achieved_flops) if self._cost > 1 else 0
            yield Finding("fp32", self.task.why_fp32, max(multiplying, self._moving(self._bytes)))

    def _matrix_unit(self) -> Iterator[Finding]:
        if self._matmul and self._has_matrix_unit and not self.counters.uses_matrix_unit:
            reason = f"it multiplies {self._matmul.dtype.value} with scalar arithmetic"
            yield Finding("no matrix unit", reason, self._multiplying(_FMA_FLOPS))

    def _tma(self) -> Iterator[Finding]:
        matmul = self._matmul
        if isinstance(matmul, ContractProblem) and matmul.windows and matmul.windows.channels <= 8:
            return  # The patch mainloop is the fast path for an image's first convolution.
        if isinstance(matmul, AttentionProblem) and not matmul.dtype.is_half:
            return  # The warp-specialised attention is only for halves.
        if matmul and self.target.warpgroups and self.counters.uses_matrix_unit and not matmul.tma_operands:
            yield Finding("no TMA", _why_no_tma(matmul), self._multiplying(self._achieved_flops))

    def _accesses(self) -> Iterator[Finding]:
        wasteful = {access: x for access, x in self.counters.requests.items() if _cycles(access, x) > x.nbytes / 32}
        if not wasteful:
            return
        access, worst = max(wasteful.items(), key=lambda item: _cycles(*item))
        cycles = sum(_cycles(*item) for item in wasteful.items()) / self._busy
        what = {"input": "reads an operand", "weight": "reads a weight"}.get(access.buffer.space, "writes its result")
        # A misaligned vector is read an element at a time, but spans no more lines than it would whole.
        if 2 * worst.nbytes <= SECTOR_BYTES * worst.sectors and worst.lines > 5 * worst.count:
            run = 1 << round(math.log2(worst.nbytes / worst.sectors))
            yield Finding("strided access", f"it {what} in scattered runs of {run} bytes", cycles)
        elif access.nbytes <= 4:
            yield Finding("scalar access", f"it {what} {access.nbytes} bytes at a time", cycles)

    def _workgroups(self) -> Iterator[Finding]:
        if 2 * self._busy <= self.target.processors:
            flops = self.problem.typical(self.problem.flops)
            cycles = max(flops / self._matrix_flops, self._bytes / _BYTES_ALONE) / self._busy
            yield Finding("few workgroups", f"{self._busy} for {self.target.processors} processors", cycles)

    def _recomputation(self) -> Iterator[Finding]:
        for operand in (x for x in vars(self.problem).values() if isinstance(x, LoadFunction)):
            if (largest := largest_load(operand.value)) is None:
                continue
            requests = (x for access, x in self.counters.requests.items() if access.buffer == largest.buffer)
            loaded = sum(x.nbytes for x in requests) / largest.dtype.itemsize  # A matmul loads it for each tile.
            times = max(self.problem.typical(product(operand.shape)), loaded)
            repeated = {x: times / n for x, n in _distinct_values(operand).items() if times >= 4 * n}
            if len(repeated) > 1:  # One may be the product of a window's pixel and its weight.
                ops = sum(_SLOW_OPS.get(x.op, 1) for x in repeated)
                reason = f"it does {len(repeated)} operations on an operand {min(repeated.values()):.0f} times over"
                yield Finding("recomputation", reason, ops * times / _SCALAR_OPS / self._busy)

    # What they share.

    @property
    def _matmul(self) -> ContractProblem | AttentionProblem | None:
        return self.problem if isinstance(self.problem, ContractProblem | AttentionProblem) else None

    @property
    def _has_matrix_unit(self) -> bool:
        return any(unit.instruction for unit in self.target.units)

    @property
    def _busy(self) -> int:
        return max(1, min(self.counters.workgroups, self.target.processors))

    @property
    def _bytes(self) -> int:
        return self.problem.typical(self.task.traffic_bytes)

    @property
    def _fp32_bytes(self) -> int:
        """Those that the precision would have halved."""
        blocks = (x for x in self.task.blocks if x.dtype is F32 and x.space in ("arena", "weight"))
        return min(self._bytes, sum(4 * self.problem.typical(x.size) for x in blocks)) if self.task.why_fp32 else 0

    @property
    def _cost(self) -> float:
        """Of a multiply-add of its operands, over one of halves."""
        return MmaConfig.fastest(self.target, self._matmul.dtype).cost if self._matmul else 1

    @property
    def _matrix_flops(self) -> float:
        """The rate of the fast path, for the type that was asked for."""
        if not self._has_matrix_unit:
            return _FMA_FLOPS
        rate = _WGMMA_FLOPS if self.target.warpgroups else _MMA_FLOPS
        return rate if self.task.why_fp32 else rate / self._cost

    @property
    def _achieved_flops(self) -> float:
        if not self.counters.uses_matrix_unit:
            return _FMA_FLOPS
        return (_WGMMA_FLOPS if self.counters.uses_tma else _MMA_FLOPS) / self._cost

    def _multiplying(self, rate: float) -> float:
        return self.problem.typical(self.problem.flops) / rate / self.target.processors

    def _moving(self, nbytes: float) -> float:
        return nbytes / _BYTES / self.target.processors


def _cycles(access: Access, requests: Requests) -> float:
    """A load waits for each line that it looks up. A store goes through to the next cache, sector by sector."""
    return max(_REQUEST_CYCLES * requests.count, requests.lines if access.buffer.read_only else requests.sectors)


def _distinct_values(operand: LoadFunction) -> dict[Apply, int]:
    """For each floating-point operation on loaded data, about how many different results it has."""
    sizes: dict[Expr, float] = {}
    for node in walk([operand.value], lambda x: not isinstance(x, Load)):
        if isinstance(node, Load):
            sizes[node] = node.buffer.size
        else:  # What depends on a coordinate, or on the template's own result, may differ everywhere.
            sizes[node] = max((sizes[arg] for arg in node.args), default=math.inf if node.free else 0)
    return {
        x: int(n)
        for x, n in sizes.items()
        if isinstance(x, Apply) and x.dtype.is_float and x.op != "cast" and 0 < n < math.inf
    }


def _why_no_tma(problem: ContractProblem | AttentionProblem) -> str:
    if isinstance(problem, AttentionProblem):
        operands = [problem.q, problem.k]
    else:
        operands = [problem.windows.image if problem.windows else problem.lhs, problem.rhs]
    for operand in operands:
        length = operand.shape[-1]
        if not isinstance(plain := operand.value.to(problem.dtype.storage), Load) or plain.guard.free:
            return "an operand is converted, computed or padded as it is loaded"
        if is_column_major(operand):
            return "an operand is transposed in memory"
        if not divides(16 // problem.dtype.itemsize, length):
            return f"an operand's rows of {problem.typical(length)} elements are no multiple of 16 bytes"
    return "an operand is not an aligned, strided array of a fixed depth"
