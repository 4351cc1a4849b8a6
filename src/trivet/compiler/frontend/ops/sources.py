"""Ops that make a tensor from sizes, or from nothing."""

import numpy as np

from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.ops.common import along, table_type
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.graph import Tensor, build, control, symbolic
from trivet.compiler.graph.assumptions import decide
from trivet.compiler.graph.build import elementwise
from trivet.compiler.graph.symbolic import to_size
from trivet.compiler.ir import F32, F64, I64, Const, DType, apply, ceil_div, larger


@lowers("Constant")
def _constant(node: Node) -> Tensor:
    types = {"value": None, "value_float": F32, "value_floats": F32, "value_int": I64, "value_ints": I64}
    for name, dtype in types.items():
        if (value := node.attribute(name)) is not None:
            return build.constant(value, dtype)
    raise UnsupportedNodeError("strings or sparse tensors")


@lowers("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    value = node.attribute("value", np.zeros(1, np.float32))
    return build.full(node.required_sizes(0), value.reshape(()), DType(value.dtype.name))


@lowers("Shape")
def _shape(node: Node) -> Tensor:
    return build.of_sizes(node[0].shape[node.attribute("start") : node.attribute("end")])


@lowers("Size")
def _size(node: Node) -> Tensor:
    return build.of_sizes([node[0].size], shape=())


@lowers("EyeLike")
def _eye_like(node: Node) -> Tensor:
    (rows, columns), code = node[0].shape, node.attribute("dtype")
    dtype = dtype_of(code, f"The result of EyeLike {node.proto.name!r}") if code else node[0].dtype
    diagonal = build.add(along(build.arange(rows, I64), 0, 2), node.attribute("k"))
    return build.cast(build.elementwise("eq", build.arange(columns, I64), diagonal), dtype)


@lowers("Range")
def _range(node: Node) -> Tensor:
    if not all(map(symbolic.is_known, node.operands)):
        return build.cast(_range_by_data(*node.operands), node[0].dtype)
    (start, limit, delta), dtype = map(node.scalar, range(3)), node[0].dtype
    build.require(~delta.equals(0), "its step is zero")
    if dtype.is_float:
        count = larger(to_size(apply("ceil", (limit.to(F64) - start.to(F64)) / delta.to(F64))), 0)
        working = F64 if dtype is F64 else table_type(start, delta, count)
    else:
        sign, working = 1 if decide(delta > 0) else -1, dtype
        count = ceil_div(larger(sign * (to_size(limit) - to_size(start)), 0), larger(sign * to_size(delta), 1))
    steps = build.arange(count, working)
    steps = steps if delta is Const(1, dtype) else build.mul(steps, delta)
    return build.cast(steps if start is Const(0, dtype) else build.add(steps, start), dtype)


def _range_by_data(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """Only its length is measured. A step of zero makes that negative, which is refused."""
    start, limit, delta = (build.widen(build.reshape(x, ())) for x in (start, limit, delta))
    if start.dtype.is_float:
        count = elementwise("ceil", build.div(build.sub(limit, start), delta))
        count = build.cast(elementwise("clip", count, 0, 2**62), I64)
    else:
        first, last, step = (build.cast(x, I64) for x in (start, limit, delta))
        distance, stride = build.mul(build.sub(last, first), elementwise("sign", step)), elementwise("abs", step)
        count = elementwise("max", build.div(build.add(distance, build.sub(stride, 1)), stride), 0)
    length = control.measure(elementwise("select", elementwise("eq", delta, 0), -1, count))
    steps = build.arange(length, start.dtype)
    steps = steps if build.scalar_of(delta) == 1 else build.mul(steps, delta)
    return steps if build.scalar_of(start) == 0 else build.add(steps, start)
