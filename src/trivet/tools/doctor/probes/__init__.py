"""The doctor's live checks. Whatever touches a driver or a framework runs in a child process."""

from __future__ import annotations

from os import PathLike, fspath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trivet.diagnosis.facts import Facts


def probe(
    facts: Facts, python: str | None = None, binary: str | PathLike[str] | None = None, stress: float = 0
) -> Facts:
    """The facts with their `results`. Every child imports this package, so the rest is imported only here."""
    from trivet.tools.doctor.probes.child import interruptibly
    from trivet.tools.doctor.probes.survey import survey

    return interruptibly(lambda: survey(facts, python, None if binary is None else fspath(binary), stress))
