"""Where tensors are kept.

Only what another kernel or the caller reads is stored. A request to store a tensor passes back through reshapes,
transposes and Concats to the kernels that compute its elements, so none of those ops ever copies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from trivet.compiler.graph import ops
from trivet.compiler.graph.fusion import Fusion
from trivet.compiler.graph.group import Group
from trivet.compiler.graph.layout import Layouts, Order
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import DType, Expr, Index, Shape, Size, Var, capacity, coordinates, flatten, substitute
from trivet.compiler.ir.semantics import Array
from trivet.errors import UnsupportedError
from trivet.support.parallel import by_rows, whole

BlockSpace = Literal[
    "input", "output", "weight", "state", "arena", "counters", "faults", "extents", "measures", "random"
]


@dataclass(frozen=True, eq=False)
class Packing:
    """A constant as kernels read it: without its repeats, and in their type."""

    constant: ops.Constant
    dtype: DType

    def placement(self) -> Placement:
        block = StorageBlock("weight", self.dtype, self.constant.count, contents=self)
        return Placement.dense(block, self.constant.stored)

    def pack(self) -> Array:
        rows, dtype = self.constant.rows, self.dtype.numpy
        if isinstance(rows, np.ndarray) and (not rows.ndim or (rows.dtype == dtype and rows.flags.c_contiguous)):
            return np.ascontiguousarray(rows, dtype).reshape(-1)
        return whole(by_rows(np.asarray, [rows], rows.shape, dtype)).reshape(-1)


@dataclass(eq=False)
class StorageBlock:
    """A contiguous range of device memory. Inputs, outputs and state have a name, and weights have their contents."""

    space: BlockSpace
    dtype: DType
    size: Size
    name: str = ""
    contents: Packing | None = None

    @property
    def capacity(self) -> int:
        return capacity(self.size)

    @property
    def nbytes(self) -> int:
        return self.capacity * self.dtype.itemsize


@dataclass(frozen=True)
class Placement:
    """Where in a block each element of a tensor lies."""

    block: StorageBlock
    coordinates: tuple[Var, ...]
    offset: Expr
    loaded_as: tuple[Tensor, ...] = ()  # The tensors that kernels load from there: a Concat, and then its piece.

    @staticmethod
    def dense(block: StorageBlock, shape: Shape, order: Order | None = None) -> Placement:
        """The axes in `order`, or row-major. An axis of size one is broadcast."""
        axes = range(len(shape)) if order is None else order
        index = coordinates(shape)
        return Placement(block, index, flatten([index[axis] for axis in axes], [shape[axis] for axis in axes]))

    def address(self, index: Index) -> Expr:
        return substitute(self.offset, dict(zip(self.coordinates, index, strict=True)))

    def part(self, shape: Shape, move: Callable[[Index], Index]) -> Placement:
        """Where a tensor of `shape` lies, if `move` maps its indices to this tensor's."""
        index = coordinates(shape)
        return Placement(self.block, index, self.address(move(index)), self.loaded_as)


class Storage:
    """What each fused group writes, and where each tensor is loaded from."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion, graph = fusion, fusion.graph
        self.layouts = Layouts()
        self.writes: dict[Group, list[tuple[Tensor, Placement]]] = defaultdict(list)
        self._homes: dict[Tensor, Placement] = {}

        self.loaded = fusion.loaded()
        for tensor in reversed(graph.tensors()):  # A Concat comes before its pieces, which can then live inside it.
            if isinstance(tensor.op, ops.Updated):
                self._update(tensor)
            elif tensor in self.loaded and tensor.inputs and tensor not in self._homes:
                block, order = StorageBlock("arena", tensor.dtype, tensor.size), self.layouts[tensor].order
                self._write(tensor, Placement.dense(block, tensor.shape, order), readable=True)
        for output in graph.results:
            if output.tensor.capacity:
                block = StorageBlock("output", output.dtype, output.start + output.tensor.size, output.name)
                place = Placement.dense(block, output.tensor.shape)
                self._write(output.tensor, replace(place, offset=place.offset + output.start), readable=False)

    def home(self, tensor: Tensor) -> Placement:
        """Where a kernel loads `tensor` from."""
        if tensor not in self._homes:
            match tensor.op:
                case ops.Input(name) | ops.State(name):
                    space: BlockSpace = "input" if isinstance(tensor.op, ops.Input) else "state"
                    block = StorageBlock(space, tensor.dtype, tensor.size, name)
                    self._homes[tensor] = Placement.dense(block, tensor.shape)
                case ops.Updated():
                    return self.home(tensor.inputs[0])
                case ops.Constant() as op:
                    self._homes[tensor] = Packing(op, tensor.dtype).placement()
        return self._homes[tensor]

    def _update(self, updated: Tensor) -> None:
        """Nothing orders a launch that reads the earlier value before the one that overwrites it, so none may."""
        state, deposit = updated.inputs
        place = replace(self.home(state), loaded_as=(updated,))
        if state in self.loaded:
            raise UnsupportedError(f"The model reads {place.block.name!r} other than to append to it. Export it again.")
        self.writes[self.fusion.producer[deposit]].append((deposit, place))

    def _write(self, tensor: Tensor, place: Placement, *, readable: bool) -> None:
        """Have `tensor` written to `place`. If that is `readable`, its users may load it from there."""
        pending = [(tensor, place, readable)]
        while pending:
            tensor, place, readable = pending.pop()
            tensor = self.fusion.copies.get(tensor, tensor)
            if readable and place.block.dtype is tensor.dtype:
                place = replace(place, loaded_as=(*place.loaded_as, tensor)) if tensor in self.loaded else place
                self._homes.setdefault(tensor, place)
            if tensor in self.fusion.producer:
                self.writes[self.fusion.producer[tensor]].append((tensor, place))
            elif isinstance(tensor.op, ops.Concat):
                for piece, start in tensor.op.pieces(tensor):
                    alike = self.layouts.innermost(piece) == self.layouts.innermost(tensor)
                    part = place.part(piece.shape, partial(tensor.op.shift, by=start))
                    pending.append((piece, part, readable and alike))
            else:
                assert isinstance(tensor.op, ops.Bijection)
                (operand,) = tensor.inputs
                pending.append((operand, place.part(operand.shape, partial(tensor.op.target, tensor)), False))
