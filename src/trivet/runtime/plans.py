"""Choosing among an artifact's plans."""

import shlex

from trivet.artifact import Artifact, Plan
from trivet.errors import ArtifactError
from trivet.runtime.device import DeviceInfo
from trivet.runtime.signature import Shapes, format_shape


def missing_plan(artifact: Artifact, device: DeviceInfo) -> str | None:
    """Why the device can run none of the artifact's plans, if so: an objection for `open_device`."""
    return None if _runnable(artifact, device) else _explain(artifact, device, {})


def best_plan(artifact: Artifact, device: DeviceInfo, shapes: Shapes) -> Plan:
    for plan in _runnable(artifact, device):
        if all(spec.shape == shapes[spec.name] for spec in plan.inputs):
            return plan
    raise ArtifactError(_explain(artifact, device, shapes))


def _runnable(artifact: Artifact, device: DeviceInfo) -> list[Plan]:
    """Best first."""
    return [plan for target in device.targets for plan in artifact.plans if plan.isa == target.isa]


def _explain(artifact: Artifact, device: DeviceInfo, shapes: Shapes) -> str:
    """Say what was wanted, what the artifact holds, and how to build one that has both."""
    wanted = f"{device.name} ({device.targets[0].isa})"
    if shapes:
        wanted += " with " + ", ".join(f"{name!r} {format_shape(shape)}" for name, shape in shapes.items())
    held = "; ".join(map(_describe, artifact.plans)) or "none"

    command = ["trivet", "compile", "MODEL.onnx", "-o", "MODEL.trivet"]
    for target in dict.fromkeys([*(plan.target for plan in artifact.plans), device.targets[0].name]):
        command += ["--target", target]
    example = next(iter(artifact.plans), None)
    sizes = {**{spec.name: spec.shape for spec in (example.inputs if example else ())}, **shapes}
    for spec in artifact.inputs:
        if sizes.get(spec.name, spec.shape) != spec.shape:
            command += ["--shape", f"{spec.name}={','.join(map(str, sizes[spec.name]))}"]
    if example and example.precision:
        command += ["--precision", example.precision]
    return f"The artifact has no plan for {wanted}. Its plans: {held}. Rebuild it with `{shlex.join(command)}`."


def _describe(plan: Plan) -> str:
    target = plan.target if plan.target == plan.isa else f"{plan.target} ({plan.isa})"
    shapes = ", ".join(f"{spec.name!r} {format_shape(spec.shape)}" for spec in plan.inputs)
    return f"{target} with {shapes}" if shapes else target
