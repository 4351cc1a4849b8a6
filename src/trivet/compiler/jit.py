"""Compiling just in time, for a session that has its model at hand."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from numpy.typing import NDArray

from trivet.compiler.frontend import Model
from trivet.compiler.plans import PlanCompiler
from trivet.compiler.ranges import MAX_PRECEDENTS, Precedent, Ranges, roomy
from trivet.errors import Fp16OverflowError, InputError, ModelError, OutOfMemoryError, UnsupportedError
from trivet.runtime import Device, Executable
from trivet.runtime.artifact import Artifact
from trivet.runtime.artifact.extents import misfit
from trivet.runtime.faults import keep_fp32_flags
from trivet.runtime.loaded import LoadedPlans
from trivet.runtime.plan_sources import PlanSource
from trivet.runtime.plans import preference, serves
from trivet.runtime.pool import ResourcePool
from trivet.runtime.signature import Variant, shapes_of
from trivet.runtime.steering import MisfitError

_log = logging.getLogger("trivet")
_MOST_REFITS = 16


class Jit(PlanSource):
    """A run takes a plan that was named ahead, or else the oldest that fits, or else a new one. See `_candidates`.

    A plan is loaded under its precedent. Each of the first compiles is tuned for the next seconds of `tune`.
    """

    def __init__(
        self, model: Model, device: Device, precision: str | None, keep_fp32: Sequence[str], tune: Sequence[float]
    ) -> None:
        self._model, self._device, self._precision, self._tune = model, device, precision, list(tune)
        self._keep_fp32 = tuple(keep_fp32)
        self._compiler = self._compiler_for(precision)
        self._named: list[Precedent] = []
        self._learnt: list[Precedent] = []
        self._must_decide: set[str] = set()  # The deciding inputs whose values some node needs when compiling.
        self._limits: tuple[tuple[str, int], ...] = ()  # As in a `Variant`: what the data has needed so far.
        self._ceiling = math.inf  # The bytes that a plan with run-time axes may take, once a larger one has failed.

    @property
    def _known(self) -> list[Precedent]:
        return self._named + self._learnt

    def find(self, run: Variant) -> Precedent | None:
        return next((each for each in self._known if serves(each.plan, run)), None)

    def load(self, run: Variant, loaded: LoadedPlans) -> Executable:
        if evicted := self.find(run):
            try:
                if reloaded := self._reload(evicted, run, loaded):
                    return reloaded
            except OutOfMemoryError:
                if not evicted.axes:
                    raise
                _log.info("The plan for %s no longer fits in memory, so a smaller one replaces it.", evicted.variant)
            self._learnt.remove(evicted)
        if (general := self._generalised(run)).values.keys() != run.values.keys():
            with suppress(InputError, ModelError):  # Some node may need those values when it is compiled.
                return self._load_new(general, loaded)
        executable = self._load_new(run, loaded)
        self._must_decide |= run.values.keys() - general.values.keys()
        return executable

    def refit(self, run: Variant, misfit: MisfitError, tried: Sequence[Executable], loaded: LoadedPlans) -> Executable:
        failed = cast(Precedent, loaded.key_of(tried[-1]))
        if misfit.exceeded:
            return self._enlarge(failed, misfit, run, loaded)
        for each in self._known:
            if serves(each.plan, run) and (executable := loaded.get(each)) and executable not in tried:
                return executable
        variant = replace(failed.variant, shapes=run.shapes, exhaustive=False, seen=tuple(misfit.seen.items()))
        is_loaded = any(variant.key == each.variant.key for each in self._known if loaded.get(each))
        if is_loaded or len(tried) > _MOST_REFITS:
            raise UnsupportedError(
                f"No one plan serves this run: {misfit}, and that changes as it goes. Export the model without that."
            )
        return self._adopt(self._load(variant, loaded), run, self._ceiling)

    def load_ahead(self, variant: Variant, loaded: LoadedPlans) -> Sequence[Executable]:
        known = (loaded.get(each) for each in self._named if each.variant.key == variant.key)
        if executables := list(filter(None, known)):
            return executables
        plans = self._load(variant, loaded)
        self._named = sorted([*self._named, *plans], key=lambda each: preference(each.plan))
        return list(plans.values())

    def uncompiled(self, run: Variant) -> Variant | None:
        variant = evicted.variant if (evicted := self.find(run)) else next(self._candidates(self._generalised(run)))[0]
        return None if self._compiler.has(variant) and not self._tune else variant

    def compile(self, variant: Variant) -> None:
        if not self._tune:  # Tuning needs the device to itself.
            self._compiler.build(variant)

    def avoid(self, overflow: Fp16OverflowError, arrays: Mapping[str, NDArray[Any]] | None, pool: ResourcePool) -> None:
        """Keep the nodes that overflowed in fp32, in every plan that is compiled from now on."""
        found = overflow.keep_fp32 + (self._dry_run(arrays, pool) if arrays else ())
        nodes = tuple(node for node in dict.fromkeys(found) if node not in self._keep_fp32)
        if not nodes:
            raise overflow
        self._keep_fp32 += nodes
        self._compiler, self._named = self._compiler_for(self._precision), []
        _log.warning(
            "These inputs overflow fp16, so this session keeps %s in fp32 from now on. To start so, or to compile an "
            "artifact that takes such inputs, add `%s`.",
            f"the node {nodes[0]!r}" if len(nodes) == 1 else f"{len(nodes)} nodes",
            keep_fp32_flags(nodes),
        )

    def _load_new(self, run: Variant, loaded: LoadedPlans) -> Executable:
        ceiling = self._ceiling
        for variant, nbytes in self._candidates(run):
            try:
                return self._adopt(self._load(variant, loaded), run, ceiling)
            except (OutOfMemoryError, UnsupportedError) as error:
                if not variant.axes:
                    raise
                _log.info("Trying smaller ranges than %s. %s", variant, error)
                ceiling = min(ceiling, nbytes / 2)
        raise AssertionError("The last candidate has no axes.")

    def _adopt(self, plans: Mapping[Precedent, Executable], run: Variant, ceiling: float) -> Executable:
        for precedent in plans:
            self._learn(precedent, ceiling)
        return next(executable for precedent, executable in plans.items() if serves(precedent.plan, run))

    def _generalised(self, run: Variant) -> Variant:
        """The run without the deciding numbers that have changed, which its plan then reads. A flag has two plans."""
        plans = [each.plan for each in self._known]
        changed = {x.name for plan in plans for x in run.recorded if x not in plan.values} - self._must_decide
        kept = {name: x for name, x in run.values.items() if name not in changed or x.size != 1 or x.dtype == bool}
        return replace(run, values=kept)

    def _enlarge(self, failed: Precedent, misfit: MisfitError, run: Variant, loaded: LoadedPlans) -> Executable:
        """Replace a plan with one that has room for a size that the data gave: with headroom, or else without."""
        assert misfit.exceeded
        node, size = misfit.exceeded.node, abs(misfit.seen[misfit.exceeded.name])
        attempts = [(failed.variant, roomy(size)), (Variant(run.shapes, failed.variant.values), size)]
        cause = "That is more than the device's memory holds."
        for variant, room in attempts if size < self._device.info.memory_bytes else ():
            limits = tuple(sorted({**dict(self._limits), **dict(failed.limits), node: room}.items()))
            try:
                plans = self._load(replace(variant, limits=limits), loaded)
            except (OutOfMemoryError, ModelError) as error:
                cause = str(error)
                continue
            if variant is attempts[0][0]:
                self._limits = limits
                for each in [x for x in self._known if x.variant.key == variant.key]:
                    (self._named if each in self._named else self._learnt).remove(each)
                    loaded.drop(each)
            return self._adopt(plans, run, self._ceiling)
        raise OutOfMemoryError(
            f"These inputs give {misfit.check.node} the size {size:,}, which {self._device.info} has no room for. "
            f"Check their values. {cause}"
        )

    @cached_property
    def _remembered(self) -> list[Precedent]:
        return self._compiler.recall()

    def _candidates(self, run: Variant) -> Iterator[tuple[Variant, float]]:
        """What to load for a run that fits none of this session's plans, best first, each with its estimated bytes.

        Sizes that are the first of their kind get an exact plan, unless that would take a compile and a plan from an
        earlier session would not. Later sizes get ranges.
        """
        run = replace(run, limits=self._limits)
        own = [each for each in self._known if each.resembles(run)]
        earlier = [each for each in self._remembered if each.resembles(run)]
        fitting = [each for each in reversed(earlier) if serves(each.plan, run)]
        if fitting and not self._tune and (own or not self._compiler.has(run)):
            for each in fitting:
                nbytes = each.estimate(Variant.of(each.plan).shapes)
                if nbytes <= self._ceiling and self._compiler.has(each.variant):
                    yield each.variant, nbytes
                    break
        if own and self._ceiling:
            ranges = Ranges(self._model.inputs, run, earlier + own)
            yield from ranges.proposals(self._device.info.memory_bytes, self._ceiling)
        yield run, 0

    def _learn(self, precedent: Precedent, ceiling: float) -> None:
        """Only a plan that has loaded teaches anything, so an input that the model refuses leaves no trace."""
        variant, ranged = precedent.variant, [each for each in self._named if each.axes]
        if ranged and not (self._learnt or variant.seen or variant.limits):
            _log.warning(
                "No plan that was compiled ahead serves %s: %s. The session compiles further plans as it needs them.",
                Variant(variant.shapes, variant.values),
                misfit(ranged[-1].plan, variant.shapes) or "those are for other values",
            )
        if ceiling < self._ceiling:
            self._ceiling = ceiling if variant.axes else 0
        self._learnt = [*self._learnt, precedent][-MAX_PRECEDENTS:]
        if variant.axes and all(each.variant.key != variant.key for each in self._remembered):
            self._compiler.remember(precedent)

    def _load(self, variant: Variant, loaded: LoadedPlans) -> dict[Precedent, Executable]:
        def load() -> dict[Precedent, Executable]:
            artifact = self._build(variant, loaded)
            plans = {Precedent.of(variant, plan): plan for plan in artifact.plans}
            return {precedent: loaded.load(precedent, artifact, plan) for precedent, plan in plans.items()}

        return loaded.making_room(load)

    def _reload(self, precedent: Precedent, run: Variant, loaded: LoadedPlans) -> Executable | None:
        """None if the plan no longer fits: after an overflow it is compiled anew, and may assume other things."""

        def load() -> Executable | None:
            artifact = self._build(precedent.variant, loaded)
            same = (x for x in artifact.plans if (x.axes, x.guards) == (precedent.plan.axes, precedent.plan.guards))
            plan = next((plan for plan in same if serves(plan, run)), None)
            return loaded.load(precedent, artifact, plan) if plan else None

        return loaded.making_room(load)

    def _build(self, variant: Variant, loaded: LoadedPlans) -> Artifact:
        if not self._tune:
            return self._compiler.build(variant, loaded.pool.resident)
        artifact = self._compiler.tune(variant, self._device, self._tune[0])
        del self._tune[0]
        return artifact

    def _dry_run(self, arrays: Mapping[str, NDArray[Any]], pool: ResourcePool) -> tuple[str, ...]:
        """All the nodes that these inputs overflow. In a real run, the infinities from the first hide the others."""
        from trivet.compiler.graph.passes.precision import DRY_RUN

        values = {name: arrays[name] for name in arrays if name in self._model.deciding}
        variant = Variant(shapes_of(arrays), values, limits=self._limits)
        artifact = self._compiler_for(DRY_RUN).build(variant, pool.resident)
        try:
            with Executable(self._device, artifact, artifact.plans[0], pool) as executable:
                executable.run_unchecked(arrays)
        except Fp16OverflowError as overflow:
            return overflow.keep_fp32
        except MisfitError:
            pass  # The real runs then find the nodes one by one.
        return ()

    def _compiler_for(self, precision: str | None) -> PlanCompiler:
        return PlanCompiler(self._model, self._device.info.targets[0], precision, self._keep_fp32)
