"""Where a session's plans come from."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from trivet.errors import ArtifactError, DeviceError, Fp16OverflowError, OutOfMemoryError
from trivet.runtime.artifact import Artifact, Plan
from trivet.runtime.device import DeviceInfo
from trivet.runtime.executable import Executable
from trivet.runtime.loaded import LoadedPlans
from trivet.runtime.missing_plans import explain_missing_plan, missing_plan
from trivet.runtime.plans import runnable, serves
from trivet.runtime.pool import ResourcePool
from trivet.runtime.signature import Variant
from trivet.runtime.steering import MisfitError
from trivet.support import system

_log = logging.getLogger("trivet")


class PlanSource(ABC):
    """Decides which plan serves a run, and supplies it. The `run` that each method takes is a variant without axes."""

    @abstractmethod
    def find(self, run: Variant) -> Hashable:
        """The key under which the run's plan is loaded, if it is."""

    @abstractmethod
    def load(self, run: Variant, loaded: LoadedPlans) -> Executable:
        """Load the plan for a run."""

    def refit(self, run: Variant, misfit: MisfitError, tried: Sequence[Executable], loaded: LoadedPlans) -> Executable:
        """Load another plan for a run whose data the last of those `tried` could not serve."""
        raise misfit

    def load_ahead(self, variant: Variant, loaded: LoadedPlans) -> Sequence[Executable]:
        """Load the plans of a variant that the user named."""
        return [self.load(variant, loaded)]

    def uncompiled(self, run: Variant) -> Variant | None:
        """The variant that `load` would have to compile for a run, if any."""
        return None

    def compile(self, variant: Variant) -> None:
        """Compile what `uncompiled` gave. Unlike the other methods, this may be called beside any of them."""
        return

    def avoid(self, overflow: Fp16OverflowError, arrays: Mapping[str, NDArray[Any]] | None, pool: ResourcePool) -> None:
        """Make later plans avoid an overflow, or else raise it. `arrays` are the inputs, unless they were on a GPU."""
        raise overflow


class ArtifactPlans(PlanSource):
    """The best of an artifact's plans that fits, and that the driver accepts. A plan's key is its `id`."""

    def __init__(self, artifact: Artifact, device: DeviceInfo) -> None:
        if reason := missing_plan(artifact, device):
            raise ArtifactError(reason)
        self._artifact, self._device, self._plans = artifact, device, runnable(artifact, device)

    def find(self, run: Variant) -> Hashable:
        return next((id(plan) for plan in self._plans if serves(plan, run)), None)

    def load(self, run: Variant, loaded: LoadedPlans) -> Executable:
        def load(plan: Plan) -> Executable:
            return loaded.making_room(lambda: loaded.load(id(plan), self._artifact, plan))

        if not (plans := [plan for plan in self._plans if serves(plan, run)]):
            raise ArtifactError(explain_missing_plan(self._artifact, self._device, run))
        for plan in plans[:-1]:
            try:
                return load(plan)
            except OutOfMemoryError:
                raise
            except DeviceError as error:
                _log.warning("Passing over the plan for %s, which %s can't load: %s", plan.target, self._device, error)
                self._plans = [each for each in self._plans if each is not plan]
        return load(plans[-1])

    def refit(self, run: Variant, misfit: MisfitError, tried: Sequence[Executable], loaded: LoadedPlans) -> Executable:
        others = (plan for plan in self._plans if all(plan is not each.plan for each in tried))
        if plan := next((plan for plan in others if serves(plan, run) and misfit.fits(plan)), None):
            return loaded.making_room(lambda: loaded.load(id(plan), self._artifact, plan))
        remedy = "Run the ONNX model itself, which compiles a plan for each case"
        if measure := misfit.exceeded:
            flag = system.command_line(["--max-size", f"{measure.node}={abs(misfit.seen[measure.name])}"])
            remedy = f"Check the inputs. If they are right, compile the model again with `{flag}` or more"
        raise ArtifactError(f"The artifact has no plan for this run: {misfit}. {remedy}.")
