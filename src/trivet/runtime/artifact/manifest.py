"""`manifest.json`: reading it into typed records, and checking that its plans keep within their buffers."""

import contextlib
import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivet.runtime.artifact.extents import OPERATIONS
from trivet.runtime.artifact.plan import ALIGNMENT, RANDOM_BYTES, Launch, Plan, Size, TensorSpec
from trivet.runtime.artifact.ports import Ports, tensors_of
from trivet.runtime.artifact.sizing import LAUNCH_LIMIT, check_maps
from trivet.runtime.artifact.weights import DTYPES
from trivet.support import records
from trivet.support.extras import numpy_type
from trivet.targets import Target, TensorMap, vulkan
from trivet.targets.tensor_map import ITEMSIZES, SWIZZLE_BYTES

FORMAT = "trivet"
OLDEST_VERSION, VERSION = 3, 4

_RENAMED_SINCE_3 = {
    "lodged": "output_offsets",
    "lodged_inputs": "input_offsets",
    "row_obstacle": "why_unbatchable",
    "row_recipe": "row_fingerprint",
    "follows": "depends_on",
    "overlaps": "dependent_launch",
}
_ADDED_SINCE_3 = ["assertions", "axes", "formulas", "guards", "output_extents", "extent_words"]
_ADDED_SINCE_3 += ["measures", "checks", "stages"]
_MAX_RANK = 64  # NumPy's limit.
_SIGNED_FIELDS = ".lower", ".upper", ".bounds", ".extent_words", ".keys"  # Only the items of these may be negative.


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    plans: tuple[Plan, ...]
    buckets: dict[str, tuple[int, ...]]
    checksums: dict[str, str]  # The SHA-256 of every other member.
    ports: Ports | None


def tensor_bytes(spec: TensorSpec) -> int:
    """The size of one of a plan's inputs or outputs."""
    return math.prod(map(int, spec.shape)) * numpy_type(spec.dtype).itemsize


def parse(document: dict[str, Any], *, foreign: bool = True) -> Manifest:
    """Raise ValueError, naming the field, unless the JSON value has exactly the fields and types of a manifest.

    Checking each number is most of a warm load's time. So one that this very source wrote has only its types checked.
    """
    with contextlib.suppress(KeyError, TypeError):  # Decoding will name what is malformed.
        _migrate(document)
    manifest = records.decode(document, Manifest, "manifest")
    for path, stored, fields in records.walk(document, manifest, "manifest") if foreign else ():
        field = path.rpartition("[")[0]
        signed = field.endswith(_SIGNED_FIELDS) or (field.endswith(".measures") and path.endswith((".least", ".most")))
        if isinstance(stored, dict):
            if odd := stored.keys() ^ fields:
                raise ValueError(f"{path} has a missing or unknown field, {min(odd)!r:.80}")
        elif field.endswith(".operands"):  # These may be any number.
            continue
        elif not -(2**63) <= stored < 2**63 or (stored < 0 and not signed):
            raise ValueError(f"{path} is out of range")
    return manifest


def _migrate(document: dict[str, Any]) -> None:
    """Bring the fields of version 3 up to date."""
    if document["version"] == 3:
        document["ports"] = None
        for plan in document["plans"]:
            plan |= {name: [] for name in _ADDED_SINCE_3} | {"quantize": None}
            for record in plan, *plan["launches"]:
                record |= {new: record.pop(old) for old, new in _RENAMED_SINCE_3.items() if old in record}
            for launch in plan["launches"]:
                launch["cliffs"] = []
            for tensor_map in (each for launch in plan["launches"] for each in launch["maps"]):
                tensor_map["dtype"] = "float16"


def check(manifest: Manifest, binaries: Container[str], weight_bytes: Mapping[str, int], whole: bool) -> None:
    """Raise ValueError if a plan does not fit the signature, or would use memory or code that is not there.

    An artifact that is not `whole` may lack weights.
    """
    for spec in manifest.inputs + manifest.outputs:
        if spec.dtype not in DTYPES:
            raise ValueError(f"{spec.name!r} has the unknown type {spec.dtype!r}")
    ports = manifest.ports
    if ports and (tensors_of(ports.inputs), tensors_of(ports.outputs)) != (manifest.inputs, manifest.outputs):
        raise ValueError("its ports differ from its inputs or outputs")
    for plan in manifest.plans:
        where = f"the plan for {plan.target!r}"
        _check_signature(plan, manifest, where)
        _check_plan(plan, where)
        _check_axes(plan, where)
        _check_extents(plan, where)
        _check_stages(plan, where)
        buffers = {
            "input": {spec.name: tensor_bytes(spec) for spec in plan.inputs},
            "output": {spec.name: tensor_bytes(spec) for spec in plan.outputs},
            "weight": weight_bytes,
            "state": plan.states,
            "arena": {"": plan.arena_bytes},
            "counters": {"": plan.counter_bytes},
            "faults": {"": plan.fault_bytes},
            "extents": {"": 8 * len(plan.extent_words)},
            "measures": {"": plan.measure_bytes},
            "random": {"": RANDOM_BYTES},
        }
        for index, launch in enumerate(plan.launches):
            _check_launch(plan, index, binaries, f"launch {index} of {where}")
            _check_arguments(launch, buffers, f"launch {index} of {where}", whole)


def _check_signature(plan: Plan, manifest: Manifest, where: str) -> None:
    specs, declared = plan.inputs + plan.outputs, manifest.inputs + manifest.outputs
    if [(spec.name, spec.dtype) for spec in specs] != [(spec.name, spec.dtype) for spec in declared]:
        raise ValueError(f"{where} differs from the model in its inputs or outputs")
    for spec in specs:
        if any(isinstance(size, str) for size in spec.shape):
            raise ValueError(f"{where} has a symbol where it needs a size")
        # NumPy refuses even an empty array if its other axes are too large.
        if len(spec.shape) > _MAX_RANK or math.prod(int(size) or 1 for size in spec.shape) >= 2**56:
            raise ValueError(f"{spec.name!r} has an impossible shape")
    if [value.name for value in plan.values] != [value.name for value in manifest.plans[0].values]:
        raise ValueError("its plans have values for different inputs")


def _check_plan(plan: Plan, where: str) -> None:
    input_bytes = {spec.name: tensor_bytes(spec) for spec in plan.inputs}
    for value in plan.values:
        if len(value.data) != 2 * input_bytes.get(value.name, -1) or re.search("[^0-9a-f]", value.data):
            raise ValueError(f"{where} has a malformed value for {value.name!r}")
    integers = {spec.name for spec in plan.inputs if "int" in spec.dtype}
    if not all(indices.name in integers and indices.sizes for indices in plan.indices):
        raise ValueError(f"{where} has malformed indices")
    if any(len(each.bounds) != 2 * (each.kind == "index") for each in plan.assertions):
        raise ValueError(f"{where} has a malformed assertion")
    for offsets, specs in (plan.input_offsets, plan.inputs), (plan.output_offsets, plan.outputs):
        ends = [at + tensor_bytes(spec) for at, spec in zip(offsets, specs, strict=False) if at is not None]
        if len(offsets) not in (0, len(specs)) or max(ends, default=0) > plan.arena_bytes:
            raise ValueError(f"{where} has an input or output outside its arena")


def _check_axes(plan: Plan, where: str) -> None:
    capacities = {(spec.name, i): int(size) for spec in plan.inputs for i, size in enumerate(spec.shape)}
    for axis in plan.axes:
        sizes = [capacities.pop(place, -1) for place in axis.places]  # No place may belong to two axes.
        if not axis.least <= axis.most <= min(sizes, default=-1):
            raise ValueError(f"{where} has an axis, {axis.name!r:.80}, that its inputs lack or have no room for")
    if plan.output_extents and list(map(len, plan.output_extents)) != [len(spec.shape) for spec in plan.outputs]:
        raise ValueError(f"{where} has extents that differ from its outputs in number")


def _check_extents(plan: Plan, where: str) -> None:
    """Each formula is tried on ones, which shows whether its operands are right in number and type."""
    ones: dict[str, float] = {f"e{index}": 1 for index in range(len(plan.axes) + len(plan.measures))}
    for formula in plan.formulas:
        name = f"e{len(ones)}"
        try:
            OPERATIONS[formula.op](*(ones[x] if isinstance(x, str) else type(x)(1) for x in formula.operands))
        except (KeyError, TypeError):
            raise ValueError(f"{where} has a malformed formula for {name}") from None
        ones[name] = 1 if formula.dtype == "int" else 1.0
    for size in _sizes(plan):
        if isinstance(size, str) and not isinstance(ones.get(size), int):
            raise ValueError(f"{where} has the size {size!r:.80}, which is none of its integer extents")


def _check_stages(plan: Plan, where: str) -> None:
    stops, count = [0, *(stage.stop for stage in plan.stages)], len(plan.measures)
    if any(not 0 < x.word < 2**24 or x.least > x.most for x in plan.measures):
        raise ValueError(f"{where} has a malformed measure")
    if any(check.measure >= count for check in plan.checks):
        raise ValueError(f"{where} has a check of a measure that it lacks")
    jumps = [target for stage in plan.stages[:-1] for target in (stage.then, stage.otherwise)]
    sound = (
        stops == sorted(stops) and stops[-1] == len(plan.launches) * bool(count) and bool(plan.stages) == bool(count)
    )
    if not sound or max(jumps, default=-1) >= len(plan.stages) or any(x >= count for y in plan.stages for x in y.needs):
        raise ValueError(f"{where} has malformed stages")


def _sizes(plan: Plan) -> Iterator[Size]:
    yield from (size for stage in plan.stages for size in (stage.when, stage.repeats))
    yield from plan.extent_words
    yield from (size for shape in plan.output_extents for size in shape)
    yield from (guard.holds for guard in plan.guards)
    yield from (bound for assertion in plan.assertions for bound in assertion.bounds)
    for launch in plan.launches:
        yield from (launch.grid, launch.flops, launch.traffic_bytes)
        yield from (size for tensor_map in launch.maps for size in tensor_map.row)


def _check_launch(plan: Plan, index: int, binaries: Container[str], where: str) -> None:
    launch = plan.launches[index]
    if launch.binary not in binaries:
        raise ValueError(f"{where} needs a binary that is missing")
    if not (launch.entry.isascii() and launch.entry.isidentifier()):
        raise ValueError(f"{where} has a malformed entry")
    if any(earlier >= index for earlier in launch.depends_on):
        raise ValueError(f"{where} follows a launch that is not before it")
    grid = launch.grid if isinstance(launch.grid, int) else 0  # `Sizer` checks what depends on a run's size.
    if max(grid, launch.threads, launch.shared_bytes) >= LAUNCH_LIMIT:
        raise ValueError(f"{where} is too large")
    if launch.maps and not plan.isa.startswith("sm_"):
        raise ValueError(f"{where} has a tensor map, which only CUDA kernels take")
    for tensor_map in launch.maps:
        _check_map(tensor_map, launch, where)
    if profile := vulkan.named(plan.isa):
        _check_bindings(launch, profile, where)


def _check_arguments(launch: Launch, buffers: Mapping[str, Mapping[str, int]], where: str, whole: bool) -> None:
    for argument in launch.arguments:
        size = buffers[argument.space].get(argument.key)
        if size is None and argument.space == "weight" and not whole:
            continue
        if size is None:
            raise ValueError(f"{where} needs the {argument.space} {argument.key!r}, which is missing")
        if argument.offset + argument.nbytes > size:
            raise ValueError(f"{where} has an argument outside its {argument.space} buffer")
        if argument.offset % ALIGNMENT:
            raise ValueError(f"{where} has a misaligned argument")


def _check_map(tensor_map: TensorMap[Size], launch: Launch, where: str) -> None:
    """The driver checks its own limits, but knows nothing of the argument's size or of these tuples' lengths."""
    strides, box, rank = tensor_map.strides, tensor_map.box, len(tensor_map.shape)
    lengths = [len(field) for field in (strides, box, tensor_map.steps, tensor_map.lower, tensor_map.upper)]
    expected = [rank - 1, 2, *[rank - 2] * 3] if tensor_map.steps else [rank - 1, rank, 0, 0, 0]
    known = 2 <= rank <= 5 and lengths == expected and tensor_map.dtype in ITEMSIZES
    if not known or tensor_map.swizzle_bytes not in SWIZZLE_BYTES:
        raise ValueError(f"{where} has a malformed tensor map")
    if tensor_map.argument >= len(launch.arguments):
        raise ValueError(f"{where} has a tensor map that reaches outside its argument")
    if tensor_map.is_fixed:
        try:
            nbytes = launch.arguments[tensor_map.argument].nbytes
            check_maps(np.array([tensor_map.row], float), tensor_map.itemsize, nbytes)
        except ValueError as error:
            raise ValueError(f"{where} {error}") from None


def _check_bindings(launch: Launch, profile: Target, where: str) -> None:
    for argument in launch.arguments:
        if profile.binding_bytes and argument.nbytes > profile.binding_bytes:
            raise ValueError(f"{where} has an argument too large for one binding")
        if argument.offset % vulkan.ALLOCATION_BYTES + argument.nbytes > vulkan.ALLOCATION_BYTES:
            raise ValueError(f"{where} has an argument that straddles two allocations")
