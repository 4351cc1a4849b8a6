"""A card's sensors, read while it works."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trivet.diagnosis.results import Link, Stress

if TYPE_CHECKING:
    from trivet.tools.doctor.monitor import Card, SensorReading

_LANE_BYTES_PER_SECOND = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}  # By generation.
_LEAST_INTERVAL, _MOST_READINGS = 0.2, 10_000


def card_at(address: str | None) -> Card | None:
    if not address:
        return None
    from trivet.tools.doctor.machine import Machine
    from trivet.tools.doctor.monitor import find_cards

    cards, _ = find_cards(Machine())
    return next((card for card in cards if card.read().gpu.address == address), None)


@contextlib.contextmanager
def sampling(card: Card | None, seconds: float = 0) -> Iterator[list[SensorReading]]:
    """Sample the card in a thread while the block runs. `seconds` is the block's expected duration."""
    readings: list[SensorReading] = []
    done, interval = threading.Event(), max(seconds / _MOST_READINGS, _LEAST_INTERVAL)

    def sample() -> None:
        while card and not (readings and done.is_set()):
            done.wait(interval)  # The last sample comes right as the work ends, before the card idles.
            readings.append(card.read())

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def best_link(readings: Sequence[SensorReading]) -> Link | None:
    """The fastest PCIe link that was seen. An idle link takes a moment to return to full speed."""
    links = (reading.gpu.link for reading in readings)
    best = max(links, key=lambda link: (link.width or 0) << link.generation if link.generation else 0, default=Link())
    if not (best.generation and best.width):
        return None
    lane = _LANE_BYTES_PER_SECOND.get(best.generation)
    return replace(best, bytes_per_second=lane and lane * best.width)


def with_readings(stress: Stress, readings: Sequence[SensorReading]) -> Stress:
    clocks = [reading.clock_mhz for reading in readings if reading.clock_mhz]
    health = [reading.gpu.health for reading in readings]
    return replace(
        stress,
        min_clock_mhz=min(clocks, default=None),
        max_clock_mhz=max(clocks, default=None),
        max_watts=_maximum(each.power for each in health),
        limit_watts=_maximum(each.power_limit for each in health),
        max_celsius=_maximum(each.temperature for each in health),
        throttles=tuple(sorted({reason for each in health for reason in each.throttled or ()})),
    )


def _maximum(values: Iterable[float | None]) -> float | None:
    return max(filter(None, values), default=None)
