"""`trivet kernel check`: the simulator always, and the GPU too where there is one."""

import logging
import re
from pathlib import Path

from trivet.compiler.codegen.programs import ProgramError, scratch_folder
from trivet.errors import DeviceError, ToolchainError, UsageError
from trivet.runtime import DeviceInfo, backends
from trivet.targets import named
from trivet.tools.kernelcheck import cubin, gpu
from trivet.tools.kernelcheck.report import Finding, KernelReport, Run
from trivet.tools.kernelcheck.simulation import Dialect, Simulation
from trivet.tools.kernelcheck.source import Source
from trivet.tools.kernelcheck.spec import Spec

_log = logging.getLogger("trivet")
_MISSING_HEADER = re.compile(r"(cannot|could not) open source file")
_HEADERS = "Install the CUDA toolkit, or for CUDA 13: pip install nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl"


def check(path: Path, spec: Spec, device: str = "auto", time_limit: float = 10) -> KernelReport:
    source, found = Source(path), _choose_device(device)
    target = found.targets[0] if found else named("sm_80")
    with scratch_folder() as folder:
        simulation = Simulation(source, spec, Dialect(cubin.defines(target)), folder, time_limit)
        built: cubin.Cubin | str = "it was not built"
        if found or simulation.rejection:  # NVRTC shows whether the source or the simulator is at fault.
            symbols = simulation.bind(spec.first_case()).symbols
            try:
                built = cubin.build(source, simulation.unit, simulation.kernel, target, symbols)
            except ToolchainError as error:
                built = _why_not_built(error, simulation)
                if device.startswith("cuda"):
                    raise ToolchainError(f"Can't run it on {device}: {built}") from None
        runs = [simulation.check("simulator")]
        if found and any(each.kind == "hang" for each in runs[0].findings):
            built = "a kernel that hangs is not sent to a GPU"
        if found and isinstance(built, str):
            runs.append(Run(found.name, gpu.CHECKS, obstacle=Finding("not-run", built)))
        elif found and isinstance(built, cubin.Cubin):
            runs += gpu.check(simulation, built, found, unsimulated=runs[0].obstacle is not None)
        return KernelReport(simulation.kernel, runs)


def _why_not_built(error: ToolchainError, simulation: Simulation) -> str:
    """Say why NVRTC could not build the kernel. Raise instead if the source itself is wrong."""
    source = simulation.source
    if not isinstance(error, ProgramError):
        if simulation.rejection:
            raise source.rejection(simulation.rejection, "Correct it, unless it is CUDA that the simulator lacks.")
        return str(error)
    if _MISSING_HEADER.search(error.log):
        return f"NVRTC lacks a header ({source.errors(error.log)[0]}). {_HEADERS}"
    first = next((line for line in error.log.splitlines() if "error" in line), "")
    if 'namespace "std"' in first or not (simulation.rejection or source.line(first, 1)):
        return f"NVRTC lacks something that it uses: {source.errors(error.log)[0]}"
    raise source.rejection(error.log) from None


def _choose_device(name: str) -> DeviceInfo | None:
    if name == "cpu":
        return None
    if not re.fullmatch(r"auto|cuda(:\d+)?", name):
        raise UsageError(
            f"A CUDA kernel can't run on {name!r}. Choose auto, cuda, cuda:1, or cpu for the simulator alone."
        )
    gpus = backends.BACKENDS["cuda"].devices()
    if name == "auto":
        for each in gpus:
            if not each.problem:
                return each
            _log.warning("Passing over %s (%s): %s", each.name, each.description, each.problem)
        return None
    wanted = f"cuda:{int(name.partition(':')[2] or 0)}"
    chosen = next((each for each in gpus if each.name == wanted), None)
    if not chosen or chosen.problem:
        reason = chosen.problem if chosen else "`trivet devices` lists no such GPU."
        raise DeviceError(f"Can't use {wanted}. {reason} With --device cpu, the simulator alone checks the kernel.")
    return chosen
