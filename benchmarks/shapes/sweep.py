"""One model over a grid of sizes: the jobs that `grid` gives to its worker processes."""

import functools
import statistics
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import trivet
from benchmarks.harness.contender import Contender
from benchmarks.harness.measure import launch_times
from benchmarks.harness.results import LaunchTime
from benchmarks.harness.timing import Latency, Pace, device_timer, host_timer, take_turn
from benchmarks.models.cases import Case, parse_case
from benchmarks.models.check import TOLERANCES, Arrays, CheckError, relative_errors, require_agreement
from benchmarks.models.files import Files, files_of
from trivet import api
from trivet.runtime import Executable
from trivet.runtime.host import cores

AXES = {
    "bert": {0: "batch", 1: "length"},
    "resnet50": {0: "batch"},
    "yolov8n": {0: "batch", 2: "height", 3: "width"},
}
_LATER_RUNS = 5
_read_model = functools.cache(api.read_onnx)


@dataclass(frozen=True)
class PlanCost:
    first_run_extra_ms: float  # On the host, over the median of the next runs.
    launches: list[LaunchTime]


@dataclass
class Point:
    """All that is known of one size. The plans are named "exact" and "one plan"."""

    case: str
    plans: dict[str, PlanCost]
    errors: dict[str, float]  # Of the one plan, against the exact plan.
    peer_errors: dict[str, float] = field(default_factory=dict)  # Likewise.
    device_ms: dict[str, Latency] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.device_ms["one plan"].median / self.device_ms["exact"].median


@dataclass(frozen=True)
class Sweep:
    cases: tuple[Case, ...]
    device: str
    precision: str
    exports: Path

    @property
    def model(self) -> str:
        return self.cases[0].model

    @property
    def capacity(self) -> Case:
        size = tuple(map(max, zip(*(case.size for case in self.cases), strict=True)))
        return Case(self.model, max(case.batch for case in self.cases), size)

    @property
    def checked(self) -> Case:
        """The size that ONNX Runtime checks. It is off the grid if it can be, so that those sizes stay new."""
        sizes = [replace(self.capacity, batch=batch) for batch in range(1, self.capacity.batch + 1)]
        return next((case for case in sizes if case not in self.cases), self.capacity)

    @property
    def example(self) -> Case:
        """What PyTorch traces. It would take a batch of 1 for a constant."""
        return parse_case(self.model, batch=2)

    @property
    def files(self) -> Files:
        return files_of(self.example, self.exports / "dynamic")

    def export(self) -> None:
        if not self.files.folder.exists():
            from benchmarks.models.export import export_model

            self.files.folder.parent.mkdir(parents=True, exist_ok=True)
            export_model(self.example, self.files, AXES[self.model])

    def load(self, case: Case | None) -> trivet.Session:
        """With the case's exact plan, or else with one plan for all."""
        model, sized = _read_model(self.files.model), case or self.capacity
        shape = (sized.batch, 3, *sized.size) if len(sized.size) == 2 else (sized.batch, *sized.size)
        shapes = {"shapes" if case else "max_shapes": {spec.name: shape for spec in model.inputs}}
        return trivet.load(model, self.device, precision=sized.precision_option(self.precision), **shapes)

    def compile(self, case: Case | None) -> None:
        """Put that plan in the cache."""
        self.load(case).close()

    def torch_compile(self) -> Contender:
        """It meets every size now, so that it compiles nothing while others are timed."""
        from benchmarks.peers.pytorch import Network

        peer = Network(self.example, self.device, self.precision, {}, dynamic=True)
        for case in reversed(self.cases):
            peer.resize(case)
        return peer


class Sweeper:
    """Holds the one plan, and the exact plan of one size at a time."""

    def __init__(self, sweep: Sweep) -> None:
        """This needs no plan, so it can overlap the compiles."""
        from benchmarks.models.networks import NETWORKS
        from benchmarks.models.reference import onnx_runtime

        def draw(case: Case) -> Arrays:
            return {name: tensor.numpy() for name, tensor in NETWORKS[case.model].inputs(case).items()}

        self._sweep, self._sessions = sweep, {}
        self._feeds_of = {case: draw(case) for case in sweep.cases}
        self._feeds = draw(sweep.checked)
        self._expected = onnx_runtime(sweep.files.model, min(cores(), 4))(self._feeds)

    def load(self) -> dict[str, float]:
        """Load the one plan, and give its errors against ONNX Runtime."""
        self._sessions["one plan"] = self._sweep.load(None)
        return self.check(self._sessions["one plan"].run(self._feeds))

    def resize(self, case: Case) -> Point:
        if exact := self._sessions.pop("exact", None):
            exact.close()
        self._sessions["exact"], self._feeds = self._sweep.load(case), self._feeds_of[case]
        plans = {name: self._cost(name) for name in ("exact", "one plan")}
        if self._executable("exact").plan.axes or not self._executable("one plan").plan.axes:
            raise CheckError("the sessions did not take one exact plan and one with run-time axes")
        self._expected = self._sessions["exact"].run(self._feeds)
        return Point(case.name, plans, self.check(self._sessions["one plan"].run(self._feeds)))

    def check(self, outputs: Arrays) -> dict[str, float]:
        errors = relative_errors(outputs, self._expected)
        require_agreement(errors, TOLERANCES[self._sweep.precision])
        return errors

    def turn(self, plan: str, pace: Pace) -> float:
        return take_turn(device_timer(self._executable(plan), self._feeds), pace)

    def _cost(self, plan: str) -> PlanCost:
        timer = host_timer(partial(self._sessions[plan].run, self._feeds))
        first, *later = (timer() for _ in range(1 + _LATER_RUNS))
        return PlanCost(1e3 * (first - statistics.median(later)), launch_times(self._executable(plan), self._feeds))

    def _executable(self, plan: str) -> Executable:
        return self._sessions[plan].executable({name: array.shape for name, array in self._feeds.items()})
