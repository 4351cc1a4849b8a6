"""The templates, each with its space of schedules and its default beside it."""

from trivet.compiler.kernels.lower import Task, lower
from trivet.compiler.kernels.problem import Problem, Schedule

__all__ = ["Problem", "Schedule", "Task", "lower"]
