"""Limits on the plans that clients' *data* makes the server compile, by giving sizes that no plan takes."""

from collections.abc import Hashable

from trivet.compiler.ranges import roomy
from trivet.errors import InputError
from trivet.runtime import Executable
from trivet.runtime.artifact import tensor_bytes
from trivet.runtime.steering import MisfitError
from trivet.serving.http.confined import MOST_PLAN_BYTES
from trivet.serving.http.settings import DEFAULT_COMPILES


class RefitBudget:
    """Shapes that were given ahead say nothing of these sizes, so only `--max-compiles` itself lowers the budget."""

    def __init__(self, max_compiles: int | None) -> None:
        self._most = DEFAULT_COMPILES if max_compiles is None else max_compiles
        self._charged: set[Hashable] = set()

    def charge(self, failed: Executable, misfit: MisfitError) -> None:
        """A larger plan is taken to grow in proportion to the size that it lacked room for."""
        plan, room = failed.plan, 0
        remedy = "Serve an artifact that was compiled for such inputs"
        if measure := misfit.exceeded:
            room, remedy = roomy(abs(misfit.seen[measure.name])), f"{remedy}, with `--max-size {measure.node}=N`"
            if (plan.arena_bytes + sum(map(tensor_bytes, plan.outputs))) * room > MOST_PLAN_BYTES * measure.most:
                raise InputError(f"The server can't run this: {misfit}, and more takes too much memory. {remedy}.")
        key = plan.inputs, plan.values, misfit.check, room
        if key not in self._charged and len(self._charged) >= self._most:
            raise InputError(f"The server can't run this: {misfit}, and it has no compiles left. {remedy}.")
        self._charged.add(key)
