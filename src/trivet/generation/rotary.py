"""The tables of a rotary position embedding, with the ways of stretching it over a longer context."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


@dataclass(frozen=True)
class Rotary:
    """The `rope_parameters` of a config.json."""

    TYPES: ClassVar = "default", "linear", "llama3", "yarn"

    rope_type: str
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000
    factor: _Positive | None = None
    low_freq_factor: _Positive = 1
    high_freq_factor: _Positive = 4
    beta_fast: _Positive = 32
    beta_slow: _Positive = 1
    attention_factor: _Positive | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"the rope_type {self.rope_type} needs a factor")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be less than high_freq_factor")

    @property
    def reach(self) -> int:
        """The context that YaRN stretches to. Its users often leave `max_position_embeddings` as it was."""
        return int(self.original_max_position_embeddings * (self.factor or 1)) if self.rope_type == "yarn" else 0

    def tables(self, head_size: int, length: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The cosines and the sines, with a row for each position and a column for each pair of channels."""
        frequencies = float(self.rope_theta) ** (-np.arange(0, head_size, 2) / head_size)
        kept = self._kept(frequencies)
        angles = np.outer(np.arange(length), frequencies * (kept + (1 - kept) / (self.factor or 1)))
        gain = 1.0
        if self.rope_type == "yarn":
            gain = self.attention_factor or 1 + 0.1 * math.log(max(self.factor or 1, 1))
        return (gain * np.cos(angles)).astype(np.float32), (gain * np.sin(angles)).astype(np.float32)

    def _kept(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64] | float:
        """For each frequency, 1 if it stays, 0 if it is divided by the factor, or a blend. Fast ones stay."""
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        if self.rope_type == "yarn":  # Its ramp is linear in the pair's number, and so in the logarithm of the turns.
            pairs = len(frequencies)
            first, last = (pairs * math.log(turns[0] / n, self.rope_theta) for n in (self.beta_fast, self.beta_slow))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            return np.interp(np.arange(pairs), [first, max(last, first + 1e-3)], [1, 0])
        return float(self.rope_type == "default")
