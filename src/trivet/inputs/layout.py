"""Which axes of an input hold an image's batch, channels, height and width."""

import re

from trivet.runtime.artifact import TensorSpec

CHANNELS = 1, 3, 4
_BATCH = re.compile(r"[nb]$|.*batch", re.IGNORECASE)
_CHANNELS = re.compile(r"ch?$|.*chan", re.IGNORECASE)


def is_stack_of_planes(declared: TensorSpec) -> bool:
    """Whether an input is NHW, as Keras' [batch, 28, 28] is. Only its declared shape tells: [3, 28, 28] is CHW."""
    match declared.shape:
        case str(first), _, int(last):
            return last not in CHANNELS and not _CHANNELS.match(first)
        case str(first), _, str():
            return bool(_BATCH.match(first))
    return False


def layout_of(spec: TensorSpec, declared: TensorSpec) -> str | None:
    """The axes' letters, for an input whose open sizes may have been filled in since it was `declared`.

    The channel axis is the one of size 1, 3 or 4. If both candidates have such a size, or are open, channels go first.
    """
    if len(spec.shape) not in (3, 4) or 0 in spec.shape:
        return None
    if is_stack_of_planes(declared):
        return "NHW"
    batch, first, last = "N" * (len(spec.shape) - 3), spec.shape[-3], spec.shape[-1]
    if first in CHANNELS or (isinstance(first, str) and last not in CHANNELS):
        return f"{batch}CHW"
    return f"{batch}HWC" if last in CHANNELS else None
