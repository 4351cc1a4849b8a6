"""How long does attention over a cache take, in a chain of dependent launches whose caches are all cold?

python -m benchmarks.compiler.attention --device cuda
python -m benchmarks.compiler.attention --device vulkan --schedules 20  # The best few by the cost model.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from benchmarks.models.caches import Cached
from trivet.compiler.binaries import Binary, KernelCompiler
from trivet.compiler.cache import Cache
from trivet.compiler.codegen import toolchain_for
from trivet.compiler.frontend import read_model
from trivet.compiler.kernels import Task
from trivet.compiler.pipeline import tasks_of
from trivet.compiler.tuning.measure import DeviceRunner
from trivet.runtime import open_device
from trivet.runtime.device import Call, Span, owned
from trivet.targets import Target

CAPACITY = 4096
HEADS = (9, 3, 64), (32, 8, 64), (32, 8, 128)
_CHAIN_BYTES, _LONGEST_CHAIN = 2 << 30, 48


class Step(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rows: int = 1
    tokens: int = 1
    dtype: str = "float16"

    def task(self, target: Target) -> Task:
        model = Cached(*self[:3], CAPACITY, self.rows, dtype=np.dtype(self.dtype).type).model()
        shapes = dict.fromkeys(["keys", "values"], (self.rows, self.kv_heads, CAPACITY, self.head_dim))
        shapes |= dict.fromkeys(["slots", "starts"], (self.rows,))
        queries = self.rows, self.tokens, self.heads, self.head_dim
        (task,) = tasks_of(read_model(model).to_graph({**shapes, "q": queries}), target, None)
        return task


class Chain:
    """Layers that each have a cache of their own, and whose queries are the previous layer's result."""

    def __init__(self, runner: DeviceRunner, task: Task, owner: ExitStack) -> None:
        self._runner, self._names = runner, [block.name for block in task.blocks]
        sizes = {block.name: block.nbytes for block in task.blocks}
        self._shared = {name: runner.allocate(sizes[name], owner) for name in ("q", "y", "slots", "starts")}
        self._layers = min(_LONGEST_CHAIN, _CHAIN_BYTES // (2 * sizes["keys"]))
        self._caches = [runner.allocate(sizes["keys"], owner) for _ in range(2 * self._layers)]
        for span in (*self._caches, self._shared["q"]):
            runner.device.fill(span, 0x2C)
        self._rows = sizes["slots"] // 4
        runner.device.upload(self._shared["slots"], np.arange(self._rows, dtype=np.int32))

    def microseconds(self, binary: Binary, *starts: int) -> Iterator[float]:
        runner, device = self._runner, self._runner.device
        with runner.loaded([binary]), ExitStack() as owner:
            scratch = [runner.allocate(buffer.nbytes, owner) for buffer in binary.parameters[len(self._names) :]]
            for span in scratch:
                device.fill(span, 0)
            assert isinstance(binary.groups, int)
            launch = runner.kernels[binary.code], binary.groups, binary.threads, binary.shared_bytes
            maps, dependent = tuple(each.with_sizes(int) for each in binary.maps), runner.target.dependent_launch
            calls = [Call(*launch, (*self._arguments(n), *scratch), dependent, maps) for n in range(self._layers)]
            recording = owned(device.record(calls), owner)
            for start in starts:
                device.upload(self._shared["starts"], np.full(self._rows, start, np.int32))
                yield statistics.median(runner.time(recording) for _ in range(5)) / self._layers * 1e6

    def _arguments(self, layer: int) -> Iterator[Span]:
        spans = self._shared | dict(zip(["keys", "values"], self._caches[2 * layer :], strict=False))
        if layer % 2:
            spans |= {"q": spans["y"], "y": spans["q"]}
        return map(spans.__getitem__, self._names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--schedules", type=int, default=1)
    options = parser.parse_args()
    with closing(open_device(options.device)) as device, ExitStack() as resources:
        target = device.info.targets[0]
        runner = DeviceRunner(device, target, resources)
        compiler = KernelCompiler(target, toolchain_for(target), Cache())
        for rows, tokens, starts in (1, 1, (64, 1088, 4095)), (32, 1, (64, 1088, 4095)), (1, 2048, (0, 1000)):
            print(f"{rows} rows of {tokens} tokens: microseconds after {', '.join(map(str, starts))} keys")
            for heads in HEADS:
                task = Step(*heads, rows, tokens).task(target)
                with ExitStack() as owner:
                    chain = Chain(runner, task, owner)
                    for schedule in task.problem.schedules(target)[: options.schedules]:
                        times = chain.microseconds(compiler.build(task.problem, schedule), *starts)
                        print(f"{heads!s:13}", *(f"{time:7.2f}" for time in times), "", schedule, flush=True)


if __name__ == "__main__":
    main()
