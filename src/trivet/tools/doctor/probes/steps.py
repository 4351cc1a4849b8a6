"""The work of the children that touch a device. Each yields the device's record anew whenever it has learnt more."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from trivet.diagnosis.results import DeviceProbe, Failure, Matmul, Peer, Step, Stress
from trivet.tools.doctor.probes import churn, gpu, sensors
from trivet.tools.doctor.probes.child import Begin
from trivet.tools.doctor.probes.rig import Api, Rig, SkipError, WrongError, compare, pattern
from trivet.tools.doctor.probes.vulkan import VulkanApi

_MEASURING_SECONDS = 0.15  # Enough for an idle card to raise its clocks. The fastest run counts.
_ROUND_SECONDS = 0.25  # Of stress, between two checks.
_COMPILING_SECONDS = 60.0
_KERNEL_WORDS, _KERNEL_ROUNDS = 1 << 18, 16


def api_of(backend: str) -> Api:
    return VulkanApi() if backend == "vulkan" else gpu.GpuApi({"cuda": gpu.CUDA, "rocm": gpu.ROCM}[backend])


def examine(backend: str, index: int) -> Iterator[Begin | DeviceProbe]:
    """Every step that needs only this device, until one fails."""
    api = api_of(backend)
    yield Begin("properties")
    yield (device := replace(api.describe(index), steps=(Step("properties"),)))
    yield Begin("memory")
    rig = api.open(index)
    steps: list[tuple[Begin, Callable[[Rig, DeviceProbe], dict[str, Any]]]] = [
        (Begin("memory"), _memory),
        (Begin("kernel"), _kernel),
        (Begin("host bandwidth", alone=True), _host_bandwidth),
        (Begin("device bandwidth", alone=True), _device_bandwidth),
        (Begin("matmul", _COMPILING_SECONDS, alone=True), _matmul),
    ]
    if isinstance(rig, gpu.GpuRig):
        steps.append((Begin("streams", alone=True), _streams))
    for begin, step in steps:
        yield begin
        yield (device := attempt(device, begin.step, step, rig, device))
        if device.steps[-1].failure:
            return


def attempt(device: DeviceProbe, name: str, step: Callable[..., dict[str, Any]], *arguments: object) -> DeviceProbe:
    """The record with a step's measurements and its outcome. Any other error ends the child, which reports it."""
    try:
        return replace(device, **step(*arguments), steps=(*device.steps, Step(name)))
    except SkipError as reason:
        return replace(device, steps=(*device.steps, Step(name, skipped=str(reason))))
    except WrongError as error:
        return replace(device, steps=(*device.steps, Step(name, Failure("wrong", name, str(error)))))


def send_to_peers(backend: str, devices: Sequence[DeviceProbe]) -> Iterator[Begin | DeviceProbe]:
    """Each device's record in turn, once it has copied to all the others."""
    api, rigs = api_of(backend), dict[str, gpu.GpuRig]()
    for device in devices:
        yield Begin("peers")
        rigs[device.name] = cast(gpu.GpuRig, api.open(index_of(device)))
    seeds = itertools.count(1)  # What an earlier copy left must not pass for this one.

    def send(source: gpu.GpuRig) -> dict[str, Any]:
        peers = []
        for name, target in rigs.items():
            if target is not source:
                direct = source.reach(target)
                source.put(words := pattern(min(source, target, key=lambda rig: rig.nbytes), next(seeds)))
                peers.append(Peer(name, direct, max(source.send(target) for _ in range(3))))
                compare(target.get("second", len(words)), words, f"a copy to {name}")
        return {"peers": tuple(peers)}

    for device in devices:
        yield Begin("peers", alone=True)
        yield attempt(device, "peers", send, rigs[device.name])


def stress(backend: str, device: DeviceProbe, seconds: float) -> Iterator[Begin | DeviceProbe]:
    """Rounds of matmuls and of copies within the device, each checked."""
    yield Begin("stress", _COMPILING_SECONDS)
    api = api_of(backend)
    rig, mover = api.open(index_of(device)), api.open(index_of(device))
    try:
        product = rig.product()
    except SkipError as reason:
        yield replace(device, steps=(*device.steps, Step("stress", skipped=str(reason))))
        return
    words, rates, wrong = pattern(mover), list[float](), 0
    with sensors.sampling(sensors.card_at(device.pci_address), seconds) as readings:
        start = time.monotonic()
        while not rates or time.monotonic() - start < seconds:
            yield Begin("stress")  # Each round has the usual limit.
            times = _repeat(product.time, min(seconds, _ROUND_SECONDS))
            rates.append(product.flops * len(times) / sum(times))
            mover.put(words := ~words)
            mover.move()
            wrong += not (product.correct() and (mover.get("second", len(words)) == words).all())
        tenth = len(rates) // 10 + 1
        first, last = sum(rates[:tenth]) / tenth, sum(rates[-tenth:]) / tenth
        found = Stress(time.monotonic() - start, len(rates), wrong, first, last)
    failure = Failure("wrong", "stress", f"{wrong} of {len(rates)} rounds gave wrong results.") if wrong else None
    yield replace(device, stress=sensors.with_readings(found, readings), steps=(*device.steps, Step("stress", failure)))


def index_of(device: DeviceProbe) -> int:
    return int(device.name.partition(":")[2])


def _memory(rig: Rig, device: DeviceProbe) -> dict[str, Any]:
    rig.put(words := pattern(rig))
    compare(rig.get("first", len(words)), words, "a copy to the device and back")
    rig.copy("first", "second")
    compare(rig.get("second", len(words)), words, "a copy within the device")
    return {}


def _kernel(rig: Rig, device: DeviceProbe) -> dict[str, Any]:
    rig.put(words := pattern(rig)[:_KERNEL_WORDS])
    rig.churn(len(words), _KERNEL_ROUNDS)
    compare(rig.get("first", len(words)), churn.expected(words, _KERNEL_ROUNDS), "a kernel")
    return {}


def _host_bandwidth(rig: Rig, device: DeviceProbe) -> dict[str, Any]:
    _require_hardware(device)
    with sensors.sampling(sensors.card_at(device.pci_address)) as readings:
        up, down = max(_repeat(lambda: rig.copy("host", "first"))), max(_repeat(lambda: rig.copy("first", "host")))
    return {"upload_bytes_per_second": up, "download_bytes_per_second": down, "link": sensors.best_link(readings)}


def _device_bandwidth(rig: Rig, device: DeviceProbe) -> dict[str, Any]:
    _require_hardware(device)
    rig.put(words := pattern(rig, seed=1))
    rate = max(_repeat(rig.move))
    compare(rig.get("second", len(words)), words, "copies at full speed")
    return {"copy_bytes_per_second": 2 * rate}


def _matmul(rig: Rig, device: DeviceProbe) -> dict[str, Any]:
    _require_hardware(device)
    product = rig.product()
    seconds = min(_repeat(product.time))
    if not product.correct():
        raise WrongError(f"A product of matrices was wrong ({product.method}, in {product.dtype}).")
    return {"matmul": Matmul(product.flops / seconds, product.dtype, product.method)}


def _streams(rig: Rig, device: DeviceProbe) -> dict[str, Any]:
    return {"stream_speedup": cast(gpu.GpuRig, rig).stream_speedup()}


def _require_hardware(device: DeviceProbe) -> None:
    if device.software:
        raise SkipError("The device is software, so this would measure the processor.")


def _repeat(measure: Callable[[], float], seconds: float | None = None) -> list[float]:
    values, until = [measure(), measure()], time.monotonic() + (seconds or _MEASURING_SECONDS)
    while time.monotonic() < until:
        values.append(measure())
    return values
