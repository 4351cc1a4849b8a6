"""Migrates a CPU's tuning records of version 1. They describe loops that a CPU no longer runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trivet.compiler.ir import round_up
from trivet.compiler.kernels import Problem, Schedule
from trivet.compiler.kernels.contract import ContractProblem
from trivet.compiler.kernels.cpu.microkernel import lanes_of
from trivet.compiler.kernels.vectors import largest_load
from trivet.targets import Target


def without_panels(signature: str, problem: Problem[Any], target: Target) -> str:
    """The signature as it was before a matmul's weight was padded to whole panels."""
    load = largest_load(problem.rhs.value) if isinstance(problem, ContractProblem) else None
    if load is None or load.buffer.space != "weight":
        return signature
    n, size, name = problem.sizes[2], load.buffer.size, f"weight:{load.dtype.value}"
    padded = round_up(n, min(n, lanes_of(target, load.dtype)))
    return signature.replace(f"{name}[{size}]", f"{name}[{size // padded * n}]", 1) if size % padded == 0 else signature


def nearest(fields: Mapping[str, int], space: Sequence[Schedule]) -> Schedule:
    """The schedule of the default's loop whose sizes are nearest. In a tie, it is the first."""

    def distance(schedule: Schedule) -> float:
        return sum(abs(math.log(fields[name] / value)) for name, value in vars(schedule).items() if name in fields)

    return min((schedule for schedule in space if type(schedule) is type(space[0])), key=distance)
