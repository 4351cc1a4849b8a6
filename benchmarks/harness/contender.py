"""What Trivet and its peers have in common, so that one piece of code checks and times them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.harness.timing import Clock, Pace, Timer, take_turn
from benchmarks.models.check import Arrays, relative_errors
from benchmarks.models.files import Files
from trivet.runtime import DeviceInfo


class Contender(ABC):
    """One way of running one case. It lives in a worker, and its methods are called in the order below."""

    def choose_algorithms(self) -> None:  # noqa: B027
        """Make any choice that rests on short timings. Contenders take turns at this."""

    def compile(self) -> None:  # noqa: B027
        """Do the slow work that needs no quiet machine."""

    @abstractmethod
    def outputs(self) -> Arrays: ...

    def findings(self, files: Files) -> dict[str, object]:
        """Fields of its `Entry`."""
        return {"errors": relative_errors(self.outputs(), files.expected())}

    @abstractmethod
    def timer(self, clock: Clock) -> Timer: ...

    def turn(self, clock: Clock, pace: Pace) -> float:
        return take_turn(self.timer(clock), pace)


@dataclass(frozen=True)
class Entrant:
    """A contender as the run knows it, before it is made."""

    name: str
    device: DeviceInfo
    precision: str
    make: Callable[[], Contender]
    tolerance: float
    clock: Clock | None  # None if it is only checked.
    process: str  # Those of one case that name the same process share it.
    needs_export: bool = True  # Or else it starts at once, and only its check waits.
    chooses_algorithms: bool = False

    def __str__(self) -> str:
        return f"{self.name}, {self.precision} on {self.device}"
