"""Random numbers. Each is a pure function of a key and of its position, so it fuses and is recomputed like any other.

The key comes from the node's seed or else the session's entropy, from the number of the run, from the node's name, and
from the counter of each loop around it.
"""

import hashlib
import math

import numpy as np

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import item, unsqueeze
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.graph import Tensor, build, control, ops
from trivet.compiler.graph.build import add, arange, cast, div, elementwise, mul, reduce, sub, widen
from trivet.compiler.ir import BOOL, F32, F64, I32, I64, U32, DType, Shape, product

_U64 = DType.U64
_DIGITS = {F32: 24, F64: 53}


def _digest(text: str) -> Tensor:
    return build.constant(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little"), _U64)


def _key(node: Node) -> Tensor:
    words = [cast(item(control.random_state(), 0, i), _U64) for i in range(4)]
    entropy, run = (elementwise("or", words[i], elementwise("shl", words[i + 1], 32)) for i in (0, 2))
    seed = node.attribute("seed")
    key = entropy if seed is None else _digest(repr(seed))
    key = elementwise("random_bits", key, run, _digest(repr(node.proto.output[0])))
    for counter in control.counters():
        key = elementwise("random_bits", key, cast(build.of_sizes([counter], shape=()), _U64), 0)
    return key


def _bits(node: Node, shape: Shape, draw: int = 0) -> Tensor:
    """64 random bits for each element. A node that needs more takes another `draw`."""
    positions = build.make(ops.Iota(), [], [product(shape)], I64)  # A constant would be as large as the result.
    return elementwise("random_bits", _key(node), cast(build.reshape(positions, shape), _U64), draw)


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """A number in [0, 1) from the highest bits, exactly."""
    digits = elementwise("shr", bits, 64 - _DIGITS[dtype])
    return mul(cast(cast(digits, U32) if dtype is F32 else digits, dtype), 2.0 ** -_DIGITS[dtype])


def _uniform(node: Node, shape: Shape, dtype: DType) -> Tensor:
    return _fraction(_bits(node, shape), dtype.arithmetic)


def _normal(node: Node, shape: Shape, dtype: DType) -> Tensor:
    """The Box-Muller transform. In fp32 its radius takes the low word, and so reaches 6.7 standard deviations."""
    bits, dtype = _bits(node, shape), dtype.arithmetic
    if dtype is F32:
        tail = mul(add(cast(cast(bits, U32), F32), 0.5), 2.0**-32)
    else:
        tail = sub(1, _fraction(_bits(node, shape, draw=1), F64))
    radius = elementwise("sqrt", mul(elementwise("log", tail), -2))
    return mul(radius, elementwise("cos", mul(_fraction(bits, dtype), 2 * math.pi)))


def _result_type(node: Node) -> DType:
    code = node.attribute("dtype")
    return dtype_of(code, f"The result of {node.op_type} {node.proto.name!r}") if code else node[0].dtype


def _shape_and_type(node: Node) -> tuple[Shape, DType]:
    dtype = _result_type(node)
    build.require(dtype.is_float, f"its result must be of floats, not of {dtype.value}")
    shape = node[0].shape if node.inputs else tuple(node.attribute("shape"))
    build.require(bool(node.inputs) or min(shape, default=0) >= 0, f"the result would have the shape {list(shape)}")
    return shape, dtype


@lowers("RandomUniform", "RandomUniformLike")
def _random_uniform(node: Node) -> Tensor:
    (shape, dtype), low, high = _shape_and_type(node), node.attribute("low"), node.attribute("high")
    first, end = np.array([low, high], dtype.numpy)
    limits = sorted(map(float, (first, np.nextafter(end, first))))  # Rounding must not reach the open end.
    return cast(elementwise("clip", add(mul(_uniform(node, shape, dtype), high - low), low), *limits), dtype)


@lowers("RandomNormal", "RandomNormalLike")
def _random_normal(node: Node) -> Tensor:
    shape, dtype = _shape_and_type(node)
    return cast(add(mul(_normal(node, shape, dtype), node.attribute("scale")), node.attribute("mean")), dtype)


@lowers("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    return cast(elementwise("lt", _uniform(node, node[0].shape, node[0].dtype), node[0]), _result_type(node))


@lowers("Multinomial")
def _multinomial(node: Node) -> Tensor:
    """A sample is the first class whose running total of weights exceeds a uniform number."""
    logits, samples, dtype = widen(node[0]), node.attribute("sample_size"), _result_type(node)
    build.require(logits.rank == 2, "its input must have the shape [batch, classes]")
    build.require(dtype in (I32, I64), f"its result must be of int32 or int64, not of {dtype.value}")
    batch, classes = logits.shape
    build.require(samples > 0 and classes > 0, "it needs at least one class and one sample")
    weights = elementwise("exp", sub(logits, reduce(logits, "max", [1])))
    # A parallel scan may round a total up at a class of no weight, which must still never be drawn.
    totals = elementwise("select", elementwise("gt", weights, 0), build.scan(weights, "sum", 1, False, False), 0)
    targets = mul(_uniform(node, (batch, samples), logits.dtype), reduce(totals, "max", [1]))
    beyond = elementwise("gt", unsqueeze(totals, 1), unsqueeze(targets, 2))
    return cast(item(reduce(elementwise("select", beyond, arange(classes), classes - 1), "min", [2]), 2, 0), dtype)


@lowers("Dropout")
def _dropout(node: Node) -> list[Tensor]:
    x, given, training = node[0], node.optional(1), node.optional(2)
    if training is None or build.scalar_of(training) == 0 or (given and build.scalar_of(given) == 0):
        return [x, build.full(x.shape, True, BOOL if node.opset >= 10 else x.dtype)]
    ratio = cast(build.reshape(given or build.scalar(0.5, F32), ()), x.dtype.arithmetic)
    build.require(0 <= (build.scalar_of(ratio) or 0) < 1, "its ratio must be at least 0, and less than 1")
    ratio = elementwise("select", build.reshape(training, ()), ratio, 0)
    kept = elementwise("ge", _uniform(node, x.shape, x.dtype), ratio)
    return [mul(x, div(cast(kept, ratio.dtype), sub(1, ratio))), kept]
