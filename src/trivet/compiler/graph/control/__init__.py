"""Sizes, branches and loops that the data decides.

Each makes a *statement*, and gives symbols and tensors that stand for its results. Lowering goes on with those as with
any others, and `blocks.py` then cuts the graph at the statements.
"""

from trivet.compiler.graph.control.branches import branch
from trivet.compiler.graph.control.loops import MOST_TRIPS, CannotRollError, counters, loop
from trivet.compiler.graph.control.sizes import concat, measure, once, truth
from trivet.compiler.graph.control.statements import random_state

__all__ = [
    "MOST_TRIPS",
    "CannotRollError",
    "branch",
    "concat",
    "counters",
    "loop",
    "measure",
    "once",
    "random_state",
    "truth",
]
