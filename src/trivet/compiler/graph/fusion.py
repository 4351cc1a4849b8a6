"""Fusion: divide a graph into groups, each of which becomes one kernel.

A group is built round one *anchor*. An op that can be inlined is computed in one of three places:

- in an epilogue, if it is pointwise and the last of its operands to be ready is a member of that group;
- else *inline*, by whichever kernel reads it, if it is a view or has one user;
- else as the anchor of a group of its own.

Costs make two exceptions. What a broadcast would compute very many times over is stored. And an op leaves an epilogue
for its one reader if it would be one more store there, or a wider one. Codes are dequantised by each reader.

The pieces of a wide Concat would each be a tiny kernel to build and launch, so those of one shape share groups.

Groups run in the order that they are made, and a tensor only ever joins the latest group that it depends on, so no
cycle can form.
"""

from collections.abc import Sequence

from trivet.compiler.graph import ops, pairs
from trivet.compiler.graph.group import Group
from trivet.compiler.graph.tensor import Graph, Tensor, topological
from trivet.compiler.ir import Apply, Index, Shape, Var, coordinates, static, walk
from trivet.compiler.ir.traverse import postorder

_MOST_INLINE = 24  # The most tensors that computing one inline may involve.
_MOST_MEMBERS = 32
_MOST_RECOMPUTED = 1 << 24  # Operations that a broadcast may repeat. More take longer than a launch.
_FREE_OPERATIONS = 4
_SLOW = frozenset(["div", "rem", "sqrt", "exp", "log", "pow", "sin", "cos"])  # Each counts as eight.
_MOST_LOADED = 24  # Buffers read by a Concat's pieces in one kernel. Some Vulkan devices bind only about 30 buffers.


class Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._uses = graph.uses()
        self._stored_early: set[Tensor] = set()  # Some of their users could inline them, but a later one can't.
        self._divide()
        while late := self._stored_too_late() - self._stored_early:
            self._stored_early |= late
            self._divide()
        self._sink_stores()

    def _divide(self) -> None:
        self.groups: list[Group] = []
        self.producer: dict[Tensor, Group] = {}
        self.copies: dict[Tensor, Tensor] = {}  # The Pack that stores an input, a constant or a view, where one must.
        self._last_writer: dict[Tensor, int] = {}  # For a Concat or a state, the last group to write to it.
        self._pinned: set[Tensor] = set()  # These must be stored as they are.
        for tensor in _shallow_first(self.graph):
            self._visit(tensor)
        for output in self.graph.outputs:
            if output.tensor.capacity:
                self._make_writable(output.tensor)

    def _stored_too_late(self) -> set[Tensor]:
        """What a group took to be inline, and a later group has since been made to store."""
        return {
            x
            for group in self.groups
            for x in self._loaded_by(group)
            if self.producer.get(x, group).number > group.number
        }

    def is_inline(self, tensor: Tensor) -> bool:
        """Whether a kernel that needs `tensor` computes it, as opposed to loading it."""
        return isinstance(tensor.op, ops.Inlinable) and tensor not in self.producer

    def reached(self, *tensors: Tensor) -> list[Tensor]:
        """All that reading `tensors` involves: what is computed inline, and what is loaded for it."""
        return topological(tensors, self.is_inline)

    def _visit(self, tensor: Tensor) -> None:
        match tensor.op:
            case _ if not tensor.inputs:
                pass
            case ops.Concat():
                if len(tensor.inputs) > _MOST_MEMBERS:
                    self._copy_together(tensor.inputs)
                self._last_writer[tensor] = max(map(self._make_writable, tensor.inputs))
            case ops.Updated():
                state, deposit = tensor.inputs
                self._last_writer[tensor] = max(self._ready_after(state), self._make_writable(deposit))
            case ops.Inlinable():
                self._visit_inlinable(tensor)
            case ops.MatVec():
                rows, weights, *_ = tensor.inputs
                self._materialise_base(rows)
                two = isinstance(weights.op, ops.InlineConcat)
                self._start_group(tensor).distance = static(weights.shape[0]) // 2 if two else 0
            case _:
                # A matmul reads each element many times, and its asynchronous copies can't compute anything.
                for operand in ops.multiplied(tensor):
                    self._materialise_base(_under_slots(operand, tensor))
                if not isinstance(tensor.op, ops.RowOp):
                    self._pinned.update(self.reached(*tensor.inputs))
                self._start_group(tensor)

    def _visit_inlinable(self, tensor: Tensor) -> None:
        if isinstance(tensor.op, ops.Im2col):
            self._materialise_base(tensor.inputs[0])  # Windows overlap, so each element is read many times.
        for operand in tensor.inputs:
            if (repeats := tensor.capacity - operand.capacity) > 0 and operand.inputs:
                if repeats * self._operations(operand) > _MOST_RECOMPUTED:
                    self._materialise_base(operand)
                self._pinned.update(self.reached(operand))
        if isinstance(tensor.op, ops.Pointwise | ops.Deposit) and self._join_epilogue(tensor):
            return
        if isinstance(tensor.op, ops.Pack) or len(self.reached(tensor)) > _MOST_INLINE:
            self._start_group(tensor)
        elif tensor in self._stored_early or (self._uses[tensor] > 1 and not _is_cheap_to_share(tensor)):
            self._materialise_base(tensor)

    def _operations(self, tensor: Tensor) -> int:
        """How much arithmetic reading an element takes, beyond the little that hides behind a load."""
        inline = [x for x in self.reached(tensor) if self.is_inline(x) and isinstance(x.op, ops.Pointwise)]
        return max(sum(map(_operations_of, inline)) - _FREE_OPERATIONS, 0)

    def _sink_stores(self) -> None:
        """Move ops from an epilogue to their one reader, if it can load less instead, or what is stored anyway."""
        loaded = self.loaded()
        for tensor in [x for x in self.producer if x in loaded]:
            group = self.producer[tensor]

            def moves(x: Tensor, group: Group = group) -> bool:
                in_epilogue = x in group.members and x is not group.anchor and not isinstance(x.op, ops.Pack)
                return in_epilogue and (self._uses[x] == 1 or ops.widens_codes(x)) and x not in self._pinned

            if ops.widens_codes(tensor):
                moved = [tensor] if moves(tensor) else []
            elif isinstance(tensor.op, ops.Cast) and tensor.inputs[0].dtype.itemsize < tensor.dtype.itemsize:
                moved = [tensor] if moves(tensor) and tensor.inputs[0].dtype.is_float else []
            else:
                cone = [x for x in topological([tensor], lambda x: moves(x) or self.is_inline(x)) if x in group.members]
                moved = list(filter(moves, cone)) if all(moves(x) or x in loaded for x in cone) else []
            for x in moved:
                del group.members[x], self.producer[x]

    def loaded(self) -> set[Tensor]:
        """The tensors that some kernel reads from memory."""
        return {x for group in self.groups for x in self._loaded_by(group)}

    def _loaded_by(self, group: Group) -> list[Tensor]:
        reached = self.reached(*(operand for member in group.members for operand in member.inputs))
        return [x for x in reached if not self.is_inline(x) and x not in group.members]

    def _start_group(self, anchor: Tensor) -> Group:
        index = ops.broadcast_index(coordinates(anchor.shape), anchor.shape)
        self.groups.append(Group(len(self.groups), anchor, {anchor: index}))
        self.producer[anchor] = self.groups[-1]
        return self.groups[-1]

    def _materialise_base(self, tensor: Tensor) -> None:
        """Ensure that `tensor` is at most a view of something in memory, or of something as cheap as a load."""
        while self.is_inline(tensor) and isinstance(tensor.op, ops.View):
            (tensor,) = tensor.inputs
        if self.is_inline(tensor) and tensor.inputs and not isinstance(tensor.op, ops.Unpack):
            self._start_group(tensor)
        self._pinned.add(tensor)

    def _make_writable(self, tensor: Tensor) -> int:
        """Ensure that groups compute `tensor`, so that they can store it anywhere. Gives the number of the last."""
        tensor = self._under_bijections(tensor)
        if (isinstance(tensor.op, ops.View) or not tensor.inputs) and tensor not in self.producer:
            self._copy(tensor)
        tensor = self.copies.get(tensor, tensor)
        if self.is_inline(tensor):
            self._start_group(tensor)
        self._pinned.add(tensor)
        return self._ready_after(tensor)

    def _copy_together(self, pieces: Sequence[Tensor]) -> None:
        """Give the pieces that no group computes yet to new groups, many of one shape to each."""
        latest: dict[Shape, tuple[Group, set[Tensor]]] = {}  # The group being filled, and what it loads.
        for piece in map(self._under_bijections, pieces):
            if piece in self.copies or (piece.inputs and not self.is_inline(piece)):
                continue
            copy, loaded = self._copy(piece), {x for x in self.reached(piece) if not self.is_inline(x)}
            group, before = latest.get(piece.shape, (None, set[Tensor]()))
            if group and len(group.members) < _MOST_MEMBERS and len(loaded | before) <= _MOST_LOADED:
                group.members[copy], self.producer[copy] = group.members[group.anchor], group
                before |= loaded
            else:
                latest[piece.shape] = self._start_group(copy), loaded

    def _copy(self, tensor: Tensor) -> Tensor:
        return self.copies.setdefault(tensor, Tensor(ops.Pack(), (tensor,), tensor.shape, tensor.dtype))

    def _under_bijections(self, tensor: Tensor) -> Tensor:
        while self.is_inline(tensor) and isinstance(tensor.op, ops.Bijection):
            (tensor,) = tensor.inputs
        return tensor

    def _ready_after(self, tensor: Tensor) -> int:
        """The number of the last group that must run before `tensor` can be read; -1 if there is none."""
        return max(
            self.producer[x].number if x in self.producer else self._last_writer.get(x, -1)
            for x in self.reached(tensor)
        )

    def _join_epilogue(self, tensor: Tensor) -> bool:
        ready = {operand: self._ready_after(operand) for operand in tensor.inputs}
        latest = max(ready.values())
        if latest < 0 or len((group := self.groups[latest]).members) >= _MOST_MEMBERS:
            return False
        if isinstance(tensor.op, ops.Deposit) and latest in map(ready.get, tensor.inputs[1:]):
            return False  # Templates work out where an element goes before they compute it.
        if isinstance(group.anchor.op, ops.MatVec):
            operands = [x for x in ready if ready[x] == latest]
            if joined := pairs.join(group, tensor, operands, self.is_inline, self._ready_after):
                self.producer[tensor] = group
            return joined
        indices = {self._index_in(x, group) if x.shape == tensor.shape else None for x in ready if ready[x] == latest}
        index = indices.pop()
        if indices or index is None:
            return False
        group.members[tensor] = index
        self.producer[tensor] = group
        return True

    def _index_in(self, tensor: Tensor, group: Group) -> Index | None:
        """The index of the element of `tensor` that the epilogue holds in a register, if it holds one."""
        if self.is_inline(tensor) and isinstance(tensor.op, ops.Bijection):
            index = self._index_in(tensor.inputs[0], group)
            return None if index is None else tensor.op.target(tensor, index)
        return group.members.get(tensor)


def _under_slots(matrices: Tensor, product: Tensor) -> Tensor:
    """What a Gather picks attention's matrices from, as from the slots of a cache. That only moves their start.

    One query reads each key only once, so for it the Gather may pick single rows too.
    """
    x = ops.base_of(matrices)
    if not (isinstance(product.op, ops.Attention) and isinstance(x.op, ops.Gather)):
        return matrices
    (data, *positions), whole = x.inputs, range(-1 if product.shape[-2] == 1 else -2, 0)
    kept = x.op.axes[whole.start :] == tuple(x.rank + axis for axis in whole)
    return data if kept and all(size == 1 for each in positions for size in each.shape[whole.start :]) else matrices


def _is_cheap_to_share(tensor: Tensor) -> bool:
    return _is_of_state(ops.base_of(tensor)) or ops.widens_codes(tensor)


def _is_of_state(tensor: Tensor) -> bool:
    """Some slots of a state, which are as cheap to read where they lie."""
    return isinstance(tensor.op, ops.Gather) and isinstance(ops.base_of(tensor.inputs[0]).op, ops.State | ops.Updated)


def _operations_of(tensor: Tensor) -> int:
    assert isinstance(tensor.op, ops.Pointwise)
    value = tensor.op.apply(*(Var(f"operand{i}", dtype=x.dtype.arithmetic) for i, x in enumerate(tensor.inputs)))
    return sum(8 if node.op in _SLOW else 1 for node in walk([value]) if isinstance(node, Apply))


def _shallow_first(graph: Graph) -> list[Tensor]:
    """A topological order that visits the shorter of two branches first.

    The pointwise op where they meet then joins the longer branch's epilogue, and the two can run concurrently.
    """
    depths: dict[Tensor, int] = {}
    for tensor in graph.tensors():
        depths[tensor] = max(map(depths.__getitem__, tensor.inputs), default=0) + bool(ops.multiplied(tensor))

    def operands(x: Tensor) -> Sequence[Tensor]:
        return sorted(x.inputs, key=depths.__getitem__) if isinstance(x.op, ops.Pointwise) else x.inputs

    roots = [output.tensor for output in graph.outputs]
    if any(isinstance(x.op, ops.MatVec) for x in depths):  # Tables of angles must be ready before the first of them.
        roots[:0] = (x for user in depths if depths[user] for x in user.inputs if not depths[x])
    return postorder(roots, operands)
