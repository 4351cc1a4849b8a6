"""`precision="fp16"`: choose which fp32 tensors to store as fp16.

Kernels compute in fp32 whatever is stored, so this pass only relabels. Three kinds of tensor stay fp32:

- *huge* ones, made from a constant beyond fp16's range, as an attention mask is;
- *counts*: wide integers turned into floats, such as positions, and whatever is computed from those alone;
- *delicate* ones: inputs and statistics, and whatever is computed from those alone.

A matmul still rounds its operands to fp16, unless one is huge or it is an outer product of counts.
"""

from dataclasses import replace

import numpy as np

from trivet.graph import build, ops
from trivet.graph.tensor import Graph, Tensor
from trivet.ir import F16, F32
from trivet.ir.semantics import Array

_SMALL_CONSTANT = 1 << 16
"""Biases, scales and the like are read so rarely that halving them would gain nothing."""

_LARGEST_HALF = float(np.finfo(np.float16).max)


def to_half(graph: Graph) -> Graph:
    huge: set[Tensor] = set()
    counts: set[Tensor] = set()
    delicate: set[Tensor] = set()
    narrowed: dict[Tensor, Tensor] = {}

    def narrow(x: Tensor) -> Tensor:
        """A copy of `x` that a matrix unit can take."""
        if x.dtype is F32 and x not in narrowed:
            copy = x if isinstance(x.op, ops.Constant) else Tensor(ops.Elementwise("identity"), (x,), x.shape, F32)
            narrowed[x] = replace(copy, dtype=F16)
        return narrowed.get(x, x)

    def rule(tensor: Tensor) -> Tensor:
        multiplied = ops.multiplied(tensor)
        if multiplied and huge.isdisjoint(multiplied) and not _is_count(tensor, counts):
            operands = (x if x.dtype is F16 else build.under_views(x, narrow) for x in multiplied)
            tensor = tensor.with_inputs(*operands, *tensor.inputs[len(multiplied) :])
        if tensor.dtype is not F32:
            return tensor
        if _is_huge(tensor, huge):
            huge.add(tensor)
        elif _is_count(tensor, counts):
            counts.add(tensor)
            delicate.add(tensor)
        elif _is_delicate(tensor, delicate):
            delicate.add(tensor)
        elif isinstance(tensor.op, ops.View):
            return replace(tensor, dtype=tensor.inputs[0].dtype)
        elif not isinstance(tensor.op, ops.Constant) or tensor.op.compact.size > _SMALL_CONSTANT:
            return replace(tensor, dtype=F16)
        return tensor

    return graph.rewrite(rule)


def _overflows(values: Array) -> bool:
    if values.min(initial=0) >= -_LARGEST_HALF and values.max(initial=0) <= _LARGEST_HALF:
        return False
    return bool((np.isfinite(values) & (np.abs(values) > _LARGEST_HALF)).any())


def _is_huge(tensor: Tensor, huge: set[Tensor]) -> bool:
    match tensor.op:
        case ops.Constant() as op:
            return _overflows(op.compact)
        case ops.Pad(fill=fill) if _overflows(np.array(fill)):
            return True
        case ops.Softmax(log=False) | ops.Normalize():
            return False
        case ops.Attention():
            return tensor.inputs[2] in huge
    return not huge.isdisjoint(tensor.inputs)


def _is_count(tensor: Tensor, counts: set[Tensor]) -> bool:
    match tensor.op:
        case ops.Cast() if not tensor.inputs[0].dtype.is_float:
            return tensor.inputs[0].dtype.itemsize > 1
        case ops.MatMul() if tensor.inputs[0].shape[-1] > 1:
            return False  # A layer's product. An outer one, of positions and frequencies, gives angles.
    return _comes_only_from(tensor, counts)


def _is_delicate(tensor: Tensor, delicate: set[Tensor]) -> bool:
    match tensor.op:
        case ops.Input() | ops.Reduce(windows=False, kind="sum" | "mean" | "prod"):
            return True
        case ops.Light() | ops.Concat() | ops.Reduce():
            return _comes_only_from(tensor, delicate)
    return False


def _comes_only_from(tensor: Tensor, kind: set[Tensor]) -> bool:
    variable = [x for x in tensor.inputs if x.dtype.is_float and not isinstance(x.op, ops.Constant)]
    return bool(variable) and kind.issuperset(variable)
