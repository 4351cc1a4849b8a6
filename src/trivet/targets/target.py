"""A chip as a record of its limits and its matrix units."""

from dataclasses import dataclass

from trivet.targets.units import MatrixUnit


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # Which code writer and runtime serve it: "cuda" or "cpu".
    isa: str  # What its binaries need: "sm_90", "linux-x86-64-v3".
    subgroup: int  # Threads that run in step.
    max_threads: int  # In one workgroup.
    shared_bytes: int  # For one workgroup.
    vector_bytes: int  # The widest access of one thread.
    registers: int  # Of one thread: vectors on a CPU, else 32-bit words.
    processors: int  # Multiprocessors or cores of a typical part; default schedules aim to fill them.
    units: tuple[MatrixUnit, ...]  # Best first.
    async_copy: bool = False  # Global memory can be copied to shared memory in the background.
    dependent_launch: bool = False  # A kernel can start before the previous one ends.

    @property
    def serial(self) -> bool:
        """Whether a workgroup is one thread, as on a CPU."""
        return self.max_threads == 1

    def unit_for(self, *dtypes: str) -> MatrixUnit:
        """The best unit that multiplies operands of one of these types."""
        return next(unit for unit in self.units if unit.operand in (*dtypes, None))
