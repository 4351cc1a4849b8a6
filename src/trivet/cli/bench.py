"""`trivet bench`."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from trivet import api
from trivet.cli import display, options, shapes
from trivet.cli.ceilings import Ceilings, measure_ceilings
from trivet.cli.inputs import Preprocessing, gather_feeds
from trivet.cli.trace import write_trace
from trivet.errors import OutOfMemoryError, ToolchainError
from trivet.runtime import DeviceInfo
from trivet.runtime.artifact import Launch, Plan
from trivet.runtime.artifact.extents import Extents
from trivet.runtime.padding import Arrays, pad
from trivet.runtime.signature import Variant, shapes_of

_log = logging.getLogger("trivet")
_WARM_UP_SECONDS = 0.7  # Under Vulkan, an idle GPU can take half a second of work to raise its clock.
_SAMPLING_SECONDS = 1.0
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_KERNEL_ROUNDS = 5


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    device: options.Device = "auto",
    only: options.Only = None,
    shape: options.Shapes = None,
    max_shape: options.MaxShapes = None,
    value: options.Values = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    quantize: options.Quantize = None,
    tune: options.Tune = 0,
    runs: Annotated[int | None, Option(min=1, help="Timed runs. By default a second's worth, and at least 10.")] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write the kernels' times for Perfetto.")] = None,
    mean: options.Mean = "0",
    std: options.Std = "1",
    tokenizer: options.Tokenizer = None,
    as_json: options.Json = False,
) -> None:
    """Measure latency, throughput and each kernel's time against the device's ceilings."""
    if trace is not None:
        options.check_output(trace, ".json")
    source, largest = api.read(model, only, quantize), shapes.parse_max_shapes(max_shape)
    feeds = gather_feeds(source, inputs, shape, Preprocessing(model, tokenizer, mean, std), value, largest)
    ahead = api.ahead_of(source, feeds, largest)
    with api.load(source, device, precision=precision, keep_fp32=keep_fp32 or (), tune=tune, **ahead) as session:

        def host_to_host() -> float:
            start = time.perf_counter()
            session.run(feeds)
            return time.perf_counter() - start

        typical = _warm_up(host_to_host)  # If the inputs overflow fp16, this replaces the plan.
        executable = session.executable(shapes_of(feeds), ahead["values"])
        runs = runs or max(10, round(_SAMPLING_SECONDS / typical))
        host = [host_to_host() for _ in range(runs)]
        last = feeds if executable.plan.axes else _padded(feeds, executable.plan)
        on_device = [executable.time(last) for _ in range(runs)]
        extents = executable.extents
        each_kernel = np.median([executable.time_launches(last) for _ in range(_KERNEL_ROUNDS)], axis=0)
        info, plan = session.device, executable.plan
    ceilings = _ceilings(info, plan)  # Measured last, when the model's memory has been freed.
    report: dict[str, Any] = {
        "device": info.name,
        "target": plan.target,
        "precision": plan.precision,
        "quantize": plan.quantize,
        "shapes": shapes_of(last),
        "runs": runs,
        "latency_ms": {"host": _percentiles(host), "device": _percentiles(on_device)},
        "runs_per_second": runs / sum(host),
        "ceilings": ceilings and asdict(ceilings),
        "kernels": _kernels(plan, extents, each_kernel.tolist(), ceilings),
    }
    if trace is not None:
        write_trace(trace, f"{info.name} ({info.description})", report["kernels"])
    if as_json:
        display.print_json(report)
    else:
        print(f"{info.name} ({info.description})\n{display.describe_plan(plan)}")
        print(display.plain(f"Run with {Variant(shapes_of(last))}") + "\n" if plan.axes else "")
        _print_report(report)


def _padded(feeds: Arrays, plan: Plan) -> Arrays:
    """The inputs at an exact plan's shapes, which are larger if it is a bucket of a version 3 artifact."""
    return {name: pad(feeds[name], shape) for name, shape in Variant.of(plan).shapes.items()}


def _warm_up(measure: Callable[[], float]) -> float:
    """Run until clocks and caches have settled, and return a run's typical seconds."""
    measure()
    spent, count = 0.0, 0
    while spent < _WARM_UP_SECONDS:
        spent, count = spent + measure(), count + 1
    return spent / count


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {name: float(np.percentile(seconds, rank)) * 1e3 for name, rank in _PERCENTILES.items()}


def _ceilings(device: DeviceInfo, plan: Plan) -> Ceilings | None:
    half = plan.precision in ("fp16", "bf16") or any(
        spec.dtype.endswith("float16") for spec in (*plan.inputs, *plan.outputs)
    )
    try:
        return measure_ceilings(device, "float16" if half else "tfloat32" if plan.precision else "float32")
    except ToolchainError as error:
        _log.warning("The ceilings are left out: measuring them needs a compiler. %s", error)
    except OutOfMemoryError:
        _log.warning("The ceilings are left out: measuring them needs more free memory on %s.", device.name)
    return None


def _kernels(plan: Plan, extents: Extents, times: Sequence[float], ceilings: Ceilings | None) -> list[dict[str, Any]]:
    def ratio(amount: float, seconds: float) -> float:
        return amount / seconds if seconds > 0 else 0.0  # A kernel can be quicker than the timer's resolution.

    def rates(launch: Launch, seconds: float, *, repeated: bool) -> dict[str, Any]:
        """A launch in a loop has none: its time is that of all the iterations."""
        flops, nbytes = extents[launch.flops], extents[launch.traffic_bytes]
        bound, least = ceilings.bound(flops, nbytes) if ceilings else (None, 0)
        known = {
            "flops_per_second": ratio(flops, seconds),
            "bytes_per_second": ratio(nbytes, seconds),
            "bound": bound,
            "ceiling_fraction": ratio(least, seconds) if bound else None,
        }
        return dict.fromkeys(known) if repeated else known

    total, repeated = sum(times), plan.repeated_launches
    return [
        display.launch_json(launch, extents)
        | {"time_ms": seconds * 1e3, "share": ratio(seconds, total)}
        | rates(launch, seconds, repeated=number in repeated)
        for number, (launch, seconds) in enumerate(zip(plan.launches, times, strict=True))
        if (seconds if plan.measures else extents[launch.grid])  # A branch that was not taken has no time.
    ]


def _billions(rate: float | None) -> str:
    return "-" if rate is None else f"{rate / 1e9:,.1f}"


def _print_report(report: dict[str, Any]) -> None:
    display.print_table(
        ["Latency, ms", *(f">{name}" for name in _PERCENTILES)],
        (
            [title, *(f"{value:.3f}" for value in report["latency_ms"][key].values())]
            for title, key in (("host to host", "host"), ("on the device", "device"))
        ),
    )
    print(f"\nThroughput: {report['runs_per_second']:,.1f} runs/s, host to host, over {report['runs']:,} runs\n")
    display.print_table(
        [">#", "Template", "Size", ">Time, ms", ">Share", ">GFLOP/s", ">GB/s", ">Of ceiling", "Bound", "Fused"],
        (
            (
                index,
                kernel["template"],
                kernel["summary"],
                f"{kernel['time_ms']:.4f}",
                f"{kernel['share']:.1%}",
                _billions(kernel["flops_per_second"]),
                _billions(kernel["bytes_per_second"]),
                f"{kernel['ceiling_fraction']:.0%}" if kernel["bound"] else "-",
                kernel["bound"] or "-",
                display.fused(kernel["ops"]),
            )
            for index, kernel in enumerate(report["kernels"])
        ),
    )
    display.print_cliffs(report["kernels"])
    print("\nEach kernel was timed by itself with warm caches, so the times need not add up to the model's.")
    if any(kernel["flops_per_second"] is None for kernel in report["kernels"]):
        print("A kernel with no rates is in a loop, and its time is that of all the iterations.")
    if ceilings := report["ceilings"]:
        print(
            f"Ceilings, measured now: {ceilings['flops_per_second'] / 1e9:,.1f} GFLOP/s in a "
            f"{ceilings['matmul_dtype']} matmul of size {ceilings['matmul_size']}, and "
            f"{ceilings['bytes_per_second'] / 1e9:,.1f} GB/s in a copy of {display.size(ceilings['copy_bytes'])}.\n"
            "A kernel can pass 100% if its data stays in the cache, or if it is faster than that matmul."
        )
