"""A model of the driver's `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`: their checks and their result."""

from collections.abc import Iterator, Sequence

import numpy as np

from trivet.runtime.device import Span
from trivet.targets.tensor_map import TensorMap
from trivet.tools.simulator.memory import Bytes

_MAX_AXES = 5
_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # By the number of axes.


def encode(tensor_map: TensorMap[int], argument_address: int) -> Bytes:
    """The `TensorMap` of `native/tma.cpp`."""
    m = tensor_map
    words = [argument_address + m.offset, len(m.shape), bool(m.steps), m.dtype == "tfloat32"]
    for values in (m.shape, (m.itemsize, *m.strides), m.box, (0, *m.steps), (0, *m.lower), (0, *m.upper)):
        words += [*values, *[0] * (_MAX_AXES - len(values))]
    return np.array(words, np.int64).view(np.uint8)


def violations(tensor_map: TensorMap[int], arguments: Sequence[Span]) -> Iterator[str]:
    """What is wrong with a map. Each check relies on those before it, so take only the first."""
    m, axes = tensor_map, len(tensor_map.shape)
    least = 3 if m.steps else 2
    if not least <= axes <= _MAX_AXES:
        yield f"has {axes} axes, and must have {least} to {_MAX_AXES}"
    image, corner = (axes - 2, 2 ** (_CORNER_BITS[axes] - 1)) if m.steps else (0, 0)
    for name, values, count, low, high in (
        ("shape", m.shape, axes, 1, 2**32),
        ("strides", m.strides, axes - 1, 0, 2**40 - 1),
        ("box", m.box, 2 if m.steps else axes, 1, 1024 if m.steps else 256),
        ("steps", m.steps, image, 1, 8),
        ("lower", m.lower, image, -corner, corner - 1),
        ("upper", m.upper, image, -corner, corner - 1),
    ):
        if len(values) != count:
            yield f"has {name} {values}, where it takes {count} numbers"
        if not all(low <= value <= high for value in values):
            yield f"has {name} {values}, where each must be {low} to {high}"
    if any(stride % 16 for stride in m.strides):
        yield f"has strides {m.strides}, where each must be a multiple of 16 bytes"
    if m.swizzle_bytes not in (32, 64, 128):
        yield f"has rows of {m.swizzle_bytes} bytes, and a swizzle takes 32, 64 or 128"
    if any(low >= size + high for low, size, high in zip(m.lower, m.shape[1:], m.upper, strict=False)):
        yield f"has no windows between its corners {m.lower} and {m.upper}"
    if not 0 <= m.argument < len(arguments):
        yield f"lies in argument {m.argument}, and the launch has {len(arguments)}"
    span = arguments[m.argument]
    if (span.offset + m.offset) % 16:
        yield f"starts at byte {m.offset} of argument {m.argument}, whose address is not a multiple of 16"
    last_row = sum((n - 1) * stride for n, stride in zip(m.shape[1:], m.strides, strict=True))
    stop = m.offset + last_row + m.itemsize * m.shape[0]
    if m.offset < 0 or stop > span.nbytes:
        yield f"reaches from byte {m.offset} to {stop} of argument {m.argument}, which has {span.nbytes}"
