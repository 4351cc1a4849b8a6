"""A precision, fp16 or bf16: choose which fp32 tensors to store as halves.

Kernels compute in fp32 whatever is stored, so this pass only relabels. Four kinds of tensor stay fp32:

- *pinned* ones, which belong to the nodes that the user has named, or carry an input to a softmax, as its mask;
- *huge* ones, made from a constant beyond a half's range, as an attention mask is;
- *counts*: wide integers turned into floats, such as positions, and whatever is computed from those alone;
- *delicate* ones: inputs and statistics, and whatever is computed from those alone.

A matmul still rounds its operands to halves, unless it is pinned, one is huge, or it is an outer product of counts.
What becomes fp16 and might overflow is marked `narrowed`, so that the kernel which rounds it asserts that it fits.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.ranges import magnitudes
from trivet.compiler.graph.tensor import Graph, Tensor, topological
from trivet.compiler.ir import BF16, F16, F32, DType
from trivet.compiler.ir.semantics import Array
from trivet.errors import UsageError
from trivet.targets import Target

DRY_RUN = "fp16 dry run"
"""A precision that makes all the assertions of fp16, but stores fp32. One run of it finds every overflow."""

HALVES = {"fp16": F16, "bf16": BF16, DRY_RUN: F16}

_SMALL_CONSTANT = 1 << 16
"""Biases, scales and the like are read so rarely that halving them would gain nothing."""

_LARGEST = {F16: 65504.0, BF16: float.fromhex("0x1.fep127")}


def offers(target: Target, half: DType) -> bool:
    """On a GPU without a matrix unit for it, bf16 would be both slower and coarser than fp16."""
    return half is F16 or target.is_cpu or target.unit_for(half.value).instruction


def half_for(precision: str | None, target: Target) -> DType | None:
    if precision and not offers(target, HALVES[precision]):
        raise UsageError(
            f"The target {target.name} has no matrix unit for {precision}. NVIDIA's GPUs have one from sm_80 on, as do "
            "AMD's CDNA 2, RDNA 3 and later. Use fp16, and keep in fp32 any nodes that `trivet verify` names."
        )
    return HALVES[precision] if precision else None


def pin(graph: Graph, nodes: Collection[str]) -> None:
    """Mark the tensors of these nodes. This comes before any pass, since passes merge nodes."""
    for tensor in graph.tensors() if nodes else ():
        tensor.pinned = bool(tensor.inputs and tensor.origin and tensor.origin.node in nodes)


def to_half(graph: Graph, half: DType) -> Graph:
    _pin_operands(graph)
    _pin_masked_logits(graph)
    huge: set[Tensor] = set()
    counts: set[Tensor] = set()
    delicate: set[Tensor] = set()
    copies: dict[Tensor, Tensor] = {}
    narrowed: set[Tensor] = set()

    def halved(x: Tensor) -> Tensor:
        narrowed.add(x := replace(x, dtype=half, pinned=False))
        return x

    def narrow(x: Tensor) -> Tensor:
        """A copy of `x` that a matrix unit can take."""
        if x.dtype is F32 and x not in copies:
            copy = x if isinstance(x.op, ops.Constant) else Tensor(ops.Elementwise("identity"), (x,), x.shape, F32)
            copies[x] = halved(copy)
        return copies.get(x, x)

    def rule(tensor: Tensor) -> Tensor:
        multiplied = ops.multiplied(tensor)
        exact = tensor.pinned and all(x.pinned for x in multiplied)
        if multiplied and not exact and huge.isdisjoint(multiplied) and not _is_count(tensor, counts):
            operands = (x if x.dtype.is_half else build.under_views(x, narrow) for x in multiplied)
            tensor = tensor.with_inputs(*operands, *tensor.inputs[len(multiplied) :])
        if tensor.dtype is not F32:
            return tensor
        if isinstance(tensor.op, ops.CastOnLoad) and not tensor.pinned:
            return halved(tensor)
        if _is_huge(tensor, huge, half):
            huge.add(tensor)
        elif _is_count(tensor, counts):
            counts.add(tensor)
            delicate.add(tensor)
        elif _is_delicate(tensor, delicate):
            delicate.add(tensor)
        elif isinstance(tensor.op, ops.View):
            return halved(tensor) if tensor.inputs[0] in narrowed else tensor
        elif not (tensor.pinned or _is_small_constant(tensor)):
            return halved(tensor)
        return tensor

    graph = graph.rewrite(rule)
    if half is F16:  # bf16 has the range of fp32.
        bounds = magnitudes(graph)
        _mark(graph, {x for x in narrowed if bounds.get(x, 0) > _LARGEST[F16] / 2})  # The margin is for rounding.
    return graph


def _mark(graph: Graph, narrowed: set[Tensor]) -> None:
    """To avoid an overflow, a tensor's own node needs fp32, and so does any matmul that would round it again."""
    multipliers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in reversed(graph.tensors()):
        for operand in ops.multiplied(tensor):
            multipliers[operand].append(tensor)
        if isinstance(tensor.op, ops.View | ops.Pack):
            multipliers[tensor.inputs[0]] += multipliers[tensor]
        if tensor in narrowed:
            tensor.narrowed = tuple({x.origin: None for x in (tensor, *multipliers[tensor]) if x.origin})


def _pin_operands(graph: Graph) -> None:
    """Pin what a pinned tensor multiplies, is a view of, or has as weights, and what those are mere copies of."""
    for tensor in [tensor for tensor in graph.tensors() if tensor.pinned]:
        weights = [x for x in tensor.inputs if isinstance(x.op, ops.Constant)]
        for x in (tensor, *ops.multiplied(tensor), *weights):
            x.pinned = True
            while isinstance(x.op, ops.View | ops.Pack):
                (x,) = x.inputs
                x.pinned = True


def _pin_masked_logits(graph: Graph) -> None:
    """Pin the sums of an input and a score on their way to a softmax. The input may be a mask, of -1e9 or less."""

    def passes_on(x: Tensor) -> bool:
        return isinstance(x.op, ops.Light | ops.Concat)

    tensors = graph.tensors()
    logits = [x for tensor in tensors for x in _logits_of(tensor)]
    masked = {x for x in tensors if isinstance(x.op, ops.Input) and x.dtype is F32}
    for x in topological(logits, passes_on):
        if passes_on(x) and x.dtype is F32 and not masked.isdisjoint(x.inputs):
            masked.add(x)
            x.pinned = True


def _logits_of(tensor: Tensor) -> tuple[Tensor, ...]:
    match tensor.op:
        case ops.Softmax():
            return tensor.inputs
        case ops.Attention():
            return tensor.inputs[3:]
    return ()


def dry_run(graph: Graph) -> Graph:
    """Store the results of a graph in halves as fp32 after all. They stay marked as narrowed."""
    return graph.rewrite(lambda x: replace(x, dtype=F32) if x.inputs and x.dtype is F16 else None)


def _is_small_constant(tensor: Tensor) -> bool:
    return isinstance(tensor.op, ops.Constant) and tensor.op.compact.size <= _SMALL_CONSTANT


def _overflows(values: Array, half: DType) -> bool:
    if values.min(initial=0) >= -_LARGEST[half] and values.max(initial=0) <= _LARGEST[half]:
        return False
    return bool((np.isfinite(values) & (np.abs(values) > _LARGEST[half])).any())


def _is_huge(tensor: Tensor, huge: set[Tensor], half: DType) -> bool:
    match tensor.op:
        case ops.Constant() as op:
            return _overflows(op.compact, half)
        case ops.Pad(fill=fill) if _overflows(np.array(fill), half):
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
        case ops.Input() | ops.Reduce(windows=False, kind="sum" | "mean" | "prod") | ops.Scan():
            return True
        case ops.Reduce() if tensor.size == 1:  # The range of a whole tensor, from which a tiny scale may be made.
            return True
        case ops.Light() | ops.Concat() | ops.Reduce():
            return _comes_only_from(tensor, delicate)
    return False


def _comes_only_from(tensor: Tensor, kind: set[Tensor]) -> bool:
    variable = [x for x in tensor.inputs if x.dtype.is_float and not isinstance(x.op, ops.Constant)]
    return bool(variable) and kind.issuperset(variable)
