"""Why a machine can't run GPU work: pure rules over facts, whether collected or read from a bug report.

Each of the doctor's child processes imports this package for its records, so the rules are imported on use.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from trivet.diagnosis.checklist import Check, Checklist, Diagnosis

if TYPE_CHECKING:
    from trivet.diagnosis.facts import Facts

__all__ = ["Check", "Checklist", "Diagnosis", "explain", "judge"]


def judge(facts: Facts, require: Collection[str] = ()) -> Checklist:
    """`require` names the back ends (cuda, rocm, vulkan) whose absence is a fault."""
    from trivet.diagnosis import rules
    from trivet.diagnosis.machine_view import MachineView

    return rules.checklist(MachineView(facts, require))


def explain(text: str) -> list[Diagnosis]:
    """The likely causes of a pasted error or bug report, likeliest first."""
    from trivet.diagnosis import ranking

    return ranking.explain(text)
