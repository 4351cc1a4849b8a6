"""Weights that are quantised in blocks, to 2, 4 or 8 bits. They stay packed: see `passes/packing.py`."""

from typing import Annotated, Literal, TypeAlias

import numpy as np

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.common import along, unsqueeze
from trivet.compiler.frontend.ops.linear import numpy_matmul
from trivet.compiler.frontend.ops.microsoft.common import biased
from trivet.compiler.frontend.ops.microsoft.schemas import Bytes, Floats, Integers, Positive, defines
from trivet.compiler.frontend.tensors import unpacked
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.build import elementwise
from trivet.compiler.graph.indices import checked
from trivet.compiler.graph.weights import derived_by_rows
from trivet.compiler.ir import DType, Size, ceil_div, equal
from trivet.compiler.ir.semantics import Array

_Bits = Literal[2, 4, 8]
_Table: TypeAlias = Annotated[Tensor, DType.I4, DType.U4, DType.U8]


def _unpacked(x: Tensor, bits: int) -> Tensor:
    """Each byte as the numbers that it holds, the lowest bits first, along the last axis."""
    shape, dtype = (*x.shape[:-1], x.shape[-1] * 8 // bits), DType(f"uint{bits}")

    def numbers(rows: Array) -> Array:
        return unpacked(rows.ravel().data, dtype, rows.size * 8 // bits).reshape(*rows.shape[:-1], -1)

    if bits == 8:
        return x
    if isinstance(x.op, ops.Constant) and x.rank > 1 and x.capacity:
        return derived_by_rows("unpack", [x], shape, dtype, numbers)
    shifts = build.constant(np.arange(0, 8, bits), DType.U8)
    return build.reshape(elementwise("and", elementwise("shr", unsqueeze(x, -1), shifts), 2**bits - 1), shape)


def _dequantised(x: Tensor, scales: Tensor, zeros: Tensor | int, axis: int, block: int) -> Tensor:
    """The scales and any zero points have one value for each block along the axis. The last block may be short."""
    shape = *x.shape[:axis], ceil_div(x.shape[axis], block), *x.shape[axis + 1 :]
    problem = f"it needs a scale and any zero point for each block of {block}"
    zeros = build.relabel(zeros, shape, problem) if isinstance(zeros, Tensor) else build.full((), zeros, x.dtype)
    blocks = [block if each == axis else 1 for each in range(x.rank)]
    return build.dequantize(x, build.relabel(scales, shape, problem), zeros, blocks=blocks)


def _unpacked_zeros(zeros: Tensor, bits: int, count: Size) -> Tensor:
    """Each row of `count` zero points is padded to a whole byte."""
    zeros = build.relabel_axis(zeros, -1, ceil_div(count * bits, 8), f"it needs rows of {count} packed zero points")
    return build.narrow(_unpacked(zeros, bits), -1, 0, count)


@defines("MatMulNBits")
def _matmul(
    node: Node,
    a: Floats,
    b: Bytes,
    scales: Floats,
    zeros: Tensor | None,
    groups: Integers | None,
    bias: Floats | None,
    *,
    K: Positive,
    N: Positive,
    block_size: Positive,
    bits: _Bits = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,  # It only permits rounding `a`.
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """With `groups`, each column of a row of weights says which block's scale and zero point are its own."""
    blocks = ceil_div(K, block_size)
    problem = f"it needs {N} rows of {blocks} blocks, each of {block_size} weights of {bits} bits, as uint8"
    build.require(b.dtype is DType.U8 and equal(8 * b.size, N * blocks * block_size * bits), problem)
    weights = build.narrow(_unpacked(build.reshape(b, (N, b.size // N)), bits), 1, 0, K)
    scales = build.reshape(scales, (N, blocks))
    if zeros and zeros.dtype is DType.U8:
        zeros = _unpacked_zeros(build.reshape(zeros, (N, zeros.size // N)), bits, blocks)
    zeros = zeros and build.reshape(zeros, (N, blocks))
    if groups:
        build.require(groups.rank == 1 and groups.size >= K, f"it needs a group for each of {K} columns")
        groups = checked(build.narrow(groups, 0, 0, K), blocks, from_end=False)
        known = build.value_of(groups)
        if known is not None and np.array_equal(np.sort(known), np.arange(K) // block_size):  # As GPTQ leaves them.
            order = build.constant(np.argsort(known, kind="stable"))
            a = build.relabel_axis(a, -1, K, f"it needs rows of {K} elements")
            a, weights = build.index_select(a, a.rank - 1, order), build.index_select(weights, 1, order)
        else:
            scales, zeros = build.index_select(scales, 1, groups), zeros and build.index_select(zeros, 1, groups)
            block_size = 1
    weights = _dequantised(weights, scales, zeros or 2 ** (bits - 1), 1, block_size)
    return biased(numpy_matmul(a, build.move_axis(weights, 0, 1)), bias)


@defines("GatherBlockQuantized")
def _gather(
    node: Node,
    data: _Table,
    indices: Integers,
    scales: Floats,
    zeros: _Table | None,
    *,
    bits: _Bits = 4,
    block_size: Positive = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Data of type uint8 is packed. A bad index gives zeros."""
    gather_axis, quantize_axis = (build.axis_of(axis, data.rank) for axis in (gather_axis, quantize_axis))
    build.require(not zeros or zeros.dtype is data.dtype, "its data and its zero points differ in type")
    packed = data.dtype is DType.U8
    if packed:
        data, zeros = _unpacked(data, bits), zeros and _unpacked_zeros(zeros, bits, scales.shape[-1])
    table = _dequantised(data, scales, zeros or packed * 2 ** (bits - 1), quantize_axis, block_size)
    size = table.shape[gather_axis]
    nearest = elementwise("clip", indices, -size, size - 1)
    rows = build.index_select(table, gather_axis, nearest)
    return elementwise("select", along(elementwise("eq", indices, nearest), gather_axis, rows.rank), rows, 0)
