"""`trivet bench`."""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from trivet import api
from trivet.artifact import Launch
from trivet.cli import display, options
from trivet.cli.inputs import Preprocessing, gather_feeds

_WARM_UP_SECONDS = 0.7  # Under Vulkan, an idle GPU can take half a second of work to raise its clock.
_SAMPLING_SECONDS = 1.0
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_KERNEL_ROUNDS = 5


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    device: options.Device = "auto",
    shape: options.Shapes = None,
    precision: options.Precision = None,
    tune: options.Tune = 0,
    runs: Annotated[int | None, Option(min=1, help="Timed runs. By default a second's worth, and at least 10.")] = None,
    mean: options.Mean = "0",
    std: options.Std = "1",
    tokenizer: options.Tokenizer = None,
    as_json: options.Json = False,
) -> None:
    """Measure latency, throughput and each kernel's time."""
    source = api.read(model)
    feeds = gather_feeds(source, inputs, shape, Preprocessing(model, tokenizer, mean, std))
    with api.load(source, device, precision=precision, tune=tune) as session:
        executable = session.executable({name: array.shape for name, array in feeds.items()})

        def host_to_host() -> float:
            start = time.perf_counter()
            session.run(feeds)
            return time.perf_counter() - start

        typical = _warm_up(host_to_host)
        runs = runs or max(10, round(_SAMPLING_SECONDS / typical))
        host = [host_to_host() for _ in range(runs)]
        on_device = [executable.time() for _ in range(runs)]
        each_kernel = np.median([executable.time_launches() for _ in range(_KERNEL_ROUNDS)], axis=0)
        info, plan = session.device, executable.plan
    report = {
        "device": info.name,
        "target": plan.target,
        "precision": plan.precision,
        "shapes": {spec.name: spec.shape for spec in plan.inputs},
        "runs": runs,
        "latency_ms": {"host": _percentiles(host), "device": _percentiles(on_device)},
        "runs_per_second": runs / sum(host),
        "kernels": _kernels(plan.launches, each_kernel.tolist()),
    }
    if as_json:
        display.print_json(report)
    else:
        print(f"{info.name} ({info.description})\n{display.describe_plan(plan)}\n")
        _print_report(report)


def _warm_up(measure: Callable[[], float]) -> float:
    """Run until clocks and caches have settled, and return a run's typical seconds."""
    measure()
    spent, count = 0.0, 0
    while spent < _WARM_UP_SECONDS:
        spent, count = spent + measure(), count + 1
    return spent / count


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {name: float(np.percentile(seconds, rank)) * 1e3 for name, rank in _PERCENTILES.items()}


def _kernels(launches: Sequence[Launch], times: Sequence[float]) -> list[dict[str, Any]]:
    def ratio(amount: float, seconds: float) -> float:
        return amount / seconds if seconds > 0 else 0.0  # A kernel can be quicker than the timer's resolution.

    total = sum(times)
    return [
        display.kernel_facts(launch)
        | {
            "time_ms": seconds * 1e3,
            "share": ratio(seconds, total),
            "flops_per_second": ratio(launch.flops, seconds),
            "bytes_per_second": ratio(launch.traffic_bytes, seconds),
        }
        for launch, seconds in zip(launches, times, strict=True)
    ]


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
        [">#", "Template", "Size", ">Time, ms", ">Share", ">GFLOP/s", ">GB/s", "Fused"],
        (
            (
                index,
                kernel["template"],
                kernel["summary"],
                f"{kernel['time_ms']:.4f}",
                f"{kernel['share']:.1%}",
                f"{kernel['flops_per_second'] / 1e9:,.1f}",
                f"{kernel['bytes_per_second'] / 1e9:,.1f}",
                display.fused(kernel["ops"]),
            )
            for index, kernel in enumerate(report["kernels"])
        ),
    )
