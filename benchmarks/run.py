"""The benchmark's stages: exports and checks side by side, and then the timings, one at a time."""

import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import trivet
from benchmarks import machine, report
from benchmarks.cases import Case
from benchmarks.measure import Variant, check_variant, measure, variants
from benchmarks.options import Options, parse_options
from benchmarks.portable import check_artifact
from benchmarks.processes import in_new_process
from benchmarks.results import Result
from trivet.runtime import DeviceInfo
from trivet.runtime.host import cores

Passed = list[tuple[DeviceInfo, Variant]]


class Run:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.machine = machine.describe(options.devices)
        self.results = {case: Result(case.name, case.weights, case.batch) for case in options.cases}
        self._slots = threading.Semaphore(cores())
        self._lock = threading.Lock()

    def check(self, case: Case) -> Passed:
        """Export the case unless that is done, and check every variant of it. This also fills Trivet's cache."""
        options = self.options
        threads = max(1, cores() // len(options.cases))
        if not case.folder.exists() and not self._job(case, "export", partial(_export, case, threads)):
            return []

        def passes(device: DeviceInfo, variant: Variant) -> bool:
            step = f"{variant.name}, {variant.precision} on {device}"
            return self._job(case, step, partial(check_variant, case, device, variant, options))

        trials = [(device, variant) for device in options.devices for variant in variants(case, device, options)]
        with ThreadPoolExecutor(len(trials)) as pool:
            verdicts = {pool.submit(passes, *trial): trial for trial in trials}
        if len(options.devices) > 1:
            self._job(case, "one artifact", partial(check_artifact, case, options))
        return [trial for verdict, trial in verdicts.items() if verdict.result()]

    def time(self, case: Case, device: DeviceInfo, passed: Passed) -> None:
        options = self.options
        precision = options.timed_precision(case, device)
        timed = [v for where, v in passed if where == device and v.precision == precision and not v.target]
        if timed and (options.tune[device.name] or not options.check_only):
            self._job(case, f"timing on {device}", partial(measure, case, device, timed, options))

    def _job(self, case: Case, step: str, job: Callable[[], Result]) -> bool:
        """Add a job's findings to the results, and say whether all went well."""
        with self._slots:
            try:
                part = in_new_process(job, f"{case.name}: {step}", self.options.log)
            except Exception as error:  # It crashed, or could not start.
                part = Result(case.name, case.weights, case.batch)
                part.fail(step, error)
        with self._lock:
            self.results[case].merge(part)
            if self.options.json:
                report.write_json(self.options.json, self.machine, list(self.results.values()))
        return not part.failures


def _export(case: Case, threads: int) -> Result:
    from benchmarks.export import prepare  # PyTorch takes seconds to import, and most processes don't need it.

    result = Result(case.name, case.weights, case.batch)
    with result.attempt(f"export to {case.folder}"):
        prepare(case, threads)
    return result


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            options = parse_options(Path(scratch))
        except trivet.TrivetError as error:
            print(error, file=sys.stderr)
            return error.exit_status
        run = Run(options)
        with ThreadPoolExecutor(len(options.cases)) as pool:
            checks = list(pool.map(run.check, options.cases))
        for case, passed in zip(options.cases, checks, strict=True):
            for device in options.devices:
                run.time(case, device, passed)
    results = list(run.results.values())
    print(report.markdown(run.machine, results))
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
