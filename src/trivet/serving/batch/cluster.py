"""Stations as the actors of a Ray cluster. Only names and reports cross the network: the files are on a shared disk."""

import logging
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from trivet.errors import DeviceError, TrivetError, UsageError
from trivet.serving.batch.job import Job, LostError, Report, Task
from trivet.serving.batch.station import Lanes, Station, answer, heard
from trivet.support.extras import needs

with needs("ray", "--ray"):
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_COUNTED = "auto", "cuda", "rocm"  # These mean each GPU that Ray counts. It shows an actor only its own.
_SECONDS_TO_CONNECT = 10


class TrivetStation:
    """The actor. Ray's listings show this name."""

    def start(self, job: Job, device: str, lanes: int, pulse: Path) -> str | TrivetError:
        def start() -> str:
            self._station = Station(job, device, lanes, pulse)
            return self._station.device

        return answer(start)

    def work(self, chunk: Sequence[Task]) -> Report | TrivetError:
        return answer(lambda: self._station.work(chunk))


class RayPost:
    """An actor on one node, or on any other once that node is gone."""

    def __init__(self, job: Job, node: dict[str, Any], device: str, gpu: int | None, lanes: int) -> None:
        self._where = f"on {node['NodeManagerAddress']}" + ("" if gpu is None else f" (GPU {gpu})")
        self.name, self.lanes = f"{device} {self._where}", lanes
        self._job, self._device = job, device
        self._options = {
            "num_cpus": 0,  # Its clerks are no part of Ray, and several stations may share a small node.
            "num_gpus": int(gpu is not None),
            "max_concurrency": lanes,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
        }
        self._actor: Any = None

    def open(self) -> None:
        self._actor = ray.remote(TrivetStation).options(**self._options).remote()

    def ready(self, pulse: Path) -> str:
        return f"{self._call('start', self._job, self._device, self.lanes, pulse)} {self._where}"

    def work(self, chunk: Sequence[Task]) -> Report:
        report: Report = self._call("work", chunk)
        return report

    def close(self) -> None:
        if self._actor:
            ray.kill(self._actor)

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return heard(ray.get(getattr(self._actor, method).remote(*arguments)))
        except RayError as error:
            lines = str(error).strip().splitlines()
            cause = lines[-1] if "Traceback" in str(error) else lines[0]
            raise LostError(f"Ray says: {cause.rstrip('.')}.") from None


@contextmanager
def ray_posts(address: str, job: Job, devices: Sequence[str], lanes: Lanes) -> Iterator[list[RayPost]]:
    """Join a running cluster, and give a post for each of the devices on each of its nodes."""
    with redirect_stdout(sys.stderr), _joined(address) as nodes:  # Ray prints its news among the results.
        if not any(node["Resources"].get("GPU") for node in nodes):
            devices = ["cpu" if device == "auto" else device for device in devices]
        posts = []
        for node in nodes:
            places = [place for device in devices for place in _places(node["Resources"], device)]
            cores = int(node["Resources"].get("CPU", 0))
            posts += [RayPost(job, node, device, gpu, lanes(cores // len(places))) for device, gpu in places]
        if not posts:
            raise DeviceError(f"No node of the Ray cluster has {' or '.join(devices)}. Check it with `ray status`.")
        yield posts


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
    """A node without CPUs, as a head often is, takes no work."""
    if device in _COUNTED:
        return [(device, gpu) for gpu in range(int(resources.get("GPU", 0)))]
    return [(device, None)] if resources.get("CPU") else []
