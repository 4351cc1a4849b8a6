"""What the rules conclude. `dataclasses.asdict` of each is its JSON."""

from dataclasses import dataclass
from typing import Literal

Layer = Literal["hardware", "driver", "toolchain", "runtime", "framework"]
Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Diagnosis:
    """One cause from the catalogue, worded for the case in hand."""

    id: str
    layer: Layer
    cause: str
    fix: str
    evidence: str = ""  # The facts or the line that point to it.


@dataclass(frozen=True)
class Check:
    """One line of the checklist. `detail` may quote the machine, so it is escaped where it is shown."""

    id: str  # Such as "driver.module" or "runtime.kernel:cuda:0".
    layer: Layer
    status: Status
    detail: str
    fix: str = ""  # Only a fault or a warning has one.


@dataclass(frozen=True)
class Checklist:
    checks: tuple[Check, ...]  # In the order of the layers.
    diagnoses: tuple[Diagnosis, ...]  # The root cause of each fault, once. Warnings have none.

    @property
    def healthy(self) -> bool:
        return not self.diagnoses
