"""Checks and times a kernel on an NVIDIA GPU."""

import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from trivet.errors import DeviceError
from trivet.runtime import DeviceInfo
from trivet.support.processes import Child, ChildEndedError
from trivet.tools.kernelcheck import child, compare, sanitizer
from trivet.tools.kernelcheck.cubin import Cubin
from trivet.tools.kernelcheck.launch import BoundCase
from trivet.tools.kernelcheck.report import Finding, Run
from trivet.tools.kernelcheck.simulation import Simulation
from trivet.tools.kernelcheck.sizes import AWKWARD, LARGE, SizeSweep

CHECKS = (*compare.KINDS, "crash", "hang")

_BYTES, _SECONDS = 256 << 20, 4  # The budgets for one default size. Most of the time is spent in the spec.
_SANITIZED_BYTES = 2 << 20
_START_SECONDS = 30
_FAULTS = {
    700: "out-of-bounds",
    701: "launch",
    716: "misaligned",
    **dict.fromkeys((710, 714, 715, 717, 718, 719), "crash"),
}

Reply = child.LaunchResult | DeviceError | None  # None means that the time limit passed.


def check(simulation: Simulation, cubin: Cubin, device: DeviceInfo, unsimulated: bool = False) -> list[Run]:
    """A plain run, then one under each compute-sanitizer tool. `unsimulated` says the simulator could not finish."""
    run, jobs = Run(f"{device.name} ({device.description})", CHECKS), dict[int, Path]()
    sweep, index = SizeSweep(simulation.spec, run, (*AWKWARD, *LARGE)), int(device.name.partition(":")[2])
    # Killing the process destroys its context, and the driver then stops any kernel of it that still runs.
    with Child(f"{child.__name__}:serve") as process:
        began = time.thread_time()
        for launch in map(simulation.bind, sweep):
            spent = time.thread_time() - began
            path = simulation.folder / f"{launch.size}.job"
            path.write_bytes(pickle.dumps(child.LaunchRequest(index, cubin.binary, cubin.entry, cubin.symbols, launch)))
            # The limit allows for two launches and for copying the arrays.
            seconds = 2 * simulation.time_limit + launch.nbytes / 1e8 + _START_SECONDS * (not run.sizes)
            reply = _ask(process, path, seconds)
            fatal = _judge(run, launch, reply)
            if fatal or not jobs or launch.nbytes <= _SANITIZED_BYTES or simulation.spec.sizes:
                jobs[launch.size] = path
            if not isinstance(reply, child.LaunchResult):
                break
            # Times under 10 ms are noise, and would mislead the forecast.
            sweep.spent(launch.size, launch.nbytes / _BYTES, max(spent, 0.01) / _SECONDS, reply.timing.seconds)
            began = time.thread_time()
    if run.obstacle or any(each.kind in ("hang", "launch") for each in run.findings):
        return [run]
    if not (program := sanitizer.find()):
        return [run, Run("compute-sanitizer", (), obstacle=Finding("not-run", "it is not installed"))]
    shared = jobs, simulation.source, simulation.time_limit, unsimulated or bool(fatal)
    with ThreadPoolExecutor() as pool:
        tools = ["memcheck"] if fatal else sanitizer.TOOLS
        memcheck, *others = pool.map(lambda tool: sanitizer.check(program, tool, *shared), tools)
    # A fault ends the process under every tool. Only memcheck says where, so the others would merely repeat it.
    if not memcheck.findings:
        return [run] if fatal else [run, memcheck, *others]
    if fatal in run.findings:
        run.findings.remove(fatal)
        run.obstacle = replace(fatal, kind="not-run", message="the kernel faulted, and memcheck says where")
    return [run, memcheck, *(each for each in others if not each.obstacle)]


def _judge(run: Run, launch: BoundCase, reply: Reply) -> Finding | None:
    """Add what the reply shows to the run. The result is the fault that ended the launch, if one did."""
    if isinstance(reply, child.LaunchResult):
        strays = [Finding("out-of-bounds", f"it writes outside {name}", None, launch.size) for name in reply.overrun]
        findings, run.timing = [*strays, *compare.compare(launch, reply.arrays)], reply.timing
    elif reply is None:
        findings = [Finding("hang", "it was still running at the time limit", None, launch.size)]
    else:
        cause = re.split(r"\. ", str(reply))[0]  # The rest of the message is advice about models.
        refused = re.search("cuLaunchKernel|cuFuncSetAttribute", cause) and "INVALID_VALUE" in cause
        if not (kind := "launch" if refused else _FAULTS.get(getattr(reply, "status", 0))):
            run.obstacle = Finding("not-run", str(reply), None, launch.size)
            return None
        findings = [Finding(kind, cause, None, launch.size)]
    run.sizes.append(launch.size)
    run.add(findings, [])
    return findings[0] if isinstance(reply, DeviceError) else None


def _ask(process: Child, job: Path, seconds: float) -> Reply:
    process.send(job)
    try:
        reply: Reply = process.receive(seconds=seconds)
    except TimeoutError:
        return None
    except ChildEndedError as ending:
        return DeviceError(f"its process {ending}")
    return reply
