"""The host's copy of the sizes that a plan's data decides, and what becomes of a run if a check of them fails."""

import numpy as np

from trivet.errors import InputError
from trivet.runtime.artifact.plan import Check, Plan
from trivet.runtime.device import Device, Span

_UNWRITTEN = -(2**62)


class MisfitError(InputError):
    """The data gave sizes that this plan does not serve, though another might. `seen` has them, by name."""

    def __init__(self, plan: Plan, check: Check, seen: dict[str, int]) -> None:
        self.check, self.seen = check, seen
        self.exceeded = plan.measures[check.measure] if check.kind == "capacity" else None
        if self.exceeded:
            size, most = seen[self.exceeded.name], self.exceeded.most
            super().__init__(f"these inputs give {check.node} the size {size:,}, and its plan has room for {most:,}")
        else:
            super().__init__(f"its plan assumes for {check.node} that {check.reason}")

    def fits(self, plan: Plan) -> bool:
        """Whether another plan has room for what was seen."""
        exceeded = (x for x in plan.measures if self.exceeded and x.name == self.exceeded.name)
        return all(x.least <= self.seen[x.name] <= x.most for x in exceeded)


class Measures:
    """`span` holds the block `measures` on the device, and `words` is its copy."""

    def __init__(self, device: Device, plan: Plan, span: Span) -> None:
        self._device, self._plan, self.span = device, plan, span
        self.words = np.empty(span.nbytes // 8, np.int64)
        self._places, self._least, self._most = np.array([(x.word, x.least, x.most) for x in plan.measures]).T
        self._unchecked = True  # A run may have left a status that nobody has seen.

    @property
    def values(self) -> list[int]:
        """As they were last read. Those that no kernel has written are somewhere in their ranges."""
        values: list[int] = np.minimum(np.maximum(self.words[self._places], self._least), self._most).tolist()
        return values

    def arm(self) -> None:
        """Call this before a run."""
        if self._unchecked:
            self.words.fill(_UNWRITTEN)
            self.words[0] = 0
            self._device.upload(self.span, self.words)
        self._unchecked = bool(self._plan.checks)

    def read(self) -> None:
        """Wait for the device, and raise if a check has failed."""
        self._device.download(self.span, self.words)
        if self.words[0]:
            raise self._failure()

    def finish(self) -> None:
        """Call this once `words` has been downloaded at the end of a run."""
        if self.words[0]:
            raise self._failure()
        self._unchecked = False

    def _failure(self) -> InputError:
        plan, check = self._plan, self._plan.checks[self.words[0] - 1]
        seen = {x.name: int(self.words[x.word]) for x in plan.measures if self.words[x.word] != _UNWRITTEN}
        reason, measure = check.reason, plan.measures[check.measure]
        if check.kind == "capacity" and measure.least == 0 > seen[measure.name]:
            reason = "a size is negative, or a step is zero"
        elif check.kind != "required":
            return MisfitError(plan, check, seen)
        named = [f"{name} is {size:,}" for name, size in seen.items() if name in reason]
        where = f" Here {', '.join(named)}." if named else ""
        return InputError(f"With these inputs, {check.node} has no result: {reason}.{where} Check their values.")
