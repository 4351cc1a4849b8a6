"""Choosing among an artifact's plans: those that a device runs, and that serve a run."""

from collections.abc import Iterable
from dataclasses import replace

from trivet.runtime.artifact import Artifact, Axis, Plan, tensor_bytes
from trivet.runtime.artifact.extents import misfit
from trivet.runtime.device import DeviceInfo
from trivet.runtime.signature import Variant


def serves(plan: Plan, variant: Variant) -> bool:
    """Whether the plan can run the variant's shapes or, if that has axes, has room for them."""
    if plan.values and not {*plan.values} <= {*variant.recorded}:
        return False
    if variant.axes:  # Its shapes are capacities, which need not be valid together.
        return bool(plan.axes) and not misfit(replace(plan, guards=()), variant.shapes)
    return not misfit(plan, variant.shapes)


def preference(plan: Plan) -> tuple[bool, int]:
    """Sorts the plans that were compiled ahead: the exact ones first, and then the smallest."""
    return bool(plan.axes), sum(map(tensor_bytes, plan.inputs))


def fixed_axes(plans: Iterable[Plan]) -> list[Axis]:
    """The axes that a node has fixed. One that another plan leaves open is only a branch on its size."""
    axes = [axis for plan in plans for axis in plan.axes]
    varying = {place for axis in axes if axis.least < axis.most for place in axis.places}
    return [axis for axis in axes if axis.fixed_by and varying.isdisjoint(axis.places)]


def runnable(artifact: Artifact, device: DeviceInfo) -> list[Plan]:
    """The plans that the device can run, best first."""
    most = device.most_arguments
    return [plan for plan in compiled_for(artifact, device) if most is None or most_arguments(plan) <= most]


def compiled_for(artifact: Artifact, device: DeviceInfo) -> list[Plan]:
    plans = sorted(artifact.plans, key=preference) if any(plan.axes for plan in artifact.plans) else artifact.plans
    return [plan for target in device.targets for plan in plans if plan.isa == target.isa]


def most_arguments(plan: Plan) -> int:
    return max((len(launch.arguments) for launch in plan.launches), default=0)
