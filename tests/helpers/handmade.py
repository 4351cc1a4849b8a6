"""Artifacts written by hand, and sessions over them, so that the runtime is tested without the compiler."""

import dataclasses
import functools
import hashlib

import numpy as np

from trivet.compiler.codegen import toolchain_for
from trivet.runtime import Session
from trivet.runtime.artifact import Argument, Artifact, Assertion, Axis, Launch, Plan, TensorSpec
from trivet.runtime.artifact.plan import Formula, Guard
from trivet.runtime.backends.cpu import CpuDevice
from trivet.runtime.plan_sources import PlanSource
from trivet.targets import host_targets

SOURCE = """
/* One workgroup for each element. Its result passes through the scratch, which no other thread may share. */
void scale(void *const *arguments, long long block, void *shared) {
    const float *x = arguments[0], *weight = arguments[1];
    volatile float *scratch = shared;
    *scratch = (unsigned long long)shared % 64 ? -1 : x[block] * weight[0];
    ((float *)arguments[2])[block] = *scratch;
}

/* Reads what other workgroups of the previous launch wrote, and a counter that must be zero. */
void mirror(void *const *arguments, long long block, void *shared) {
    const float *x = arguments[0], *weight = arguments[1];
    ((float *)arguments[2])[block] = x[(long long)weight[0] - 1 - block] + *(int *)arguments[3];
}

/* Asserts that the first element of its input is an index below 100. */
void check_index(void *const *arguments, long long block, void *shared) {
    const float index = *(const float *)arguments[0];
    if (index >= 100) *(int *)arguments[3] = index;
}

/* The measure is the second element of its input. The first check fails if that is negative. */
void measure(void *const *arguments, long long block, void *shared) {
    long long *words = arguments[3];
    words[1] = ((const float *)arguments[0])[1];
    if (words[1] < 0) words[0] = 1;
}

/* `mirror` at a run-time length, which is the first word of its extents. */
void reverse(void *const *arguments, long long block, void *shared) {
    const float *x = arguments[0], *weight = arguments[1];
    ((float *)arguments[2])[block] = x[*(const long long *)arguments[3] - 1 - block] + weight[1];
}

/* Copies out the two tensor maps that follow its pointers. */
void show_maps(void *const *arguments, long long block, void *shared) {
    ((char *)arguments[1])[block] = ((char *)arguments[2 + block / 128])[block % 128];
}
"""


@functools.cache
def host_binary(source=SOURCE):
    baseline = host_targets()[-1]
    return toolchain_for(baseline).build(source, baseline)


def digest(data):
    return hashlib.sha256(data).hexdigest()


def launch(binary, entry, grid, arguments, shared_bytes=64, dependent_launch=False, maps=(), depends_on=()):
    description = "map", "", ("Mul",), "", 0, 0
    return Launch(
        digest(binary), entry, grid, 1, shared_bytes, arguments, maps, depends_on, dependent_launch, *description
    )


def chain(launches):
    return tuple(dataclasses.replace(each, depends_on=(i - 1,) if i else ()) for i, each in enumerate(launches))


def scale_and_mirror(n, *, target=None, binary=None, factor=3.0, rounds=1, shared_bytes=64):
    """y = factor * x, reversed; `rounds` times over. The model's input has the symbolic length "n"."""
    target, binary = target or host_targets()[-1], binary or host_binary()
    arrays = [np.array([factor, 0], np.float32), np.array([n], np.float32)]
    factor, length = (Argument("weight", array.nbytes, digest(array)) for array in arrays)
    second = -(-4 * n // 256) * 256
    low, high = Argument("arena", 4 * n), Argument("arena", 4 * n, offset=second)
    launches = []
    for i in range(rounds):
        source = low if i else Argument("input", 4 * n, "x")
        result = low if i < rounds - 1 else Argument("output", 4 * n, "y")
        launches += [
            launch(binary, "scale", n, (source, factor, high), shared_bytes, dependent_launch=True),
            launch(binary, "mirror", n, (high, length, result, Argument("counters", 4)), dependent_launch=True),
        ]

    def signature(size):
        return (TensorSpec("x", "float32", (size,)),), (TensorSpec("y", "float32", (size,)),)

    plan = Plan(target.name, target.isa, None, *signature(n), chain(launches), second + 4 * n, 8 * n, 4)
    weights = {digest(array): array for array in arrays}
    return Artifact(*signature("n"), (plan,), {digest(binary): binary}, {digest(binary): SOURCE}, weights)


def up_to(most, *, target=None, binary=None):
    """`scale_and_mirror` for any length up to `most` but 13. Lengths below 8 have a launch of their own."""
    artifact = scale_and_mirror(most, target=target, binary=binary)
    (plan,), (scale, mirror) = artifact.plans, artifact.plans[0].launches
    arguments = mirror.arguments[0], scale.arguments[1], mirror.arguments[2], Argument("extents", 8)
    launches = [
        dataclasses.replace(scale, grid="e2"),
        dataclasses.replace(scale, grid="e3"),
        dataclasses.replace(mirror, entry="reverse", grid="e0", arguments=arguments),
    ]
    formulas = [("lt", "e0", 8), ("select", "e1", "e0", 0), ("sub", "e0", "e2"), ("sub", "e0", 13), ("add", "e0", -1)]
    plan = dataclasses.replace(
        plan,
        launches=chain(launches),
        axes=(Axis("n", (("x", 0),), 0, most),),
        formulas=tuple(Formula(op, "int", tuple(operands)) for op, *operands in formulas),
        guards=(Guard("e4", "the Mul node 'scale'", "n != 13"),),
        output_extents=(("e0",),),
        extent_words=("e0",),
    )
    return dataclasses.replace(artifact, plans=(plan,))


def with_assertion(artifact, kind="index", bounds=(0, 99)):
    """`scale_and_mirror`, with a launch that fails an assertion if x[0] is 100 or more."""
    (plan,), (binary,) = artifact.plans, artifact.binaries.values()
    check_index = launch(binary, "check_index", 1, (*[Argument("input", 4, "x")] * 3, Argument("faults", 4)))
    assertion = Assertion(0, kind, "Gather", "lookup", bounds)
    plan = dataclasses.replace(plan, launches=chain([*plan.launches, check_index]), assertions=(assertion,))
    return dataclasses.replace(artifact, plans=(plan,))


def ramp(n):
    return np.arange(n, dtype=np.float32)


class CountingDevice(CpuDevice):
    """Poisons new memory, and keeps a list of what was made."""

    def __init__(self):
        super().__init__()
        self.made = []

    def allocate(self, nbytes):
        self.made.append(memory := super().allocate(nbytes))
        memory.value.fill(0x7F)
        return memory

    reserve = allocate

    def load(self, binary, entry):
        self.made.append(super().load(binary, entry))
        return self.made[-1]

    def record(self, calls):
        self.made.append(super().record(calls))
        return self.made[-1]

    def resize(self, recording, sizes):
        self.made.append(super().resize(recording, sizes))
        return self.made[-1]

    def live(self):
        return sum(hasattr(resource, "value") for resource in self.made)


def compiling_session(device, asked):
    class Exact(PlanSource):
        def find(self, run):
            return run.key

        def load(self, run, loaded):
            asked.append(dict(run.shapes))
            artifact = scale_and_mirror(*run.shapes["x"])
            return loaded.making_room(lambda: loaded.load(run.key, artifact, artifact.plans[0]))

    model = scale_and_mirror(1)
    return Session(device, model.inputs, model.outputs, Exact())
