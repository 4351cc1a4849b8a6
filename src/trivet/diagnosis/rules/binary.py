"""`--binary`: a program's libraries and GPU code, checked against this machine."""

from pathlib import PurePosixPath

from trivet.diagnosis import knowledge
from trivet.diagnosis.knowledge import version
from trivet.diagnosis.machine_view import MachineView
from trivet.diagnosis.results import GpuCode, LoadedLibrary
from trivet.diagnosis.rules.rule import CUDA, Verdict, Verdicts, fault, listing, passed, rule, skipped


@rule("framework.binary-libraries")
def libraries(machine: MachineView) -> Verdicts:
    if binary := machine.facts.results.binary:
        for library in binary.libraries:
            of_driver = library.name.startswith(("libcuda.", "libnvidia-"))
            verdict = _judge_library(machine, library, of_driver)
            yield verdict.about(library.name, CUDA if of_driver else ())
        if not binary.libraries:
            yield passed(f"{binary.path} is linked to no shared library of CUDA or ROCm.")


def _judge_library(machine: MachineView, library: LoadedLibrary, of_driver: bool) -> Verdict:
    if library.stub:
        return fault("stub-library", f"It would load the stub, {library.path}, through {library.found_by}.")
    if library.path:
        origin = f", of CUDA {library.toolkit}," if library.toolkit else ""
        return passed(f"{library.path}{origin} is found through {library.found_by}.")
    detail = f"{library.needed_by} needs {library.name}, which is not found."
    if of_driver:
        return fault("driver-missing" if machine.has("cuda") else "no-gpu", detail, vendor="NVIDIA")
    if library.name.startswith(("libamd", "libhip", "libroc", "libhsa")):
        return fault("rocm-missing", detail)
    return fault("library-missing" if library.gpu else "dependency-missing", detail, library=library.name)


@rule("framework.binary-toolkits")
def toolkits(machine: MachineView) -> Verdicts:
    binary = machine.facts.results.binary
    found = [library for library in binary.libraries if version(library.toolkit)] if binary else []
    if not found:
        return
    releases = {version(library.toolkit)[:2] for library in found}
    detail = f"{listing(f'{library.name} is of CUDA {library.toolkit}' for library in found)}."
    newest = max((library.toolkit for library in found), key=version)
    if len({release[0] for release in releases}) > 1:
        yield fault("toolkits-mixed", detail)
    elif machine.too_old_for(newest):
        yield fault(
            "driver-too-old", f"{detail} The driver is for {machine.driver_cuda}.", **machine.blanks(cuda=newest)
        )
    elif sum(len(release) > 1 for release in releases) > 1:
        yield fault("toolkits-mixed", detail).as_warning()
    else:
        yield passed(f"Its libraries are all of CUDA {newest}.")


@rule("framework.binary-code")
def code(machine: MachineView) -> Verdicts:
    if not (binary := machine.facts.results.binary):
        return
    for each in binary.code:
        name = PurePosixPath(each.path).name
        targets = [target for targets in each.target_sets for target in targets]
        gpus = machine.gfx if any(target.startswith("gfx") for target in targets) else machine.capabilities
        detail = f"{name} has code for {listing(targets)}"
        if not gpus:
            yield skipped(f"{detail}, and there is no such GPU here to compare with.").about(name)
        for gpu in gpus:
            yield _judge_code(machine, each, gpu, detail).about(f"{name}:{gpu}")
    if not binary.code:
        yield passed(f"{binary.path} embeds no GPU code.")


def _judge_code(machine: MachineView, code: GpuCode, gpu: str, detail: str) -> Verdict:
    fitting = [
        [each for each in targets if knowledge.runs(each, gpu, machine.driver_cuda)] for targets in code.target_sets
    ]
    cause = "rocm-target" if gpu.startswith("gfx") else "no-code-for-gpu"
    blanks = machine.blanks(gpu, code.ptx_toolkit)
    if not any(fitting):
        return fault(cause, f"{detail}, none of which runs on {gpu}.", **blanks)
    compiled = any(targets and all(target.startswith("compute") for target in targets) for targets in fitting)
    if compiled and machine.driver_cuda and version(code.ptx_toolkit) > version(machine.driver_cuda):
        ptx = f"PTX from CUDA {code.ptx_toolkit}, which a driver for CUDA {machine.driver_cuda} can't compile"
        return fault("ptx-too-new", f"{detail}. On {gpu} it needs {ptx}.", **blanks)
    if not all(fitting):  # Libraries keep kernels for particular GPUs, and choose among them as they run.
        return fault(cause, f"{detail}, and some of its kernels have none for {gpu}.", **blanks).as_warning()
    return passed(f"{detail}, which covers {gpu}{' through PTX' * compiled}.")
