"""Compiling just in time, for a session that has its model at hand."""

import logging
from collections.abc import Container, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from trivet.compiler.frontend import Model
from trivet.compiler.plans import PlanCompiler
from trivet.errors import Fp16OverflowError
from trivet.runtime import Device, Executable, Session
from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.faults import keep_fp32_flags
from trivet.runtime.pool import ResourcePool
from trivet.runtime.signature import Variant, shapes_of

_log = logging.getLogger("trivet")


class Jit:
    """Compiles each variant that its session asks for. It spends `tune` seconds on the first."""

    def __init__(
        self, model: Model, device: Device, precision: str | None, keep_fp32: Sequence[str], tune: float
    ) -> None:
        self._model, self._device, self._precision, self._tune = model, device, precision, tune
        self._keep_fp32 = tuple(keep_fp32)
        self._compiler = self._compiler_for(precision)

    def session(self) -> Session:
        model = self._model
        return Session(self._device, model.inputs, model.outputs, self._provide, model.deciding, self._on_overflow)

    def _provide(self, variant: Variant, resident: Container[str]) -> tuple[Artifact, Sequence[Plan]]:
        if self._tune:
            artifact, self._tune = self._compiler.tune(variant, self._device, self._tune), 0
        else:
            artifact = self._compiler.build(variant, resident)
        return artifact, artifact.plans

    def _on_overflow(
        self, overflow: Fp16OverflowError, arrays: Mapping[str, NDArray[Any]] | None, pool: ResourcePool
    ) -> None:
        """Keep the nodes that overflowed in fp32, in every plan that is compiled from now on."""
        found = overflow.keep_fp32 + (self._dry_run(arrays, pool) if arrays else ())
        nodes = tuple(node for node in dict.fromkeys(found) if node not in self._keep_fp32)
        if not nodes:
            raise overflow
        self._keep_fp32 += nodes
        self._compiler = self._compiler_for(self._precision)
        _log.warning(
            "These inputs overflow fp16, so this session keeps %s in fp32 from now on. To start so, or to compile an "
            "artifact that takes such inputs, add `%s`.",
            f"the node {nodes[0]!r}" if len(nodes) == 1 else f"{len(nodes)} nodes",
            keep_fp32_flags(nodes),
        )

    def _dry_run(self, arrays: Mapping[str, NDArray[Any]], pool: ResourcePool) -> tuple[str, ...]:
        """All the nodes that these inputs overflow. In a real run, the infinities from the first hide the others."""
        from trivet.compiler.graph.passes.precision import DRY_RUN

        variant = Variant(shapes_of(arrays), {name: arrays[name] for name in arrays if name in self._model.deciding})
        artifact = self._compiler_for(DRY_RUN).build(variant, pool.resident)
        try:
            with Executable(self._device, artifact, artifact.plans[0], pool) as executable:
                executable.run_unchecked(arrays)
        except Fp16OverflowError as overflow:
            return overflow.keep_fp32
        return ()

    def _compiler_for(self, precision: str | None) -> PlanCompiler:
        return PlanCompiler(self._model, self._device.info.targets[0], precision, self._keep_fp32)
