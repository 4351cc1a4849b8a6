"""`trivet doctor` on a real NVIDIA GPU: its time, its bandwidth beside PyTorch's, and faults induced for one process.

    python -m benchmarks.tools.doctor FOLDER

FOLDER gets the facts and the reports. A step that fails is printed, and the rest still run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

MOST_SECONDS, MOST_DIFFERENCE, STRESS_SECONDS = 15, 0.1, 3
TRIVET = [sys.executable, "-m", "trivet"]

_TORCH_COPY = """
import torch
source, target = torch.randint(0, 256, (2, 1 << 30), dtype=torch.uint8, device="cuda")
start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
times = []
for _ in range(100):
    target.copy_(source)
    start.record()
    target.copy_(source)
    end.record()
    end.synchronize()
    times.append(start.elapsed_time(end) / 1e3)
print(2 * source.numel() / min(times))
"""
_PROGRAM = "__global__ void set(int *word) { *word = 1; }\nint main() { set<<<1, 1>>>(nullptr); }\n"


@dataclass(frozen=True)
class DoctorRun:
    status: int
    seconds: float
    report: dict
    saved: dict

    def show(self, title: str, *statuses: str) -> None:
        print(f"\n== {title}: exit status {self.status} in {self.seconds:.1f} s")
        for check in self.report["checks"]:
            if check["status"] in statuses:
                print(f"  {check['status']} {check['id']}: {check['detail'][:300]}")
        for diagnosis in self.report["diagnoses"]:
            print(f"  diagnosis {diagnosis['id']}: {diagnosis['cause']}")

    @property
    def device(self) -> dict:
        return self.saved["facts"]["results"]["backends"][0]["devices"][0]


def doctor(*options: object, **variables: str) -> DoctorRun:
    with tempfile.TemporaryDirectory() as scratch:
        saved, start = Path(scratch, "facts.json"), time.perf_counter()
        command = [*TRIVET, "doctor", "--json", "--save", saved, *map(str, options)]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)
        seconds = time.perf_counter() - start
        if not saved.exists():
            raise RuntimeError(f"The doctor ended with {done.returncode}:\n{done.stderr[-2000:]}")
        return DoctorRun(done.returncode, seconds, json.loads(done.stdout), json.loads(saved.read_text()))


class Benchmark:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder, self._scratch = folder, scratch
        self._bare = scratch / "bare"  # An interpreter without frameworks, which keeps most runs short.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self._bare], check=False)

    def healthy(self) -> bool:
        """PyTorch goes first, so the doctor finds its files in the system's cache, as a user of it would."""
        theirs = subprocess.run([sys.executable, "-c", _TORCH_COPY], stdout=subprocess.PIPE, timeout=60).stdout
        result = doctor()
        (self._folder / "facts.json").write_text(json.dumps(result.saved, indent=1))
        (self._folder / "report.json").write_text(json.dumps(result.report, indent=1))
        result.show(f"Healthy (the bar is {MOST_SECONDS} s)", "pass", "warn", "fail", "skip")
        ours = result.device["copy_bytes_per_second"]
        ratio = ours / float(theirs)
        print(f"  Device bandwidth: {ours / 1e9:,.0f} GB/s, {ratio:.3f} of PyTorch's {float(theirs) / 1e9:,.0f} GB/s")
        return not result.status and result.seconds < MOST_SECONDS and abs(ratio - 1) < MOST_DIFFERENCE

    def faults(self) -> bool:
        """Induce each fault for one process. The runs are concurrent, as only their diagnoses matter."""
        cases = {
            "empty CUDA_VISIBLE_DEVICES": lambda: doctor(CUDA_VISIBLE_DEVICES=""),
            "out-of-range CUDA_VISIBLE_DEVICES": lambda: self._without_frameworks(CUDA_VISIBLE_DEVICES="99"),
            "stub libcuda": lambda: doctor(LD_LIBRARY_PATH=self._stub_first()),
            "only sm_100 code": lambda: self._without_frameworks("--binary", self._program("100")),
            "VK_DRIVER_FILES nowhere": lambda: self._without_frameworks(VK_DRIVER_FILES="/nowhere/icd.json"),
        }
        with ThreadPoolExecutor(len(cases)) as pool:
            runs = {title: pool.submit(case) for title, case in cases.items()}
        results = {title: run.result() for title, run in runs.items() if not run.exception()}
        for title, run in runs.items():
            if title in results:
                results[title].show(title, "warn", "fail")
            else:
                print(f"\n== {title}: {run.exception()}")
        (self._folder / "faults.json").write_text(json.dumps({title: each.saved for title, each in results.items()}))
        return [len(result.report["diagnoses"]) for result in results.values()] == [1] * len(cases)

    def stress(self) -> bool:
        """Run `--stress` while `trivet monitor` samples the GPU."""
        with tempfile.TemporaryFile("w+") as lines:
            with subprocess.Popen([*TRIVET, "monitor", "--json", "--interval", "0.5"], stdout=lines) as monitor:
                try:
                    result = self._without_frameworks("--stress", STRESS_SECONDS)
                finally:
                    monitor.terminate()
            lines.seek(0)
            samples = list(map(json.loads, lines))
        result.show(f"Stress for {STRESS_SECONDS} s", "warn", "fail")
        print(f"  {result.device.get('stress')}\n\n== Monitor: {len(samples)} samples, the first and the busiest")
        for sample in samples[0], max(samples, key=lambda sample: sample["gpus"][0]["watts"] or 0):
            print(f"  {json.dumps(sample)}")
        subprocess.run([*TRIVET, "monitor", "--count", "1"], check=True, timeout=20)
        return not result.status and "stress" in result.device

    def _without_frameworks(self, *options: object, **variables: str) -> DoctorRun:
        return doctor("--python", self._bare, *options, **variables)

    def _stub_first(self) -> str:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        (stubs := self._scratch / "lib").mkdir()
        shutil.copy(toolkit / "lib64/stubs/libcuda.so", stubs / "libcuda.so.1")
        return os.pathsep.join(filter(None, [str(stubs), os.environ.get("LD_LIBRARY_PATH")]))

    def _program(self, architecture: str) -> Path:
        (self._scratch / "set.cu").write_text(_PROGRAM)
        target = f"arch=compute_{architecture},code=sm_{architecture}"
        subprocess.run(["nvcc", "-gencode", target, "set.cu", "-o", "set"], cwd=self._scratch, check=True)
        return self._scratch / "set"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    met = {}
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(folder, Path(scratch))
        for step in benchmark.healthy, benchmark.faults, benchmark.stress:
            try:
                met[step.__name__] = step()
            except Exception:
                traceback.print_exc()
                met[step.__name__] = False
    print("", *(f"{name}: {'met' if good else 'NOT MET'}" for name, good in met.items()), sep="\n")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
