"""One case's contenders: made and checked beside every other case's, then tuned and timed on a quiet machine."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import timing
from benchmarks.harness.contender import Entrant
from benchmarks.harness.measure import ready_entrants, tuning_entrant
from benchmarks.harness.options import Options
from benchmarks.harness.portable import check_artifact
from benchmarks.harness.processes import Remote, Worker, WorkerError
from benchmarks.harness.progress import timed
from benchmarks.harness.results import Entry, Result
from benchmarks.models.cases import Case
from benchmarks.models.check import CheckError, require_agreement
from benchmarks.models.files import Files
from benchmarks.peers.contenders import PYTORCH, peers_for
from trivet.runtime import DeviceInfo
from trivet.runtime.host import cores

_SLOTS = threading.Semaphore(2 * cores())  # Jobs also wait for disks and drivers.
_ALGORITHMS = threading.Lock()


@dataclass(frozen=True)
class _Runner:
    """A contender that has passed its check, and waits to be timed."""

    entrant: Entrant
    remote: Remote
    entry: Entry


class Heat:
    def __init__(self, case: Case, options: Options, on_change: Callable[[], None]) -> None:
        self.result = Result(case)
        self._workers: dict[str, Worker] = {}
        self._case, self._options, self._on_change = case, options, on_change
        self._files, self._limit = options.files[case], options.time_limit
        self._runners: list[_Runner] = []
        self._lock = threading.Lock()
        self._over = False

    def prepare(self) -> None:
        """All that needs no quiet machine. Only the processes that hold something to time stay."""
        case, options = self._case, self._options
        entrants = [entrant for device in options.devices for entrant in ready_entrants(case, device, options)]
        if options.peers:
            entrants += [peer for device in options.devices for peer in peers_for(case, device, options)]
        with ThreadPoolExecutor(len(entrants) + 1) as pool:
            exported = pool.submit(self._export)
            entered = pool.map(partial(self._enter, exported=exported), entrants)
            if len(options.devices) > 1 and exported.result():
                self._check_artifact()
            self._runners = [runner for runner in entered if runner and runner.entrant.clock]
        for process in self._workers.keys() - {runner.entrant.process for runner in self._runners}:
            self._workers.pop(process).close()

    def tune(self, device: DeviceInfo) -> None:
        seconds = self._options.tune[self._case, device.name]
        if seconds and self._ours(device):
            entrant = tuning_entrant(self._case, device, self._options)
            with self._attempt(str(entrant)):
                remote = self._worker(entrant.process).keep(entrant.make, self._limit + seconds)
                self._runners.append(self._check(entrant, remote))

    def time(self, device: DeviceInfo) -> None:
        if not (ours := self._ours(device)):
            return
        best, pace = ours[-1], timing.pace_of(device)  # The tuned one, if there is one.
        lanes = [(runner, runner.entrant.clock) for runner in self._runners if runner.entrant.device == device]
        if self._case.is_network and best.entrant.clock != "host_ms":
            lanes.append((best, "host_ms"))
        with self._attempt(f"timing on {device}"):
            for clock in ("device_ms", "host_ms"):  # In one race, the host's turns would be rests for the device.
                runners = [runner for runner, its in lanes if its == clock]
                latencies = timing.race([partial(self._turn, runner, clock, pace) for runner in runners], pace.rounds)
                for runner, latency in zip(runners, latencies, strict=True):
                    setattr(runner.entry, clock, latency)
            if self._options.json:
                best.entry.launch_times = best.remote.call("launch_times", seconds=self._limit)
        if self._case.is_network and device.backend == "cpu":
            with self._attempt("startup"):
                self.result.startup_seconds = ours[0].remote.call("startup_seconds", seconds=self._limit)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def abandon(self) -> None:
        """End its processes at once, and start no more. An interrupt does not reach them."""
        with self._lock:
            self._over = True
            for worker in list(self._workers.values()):
                worker.kill()

    def _export(self) -> bool:
        if not self._files.folder.exists():
            with _SLOTS, self._attempt("export"):
                self._worker(PYTORCH).run(partial(_export, self._case, self._files), self._seconds_left())
        return self._files.folder.exists()

    def _enter(self, entrant: Entrant, exported: Future[bool]) -> _Runner | None:
        if entrant.needs_export and not exported.result():
            return None
        with self._attempt(str(entrant)):
            with _SLOTS:
                remote = self._worker(entrant.process).keep(entrant.make, self._seconds_left())
            if entrant.chooses_algorithms:
                with _ALGORITHMS:
                    remote.call("choose_algorithms", seconds=self._seconds_left())
            with _SLOTS:
                remote.call("compile", seconds=self._seconds_left())
            if not exported.result():
                raise CheckError("there is no reference to check it against")
            with _SLOTS:
                return self._check(entrant, remote)
        return None

    def _check(self, entrant: Entrant, remote: Remote) -> _Runner:
        findings = remote.call("findings", self._files, seconds=self._limit)
        entry = Entry(entrant.device.name, entrant.name, entrant.precision, **findings)
        self.result.entries.append(entry)
        require_agreement(entry.errors, entrant.tolerance)
        if entry.repeats is False:
            raise CheckError("a second run gave other bits")
        return _Runner(entrant, remote, entry)

    def _check_artifact(self) -> None:
        with _SLOTS, self._attempt("one artifact on every device"):
            job = partial(check_artifact, self._case, self._options)
            entries, self.result.between_devices = self._worker("one artifact").run(job, self._limit)
            self.result.entries += entries

    def _turn(self, runner: _Runner, clock: timing.Clock, pace: timing.Pace) -> float | None:
        try:
            return runner.remote.call("turn", clock, pace, seconds=self._limit)
        except WorkerError as error:
            self.result.failures.append(f"timing {runner.entrant}: {error}".partition("\n")[0])
            return None

    def _seconds_left(self) -> float:
        """For a step of the preparation. There is always time for one that has nothing to do."""
        return min(self._limit, max(2, self._options.deadline - time.monotonic()))

    def _ours(self, device: DeviceInfo) -> list[_Runner]:
        return [runner for runner in self._runners if runner.entry.target and runner.entrant.device == device]

    def _worker(self, process: str) -> Worker:
        with self._lock:
            if self._over:
                raise WorkerError("the run was interrupted")
            if process not in self._workers:
                self._workers[process] = Worker(f"{self._case.name}: {process}", self._options.log)
            return self._workers[process]

    @contextlib.contextmanager
    def _attempt(self, step: str) -> Iterator[None]:
        """Record a step's failure and go on, so that it costs no other step its result."""
        try:
            with timed(f"{self._case.name}: {step}"):
                yield
        except (WorkerError, CheckError) as error:
            self.result.failures.append(f"{step}: {error}".partition("\n")[0])
        self._on_change()


def _export(case: Case, files: Files) -> None:
    from benchmarks.models.export import export  # PyTorch takes seconds to import, and most processes don't need it.

    export(case, files)
