"""Running variants of a model whose outputs differ, to see what makes them right."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from trivet.compiler.cache import Cache
from trivet.compiler.frontend import Model
from trivet.compiler.graph import Graph, Tensor
from trivet.compiler.graph.fusion import Fusion
from trivet.compiler.graph.storage import Storage
from trivet.compiler.ir import evaluate, static
from trivet.compiler.ir.semantics import Array
from trivet.compiler.linker import link, output_specs
from trivet.compiler.pipeline import build_binaries, compile_plan, lower_groups, optimise
from trivet.errors import Fp16OverflowError
from trivet.runtime import Device, Executable
from trivet.runtime.artifact import TensorSpec
from trivet.runtime.artifact.plan import Measure
from trivet.runtime.marshalling import Marshaller, as_arrays
from trivet.runtime.signature import shapes_of
from trivet.targets import Target
from trivet.tools.verify.report import Values


def run_past_overflow(executable: Executable, feeds: Mapping[str, Array]) -> tuple[Values, Fp16OverflowError | None]:
    """The outputs that a plan's kernels give whether or not they overflow, and the error that a user would get."""
    try:
        return executable.run(feeds), None
    except Fp16OverflowError as overflow:
        assert executable.faults is not None
        executable.faults.assertions = ()
        return executable.run(feeds), overflow


def as_given(model: Model, tensors: Values) -> Values:
    """A plan's results in the form of a reference's. Any that are none of the model's stay as they are."""
    if not model.ports:
        return tensors
    others = tensors.keys() - {spec.name for spec in model.outputs}
    return as_arrays(Marshaller(model.ports).unpack(tensors)) | {name: tensors[name] for name in others}


@dataclass(frozen=True)
class Experiment:
    model: Model
    feeds: Mapping[str, Array]
    is_right: Callable[[Values, float], bool]  # Whether outputs agree with the reference, at a tolerance.
    tolerance: float
    device: Device
    measured: Mapping[Measure, int]  # The sizes that the data gave in the run that differed.

    @property
    def is_one_graph(self) -> bool:
        """Only then can `graph`, `run` and `trace` follow its tensors."""
        return not (self.measured or self.model.ports)

    @property
    def target(self) -> Target:
        return self.device.info.targets[0]

    def agrees(self, outputs: Values) -> bool:
        return self.is_right(outputs, self.tolerance)

    def passes(self, precision: str | None, keep_fp32: Sequence[str]) -> bool:
        """Whether the plan that a user gets with these options agrees with the reference, and overflows nowhere."""
        outputs, overflow = self.outputs(precision, keep_fp32)
        return not overflow and self.agrees(outputs)

    def outputs(
        self, precision: str | None, keep_fp32: Sequence[str], proto: onnx.ModelProto | None = None
    ) -> tuple[Values, Fp16OverflowError | None]:
        """Those of the model, or of a `proto` that differs from it only by further outputs."""
        artifact = compile_plan(
            self.model if proto is None else replace(self.model, data=proto.SerializeToString()),
            self.target,
            shapes_of(self.feeds),
            values={name: self.feeds[name] for name in self.model.deciding},
            seen={measure.name: size for measure, size in self.measured.items()},
            limits={x.node: x.most for x in sorted(self.measured, key=lambda x: x.most) if self.measured[x]},
            precision=precision,
            keep_fp32=keep_fp32,
            cache=Cache(),
        )
        with Executable(self.device, artifact, artifact.plans[0]) as executable:
            tensors, overflow = run_past_overflow(executable, self.feeds)
        return as_given(self.model, tensors), overflow

    def graph(self, precision: str | None, keep_fp32: Sequence[str]) -> Graph:
        graph = self.model.to_graph(shapes_of(self.feeds), {name: self.feeds[name] for name in self.model.deciding})
        return optimise(graph, self.target, precision, keep_fp32)

    def run(self, graph: Graph, extra_feeds: Values | None = None) -> Values:
        return self._execute(graph, {**self.feeds, **(extra_feeds or {})})[0]

    def trace(self, graph: Graph) -> tuple[Values, dict[Tensor, Array]]:
        """The outputs, and all that kernels pass to each other.

        Adding outputs to the graph would change its kernels. This keeps them, and turns their blocks into outputs.
        """
        storage = Storage(Fusion(graph))
        homes = {x: storage.home(x) for x in graph.tensors() if x in storage.loaded and x.inputs}
        blocks = list(dict.fromkeys(home.block for home in homes.values()))
        for number, block in enumerate(blocks):
            block.space, block.name = "output", f"\0{number}"
        specs = [TensorSpec(block.name, block.dtype.value, (block.capacity,)) for block in blocks]
        results, stored = self._execute(graph, self.feeds, storage, specs)[0], {}
        for x, home in homes.items():
            shape = tuple(map(static, x.shape))
            offsets = evaluate(home.offset, dict(zip(home.coordinates, np.indices(shape, sparse=True), strict=True)))
            stored[x] = results[home.block.name][np.broadcast_to(offsets, shape), ...]
        return results, stored

    def _execute(
        self, graph: Graph, feeds: Mapping[str, Array], storage: Storage | None = None, more: Sequence[TensorSpec] = ()
    ) -> tuple[Values, Fp16OverflowError | None]:
        tasks = lower_groups(storage or Storage(Fusion(graph)), self.target)
        inputs = tuple(TensorSpec(name, array.dtype.name, array.shape) for name, array in feeds.items())
        binaries = build_binaries(tasks, self.target, Cache())
        artifact = link(tasks, binaries, inputs, (*output_specs(graph), *more), self.target)
        with Executable(self.device, artifact, artifact.plans[0]) as executable:
            return run_past_overflow(executable, feeds)
