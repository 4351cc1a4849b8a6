"""The fault words of a plan. A kernel can't raise, so it sets a word, and the host raises."""

import shlex

import numpy as np

from trivet.errors import Fp16OverflowError, InputError
from trivet.runtime.artifact import Assertion, Plan
from trivet.runtime.device import Device, Span

_SATURATED = np.iinfo(np.int32).min, np.iinfo(np.int32).max


class FaultWords:
    """`span` has them on the device, where they start as zeros, and `words` is the host's copy."""

    def __init__(self, device: Device, plan: Plan, span: Span) -> None:
        self._device, self.assertions, self.span = device, plan.assertions, span
        self.words = np.zeros(span.nbytes // 4, np.int32)
        self.stale = False  # The device's words may have been set by a run that nobody checked.

    def arm(self) -> None:
        """Call this before a run. Words stay zero from one sound run to the next, so it rarely has work to do."""
        if self.stale:
            self._device.fill(self.span, 0)
        self.stale = True

    def check(self) -> None:
        """Wait for the device, and then `raise_first`."""
        self._device.download(self.span, self.words)
        self.raise_first()

    def raise_first(self) -> None:
        """Raise for the earliest assertion that the host's copy shows to have failed. It may have caused the others."""
        self.stale = bool(np.count_nonzero(self.words))
        if not self.stale:
            return
        failed = {each: int(self.words[each.word]) for each in self.assertions if self.words[each.word]}
        for first, evidence in failed.items():
            if first.kind == "index":
                raise _out_of_range(first, evidence)
            raise _overflow(first, tuple(dict.fromkeys(node for each in failed for node in each.keep_fp32)))


def keep_fp32_flags(nodes: tuple[str, ...]) -> str:
    return shlex.join(word for node in nodes for word in ("--keep-fp32", node))


def _out_of_range(assertion: Assertion, index: int) -> InputError:
    least, greatest = assertion.bounds
    return InputError(
        f"The {assertion.op} node {assertion.node!r} got the index {index}{' or beyond' * (index in _SATURATED)}, "
        f"but takes only {least} to {greatest}. Check the inputs that it comes from. If they are tokens, check that "
        "the tokenizer is the model's, and that the text is not too long for it."
    )


def _overflow(assertion: Assertion, nodes: tuple[str, ...]) -> Fp16OverflowError:
    return Fp16OverflowError(
        f"A value at the {assertion.op} node {assertion.node!r} overflows fp16, whose largest is 65,504. "
        f"Check the scale of the inputs. If it is right, compile the model with `{keep_fp32_flags(nodes)}`, "
        "or in another precision; `trivet verify` finds all such nodes.",
        nodes,
    )
