"""amdgpu and ROCm."""

from trivet.diagnosis import knowledge
from trivet.diagnosis.machine_view import MachineView
from trivet.diagnosis.rules.rule import AMD, ROCM, Verdicts, blocker, listing, passed, rule, skipped, warning


@rule("driver.amdgpu", AMD)
def module(machine: MachineView) -> Verdicts:
    drivers = {gpu.driver for gpu in machine.amd if gpu.driver is not None}
    if not drivers or machine.platform != "linux":
        return
    kernel, running = machine.facts.kernel, machine.facts.system.kernel
    unbuilt = any(module.name == "amdgpu" and running not in module.kernels for module in kernel.dkms or ())
    if "amdgpu" in drivers:
        yield passed("amdgpu drives the GPU.")
        return
    if any("vfio" in driver for driver in drivers):
        cause = "vfio"
    elif "amdgpu" in (kernel.blacklisted or ()) or "nomodeset" in (kernel.parameters or ()):
        cause = "module-blacklisted"
    else:
        cause = "module-not-built" if unbuilt and running else "amdgpu-not-loaded"
    detail = f"The AMD GPU is bound to {listing(sorted(drivers)) or 'no driver'}."
    yield blocker(cause, detail, module="amdgpu").as_warning(not machine.expects("rocm"))


@rule("driver.kfd", ROCM)
def nodes(machine: MachineView) -> Verdicts:
    if not (machine.expects("rocm") and machine.facts.nodes is not None and machine.platform == "linux"):
        return
    render = [node for node in machine.nodes("/dev/dri/renderD") if node.driver in ("amdgpu", None)]
    needed = [*machine.nodes("/dev/kfd"), *([] if any(node.usable for node in render) else render)]
    if machine.lacks_node("/dev/kfd") or not render:
        cause = "amd-container" if machine.facts.system.container else "amdgpu-not-loaded"
        yield blocker(cause, f"There is no {'/dev/kfd' if render else '/dev/kfd with a render node'}.")
    elif closed := [node for node in needed if node.usable is False]:
        detail = f"This process can't open {listing(node.path for node in closed)}."
        yield blocker("amd-permissions", detail, group=closed[0].group != "root" and closed[0].group, gid=closed[0].gid)
    else:
        yield passed("This process can open /dev/kfd and a render node.")


@rule("toolchain.rocm", ROCM)
def installation(machine: MachineView) -> Verdicts:
    if found := machine.facts.rocm:
        yield passed(listing(f"ROCm {each.version or 'unknown'} at {each.path}" for each in found) + ".")
    elif found is not None and machine.amd and not machine.devices("rocm"):
        absent = "ROCm is not installed."
        yield blocker("rocm-missing", absent) if machine.expects("rocm") else passed(f"{absent} Vulkan needs none.")


@rule("toolchain.gfx-override", ROCM)
def override(machine: MachineView) -> Verdicts:
    if not ((overridden := _overridden_gfx(machine)) and machine.gfx):
        return
    detail = f"HSA_OVERRIDE_GFX_VERSION presents {listing(machine.gfx)} as {overridden}."
    if any(gfx[:-2] == overridden[:-2] for gfx in machine.gfx):
        yield passed(detail)
    else:
        yield blocker("rocm-override", detail, **machine.blanks(machine.gfx[0]))


@rule("toolchain.gfx", ROCM)
def target(machine: MachineView) -> Verdicts:
    """Check the GPU against ROCm's prebuilt libraries. Kernels that are compiled locally may run even so."""
    for rocm in (machine.facts.rocm or ())[:1]:
        targets, name = rocm.targets or knowledge.rocm_targets(rocm.version), f"ROCm {rocm.version or ''}".strip()
        for gfx in machine.gfx:
            if not targets:
                verdict = skipped(f"Which GPUs {name} supports is unknown.")
            elif any(knowledge.runs(target, _overridden_gfx(machine) or gfx) for target in targets):
                verdict = passed(f"{name} supports {_overridden_gfx(machine) or gfx}.")
            else:  # A release has code for more GPUs than it lists, so a miss in the list is only a warning.
                detail = f"{name} has libraries for {listing(targets)}, and the GPU is {gfx}."
                verdict = blocker("rocm-target", detail, **machine.blanks(gfx)).as_warning(not rocm.targets)
            yield verdict.about(gfx)


@rule("toolchain.integrated-gpu", ROCM)
def integrated(machine: MachineView) -> Verdicts:
    chosen = {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & set(machine.facts.variables)
    extra = [gpu.gfx for gpu in machine.amd if gpu.gfx and gpu.gfx not in machine.gfx]
    if machine.facts.rocm and extra and not chosen:
        yield warning("rocm-integrated", f"ROCm sees the integrated {listing(extra)} beside {listing(machine.gfx)}.")


def _overridden_gfx(machine: MachineView) -> str | None:
    numbers = knowledge.version(machine.facts.variables.get("HSA_OVERRIDE_GFX_VERSION"))
    return "gfx{}{:x}{:x}".format(*numbers) if len(numbers) == 3 else None
