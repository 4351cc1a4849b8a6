"""Timing a loaded plan whose inputs are on the device."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from trivet.runtime.device import Call, Device, owned, resized
from trivet.runtime.stages import LoadedStage, Recorded
from trivet.runtime.steering import Steering

_TIMING_SECONDS = 1e-3  # A launch is repeated for about this long, to amortise the cost of starting a replay.
_MAX_REPEATS = 50


def time_run(device: Device, steering: Steering, first: Recorded, queued: int) -> float:
    if len(steering.stages) > 1:
        steering.wait()
        start = time.perf_counter()
        steering.run_to_end()
        return time.perf_counter() - start
    steering.write_extents(first)
    for _ in range(queued):
        device.replay(first.recording)
    return device.time(first.recording)


def time_launches(device: Device, steering: Steering, first: Recorded) -> list[float]:
    """A run finds which stages are reached and how often. Each is then timed at the size that it had last."""
    sizes, runs = dict[LoadedStage, Recorded](), Counter[LoadedStage]()

    def note(stage: LoadedStage, size: Recorded, repeats: int) -> None:
        sizes[stage] = size
        runs[stage] += repeats
        steering.queue(stage, size, repeats)

    if steering.words.size:
        steering.run_to_end(note)
    else:
        sizes[steering.stages[0]], runs[steering.stages[0]] = first, 1
    seconds: list[float] = []
    for stage in steering.stages:
        calls = stage.calls
        if runs[stage]:
            steering.write_extents(sizes[stage])
            calls = resized(calls, sizes[stage].sizing.launches)
        seconds += [runs[stage] * _time_call(device, call) if call.grid else 0.0 for call in calls]
    return seconds


def _time_call(device: Device, call: Call) -> float:
    once = _fastest(device, [call], replays=1)
    repeats = min(int(_TIMING_SECONDS / max(once, 1e-9)) + 1, _MAX_REPEATS)
    return _fastest(device, [call] * repeats, replays=2) / repeats


def _fastest(device: Device, calls: Sequence[Call], replays: int) -> float:
    with ExitStack() as owner:
        recording = owned(device.record([replace(call, depends_on=None) for call in calls]), owner)
        return min(device.time(recording) for _ in range(replays))
