"""Choosing among an artifact's plans."""

import shlex
from collections.abc import Iterable

from trivet.errors import ArtifactError
from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.device import DeviceInfo
from trivet.runtime.signature import Variant


def missing_plan(artifact: Artifact, device: DeviceInfo) -> str | None:
    """Why the device can run none of the artifact's plans, or None if it can run one."""
    return None if runnable(artifact, device) else _explain(artifact, device, Variant({}))


def plans_for(artifact: Artifact, device: DeviceInfo, variant: Variant) -> list[Plan]:
    """The plans of this variant that the device can run, best first. Raises ArtifactError if there are none."""
    if plans := [plan for plan in runnable(artifact, device) if Variant.of(plan).key == variant.key]:
        return plans
    raise ArtifactError(_explain(artifact, device, variant))


def runnable(artifact: Artifact, device: DeviceInfo) -> list[Plan]:
    """The plans that the device can run, best first."""
    return [plan for target in device.targets for plan in artifact.plans if plan.isa == target.isa]


def _explain(artifact: Artifact, device: DeviceInfo, variant: Variant) -> str:
    """Say what was wanted, what the artifact holds, and how to build one that has both."""
    wanted = f"{device.name} ({device.targets[0].isa})"
    if variant.shapes:
        wanted += f" with {variant}"
    held = "; ".join(map(_describe, artifact.plans)) or "none"

    command = ["trivet", "compile", "MODEL.onnx", "-o", "MODEL.trivet"]
    for target in dict.fromkeys([*(plan.target for plan in artifact.plans), device.targets[0].name]):
        command += ["--target", target]
    example = next(iter(artifact.plans), None)
    variant = Variant.of(example) if example and not variant.shapes else variant
    for spec in artifact.inputs:
        if spec.name in variant.values:
            command += ["--value", _option(spec.name, variant.values[spec.name].ravel().tolist())]
        elif variant.shapes.get(spec.name, spec.shape) != spec.shape:
            command += ["--shape", _option(spec.name, variant.shapes[spec.name])]
    for axis, sizes in artifact.buckets.items():
        command += ["--bucket", _option(axis, sizes)]
    if example and example.precision:
        command += ["--precision", example.precision]
        command += [word for node in example.keep_fp32 for word in ("--keep-fp32", node)]
    return f"The artifact has no plan for {wanted}. Its plans: {held}. Rebuild it with `{shlex.join(command)}`."


def _option(name: str, numbers: Iterable[object]) -> str:
    return f"{name}={','.join(map(str, numbers))}"


def _describe(plan: Plan) -> str:
    target = plan.target if plan.target == plan.isa else f"{plan.target} ({plan.isa})"
    return f"{target} with {Variant.of(plan)}" if plan.inputs else target
