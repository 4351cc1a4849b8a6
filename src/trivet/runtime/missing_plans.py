"""Why an artifact has no plan for a device or a run, and the command that would add one."""

from collections.abc import Iterable

from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.artifact.extents import misfit
from trivet.runtime.artifact.symbols import named_sizes
from trivet.runtime.device import DeviceInfo
from trivet.runtime.faults import keep_fp32_flags
from trivet.runtime.plans import compiled_for, fixed_axes, most_arguments, preference, runnable
from trivet.runtime.signature import Shapes, Variant
from trivet.support import system
from trivet.targets import cpu


def missing_plan(artifact: Artifact, device: DeviceInfo) -> str | None:
    """Why the device can run none of the artifact's plans, or None if it can run one."""
    if runnable(artifact, device):
        return None
    if plans := compiled_for(artifact, device):
        return (
            f"A kernel of this model takes {min(map(most_arguments, plans))} buffers, and {device.name} "
            f"({device.description}) can bind only {device.most_arguments}. Use another device, such as 'cpu'."
        )
    return explain_missing_plan(artifact, device, Variant({}))


def explain_missing_plan(artifact: Artifact, device: DeviceInfo, variant: Variant) -> str:
    """Say what was wanted, what the artifact holds, and how to build one that has both."""
    wanted = f"{device.name} ({device.targets[0].isa})"
    if any(plan.states for plan in artifact.plans):  # A language model, whose shapes are not the user's to give.
        held = ", ".join(dict.fromkeys(map(_target_of, artifact.plans)))
        return (
            f"The artifact has no plan for {wanted}, but only for {held}. "
            f"Compile the language model again, with `{system.command_line(_target_flags(artifact, device))}`."
        )
    ranged = (plan for plan in artifact.plans if plan.axes)
    largest = max(ranged, key=lambda plan: (plan.values == variant.recorded, preference(plan)), default=None)
    if variant.shapes:
        wanted += f" with {variant}"
        if largest and (reason := misfit(largest, variant.shapes)):
            wanted += f": {reason}"
    held = "; ".join(map(_describe, artifact.plans)) or "none"
    command = _rebuild_command(artifact, device, variant, largest)
    return f"The artifact has no plan for {wanted}. Its plans: {held}. Rebuild it with `{command}`."


def _rebuild_command(artifact: Artifact, device: DeviceInfo, variant: Variant, largest: Plan | None) -> str:
    words = ["trivet", "compile", "MODEL.onnx", "-o", "MODEL.trivet", *_target_flags(artifact, device)]
    example = largest or next(iter(artifact.plans), None)
    variant = Variant.of(example) if example and not variant.shapes else variant
    words += _shape_flags(artifact, variant, largest)
    fixed = {axis.name for axis in fixed_axes(artifact.plans)}
    for axis, sizes in artifact.buckets.items():
        wanted = (size for name, size in named_sizes(artifact.inputs, variant.shapes) if name == axis and name in fixed)
        words += ["--bucket", _option(axis, sorted({*sizes, *wanted}))]
    if example and example.quantize:
        words += ["--quantize", example.quantize]
    if example and example.precision:
        words += ["--precision", example.precision]
        return f"{system.command_line(words)} {keep_fp32_flags(example.keep_fp32)}".rstrip()
    return system.command_line(words)


def _shape_flags(artifact: Artifact, variant: Variant, largest: Plan | None) -> list[str]:
    """They keep the artifact's plans, and enlarge `--max-shape` if more room would help, or else add an exact plan."""
    capacities = room = None
    if largest and any(axis.name not in artifact.buckets for axis in largest.axes):
        capacities = (room := _room_for(largest, variant)) or Variant.of(largest).shapes
    alike = (plan for plan in artifact.plans if {value.name for value in plan.values} == {*variant.values})
    kept = [] if artifact.buckets else [plan for plan in alike if plan.values or not plan.axes]
    variants = [*map(Variant.of, kept), *[variant] * bool(variant.values or not room)]
    variants = list({each.key: each for each in variants}.values())
    exact = variants if not room or any(not plan.axes for plan in kept) else []
    shapes = [("--max-shape", capacities or {}), *(("--shape", each.shapes) for each in exact)]
    words = []
    for name, declared in ((spec.name, spec.shape) for spec in artifact.inputs):
        if name in variant.values:
            words += [x for each in variants for x in ("--value", _option(name, each.values[name].ravel().tolist()))]
        else:
            given = ((flag, each[name]) for flag, each in shapes if each.get(name, declared) != declared)
            words += [x for flag, shape in given for x in (flag, _option(name, shape))]
    return words


def _target_flags(artifact: Artifact, device: DeviceInfo) -> list[str]:
    """The artifact's targets and the device's.

    What `cpu` means depends on the machine that compiles. For a CPU with no plan that may be another machine, so each
    CPU is then named in full. This one's last target is its architecture, which stands for its common level too.
    """
    names = [*(plan.target for plan in artifact.plans), device.targets[0].name]
    if device.backend == "cpu" and not compiled_for(artifact, device):
        names = [cpu.name_anywhere(x.isa) if x.target.startswith("cpu") else x.target for x in artifact.plans]
        names.append(cpu.name_anywhere(device.targets[-1].isa))
    return [word for name in dict.fromkeys(names) for word in ("--target", name)]


def _room_for(plan: Plan, variant: Variant) -> Shapes | None:
    """The plan's capacities, raised to the variant's shapes. None if the plan would refuse them for another reason."""
    capacities, shapes = Variant.of(plan).shapes, variant.shapes
    if any(len(shapes[name]) != len(shape) for name, shape in capacities.items()):
        return None
    room = {name: tuple(map(max, shape, shapes[name])) for name, shape in capacities.items()}
    for axis in plan.axes:
        sizes = {shapes[name][position] for name, position in axis.places}
        if len(sizes) > 1 or min(sizes) < axis.least or (axis.fixed_by and sizes != {axis.most}):
            return None
    return room if room != capacities or variant.axes or not misfit(plan, shapes) else None


def _option(name: str, numbers: Iterable[object]) -> str:
    return f"{name}={','.join(map(str, numbers))}"


def _target_of(plan: Plan) -> str:
    return plan.target if plan.target == plan.isa else f"{plan.target} ({plan.isa})"


def _describe(plan: Plan) -> str:
    return f"{_target_of(plan)} with {Variant.of(plan)}" if plan.inputs else _target_of(plan)
