"""Measure matmuls and convolutions under many schedules, and fit the cost models' coefficients to their times.

    python -m benchmarks.compiler.cost_model measure times.json --device cuda --seconds 60
    python -m benchmarks.compiler.cost_model fit times.json

Fitting needs no device. It prints new values for the tables of `kernels/contract/costs.py`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from trivet.compiler.binaries import Binary, KernelCompiler
from trivet.compiler.codegen import toolchain_for
from trivet.compiler.frontend import read_model
from trivet.compiler.kernels import Problem, Schedule, Task
from trivet.compiler.kernels.contract import ContractProblem, MultistageGemm, costs
from trivet.compiler.kernels.contract.gemv import costs as gemv_costs
from trivet.compiler.kernels.cpu.microkernel import CPU_COSTS
from trivet.compiler.pipeline import tasks_of
from trivet.compiler.tuning.measure import DeviceRunner, Workload
from trivet.compiler.tuning.workers import Workers
from trivet.errors import TrivetError
from trivet.runtime import Device, host, open_device
from trivet.targets import Target, host_targets, named

_EPILOGUES = {
    "none": "out = Identity(product)",
    "relu": "biased = Add(product, bias) out = Relu(biased)",
    "gelu": "biased = Add(product, bias) out = Gelu(biased)",
    "residual": "biased = Add(product, bias) out = Add(biased, residual)",
}
_CODES: dict[str | None, Any] = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}
_CHANNELS = (16, 24, 32, 48, 64, 80, 96, 128, 144, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)


@dataclass(frozen=True)
class Layer:
    """A matmul of `batch * size` rows if `taps` is 0, and else a convolution of square images with sides of `size`.

    With 3 channels it is a stem, which converts the model's own input. The precision "int8" or "fp8" makes a QDQ graph.
    """

    batch: int
    size: int
    channels: int
    filters: int
    taps: int
    stride: int
    epilogue: str
    precision: str | None
    portable: bool  # Only the multistage mainloop is tried, as on a chip that has no other.

    @classmethod
    def drawn(cls, rng: random.Random) -> Layer:
        taps = rng.choice([0, 0, 1, 3])
        stem = taps == 3 and rng.random() < 0.2
        return cls(
            batch=rng.choice([1, 1, 2, 8, 32]),
            size=rng.choice([7, 14, 20, 28, 40, 56, 80, 112] if taps else [1, 16, 50, 128, 197, 384, 512]),
            channels=3 if stem else rng.choice(_CHANNELS[:13] if taps == 3 else _CHANNELS),
            filters=rng.choice(_CHANNELS[:15] if taps else _CHANNELS),
            taps=taps,
            stride=rng.choice([1, 1, 1, 2]) if taps else 1,
            epilogue="relu" if stem else rng.choice(list(_EPILOGUES)),
            precision=rng.choice(["fp16"] * 4 + [None]),
            portable=rng.random() < 0.15,
        )

    @property
    def flops(self) -> int:
        pixels = (self.size * self.taps / self.stride) ** 2 if self.taps else self.size
        return int(2 * self.batch * pixels * self.channels * self.filters)

    @property
    def elements(self) -> int:
        """Of its input or its output, at the most."""
        return self.batch * self.size ** (2 if self.taps else 1) * max(self.channels, self.filters)

    def task(self, target: Target) -> Task:
        """Small layers around it give its tensors the types and layouts that they would have inside a model."""
        batch, size, k, n, taps = self.batch, self.size, self.channels, self.filters, self.taps
        if taps:
            side = math.ceil(size / self.stride)
            op, attributes = "Conv", f"<pads={[taps // 2] * 4}, strides={[self.stride] * 2}>"
            shapes = {"x": (batch, min(k, 8), size, size), "skip": (batch, 8, side, side)}
            weights = {"before": (k, min(k, 8), 1, 1), "beside": (n, 8, 1, 1), "after": (8, n, 1, 1)}
            weights |= {"w": (n, k, taps, taps), "bias": (n, 1, 1)}
        else:
            op, attributes = "MatMul", ""
            shapes = {"x": (batch * size, 8), "skip": (batch * size, 8)}
            weights = {"before": (8, k), "beside": (8, n), "after": (n, 8), "w": (k, n), "bias": (n,)}
        inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 20]> layer ({inputs}) => (float{list(shapes["skip"])} y) {{
                residual = {op}(skip, beside) given = {op}(x, before)
                product = {op}{attributes}({"x" if k == 3 else "given"}, w)
                {_EPILOGUES[self.epilogue]} y = {op}(out, after)
            }}""")
        noise = np.random.default_rng(0).normal(0, 0.05, 4099).astype(np.float32)
        model.graph.initializer.extend(
            numpy_helper.from_array(np.resize(noise, s), name) for name, s in weights.items()
        )
        if codes := _CODES.get(self.precision):
            _quantise(model.graph, np.dtype(codes), axis=0 if taps else 1)
        tasks = tasks_of(read_model(model).to_graph(shapes), target, "fp16" if codes else self.precision)
        return [task for task in tasks if isinstance(task.problem, ContractProblem)][-2]

    def schedules(self, problem: Problem[Any], target: Target, count: int) -> list[Schedule]:
        """The default, and a sample of the others that favours its close rivals."""
        portable = self.portable and not target.is_cpu
        space = MultistageGemm.space(problem, target) if portable else problem.space(target)
        default, *others = sorted(space, key=partial(problem.estimate, target))
        if len(others) >= count:
            odds = 1 / np.arange(1, len(others) + 1)
            ranks = np.random.default_rng(0).choice(len(others), count - 1, replace=False, p=odds / odds.sum())
            others = [others[rank] for rank in sorted(ranks)]
        return [default, *others]


def _quantise(graph: onnx.GraphProto, codes: np.dtype[Any], axis: int) -> None:
    """Round the operands of its products and of a residual's Add, as a quantiser does. Filters lie along `axis`."""
    constants, nodes = {x.name: numpy_helper.to_array(x) for x in graph.initializer}, list(graph.node)
    del graph.node[:], graph.initializer[:]

    def add(op: str, name: str, operand: str, scale: np.ndarray) -> str:
        constants.update({f"{name}_scale": scale.astype(np.float32), f"{name}_zero": np.zeros(scale.shape, codes)})
        graph.node.append(helper.make_node(op, [operand, f"{name}_scale", f"{name}_zero"], [name], axis=axis))
        return name

    def rounded(value: str) -> str:
        name, scale = f"{value}_{len(graph.node)}", np.array(0.03 + len(graph.node) / 999)
        if value not in constants:
            return add("DequantizeLinear", name, add("QuantizeLinear", f"{name}_codes", value, scale), scale)
        constants[value] = (constants[value] * 500).astype(codes)
        return add("DequantizeLinear", name, value, np.linspace(1e-3, 3e-3, constants[value].shape[axis]))

    for node in nodes:
        if node.op_type in ("Conv", "MatMul") or "residual" in node.input:
            node.input[:] = [rounded(name) for name in node.input]
        graph.node.append(node)
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())


def layers(seed: int, most_flops: int) -> Iterator[Layer]:
    """An endless series that takes twelve octaves of work in turn, so that a short run has large and small layers."""
    drawn = (each for each in map(Layer.drawn, itertools.repeat(random.Random(seed))) if each.elements <= 1 << 26)
    for octave in itertools.cycle(range(12)):
        yield next(layer for layer in drawn if most_flops / 2 < layer.flops << octave <= most_flops)


# ---- Measuring ----


def measure(device: Device, seconds: float, schedules: int, seed: int, codes: str | None) -> Iterator[dict[str, Any]]:
    """Each layer with its times, for about `seconds`. One worker builds all of a layer's kernels.

    A GPU times them while the next are built. A device that runs on the host's cores alternates with the workers.
    """
    target, began = device.info.targets[0], time.monotonic()
    on_host = target.is_cpu or device.info.software
    compiler, waiting = KernelCompiler(target, toolchain_for(target), None), layers(seed, 1 << (29 if on_host else 36))
    waiting = (replace(layer, precision=codes or layer.precision) for layer in waiting)
    with ExitStack() as resources:
        workers = resources.enter_context(Workers(host.cores() if on_host else max(1, host.cores() - 1)))
        runner, count, time_left = DeviceRunner(device, target, resources), 0, True
        while time_left or workers.pending:
            for layer in itertools.islice(waiting, workers.count - workers.pending if time_left else 0):
                workers.submit(layer, partial(_build, layer, compiler, schedules))
            for layer, (task, binaries) in workers.collect(everything=on_host):
                yield {"layer": asdict(layer), "times": _times(runner, task, binaries)}
                count += 1
            elapsed = time.monotonic() - began
            time_left = elapsed + elapsed * min(1, workers.count / count) < seconds  # For one more layer each.


def _build(layer: Layer, compiler: KernelCompiler, count: int) -> tuple[Task, list[Binary]]:
    task = layer.task(compiler.target)
    return task, [compiler.build(task.problem, each) for each in layer.schedules(task.problem, compiler.target, count)]


def _times(runner: DeviceRunner, task: Task, binaries: Sequence[Binary]) -> list[dict[str, Any]]:
    runner.resources = ExitStack()  # A workload keeps its memory there, and no device could hold that of every layer.
    with runner.loaded(binaries), runner.resources:
        workload = Workload(runner, task, binaries[0])
        return [
            {"loop": type(each.schedule).__name__, "schedule": vars(each.schedule), "seconds": workload.seconds(each)}
            for each in binaries
        ]


def describe(device: Device) -> dict[str, Any]:
    target = device.info.targets[0]
    return {
        "device": device.info.description,
        "target": target.name,
        "isa": target.isa,
        "processors": target.processors,
    }


# ---- Fitting ----

Costs = dict[str, Any]
"""Tables of coefficients, by their names in the source."""

CURRENT: Costs = {name: table for name, table in (vars(costs) | vars(gemv_costs)).items() if name.isupper()}
CURRENT["CPU_COSTS"] = CPU_COSTS

_COMMON_WEIGHT = 0.3  # An error that all of a layer's schedules share changes no choice, so it counts less.
_PRIOR_WEIGHT = 0.1  # It keeps a coefficient that the times say nothing about where it is.
_HELD_OUT = 4  # One layer in this many is kept from the fit, to test it.


class Sample:
    """One layer's schedules and their measured seconds."""

    def __init__(self, record: dict[str, Any], target: Target) -> None:
        loops = {loop.__name__: loop for base in ContractProblem.mainloops for loop in (base, *base.__subclasses__())}
        self.target, self.problem = target, Layer(**record["layer"]).task(target).problem
        self.schedules = [loops[each["loop"]](**each["schedule"]) for each in record["times"]]
        self.seconds = np.array([each["seconds"] for each in record["times"]])
        names = {id(table): name for name, table in CURRENT.items()}
        self.tables = [names[id(each.costs(target))] for each in self.schedules]

    def cycles(self, tables: Costs) -> np.ndarray:
        pairs = zip(self.schedules, self.tables, strict=True)
        return np.array([schedule.estimate(self.problem, self.target, tables[name]) for schedule, name in pairs])


def samples_of(document: dict[str, Any]) -> list[Sample]:
    level = next((target for target in host_targets() if target.isa == document["isa"]), None)
    target = replace(level or named(document["target"]), processors=document["processors"])
    if target.isa != document["isa"]:
        raise TrivetError(f"These times are from a {document['isa']} CPU. Fit them on such a machine.")
    return [Sample(record, target) for record in document["layers"]]


def clock_of(samples: Sequence[Sample]) -> float:
    """The cycles in a second, by today's estimates. Holding it fixed keeps fitted tables comparable with the rest."""
    return float(np.median(np.concatenate([sample.cycles(CURRENT) / sample.seconds for sample in samples])))


def fit(samples: Sequence[Sample], clock: float, prior_weight: float = _PRIOR_WEIGHT) -> Costs:
    """The tables that the samples use, fitted by least squares. Logarithms keep every coefficient positive."""
    used = [name for name in CURRENT if any(name in sample.tables for sample in samples)]
    start = np.log([value for name in used for value in vars(CURRENT[name]).values()])

    def tables_at(point: np.ndarray) -> Costs:
        values = iter(np.exp(point).tolist())
        return {name: replace(CURRENT[name], **{key: next(values) for key in vars(CURRENT[name])}) for name in used}

    def residuals(point: np.ndarray) -> np.ndarray:
        tables = tables_at(point)
        errors = (np.log(sample.cycles(tables) / (clock * sample.seconds)) for sample in samples)
        weighted = [error - (1 - _COMMON_WEIGHT) * error.mean() for error in errors]
        return np.concatenate([*weighted, prior_weight * (point - start)])

    return tables_at(_levenberg_marquardt(residuals, start))


def _levenberg_marquardt(residuals: Callable[[np.ndarray], np.ndarray], point: np.ndarray) -> np.ndarray:
    errors, identity, step = residuals(point), np.eye(len(point)), 1e-4
    for _ in range(30):
        jacobian = np.stack([(residuals(point + step * axis) - errors) / step for axis in identity], 1)
        for damping in np.geomspace(1e-6, 1e4, 11):
            move = np.linalg.solve(jacobian.T @ jacobian + damping * identity, -jacobian.T @ errors)
            if abs(move).max() <= 1 and (tried := residuals(point + move)) @ tried < 0.999 * errors @ errors:
                point, errors = point + move, tried
                break
        else:
            break
    return point


@dataclass(frozen=True)
class Score:
    error: float  # The root mean square of the logarithm of an estimate over its time.
    regret: float  # How much longer the default takes than the fastest schedule measured, as a geometric mean.
    worst_regret: float  # The same, for the worst layer.

    @classmethod
    def of(cls, samples: Sequence[Sample], tables: Costs, clock: float) -> Score:
        pairs = [(sample.cycles(CURRENT | tables), sample.seconds) for sample in samples]
        errors = np.concatenate([np.log(cycles / (clock * seconds)) for cycles, seconds in pairs])
        ratios = np.array([seconds[cycles.argmin()] / seconds.min() for cycles, seconds in pairs])
        return cls(math.sqrt(np.mean(errors**2)), math.expm1(np.log(ratios).mean()), float(ratios.max()) - 1)


def report(document: dict[str, Any]) -> Iterator[str]:
    samples = samples_of(document)
    held_out = samples[_HELD_OUT - 1 :: _HELD_OUT]
    fitted = [sample for sample in samples if sample not in held_out]
    clock = clock_of(fitted)
    tables = fit(fitted, clock)
    for name, table in tables.items():
        count = sum(sample.tables.count(name) for sample in fitted)
        yield f"{name} = {type(table).__name__}(  # From {count} times."
        for key, value in vars(table).items():
            yield f"    {key}={float(f'{value:.3g}'):g},  # It is {getattr(CURRENT[name], key):g} now."
        yield ")\n"
    yield f"{document['device']}, with {clock / 1e9:.3g} estimated cycles in a nanosecond."
    yield f"{'Layers':16}{'':8}{'Error':>8}{'Regret':>8}{'Worst':>8}"
    for title, part in ("fitted", fitted), ("held out", held_out):
        for when, chosen in (("before", CURRENT), ("after", tables)) if part else ():
            figures = "".join(f"{figure:8.1%}" for figure in vars(Score.of(part, chosen, clock)).values())
            yield f"{f'{len(part)} {title}':16}{when:8}{figures}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compiler.cost_model",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure", help="time seeded layers on a device, and write the file")
    measuring.add_argument("--device", default="auto")
    measuring.add_argument("--seconds", type=float, default=60, help="about how long to take (default: 60)")
    measuring.add_argument("--schedules", type=int, default=12, help="for each layer (default: 12)")
    measuring.add_argument("--codes", choices=_CODES, help="quantise every layer to this type")
    measuring.add_argument("--seed", type=int, default=0)
    for command in measuring, commands.add_parser("fit", help="read the file, and print coefficients"):
        command.add_argument("file", type=Path)
    options = parser.parse_args(arguments)

    if options.command == "fit":
        print(*report(json.loads(options.file.read_bytes())), sep="\n")
        return
    if options.schedules < 2:
        parser.error("--schedules must be 2 or more")
    with closing(open_device(options.device)) as device, options.file.open("w") as file:
        document = describe(device) | {"layers": []}
        try:
            for record in measure(device, options.seconds, options.schedules, options.seed, options.codes):
                document["layers"].append(record)
        finally:  # After Ctrl-C or a fault, what was measured is still of use.
            json.dump(document, file)
    times = sum(len(record["times"]) for record in document["layers"])
    print(f"Wrote {times} times of {len(document['layers'])} layers on {document['device']} to {options.file}.")


if __name__ == "__main__":
    from benchmarks.compiler import cost_model

    try:
        cost_model.main()
    except (TrivetError, OSError) as error:
        sys.exit(str(error))
