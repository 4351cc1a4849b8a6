"""The Vulkan loader and its drivers. Many healthy machines have neither, so that is a fault only where required."""

from trivet.diagnosis.machine_view import MachineView
from trivet.diagnosis.rules.rule import Chain, Verdicts, blocker, listing, passed, rule, skipped


def chain(machine: MachineView) -> Chain:
    """Vulkan depends on the vendor's kernel module, unless there is another vendor's GPU to fall back on."""
    vendors = {gpu.vendor for gpu in machine.gpus if gpu.vendor}
    return (*(vendors if len(vendors) == 1 else ()), "gpu", "vulkan")


@rule("driver.vulkan-override", ("vulkan",))
def override(machine: MachineView) -> Verdicts:
    vulkan = machine.facts.vulkan
    if not (name := vulkan.override) or vulkan.icds is None:
        return
    detail = f"{name} is {machine.facts.variables.get(name, 'set')!r}"
    manifest = next((icd.manifest for icd in vulkan.hidden if icd.found and not icd.software), None)
    usable = [icd for icd in vulkan.icds if icd.library and icd.found is not False]
    if not usable:
        verdict = blocker("vulkan-override", f"{detail}, where there is no driver.", variable=name, manifest=manifest)
        yield verdict.as_warning(not (machine.has("vulkan") or machine.expects("vulkan")))
    elif manifest and machine.has("vulkan") and all(icd.software for icd in usable):
        verdict = blocker("vulkan-override", f"{detail}, which runs on the CPU.", variable=name, manifest=manifest)
        yield verdict.as_warning(not machine.expects("vulkan"))
    else:
        yield passed(f"{detail}.")


@rule("driver.vulkan-loader", ("gpu", "vulkan"))
def loader(machine: MachineView) -> Verdicts:
    if machine.facts.vulkan.loader:
        yield passed("The Vulkan loader is installed.")
    elif machine.facts.vulkan.loader is False:
        absent = "The Vulkan loader is not installed."
        yield blocker("vulkan-loader", absent) if machine.expects("vulkan") else skipped(absent)


@rule("driver.vulkan-drivers")
def drivers(machine: MachineView) -> Verdicts:
    vulkan, system = machine.facts.vulkan, machine.facts.system
    if vulkan.icds is None or not vulkan.loader or not machine.has("vulkan"):
        return
    working = [icd.manifest for icd in vulkan.icds if icd.library and icd.found is not False and not icd.software]
    broken = [icd.manifest for icd in vulkan.icds if not icd.library or icd.found is False]
    granted = machine.facts.variables.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")
    served = any(not device.software for device in machine.devices("vulkan"))
    render = machine.nodes("/dev/dri/renderD")
    if served or (working and not machine.probe("vulkan")):
        verdict = passed(
            f"Drivers: {listing(manifest.rpartition('/')[2] for manifest in working) or 'one of its own'}."
        )
    elif system.wsl:
        verdict = blocker("wsl-vulkan", "No Vulkan driver serves the GPU.")
    elif system.container and machine.nvidia and not {"all", "graphics"} & set(granted):
        verdict = blocker("container-capabilities", "NVIDIA_DRIVER_CAPABILITIES does not include graphics.")
    elif broken and not working:
        verdict = blocker("vulkan-broken-icd", f"No library is found for {listing(broken)}.")
    elif any("nvidia" in manifest for manifest in working) and system.container:
        verdict = blocker("vulkan-egl", "NVIDIA's manifest is there, and its driver gives no device.")
    elif working and not machine.nvidia and render and all(node.usable is False for node in render):
        verdict = blocker("amd-permissions", "This process can't open a render node.", gid=render[0].gid)
    else:
        verdict = blocker("vulkan-no-driver", "No Vulkan driver serves the GPU.")
    yield verdict.as_warning(not machine.expects("vulkan")).about("", chain(machine))
