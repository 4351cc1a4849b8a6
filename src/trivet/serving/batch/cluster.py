"""Device workers as Ray actors. Only names and reports cross the network, since the files are on a shared disk."""

import logging
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from trivet.errors import DeviceError, TrivetError, UsageError
from trivet.serving.batch.device_worker import DeviceWorker
from trivet.serving.batch.handles import IoWorkerCount, raise_if_error, result_or_error
from trivet.serving.batch.job import BatchJob, ChunkReport, FileTask, WorkerLostError
from trivet.support.extras import needs

with needs("ray", "--ray"):
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_RAY_GPU_DEVICES = "auto", "cuda", "rocm"  # These get an actor for each GPU that Ray counts.
_SECONDS_TO_CONNECT = 10


class TrivetDeviceWorker:
    """The actor. Ray's listings show this name."""

    def start(self, job: BatchJob, device: str, io_workers: int, heartbeat: Path) -> str | TrivetError:
        def start() -> str:
            self._device_worker = DeviceWorker(job, device, io_workers, heartbeat)
            return self._device_worker.device

        return result_or_error(start)

    def work(self, chunk: Sequence[FileTask]) -> ChunkReport | TrivetError:
        return result_or_error(lambda: self._device_worker.work(chunk))


class RayHandle:
    """An actor on one node, or on any other once that node is gone."""

    def __init__(self, job: BatchJob, node: dict[str, Any], device: str, gpu: int | None, io_workers: int) -> None:
        self._where = f"on {node['NodeManagerAddress']}" + ("" if gpu is None else f" (GPU {gpu})")
        self.name, self.io_workers = f"{device} {self._where}", io_workers
        self._job, self._device = job, device
        self._options = {
            "num_cpus": 0,  # Ray does not count the I/O workers, and several actors may share a small node.
            "num_gpus": int(gpu is not None),
            "max_concurrency": io_workers,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
        }
        self._actor: Any = None

    def open(self) -> None:
        self._actor = ray.remote(TrivetDeviceWorker).options(**self._options).remote()

    def ready(self, heartbeat: Path) -> str:
        return f"{self._call('start', self._job, self._device, self.io_workers, heartbeat)} {self._where}"

    def work(self, chunk: Sequence[FileTask]) -> ChunkReport:
        report: ChunkReport = self._call("work", chunk)
        return report

    def close(self) -> None:
        if self._actor:
            ray.kill(self._actor)

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return raise_if_error(ray.get(getattr(self._actor, method).remote(*arguments)))
        except RayError as error:
            lines = str(error).strip().splitlines()
            cause = lines[-1] if "Traceback" in str(error) else lines[0]
            raise WorkerLostError(f"Ray says: {cause.rstrip('.')}.") from None


@contextmanager
def ray_handles(
    address: str, job: BatchJob, devices: Sequence[str], io_workers: IoWorkerCount
) -> Iterator[list[RayHandle]]:
    """Join a running cluster, and give a handle for each of the devices on each of its nodes."""
    with redirect_stdout(sys.stderr), _joined(address) as nodes:  # Ray prints its messages to standard output.
        if not any(node["Resources"].get("GPU") for node in nodes):
            devices = ["cpu" if device == "auto" else device for device in devices]
        handles = []
        for node in nodes:
            places = [place for device in devices for place in _places(node["Resources"], device)]
            cores = int(node["Resources"].get("CPU", 0))
            handles += [RayHandle(job, node, device, gpu, io_workers(cores // len(places))) for device, gpu in places]
        if not handles:
            raise DeviceError(f"No node of the Ray cluster has {' or '.join(devices)}. Check it with `ray status`.")
        yield handles


@contextmanager
def _joined(address: str) -> Iterator[list[dict[str, Any]]]:
    if address in ("", "local"):  # Ray would start a cluster of its own.
        raise UsageError("--ray joins a cluster that is running. Give its HOST:PORT, or auto for this machine's.")
    try:
        if parts := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d{1,5})", address):  # Ray would keep trying for minutes.
            socket.create_connection((parts[1], int(parts[2])), _SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DeviceError(f"Can't join the Ray cluster at {address}: {cause}. Check it with `ray status`.") from None
    try:
        yield [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    finally:
        ray.shutdown()


def _places(resources: dict[str, float], device: str) -> list[tuple[str, int | None]]:
    """The device and GPU index of each actor on a node. A node without CPUs, such as a head, gets no CPU actor."""
    if device in _RAY_GPU_DEVICES:
        return [(device, gpu) for gpu in range(int(resources.get("GPU", 0)))]
    return [(device, None)] if resources.get("CPU") else []
