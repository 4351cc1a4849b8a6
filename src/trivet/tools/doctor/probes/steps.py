"""The probe steps, which run in child processes. Each generator yields the device's record whenever it grows."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from trivet.diagnosis.results import DeviceProbe, Failure, MatmulRate, Peer, ProbeStep, Stress
from trivet.tools.doctor.child import Begin
from trivet.tools.doctor.probes import checksum, gpu, gpu_apis, sensors
from trivet.tools.doctor.probes.dut import DeviceUnderTest, SkipError, WrongResultError, compare, pattern
from trivet.tools.doctor.probes.vulkan import VulkanApi

_MEASURING_SECONDS = 0.15  # Enough for an idle card to raise its clocks. The fastest run counts.
_ROUND_SECONDS = 0.25  # How long the stress test runs between two checks of its results.
_COMPILING_SECONDS = 60.0
_KERNEL_WORDS, _KERNEL_ROUNDS = 1 << 18, 16


def api_of(backend: str) -> gpu_apis.GpuApi | VulkanApi:
    vendors = {"cuda": gpu_apis.CUDA, "rocm": gpu_apis.ROCM}
    return VulkanApi() if backend == "vulkan" else gpu_apis.GpuApi(vendors[backend])


def run_steps(backend: str, index: int) -> Iterator[Begin | DeviceProbe]:
    """Run each step that needs only this device, and stop at the first that fails."""
    api = api_of(backend)
    yield Begin("properties")
    yield (device := replace(api.describe(index), steps=(ProbeStep("properties"),)))
    yield Begin("memory")
    dut = api.open(index)
    steps: list[tuple[Begin, Callable[[DeviceUnderTest, DeviceProbe], dict[str, Any]]]] = [
        (Begin("memory"), _memory),
        (Begin("kernel"), _kernel),
        (Begin("host bandwidth", alone=True), _host_bandwidth),
        (Begin("device bandwidth", alone=True), _device_bandwidth),
        (Begin("matmul", _COMPILING_SECONDS, alone=True), _matmul),
    ]
    if isinstance(dut, gpu.GpuUnderTest):
        steps.append((Begin("streams", alone=True), _streams))
    for begin, step in steps:
        yield begin
        yield (device := run_step(device, begin.step, step, dut, device))
        if device.steps[-1].failure:
            return


def run_step(device: DeviceProbe, name: str, step: Callable[..., dict[str, Any]], *arguments: object) -> DeviceProbe:
    """Run a step and add its result to the record. An unexpected error ends the child, which reports it."""
    try:
        return replace(device, **step(*arguments), steps=(*device.steps, ProbeStep(name)))
    except SkipError as reason:
        return replace(device, steps=(*device.steps, ProbeStep(name, skipped=str(reason))))
    except WrongResultError as error:
        return replace(device, steps=(*device.steps, ProbeStep(name, Failure("wrong", name, str(error)))))


def copy_to_peers(backend: str, devices: Sequence[DeviceProbe]) -> Iterator[Begin | DeviceProbe]:
    """Copy from each device to all the others, and yield its record."""
    api, duts = api_of(backend), dict[str, gpu.GpuUnderTest]()
    for device in devices:
        yield Begin("peers")
        duts[device.name] = cast(gpu.GpuUnderTest, api.open(index_of(device)))
    seeds = itertools.count(1)  # Each copy gets new data, so that stale data can't pass the check.

    def send(source: gpu.GpuUnderTest) -> dict[str, Any]:
        peers = []
        for name, target in duts.items():
            if target is not source:
                direct = source.enable_peer_access(target)
                source.write(words := pattern(min(source, target, key=lambda dut: dut.nbytes), next(seeds)))
                peers.append(Peer(name, direct, max(source.copy_to_peer(target) for _ in range(3))))
                compare(target.read("second", len(words)), words, f"a copy to {name}")
        return {"peers": tuple(peers)}

    for device in devices:
        yield Begin("peers", alone=True)
        yield run_step(device, "peers", send, duts[device.name])


def stress(backend: str, device: DeviceProbe, seconds: float) -> Iterator[Begin | DeviceProbe]:
    """Run rounds of matmuls and device copies for `seconds`, and check the results of each round."""
    yield Begin("stress", _COMPILING_SECONDS)
    api = api_of(backend)
    dut, copier = api.open(index_of(device)), api.open(index_of(device))
    try:
        matmul = dut.matmul()
    except SkipError as reason:
        yield replace(device, steps=(*device.steps, ProbeStep("stress", skipped=str(reason))))
        return
    words, rates, wrong = pattern(copier), list[float](), 0
    with sensors.sampling(sensors.card_at(device.pci_address), seconds) as readings:
        start = time.monotonic()
        while not rates or time.monotonic() - start < seconds:
            yield Begin("stress")  # This restarts the time limit for each round.
            times = _repeat(matmul.time, min(seconds, _ROUND_SECONDS))
            rates.append(matmul.flops * len(times) / sum(times))
            copier.write(words := ~words)
            copier.copy_on_device()
            wrong += not (matmul.correct() and (copier.read("second", len(words)) == words).all())
        tenth = len(rates) // 10 + 1
        first, last = sum(rates[:tenth]) / tenth, sum(rates[-tenth:]) / tenth
        found = Stress(time.monotonic() - start, len(rates), wrong, first, last)
    failure = Failure("wrong", "stress", f"{wrong} of {len(rates)} rounds gave wrong results.") if wrong else None
    steps = *device.steps, ProbeStep("stress", failure)
    yield replace(device, stress=sensors.with_readings(found, readings), steps=steps)


def index_of(device: DeviceProbe) -> int:
    return int(device.name.partition(":")[2])


def _memory(dut: DeviceUnderTest, device: DeviceProbe) -> dict[str, Any]:
    dut.write(words := pattern(dut))
    compare(dut.read("first", len(words)), words, "a copy to the device and back")
    dut.copy("first", "second")
    compare(dut.read("second", len(words)), words, "a copy within the device")
    return {}


def _kernel(dut: DeviceUnderTest, device: DeviceProbe) -> dict[str, Any]:
    dut.write(words := pattern(dut)[:_KERNEL_WORDS])
    dut.run_checksum(len(words), _KERNEL_ROUNDS)
    compare(dut.read("first", len(words)), checksum.expected(words, _KERNEL_ROUNDS), "a kernel")
    return {}


def _host_bandwidth(dut: DeviceUnderTest, device: DeviceProbe) -> dict[str, Any]:
    _require_hardware(device)
    with sensors.sampling(sensors.card_at(device.pci_address)) as readings:
        up, down = max(_repeat(lambda: dut.copy("host", "first"))), max(_repeat(lambda: dut.copy("first", "host")))
    return {"upload_bytes_per_second": up, "download_bytes_per_second": down, "link": sensors.best_link(readings)}


def _device_bandwidth(dut: DeviceUnderTest, device: DeviceProbe) -> dict[str, Any]:
    _require_hardware(device)
    dut.write(words := pattern(dut, seed=1))
    rate = max(_repeat(dut.copy_on_device))
    compare(dut.read("second", len(words)), words, "copies at full speed")
    return {"copy_bytes_per_second": 2 * rate}


def _matmul(dut: DeviceUnderTest, device: DeviceProbe) -> dict[str, Any]:
    _require_hardware(device)
    matmul = dut.matmul()
    seconds = min(_repeat(matmul.time))
    if not matmul.correct():
        raise WrongResultError(f"A product of matrices was wrong ({matmul.method}, in {matmul.dtype}).")
    return {"matmul": MatmulRate(matmul.flops / seconds, matmul.dtype, matmul.method)}


def _streams(dut: DeviceUnderTest, device: DeviceProbe) -> dict[str, Any]:
    return {"stream_speedup": cast(gpu.GpuUnderTest, dut).stream_speedup()}


def _require_hardware(device: DeviceProbe) -> None:
    if device.software:
        raise SkipError("The device is software, so this would measure the processor.")


def _repeat(measure: Callable[[], float], seconds: float | None = None) -> list[float]:
    values, until = [measure(), measure()], time.monotonic() + (seconds or _MEASURING_SECONDS)
    while time.monotonic() < until:
        values.append(measure())
    return values
