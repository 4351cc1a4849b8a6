"""How the next token is chosen."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from trivet.errors import UsageError


@dataclass(frozen=True)
class Sampling:
    """They apply in the order of `transformers`: the penalty, the temperature, `top_k`, and then `top_p`."""

    temperature: float = 1  # At 0, the likeliest token is always taken.
    top_k: int = 0  # Only this many of the likeliest tokens can be drawn. With 0, all can.
    top_p: float = 1  # Of those, only the fewest whose probabilities add up to this.
    repetition_penalty: float = 1  # It divides the logit of a token that has occurred, or multiplies a negative one.
    seed: int | None = None

    def __post_init__(self) -> None:
        self._require("temperature", Real, 0, 1e6, "a number, 0 or more")
        self._require("top_k", Integral, 0, math.inf, "a whole number, or 0 for no limit")
        self._require("top_p", Real, 0, 1, "a number from 0 to 1")
        self._require("repetition_penalty", Real, 1e-6, 1e6, "a number above 0, or 1 for none")
        if self.seed is not None:
            self._require("seed", Integral, -(2**63), 2**64 - 1, "a whole number of up to 64 bits")

    @property
    def is_greedy(self) -> bool:
        return not self.temperature or not self.top_p or self.top_k == 1

    def _require(self, name: str, kind: type[Any], least: float, most: float, wanted: str) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not (isinstance(value, kind) and least <= value <= most):
            raise UsageError(f"`{name}` must be {wanted}, but is {value!r:.80}.")
