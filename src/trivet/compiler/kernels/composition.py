"""Composes a fused group's ops into load and store functions, and keeps account of the memory that those touch."""

import functools

from trivet.compiler.graph import ops
from trivet.compiler.graph.group import Group
from trivet.compiler.graph.storage import Placement, Storage, StorageBlock
from trivet.compiler.graph.tensor import Origin, Tensor
from trivet.compiler.ir import (
    TRUE,
    ZERO,
    Assert,
    Buffer,
    Const,
    Expr,
    Index,
    Load,
    Size,
    Var,
    as_size,
    guarded,
    larger,
    select,
    smaller,
    substitute,
)
from trivet.compiler.ir.assertions import assertions_in
from trivet.compiler.ir.expr import Space
from trivet.compiler.ir.indexing import coordinates
from trivet.compiler.ir.kernel import Store
from trivet.compiler.kernels.assertions import Assertions
from trivet.compiler.kernels.contract.fusions import PARTNER
from trivet.compiler.kernels.problem import LoadFunction, StoreFunction


class Composition:
    def __init__(self, group: Group, storage: Storage) -> None:
        self._group, self._anchor, self._fusion, self._storage = group, group.anchor, storage.fusion, storage
        self._buffers: dict[tuple[StorageBlock, bool], Buffer] = {}
        self._elements: dict[tuple[Tensor, Index], Expr] = {}
        self._computed: dict[Tensor, Expr] = {}  # The element of each member that the epilogue has computed.
        self._column: Expr = ZERO  # The anchor's last coordinate there.
        self._assertions = Assertions()

    def _parameters(self) -> tuple[Buffer, ...]:
        return tuple(self._buffers.values())

    def _load(self, tensor: Tensor) -> LoadFunction:
        """A function of the tensor's own coordinates."""
        index = coordinates(tensor.shape)
        return LoadFunction(index, self._read(tensor, index))

    def _store(self) -> StoreFunction:
        """The epilogue, as a function of the anchor's own coordinates."""
        index = coordinates(self._anchor.shape)
        return self._epilogue(index, index)

    def _access(self, place: Placement, index: Index, *, writing: bool = False) -> Load:
        block = place.block
        if (block, writing) not in self._buffers:
            space: Space = "output" if writing else "weight" if block.space == "weight" else "input"
            self._buffers[block, writing] = Buffer(f"{space}{len(self._buffers)}", block.dtype, block.capacity, space)
        return self._buffers[block, writing][place.address(index)]

    def _read(self, tensor: Tensor, index: Index) -> Expr:
        if tensor in self._computed:
            return self._in_pair(tensor, index) if self._group.distance else self._computed[tensor]
        if (tensor, index) not in self._elements:
            if isinstance(tensor.op, ops.Constant) and tensor.op.count == 1:
                value: Expr = Const(tensor.op.compact.item(), tensor.dtype.arithmetic)
            elif self._fusion.is_inline(tensor):
                value = self._compute(tensor, index)
            else:
                value = self._access(self._storage.home(tensor), index).to(tensor.dtype.arithmetic)
            self._elements[tensor, index] = value
        return self._elements[tensor, index]

    def _in_pair(self, member: Tensor, index: Index) -> Expr:
        """An element of a member, which may be that of the other column of a pair."""
        if member is self._anchor:
            return select(index[1].equals(self._column), self._computed[member], PARTNER)
        if (member, index) not in self._elements:
            self._elements[member, index] = self._compute(member, index)
        return self._elements[member, index]

    def _compute(self, tensor: Tensor, index: Index) -> Expr:
        """An element of a light op's result, with the assertions that go with it."""
        assert isinstance(tensor.op, ops.Inlinable)
        value = tensor.op.element(tensor, index, self._read)
        match tensor.op:
            case ops.Checked(start, stop):
                return self._assertions.in_range(value, tensor, start, stop)
            case ops.CastOnLoad() if tensor.narrowed:
                return self._assertions.fits_fp16(value, tensor.narrowed)
            case ops.Gather():  # Data that is constant along an axis drops that index, which must still be checked.
                positions = (self._read(x, ops.broadcast_index(index, x.shape)) for x in tensor.inputs[1:])
                kept = assertions_in(value)
                for unused in [node for node in assertions_in(*positions) if node not in kept]:
                    value = Assert(value, unused.violated, unused.evidence, unused.site)
        return value

    def _epilogue(self, parameters: tuple[Var, ...], index: Index) -> StoreFunction:
        """The epilogue, for the anchor's element at `index`."""
        result = Var("result", dtype=self._anchor.dtype.arithmetic)
        here = dict(zip(coordinates(self._anchor.shape), index, strict=True))
        places = {member: tuple(substitute(i, here) for i in at) for member, at in self._group.members.items()}
        self._computed[self._anchor], self._column = result, index[-1] if index else ZERO
        for member, at in places.items():
            if member is not self._anchor:
                self._computed[member] = self._compute(member, at)
        stores = []
        for member, place in self._storage.writes[self._group]:
            destination, inside = self._destination(member, places[member])
            element = self._access(place, destination, writing=True)
            where = substitute(self._group.where.get(member, TRUE), here)
            value = guarded(self._stored(member, place), where)
            stores.append(Store(Load(element.buffer, element.index, inside & where), value))
        return StoreFunction((*parameters, result), tuple(stores))

    def _destination(self, member: Tensor, index: Index) -> tuple[Index, Expr]:
        """Where in its place a member's element goes, and whether it does."""
        return member.op.destination(member, index, self._read) if isinstance(member.op, ops.Deposit) else (index, TRUE)

    def _stored(self, member: Tensor, place: Placement) -> Expr:
        """The value that a member writes to a place. An overflow there spoils every tensor that is loaded from it."""
        value = self._computed[member]
        if place.loaded_as and place.loaded_as[0].narrowed:
            return self._assertions.fits_fp16(value, tuple(node for x in place.loaded_as[::-1] for node in x.narrowed))
        return value

    def _traffic(self) -> Size:
        """Roughly the bytes moved. A block counts only as far as the kernel can load it, since a gather skips most."""
        operands = () if isinstance(self._anchor.op, ops.Inlinable) else self._anchor.inputs
        most = functools.reduce(larger, (x.size for x in (self._anchor, *operands)))
        read = [(smaller(block.size, most), block) for block, writing in self._buffers if not writing]
        written = [(x.size, place.block) for x, place in self._storage.writes[self._group]]
        return as_size(sum(size * block.dtype.itemsize for size, block in read + written))

    def _why_fp32(self) -> str:
        loaded = [x for x, _ in self._elements if not self._fusion.is_inline(x)]
        moved = [*loaded, *(x for x, _ in self._storage.writes[self._group])]
        return max(moved, key=lambda x: x.capacity * (1 + bool(x.why_fp32))).why_fp32

    def _origins(self) -> tuple[Origin, ...]:
        """The model's nodes that this kernel computes. Views are left out, since they cost nothing."""
        involved = (
            x
            for member in self._group.members
            for x in (*filter(self._fusion.is_inline, self._fusion.reached(*member.inputs)), member)
        )
        computed = (x for x in involved if x.inputs and not isinstance(x.op, ops.View | ops.Pack))
        return tuple(dict.fromkeys(x.origin for x in computed if x.origin))
