"""Every way to run a compiled model, behind one interface."""

from contextlib import closing
from dataclasses import dataclass

import native  # noqa: F401 (it must come before NumPy)
from imagined_chips import CHIPS
from trivet.compiler.cache import Cache
from trivet.compiler.pipeline import compile_plan
from trivet.frontend import read_model
from trivet.runtime import Executable, open_device
from trivet.simulator import Simulator
from trivet.targets import Target, named


@dataclass(frozen=True)
class Backend:
    device: str  # A real device's name, or "simulator".
    target: Target | None = None

    @property
    def gpu(self):
        return self.device not in ("cpu", "simulator")

    def open(self):
        return Simulator(self.target) if self.device == "simulator" else open_device(self.device)

    def run(self, model, feeds, precision=None):
        """The outputs, and the plan that gave them."""
        with closing(self.open()) as device:
            artifact = compile_plan(
                read_model(model),
                device.info.targets[0],
                {name: array.shape for name, array in feeds.items()},
                precision=precision,
                cache=Cache(),
                toolchain=device if self.device == "simulator" else None,
            )
            with closing(Executable(device, artifact, artifact.plans[0])) as executable:
                return executable.run(feeds), executable.plan


BACKENDS = {
    "cpu": Backend("cpu"),
    "cuda": Backend("cuda"),
    **{name: Backend("simulator", named(name)) for name in ("gfx942", "gfx1100", "gfx1201", "gfx1030")},
    **{target.name: Backend("simulator", target) for target in (named("sm_90"), named("sm_75"), *CHIPS)},
}
