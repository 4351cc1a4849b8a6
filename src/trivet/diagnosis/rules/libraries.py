"""Which of NVIDIA's libraries the loader picks, and whether they suit the kernel module."""

from itertools import groupby
from pathlib import PurePosixPath

from trivet.diagnosis.facts import Library
from trivet.diagnosis.knowledge import version
from trivet.diagnosis.machine_view import MachineView
from trivet.diagnosis.results import Failure
from trivet.diagnosis.rules.rule import CUDA, Verdicts, blocker, explained, fault, passed, rule, warning

_STUB_STATUSES = (34, -1)  # CUDA_ERROR_STUB_LIBRARY, and a value that no real driver returns.


@rule("toolchain.stubs", CUDA)
def stubs(machine: MachineView) -> Verdicts:
    """The stub is called libcuda.so, so it can break some programs while those that ask for libcuda.so.1 work."""
    winners = [machine.library(name) for name in ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")]
    if stub := next((library for library in winners if library and _is_stub(machine, library)), None):
        folder = PurePosixPath(stub.path or "")
        yield (blocker if not machine.passed("cuda") and machine.has("cuda") else fault)(
            "stub-library",
            f"The first {stub.name} that the loader finds is the stub, {stub.path}.",
            folder=stub.source == "LD_LIBRARY_PATH" and f"the stubs directory, {folder.parent},",
            variable=stub.source != "system" and stub.source,
        ).as_warning(not machine.expects("cuda"))
    elif machine.has("cuda") and any(winners):
        yield passed("No stub comes before the driver's libraries.")


def _is_stub(machine: MachineView, library: Library) -> bool:
    """Confirm the collector's guess by behaviour: a real stub never works, hangs, crashes or gives another error."""
    nvidia, probe = machine.facts.nvidia, machine.probe("cuda")
    if library.kind != "stub":
        return False
    if library.name == "libnvidia-ml.so.1":
        return not (nvidia.nvml or (nvidia.nvml_error or "").startswith(("It hung", "It crashed", "Driver/library")))
    if library.name == "libcuda.so.1" and probe:
        return bool(probe.failure and probe.failure.kind == "error" and probe.failure.status in (None, *_STUB_STATUSES))
    return True


@rule("toolchain.compat", CUDA)
def compat(machine: MachineView) -> Verdicts:
    libcuda, module = machine.library("libcuda.so.1"), machine.facts.nvidia.module_version
    if not (libcuda and libcuda.kind == "compat" and machine.has("cuda")):
        return
    detail = f"libcuda {libcuda.version or ''} comes from cuda-compat, at {libcuda.path}"
    if any("geforce" in (gpu.name or "").lower() for gpu in machine.nvidia) and libcuda.version != module:
        yield blocker("compat-library", f"{detail}, and the GPU is a GeForce.")
    elif libcuda.version and version(libcuda.version) < version(module):
        yield blocker("compat-library", f"{detail}, and the driver is the newer {module}.")
    else:
        yield passed(f"{detail}.")


@rule("driver.libraries", CUDA)
def versions(machine: MachineView) -> Verdicts:
    if not (machine.has("cuda") and machine.facts.system.os in ("linux", None)):
        return
    nvidia, libcuda = machine.facts.nvidia, machine.library("libcuda.so.1")
    own = [nvidia.library_version]
    if libcuda:
        own = [*own, libcuda.version] if libcuda.kind == "normal" else []
    others = [found for found in own if len(version(found)) > 1 and version(found) != version(nvidia.module_version)]
    if machine.native_nvidia and nvidia.module_version and others:
        yield blocker("version-mismatch", f"The module is {nvidia.module_version}, and the libraries are {others[0]}.")
    elif libcuda:
        yield passed(f"{libcuda.path}, for CUDA {machine.driver_cuda or 'unknown'}.")
    elif machine.facts.libraries is not None and not machine.devices("cuda"):
        system = machine.facts.system
        cause = "container-no-gpu" if system.container else "wsl-library-path" if system.wsl else "driver-missing"
        yield blocker(cause, "The loader finds no libcuda.so.1.")


@rule("driver.nvml", CUDA)
def nvml(machine: MachineView) -> Verdicts:
    nvidia = machine.facts.nvidia
    if nvidia.nvml:
        yield passed("NVML answers.")
    elif nvidia.nvml_error and machine.has("cuda") and not machine.jetson:
        failure = Failure("error", "start", f"Failed to initialize NVML: {nvidia.nvml_error}")
        yield explained(machine, failure).as_warning(bool(machine.devices("cuda")))


@rule("driver.uvm", CUDA)
def uvm(machine: MachineView) -> Verdicts:
    probe = machine.probe("cuda")
    sees_gpus = probe and probe.failure and probe.failure.status not in (None, 100, 101)
    if machine.native_nvidia and sees_gpus and machine.lacks_node("/dev/nvidia-uvm"):
        yield blocker("uvm", "There is no /dev/nvidia-uvm.")


@rule("toolchain.shadowing")
def shadowing(machine: MachineView) -> Verdicts:
    copies = [library for library in machine.facts.libraries or () if library.kind == "normal" and library.version]
    for name, group in groupby(sorted(copies, key=lambda library: library.name), lambda library: library.name):
        first, *others = group
        newer = next((other for other in others if version(other.version) > version(first.version)), None)
        if newer and first.source != "system" and not name.startswith(("libcuda.", "libnvidia-")):
            detail = f"{first.source} puts {first.path} ({first.version}) before {newer.path} ({newer.version})."
            yield warning("library-shadowed", detail, library=name).about(name)
