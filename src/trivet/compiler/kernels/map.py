"""The map template computes each element independently. It serves elementwise chains, views, gathers and resizes."""

from dataclasses import dataclass

from trivet.compiler.ir import Expr, ceil_div, is_static
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.occupancy import throughput_cycles
from trivet.compiler.kernels.problem import LoadFunction, Problem, Schedule, powers_of_two
from trivet.compiler.kernels.vectors import write
from trivet.targets import Target


@dataclass(frozen=True)
class MapSchedule(Schedule):
    threads: int
    vector_width: int  # Adjacent elements that a thread takes at once.
    iterations: int  # Vectors that a thread takes, one after another.


@dataclass(frozen=True)
class MapProblem(Problem[MapSchedule]):
    """`store(position, load(position))` for each position."""

    template = "map"

    load: LoadFunction

    def space(self, target: Target) -> list[MapSchedule]:
        (size,) = self.sizes
        widths = powers_of_two(1, min(size, target.vector_bytes // self.min_itemsize))
        return [MapSchedule(t, width, 1) for t in powers_of_two(64, min(512, target.max_threads)) for width in widths]

    def estimate(self, target: Target, s: MapSchedule) -> float:
        workgroups = ceil_div(self.sizes[0], s.threads * s.vector_width * s.iterations)
        thread_cycles = 24 + 6 * s.vector_width
        return 4 * thread_cycles + throughput_cycles(target, workgroups, thread_cycles * s.threads / 64)

    def build(self, target: Target, s: MapSchedule) -> Kernel:
        (size,) = self.extents
        vectors, tail = size // s.vector_width, size % s.vector_width
        workgroups = ceil_div(size, s.threads * s.iterations * s.vector_width)
        b = Builder(self.template, target, self.parameters, workgroups, s.threads)

        def compute(start: Expr, width: int) -> None:
            elem = b.var("elem", width)
            write(b, self.store(start + elem, self.load(start + elem)), elem)

        b.grid_dependency_wait()
        for iteration in b.serial(s.iterations):
            vector = (b.group * s.iterations + iteration) * b.threads + b.thread
            with b.when(vector < vectors):
                compute(b.let("vector", vector, vectors) * s.vector_width, s.vector_width)
            with b.when(vector.equals(vectors)):
                # In terms of extents alone, the tail's addresses would have far looser bounds.
                last = vectors if is_static(size) else b.let("last", vector, vectors + 1)
                for i in b.serial(tail):
                    compute(last * s.vector_width + i, 1)
        return b.finish()
