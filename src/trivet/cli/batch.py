"""`trivet batch`."""

from __future__ import annotations

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from typer import Argument, Exit, Option

from trivet import api
from trivet.cli import display, options, shapes
from trivet.errors import UsageError
from trivet.inputs import Preprocessing
from trivet.runtime import host
from trivet.runtime.artifact import Artifact
from trivet.runtime.marshalling import require_plain_inputs
from trivet.runtime.signature import bind_shapes

if TYPE_CHECKING:
    from trivet.serving.batch.handles import WorkerHandle
    from trivet.serving.batch.job import BatchJob
    from trivet.serving.batch.run import JobStatus

_MOST_WORKERS = 16  # By default, for each device.
_SECONDS_BETWEEN_LINES = 10
_INTERRUPTED = 130
_log = logging.getLogger("trivet")


def batch(
    model: options.Model,
    inputs: Annotated[Path, Argument(metavar="IN", help="A folder tree of arrays, images or text.")],
    outputs: Annotated[Path, Argument(metavar="OUT", help="The folder of outputs: x.npy gives x.npy.npz.")],
    devices: Annotated[
        list[str] | None,
        Option("--device", metavar="DEVICE", help="auto, or a name from `trivet devices`. Repeatable."),
    ] = None,
    batch_size: Annotated[int, Option("--batch-size", metavar="N", min=1, max=65536, help="Rows in a batch.")] = 32,
    limit: Annotated[int | None, Option("--limit", metavar="N", min=0, help="Do only N files, as a trial.")] = None,
    workers: Annotated[
        int | None, Option("--workers", metavar="N", min=1, max=128, help="Processes that read and write, per device.")
    ] = None,
    ray: Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    timeout: Annotated[
        float, Option("--timeout", metavar="SECONDS", help="A device with no progress for this long counts as lost.")
    ] = 300,
    shape: options.Shapes = None,
    max_shape: options.MaxShapes = None,
    value: options.Values = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    quantize: options.Quantize = None,
    mean: options.Mean = "0",
    std: options.Std = "1",
    tokenizer: options.Tokenizer = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on every file of a folder tree.

    The same command resumes a job that was stopped, and does again only what has changed. The exit status is 1 if a
    file failed.
    """
    from trivet.serving.batch.handles import LocalHandle
    from trivet.serving.batch.run import JobStatus, run_job

    if not timeout > 0:
        raise UsageError(f"--timeout must be above 0, but is {timeout:g}.")
    status, names = JobStatus(), devices or ["auto"]
    model = model if model.startswith("hf://") else str(Path(model).absolute())
    preprocessing = Preprocessing(model, tokenizer and tokenizer.absolute(), mean, std)
    job = _describe(
        preprocessing,
        inputs,
        outputs,
        batch_size,
        timeout,
        shape,
        max_shape,
        value,
        precision,
        keep_fp32 or (),
        quantize,
    )
    if ray is not None:
        from trivet.serving.batch.cluster import ray_handles

    def handles(chunks: int) -> AbstractContextManager[Sequence[WorkerHandle]]:
        def io_workers(cores: int) -> int:
            return min(workers or min(max(cores - 2, 2), _MOST_WORKERS), chunks)

        if ray is not None:
            return ray_handles(ray, job, names, io_workers)
        return nullcontext([LocalHandle(job, name, io_workers(host.cores() // len(names))) for name in names])

    try:
        with _progress(status) as tick:
            run_job(job, handles, limit, status, tick)
    except KeyboardInterrupt:
        _log.warning("Interrupted. The same command resumes.")
        _summarise(job, status, as_json)
        raise Exit(_INTERRUPTED) from None
    except Exception:
        if status.done:
            _summarise(job, status, as_json)
        raise
    _summarise(job, status, as_json)
    raise Exit(1 if status.failed else 0)


def _describe(
    preprocessing: Preprocessing,
    inputs: Path,
    outputs: Path,
    batch_size: int,
    timeout: float,
    shape: Sequence[str] | None,
    max_shape: Sequence[str] | None,
    value: Sequence[str] | None,
    precision: str | None,
    keep_fp32: Sequence[str],
    quantize: str | None,
) -> BatchJob:
    """Check all that can be checked before anything is written."""
    from trivet.serving.batch.job import BatchJob, digest_of
    from trivet.serving.batch.samples import InputFormat

    if not inputs.is_dir():
        raise UsageError(f"There is no folder {inputs}. Give the folder of inputs; for one file, use `trivet run`.")
    if os.path.lexists(outputs) and not outputs.is_dir():
        raise UsageError(f"{outputs} is not a folder. Give a folder for the outputs; it need not exist yet.")
    if outputs.exists() and outputs.samefile(inputs):
        raise UsageError(f"The outputs would become inputs. Give them a folder of their own, such as {inputs / 'out'}.")
    model = preprocessing.model
    source = api.read(model, quantize=quantize)
    require_plain_inputs(source.ports)
    if isinstance(source, Artifact):
        api.check_artifact(source, precision, keep_fp32)
    values = shapes.only(shapes.parse_values(source.inputs, value), "--value")
    known = shapes.only(shapes.parse_variants(shape), "--shape")
    bind_shapes([shapes.find_input(source.inputs, name) for name in known], known)
    input_format = InputFormat.of(source, [spec for spec in shapes.narrow(source, known) if spec.name not in values])
    if not input_format.readable:
        raise UsageError("The model has no input left for a file to give. Use `trivet run`.")
    if preprocessing.tokenizer:
        preprocessing.encoder.digest()
    if (preprocessing.mean, preprocessing.std) != ("0", "1") and input_format.image:
        from trivet.inputs.image import check_scaling

        check_scaling(
            input_format.image,
            shapes.find_input(input_format.inputs, input_format.image.name),
            preprocessing.mean,
            preprocessing.std,
        )
    if largest := shapes.parse_max_shapes(max_shape):
        bind_shapes([shapes.find_input(source.inputs, name) for name in largest], largest)
        batch_size = max(min([batch_size, *(largest[name][0] for name in input_format.batched if name in largest)]), 1)
    if input_format.fixed:  # So that each chunk of files fills whole batches.
        batch_size = max(batch_size // input_format.fixed, 1) * input_format.fixed
    folders = inputs.resolve(), outputs.resolve()
    digest = digest_of(source, model)
    return BatchJob(
        model,
        digest,
        precision,
        tuple(keep_fp32),
        quantize,
        largest,
        input_format,
        values,
        preprocessing,
        *folders,
        batch_size,
        timeout,
    )


@contextmanager
def _progress(status: JobStatus) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, else a plain line now and then. Notices go above it, with files' names made harmless."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, redirect_stdout=False, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=None)
    due = -math.inf

    def tick() -> None:
        nonlocal due
        if console.is_terminal:
            bar.update(task, completed=status.done + status.failed, total=status.planned, description=_state(status))
        elif time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(_state(status), file=sys.stderr)

    def notice(record: logging.LogRecord) -> bool:
        console.print(display.plain(record.getMessage()).encode(errors="backslashreplace").decode(), soft_wrap=True)
        return False

    _log.addFilter(notice)
    try:
        with bar if console.is_terminal else nullcontext():
            yield tick
    finally:
        _log.removeFilter(notice)


def _state(status: JobStatus) -> str:
    if status.planned is None:
        return f"Found {status.inputs:,} inputs so far"
    left = status.planned - status.done - status.failed
    state = f"{status.planned - left:,} of {status.planned:,} files" + f", {status.failed:,} failed" * bool(
        status.failed
    )
    if rate := status.steady_rate:
        return f"{state}, {rate:,.1f} a second, {left / rate:,.0f} s left"
    return state if status.first else f"{state}; loading the model"


def _summarise(job: BatchJob, status: JobStatus, as_json: bool) -> None:
    from trivet.serving.batch.run import failure_log

    total, spent = time.monotonic() - status.began, status.seconds
    remaining = status.inputs - status.skipped - status.done - status.failed
    if as_json:
        counts = {name: getattr(status, name) for name in ("inputs", "done", "skipped", "failed", "ignored", "cut")}
        steps = "walk", "start", "device", "read", "stack", "wait", "write"
        details = {
            "remaining": remaining,
            "failures": [{"file": name, "reason": reason} for name, reason in status.failures.items()],
            "devices": dict(status.devices),
            "files_per_second": status.steady_rate,
            "seconds": {"total": total} | {step: spent[step] for step in steps},
        }
        display.print_json(counts | details)
        return
    counts = {"done": status.done, "done before": status.skipped, "failed": status.failed, "left": remaining}
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count or what in ("done", "failed"))
    print(display.plain(f"{listed} in {total:,.1f} s. The outputs are in {job.outputs}."))
    if status.cut:
        print(f"Texts that were too long, and were cut: {status.cut:,}")
    if status.ignored:
        print(f"Other files, of kinds that the model does not take: {status.ignored:,}")
    if status.done:
        print("Devices:", ", ".join(f"{device} ({count:,})" for device, count in status.devices.items()))
        rate = f", then {status.steady_rate:,.1f} files a second" if status.steady_rate else ""
        print(f"Time: {spent['walk']:,.1f} s to find the files, {spent['start']:,.1f} s to the first batch{rate}")
        print(
            f"Work: devices {spent['device']:,.1f} s, reading {spent['read'] + spent['stack']:,.1f} s, "
            f"writing {spent['write']:,.1f} s"
        )
    if status.failed:
        print(display.plain(f"Each failure is in {failure_log(job)}. The same command tries those files again."))
