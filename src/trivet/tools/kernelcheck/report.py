"""What a check finds."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    line: Line | None = None
    size: int | None = None


@dataclass(frozen=True)
class Timing:
    size: int
    seconds: float
    bytes_per_second: float  # Counting each array once.
    registers: int
    shared_bytes: int
    local_bytes: int


@dataclass
class Run:
    """One way of checking a kernel."""

    name: str
    checks: tuple[str, ...]  # The kinds of finding that it looks for.
    sizes: list[int] = field(default_factory=list)  # The sizes that it ran.
    findings: list[Finding] = field(default_factory=list)  # For each kind, the finding at the smallest size.
    notes: list[Finding] = field(default_factory=list)  # Worth knowing, but no failure.
    obstacle: Finding | None = None  # Why it could not run, or could not finish.
    timing: Timing | None = None

    @property
    def verdict(self) -> str:
        return "failed" if self.findings else "incomplete" if self.obstacle else "passed"

    def add(self, findings: list[Finding], notes: list[Finding]) -> None:
        for kept, fresh in (self.findings, findings), (self.notes, notes):
            for finding in fresh:
                if all(finding.kind != known.kind for known in kept):
                    kept.append(finding)


@dataclass
class KernelReport:
    kernel: str
    runs: list[Run]

    @property
    def verdict(self) -> str:
        """A kernel passes if no run failed, and either the simulator or every run on the GPU finished."""
        simulator, *others = (run.verdict for run in self.runs)
        if "failed" in (simulator, *others):
            return "failed"
        return "passed" if simulator == "passed" or {*others} == {"passed"} else "incomplete"
