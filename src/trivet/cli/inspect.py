"""`trivet inspect`."""

from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from trivet import api
from trivet.cli import display, options, shapes
from trivet.errors import ArtifactError
from trivet.runtime import open_device
from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.signature import Variant, format_shape
from trivet.targets import named


def inspect(
    model: options.Model,
    targets: options.Targets = None,
    device: options.Device = "auto",
    shape: options.Shapes = None,
    value: options.Values = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    source: Annotated[bool, Option("--source", help="Show the generated code too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show inputs, outputs, targets, kernels, what fused, and memory.

    An ONNX model is compiled first. With an artifact, the options choose among its plans.
    """
    options.check_destination(targets, device)
    loaded, variants = api.read(model), shapes.parse_variants(shape)
    values = shapes.parse_values(loaded.inputs, value)
    if isinstance(loaded, Artifact):
        api.check_artifact(loaded, precision, keep_fp32 or ())
        artifact, plans = loaded, _choose_plans(loaded, targets, device, variants, values)
    else:
        chosen = [named(name) for name in targets] if targets else [api.device_target(device)]
        completed = [shapes.complete(loaded, known, leave=loaded.deciding) for known in variants]
        artifact = api.build(loaded, chosen, completed, precision, keep_fp32=keep_fp32 or (), values=values)
        plans = list(artifact.plans)
    if as_json:
        document = _signature(artifact) | {"buckets": artifact.buckets, "plans": [plan_json(plan) for plan in plans]}
        if source:
            document["sources"] = {
                each.binary: artifact.sources[each.binary] for plan in plans for each in plan.launches
            }
        display.print_json(document)
        return
    display.print_table(
        ["Tensor", "Name", "Type", "Shape"],
        (
            (role, spec.name, spec.dtype, format_shape(spec.shape))
            for role, specs in (("input", artifact.inputs), ("output", artifact.outputs))
            for spec in specs
        ),
    )
    for axis, sizes in artifact.buckets.items():
        print(f"Buckets of {display.plain(axis)}: {', '.join(map(str, sizes))}")
    for plan in plans:
        _print_plan(plan)
        if source:
            _print_sources(artifact, plan)


def plan_json(plan: Plan) -> dict[str, Any]:
    """A plan as JSON shows it."""
    return {
        "target": plan.target,
        "isa": plan.isa,
        "precision": plan.precision,
        "keep_fp32": plan.keep_fp32,
        **_signature(plan),
        "values": {name: display.flat(array) for name, array in Variant.of(plan).values.items()},
        "arena_bytes": plan.arena_bytes,
        "live_bytes": plan.live_bytes,
        "weight_bytes": sum(plan.weights.values()),
        "kernels": [display.launch_json(launch) for launch in plan.launches],
    }


def _signature(owner: Artifact | Plan) -> dict[str, Any]:
    return {"inputs": [asdict(spec) for spec in owner.inputs], "outputs": [asdict(spec) for spec in owner.outputs]}


def _choose_plans(
    artifact: Artifact,
    targets: list[str] | None,
    device: str,
    variants: list[shapes.Shapes],
    values: list[shapes.Values],
) -> list[Plan]:
    plans = [plan for plan in artifact.plans if not targets or plan.target in targets]
    if device != "auto":
        with closing(open_device(device)) as opened:
            plans = [plan for plan in plans if any(plan.isa == target.isa for target in opened.info.targets)]
    plans = [plan for plan in plans if any(shapes.fits(plan, known, each) for known in variants for each in values)]
    if not plans:
        held = "".join(f"\n  {display.describe_plan(plan)}" for plan in artifact.plans)
        raise ArtifactError(f"No plan of this artifact fits the options. It holds:{held}")
    return plans


def _print_plan(plan: Plan) -> None:
    print(f"\n{display.describe_plan(plan)} ({display.size(plan.live_bytes)} alive at most), ", end="")
    print(f"{display.size(sum(plan.weights.values()))} of weights")
    display.print_table(
        [">#", "Template", "Size", ">Grid", ">Threads", "Schedule", "Fused"],
        (
            (index, each.template, each.summary, each.grid, each.threads, each.schedule, display.fused(each.ops))
            for index, each in enumerate(plan.launches)
        ),
    )


def _print_sources(artifact: Artifact, plan: Plan) -> None:
    users: dict[str, list[str]] = {}
    for index, launch in enumerate(plan.launches):
        users.setdefault(launch.binary, []).append(f"#{index}")
    for binary, launches in users.items():
        print(f"\n// Launched as {', '.join(launches)}\n{artifact.sources[binary]}")
