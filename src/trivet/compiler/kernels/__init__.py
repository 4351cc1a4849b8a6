"""The kernel templates. `lower` turns a fused group into a `Problem`, which lists its schedules and builds kernels."""

from trivet.compiler.kernels.lower import Task, lower
from trivet.compiler.kernels.problem import Problem, Schedule

__all__ = ["Problem", "Schedule", "Task", "lower"]
