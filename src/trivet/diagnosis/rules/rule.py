"""Rules, and the verdicts that they give.

Each rule has a chain of components in which each depends on those before it, such as ("nvidia", "cuda", "nvcc"). A
blocker marks the last component of its chain as broken. Every later check that needs that component is skipped.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from trivet.diagnosis.checklist import Status
from trivet.diagnosis.machine_view import MachineView
from trivet.diagnosis.results import Failure
from trivet.diagnosis.signatures import recognise

Chain = tuple[str, ...]

NVIDIA: Chain = ("nvidia",)
CUDA: Chain = ("nvidia", "cuda")
AMD: Chain = ("amd",)
ROCM: Chain = ("amd", "rocm")


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str
    cause: str | None = None
    blanks: Mapping[str, object] = field(default_factory=dict)
    blocks: bool = False
    subject: str = ""  # The device or framework that it is about, where a rule checks several.
    chain: Chain | None = None  # If given, it replaces the rule's chain.

    def about(self, subject: str, chain: Chain | None = None) -> "Verdict":
        return replace(self, subject=subject, chain=chain)

    def as_warning(self, when: bool = True) -> "Verdict":
        return replace(self, status="warn", blocks=False) if when and self.status == "fail" else self


Verdicts = Iterable[Verdict]


@dataclass(frozen=True)
class Rule:
    id: str  # It starts with its layer.
    chain: Chain
    apply: Callable[[MachineView], Verdicts]  # It yields nothing where the rule does not apply.


def rule(name: str, chain: Chain = ()) -> Callable[[Callable[[MachineView], Verdicts]], Rule]:
    return lambda apply: Rule(name, chain, apply)


def passed(detail: str) -> Verdict:
    return Verdict("pass", detail)


def skipped(detail: str) -> Verdict:
    return Verdict("skip", detail)


def warning(cause: str, detail: str, **blanks: object) -> Verdict:
    return Verdict("warn", detail, cause, blanks)


def fault(cause: str, detail: str, **blanks: object) -> Verdict:
    return Verdict("fail", detail, cause, blanks)


def blocker(cause: str, detail: str, **blanks: object) -> Verdict:
    return Verdict("fail", detail, cause, blanks, blocks=True)


def explained(machine: MachineView, failure: Failure, backend: str = "", otherwise: str = "unrecognised") -> Verdict:
    """Find the cause of a probe's failure, with the signatures that `trivet explain` uses."""
    detail = " ".join(failure.message.split())
    if failure.kind == "wrong":
        return blocker("wrong-results", detail)
    if candidates := recognise(failure.message, machine, (backend, failure.status)):
        return blocker(candidates[0].cause, detail, **machine.blanks() | dict(candidates[0].blanks))
    return blocker("driver-hung" if failure.kind != "error" and backend else otherwise, detail)


def listing(items: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(str(item) for item in items if item))
