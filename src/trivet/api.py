"""`load` and `compile`. The compiler is imported only on the paths that need it, so an artifact runs without it."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, TypeAlias

from trivet.artifact import Artifact, Plan
from trivet.errors import DeviceError, ToolchainError, UsageError
from trivet.runtime import Device, DeviceInfo, Session, missing_plan, open_device
from trivet.runtime.backends import find_devices
from trivet.runtime.signature import bind_shapes
from trivet.targets import Target, named

if TYPE_CHECKING:
    import onnx

    from trivet.frontend import Model

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Model | Artifact"
Shapes: TypeAlias = Mapping[str, Sequence[int]]

PRECISIONS = ("fp16",)


def load(
    model: Source,
    device: str | Device = "auto",
    *,
    precision: str | None = None,
    shapes: Shapes | None = None,
    tune: float = 0,
) -> Session:
    """Make a model ready to run.

    Args:
        model: An ONNX file, its bytes or its `ModelProto`; "hf://owner/repo"; a `.trivet` file or an `Artifact`.
        device: A name from `devices()`, which never falls back, or "auto" for the best one that works.
        precision: "fp16", or None for the model's own types. Inputs and outputs keep the model's types.
        shapes: Input shapes to compile for at once. Without them, a model with symbolic dimensions compiles on its
            first run. Each new shape compiles once.
        tune: Seconds to spend on a search for faster kernels, for the first shapes that are compiled.
    """
    _check_options(precision, tune)
    source = read(model)
    static = all(isinstance(size, int) for spec in source.inputs for size in spec.shape)
    first = _bind(source, shapes or {}) if static or shapes is not None else None
    if isinstance(source, Artifact):
        check_artifact(source, precision, tune)
        session = Session.from_artifact(source, open_device(device, lambda info: missing_plan(source, info)))
    else:
        session = _compiling_session(source, open_device(device, _missing_toolchain), precision, tune)
    if first is not None:
        session.executable(first)
    return session


def compile(
    model: Source,
    targets: str | Sequence[str] | None = None,
    *,
    shapes: Shapes | Sequence[Shapes] | None = None,
    precision: str | None = None,
    tune: float = 0,
) -> Artifact:
    """Build an artifact with one plan for each target and set of shapes. This needs no GPU, unless it tunes.

    Args:
        model: An ONNX file, its bytes or its `ModelProto`, or "hf://owner/repo".
        targets: Names such as "sm_90" and "cpu". By default, the target of this machine's best device.
        shapes: The shape of every input that has a symbolic dimension; or a list of such dicts.
        precision: "fp16", or None for the model's own types. Inputs and outputs keep the model's types.
        tune: Seconds to spend on a search for faster kernels, split between the plans. It needs each target's device.
    """
    source = read_onnx(model)
    names = [targets] if isinstance(targets, str) else targets or [device_target("auto").name]
    variants = [shapes] if isinstance(shapes, Mapping) else shapes or [{}]
    return build(source, [named(name) for name in names], variants, precision, tune)


def read(model: Source) -> Model | Artifact:
    """Read a model or an artifact from wherever it is. One that has been read already passes through."""
    if isinstance(model, Artifact):
        return model
    if isinstance(model, str) and model.startswith("hf://"):
        from trivet import hub

        return hub.read_model(model)
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".trivet"):
        return Artifact.open(model)
    from trivet.compiler.cache import Cache
    from trivet.frontend import Model, read_model

    return model if isinstance(model, Model) else read_model(model, Cache())


def read_onnx(model: Source) -> Model:
    source = read(model)
    if isinstance(source, Artifact):
        raise UsageError("An artifact is compiled already. Give the ONNX model that it was built from.")
    return source


def build(
    model: Model,
    targets: Sequence[Target],
    variants: Sequence[Shapes],
    precision: str | None,
    tune: float = 0,
    device: str = "auto",
) -> Artifact:
    """`compile`, for targets as records. Shapes, toolchains and devices are all checked before any compiling."""
    from trivet.compiler.builder import Builder

    _check_options(precision, tune)
    bound = [_bind(model, shapes) for shapes in variants]
    distinct = [shapes for index, shapes in enumerate(bound) if shapes not in bound[:index]]
    builders = {target: Builder(model, target, precision) for target in targets}
    if not tune:
        return Artifact.merge([builder.build(shapes) for builder in builders.values() for shapes in distinct])
    names = [_tuning_device(target) if device == "auto" else device for target in builders]
    seconds = tune / (len(builders) * len(distinct))
    artifacts = []
    for builder, name in zip(builders.values(), names, strict=True):
        with closing(open_device(name)) as opened:
            artifacts += [builder.tune(shapes, opened, seconds) for shapes in distinct]
    return Artifact.merge(artifacts)


def device_target(device: str) -> Target:
    """The target that `load` compiles for on this device."""
    with closing(open_device(device, _missing_toolchain)) as opened:
        return opened.info.targets[0]


def check_artifact(artifact: Artifact, precision: str | None, tune: float = 0) -> None:
    """Refuse the options that only compiling could honour."""
    if tune:
        raise UsageError("An artifact can't be tuned. Tune while compiling its ONNX model.")
    if precision is not None and any(plan.precision != precision for plan in artifact.plans):
        raise UsageError(f"This artifact was not compiled in {precision}. Compile its ONNX model in that precision.")


def _check_options(precision: str | None, tune: float) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise UsageError(
            f"There is no precision {precision!r}. Choose {' or '.join(PRECISIONS)}, "
            "or leave it out to keep the model's own types."
        )
    if not (isinstance(tune, int | float) and 0 <= tune < math.inf):
        raise UsageError(f"The tuning budget must be a number of seconds, 0 or more, but is {tune!r}.")


def _bind(model: Model | Artifact, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    if not isinstance(shapes, Mapping):
        raise UsageError(f"Shapes are a dict such as {{'input': (1, 3, 224, 224)}}, but got {shapes!r}.")
    return bind_shapes(model.inputs, shapes)


def _compiling_session(model: Model, device: Device, precision: str | None, tune: float) -> Session:
    from trivet.compiler.builder import Builder

    builder = Builder(model, device.info.targets[0], precision)

    def provide(shapes: Mapping[str, tuple[int, ...]]) -> tuple[Artifact, Plan]:
        nonlocal tune
        artifact = builder.tune(shapes, device, tune) if tune else builder.build(shapes)
        tune = 0
        return artifact, artifact.plans[0]

    return Session(device, model.inputs, model.outputs, provide)


def _missing_toolchain(info: DeviceInfo) -> str | None:
    from trivet.codegen import toolchain_for

    try:
        toolchain_for(info.targets[0])
    except ToolchainError as error:
        return str(error)
    return None


def _tuning_device(target: Target) -> str:
    for info in find_devices():
        if info.problem is None and target in info.targets:
            return info.name
    raise DeviceError(
        f"Tuning for {target.name} needs a device that runs it, and `trivet devices` shows none. "
        "Tune on a machine that has one, or compile without tuning."
    )
