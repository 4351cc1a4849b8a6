"""Variables, limits and modes that keep a process from a working GPU."""

import re
from itertools import takewhile

from trivet.diagnosis.facts import Gpu
from trivet.diagnosis.machine_view import MachineView, label
from trivet.diagnosis.rules.rule import CUDA, ROCM, Verdict, Verdicts, blocker, listing, passed, rule, warning

_DEBUGGING = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_CACHE_DISABLE",
    "HIP_LAUNCH_BLOCKING",
    "AMD_SERIALIZE_KERNEL",
)
_RDMA_BYTES = 1 << 30


@rule("toolchain.visible-devices")
def visible_devices(machine: MachineView) -> Verdicts:
    variables = machine.facts.variables
    if (machine.has("cuda") or not machine.amd) and "CUDA_VISIBLE_DEVICES" in variables:
        verdict = _selection("CUDA_VISIBLE_DEVICES", variables["CUDA_VISIBLE_DEVICES"], machine.nvidia)
        yield verdict.as_warning(machine.facts.gpus is not None and not machine.has("cuda")).about("cuda", CUDA)
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", *([] if machine.nvidia else ["CUDA_VISIBLE_DEVICES"])):
        if machine.amd and name in variables:
            verdict = _selection(name, variables[name], machine.amd)
            yield verdict.as_warning(not machine.expects("rocm")).about(name.lower().partition("_")[0], ROCM)


def _selection(name: str, value: str, gpus: list[Gpu]) -> Verdict:
    """The driver reads the list up to the first entry that names no device."""
    count = sum(gpu.index is not None for gpu in gpus) or None

    def exists(entry: str) -> bool:
        number = re.match(r"\+?\d{1,9}", entry)
        return int(number[0]) < (count or 1 << 30) if number else entry.startswith(("GPU-", "MIG-"))

    entries = [entry.strip() for entry in value.rstrip(",").split(",")]
    usable = list(takewhile(exists, entries))
    detail = f"{name} is {value!r}" + (
        f", and there {'is 1 GPU' if count == 1 else f'are {count} GPUs'}." if count else "."
    )
    if not usable:
        return blocker("devices-hidden", detail, variable=name)
    return warning("devices-misnamed", detail, variable=name) if usable != entries else passed(detail)


@rule("toolchain.variables")
def debugging(machine: MachineView) -> Verdicts:
    if machine.has("cuda") or machine.has("rocm"):
        if names := listing(name for name in _DEBUGGING if machine.facts.variables.get(name, "0") not in ("0", "")):
            yield warning("debug-variable", f"Set: {names}.", variable=names)
        else:
            yield passed("No debugging variable is set.")


@rule("toolchain.locked-memory")
def locked_memory(machine: MachineView) -> Verdicts:
    limit = machine.facts.system.locked_memory
    if limit is None or not (machine.has("cuda") or machine.has("rocm")):
        return
    detail = "Locked memory is not limited" if limit < 0 else f"Locked memory is limited to {limit >> 10:,} KiB"
    if 0 <= limit < _RDMA_BYTES and "ib_uverbs" in (machine.facts.kernel.modules or ()):
        yield warning("locked-memory", f"{detail}, on a machine with RDMA.")
    else:
        yield passed(f"{detail}." if limit < 0 else f"{detail}, which matters only for RDMA.")


@rule("toolchain.address-space", CUDA)
def address_space(machine: MachineView) -> Verdicts:
    limit, probe = machine.facts.system.address_space, machine.probe("cuda")
    if limit is not None and limit >= 0 and machine.has("cuda"):
        refused = probe and probe.failure and probe.failure.status in (2, 304)
        yield blocker("address-space", f"Virtual memory is limited to {limit >> 20:,} MiB.").as_warning(not refused)


@rule("runtime.mode", CUDA)
def mode(machine: MachineView) -> Verdicts:
    gpus = [gpu for gpu in machine.nvidia if gpu.compute_mode or gpu.mig]
    if closed := [gpu for gpu in gpus if gpu.compute_mode == "prohibited"]:
        detail = f"The compute mode of {listing(map(label, closed))} is 'prohibited'."
        yield blocker("device-busy", detail).as_warning(len(closed) < len(gpus))
    elif gpus and all(gpu.mig for gpu in gpus) and machine.failed("cuda"):
        yield blocker("mig", "MIG is on, and CUDA finds no instance.")
