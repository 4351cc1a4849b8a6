"""PyTorch, JAX and ONNX Runtime: their builds against this machine, and what they did on it."""

from dataclasses import replace

from trivet.diagnosis import knowledge
from trivet.diagnosis.knowledge import version
from trivet.diagnosis.machine_view import MachineView
from trivet.diagnosis.results import Failure, FrameworkProbe
from trivet.diagnosis.rules.rule import (
    CUDA,
    ROCM,
    Chain,
    Verdict,
    Verdicts,
    blocker,
    explained,
    listing,
    passed,
    rule,
    skipped,
)


@rule("framework.build")
def build(machine: MachineView) -> Verdicts:
    if machine.facts.results.backends and not machine.facts.results.frameworks:
        yield skipped("The interpreter has no PyTorch, JAX or ONNX Runtime. --python chooses which is tested.")
    for probe in machine.facts.results.frameworks:
        if probe.build:
            yield _judge_build(machine, probe).about(probe.name, (probe.name,))


def _judge_build(machine: MachineView, probe: FrameworkProbe) -> Verdict:
    kind = {"cuda": "CUDA", "rocm": "ROCm", "cpu": "the CPU alone"}.get(str(probe.build), probe.build)
    detail = f"{probe.name} {probe.version or 'unknown'} is built for {kind} {probe.build_version or ''}".strip()
    here = [backend for backend in ("cuda", "rocm") if machine.has(backend) and machine.expects(backend)]
    if probe.build == "cpu" and here and probe.name in ("torch", "jax", "onnxruntime"):
        cause = "jetson-build" if machine.jetson else f"{probe.name}-cpu-build"
        # JAX's and ONNX Runtime's default packages are CPU-only, and often installed only as a dependency.
        return blocker(cause, f"{detail}.").as_warning(probe.name != "torch")
    if probe.build in ("cuda", "rocm") and here and not machine.has(probe.build):
        return blocker("framework-other-vendor", f"{detail}.")
    if probe.build == "cuda" and machine.too_old_for(probe.build_version):
        detail += f", and the driver is for CUDA {machine.driver_cuda}."
        return blocker("driver-too-old", detail, **machine.blanks(cuda=probe.build_version))
    return passed(f"{detail}.")


@rule("framework.architectures")
def architectures(machine: MachineView) -> Verdicts:
    for probe in machine.facts.results.frameworks:
        targets = probe.architectures
        if not targets and (probe.name, probe.build) == ("torch", "cuda") and machine.facts.system.machine != "aarch64":
            targets = knowledge.torch_targets(probe.version, probe.build_version)
        overridden = "HSA_OVERRIDE_GFX_VERSION" in machine.facts.variables
        gpus = (
            machine.capabilities if probe.build == "cuda" else machine.gfx * (probe.build == "rocm" and not overridden)
        )
        if not (targets and gpus):
            continue
        detail = f"It has code for {listing(targets)}"
        verdict = passed(f"{detail}.")
        for gpu in gpus:
            if not any(knowledge.runs(target, gpu, machine.driver_cuda) for target in targets):
                too_old = all(version(gpu) < version(knowledge.capability_of(target)) for target in targets)
                cause = "torch-dropped-gpu" if too_old else "torch-too-old-for-gpu"
                cause = "rocm-target" if probe.build == "rocm" else "jetson-build" if machine.jetson else cause
                verdict = blocker(cause, f"{detail}, none of which runs on {gpu}.", **machine.blanks(gpu))
        yield verdict.about(probe.name, (probe.name,))


@rule("framework.operation")
def operation(machine: MachineView) -> Verdicts:
    for probe in machine.facts.results.frameworks:
        backend = probe.build if probe.build in ("cuda", "rocm") else None
        has_gpu = machine.has(backend) if backend else machine.expects("cuda") or machine.expects("rocm")
        failure = probe.failure
        if probe.skipped:
            verdict = skipped(probe.skipped)
        elif probe.ran_on == "gpu" and not failure:
            verdict = passed(f"It ran an operation on {listing(probe.devices) or 'the GPU'}, with the right result.")
        elif failure and failure.step in ("start", "import"):
            verdict = _failed(machine, probe, failure).as_warning(not has_gpu and failure.step == "import")
        elif not (backend and has_gpu):
            verdict = skipped("It has no GPU to run on." if backend else "It is not built for a GPU.")
        elif failure or probe.ran_on == "cpu":
            verdict = _failed(machine, probe, failure or Failure("error", "devices", "It fell back to the CPU."))
        else:
            continue
        yield verdict.about(probe.name, (*_chain(backend), probe.name))


def _failed(machine: MachineView, probe: FrameworkProbe, failure: Failure) -> Verdict:
    whole = replace(failure, message=f"{failure.message}\n{probe.output}")
    verdict = explained(machine, whole, otherwise="framework-failed")
    return replace(
        verdict, detail=" ".join(failure.message.split()), blanks={**verdict.blanks, "framework": probe.name}
    )


def _chain(backend: str | None) -> Chain:
    """A framework's operation runs on the first device."""
    return (*(CUDA if backend == "cuda" else ROCM), f"{backend}:0") if backend else ()
