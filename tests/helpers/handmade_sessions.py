"""Sessions over handmade artifacts, on a device that counts what is made."""

from tests.helpers.handmade import scale_and_mirror
from trivet.runtime import Session
from trivet.runtime.backends.cpu import CpuDevice


class CountingDevice(CpuDevice):
    """Poisons new memory, and keeps a list of what was made."""

    def __init__(self):
        super().__init__()
        self.made = []

    def allocate(self, nbytes):
        self.made.append(memory := super().allocate(nbytes))
        memory.value.fill(0x7F)
        return memory

    def load(self, binary, entry):
        self.made.append(super().load(binary, entry))
        return self.made[-1]

    def record(self, calls):
        self.made.append(super().record(calls))
        return self.made[-1]

    def live(self):
        return sum(hasattr(resource, "value") for resource in self.made)


def compiling_session(device, asked):
    def provide(variant, resident):
        asked.append(dict(variant.shapes))
        artifact = scale_and_mirror(*variant.shapes["x"])
        return artifact, artifact.plans

    model = scale_and_mirror(1)
    return Session(device, model.inputs, model.outputs, provide)
