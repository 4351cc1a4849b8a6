"""A kernel's buffers of words as SPIR-V variables, and accesses to them of one, two or four words."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from trivet.compiler.codegen.spirv.module import Id, ModuleBuilder
from trivet.compiler.ir import U32, Buffer, Expr, Load, ceil_div, inside, walk
from trivet.compiler.ir import kernel as k
from trivet.targets import Target

DEVICE, WORKGROUP, SUBGROUP, QUEUE_FAMILY = 1, 2, 3, 5
"""SPIR-V's numbers for the scopes."""


@dataclass(frozen=True)
class AccessChain:
    """Element `index` of `variable`, an array of `count` words at a time, to be touched only where `guard` holds."""

    variable: Id
    storage: str
    kind: Id
    count: int
    index: Expr
    guard: Expr
    scope: int | None  # The scope that holds the other threads that may access it, if there are any.


def _words_at_once(move: k.Statement) -> int:
    """Of a copy, or of a fragment's move. The lines of a fragment of bytes may be shorter than a vector."""
    if isinstance(move, k.MoveFragment) and move.place.buffer.fragment:
        unit, _ = move.place.buffer.fragment
        return min(4, min(unit.m, unit.n, unit.k) * move.place.dtype.itemsize // 4)
    return getattr(move, "count", 4)


class BufferVariables:
    def __init__(self, module: ModuleBuilder, kernel: k.Kernel, target: Target, *, vulkan_model: bool) -> None:
        self._module, self._target, self._vulkan_model = module, target, vulkan_model
        self.device_scope = QUEUE_FAMILY if vulkan_model else DEVICE
        pages = (len(target.pages(buffer.nbytes)) for buffer in kernel.parameters)
        self._bindings = dict(zip(kernel.parameters, itertools.accumulate(pages, initial=0), strict=False))
        self._locals: dict[Buffer, Id] = {}
        # Shared variables can't alias, so each is an array of its narrowest access.
        self._widths = dict.fromkeys(kernel.shared, 4)
        for statement in k.statements(kernel.body):
            whole = k.expressions(statement) if isinstance(statement, k.Copy | k.MoveFragment) else []
            for node in walk(k.expressions(statement)):
                if isinstance(node, Load) and node.buffer in self._widths:
                    count = _words_at_once(statement) if node in whole else 1
                    self._widths[node.buffer] = min(self._widths[node.buffer], count)

    def width(self, buffer: Buffer, count: int) -> int:
        """How many of `count` adjacent words one access can move."""
        return 1 if buffer.space == "private" else self._widths.get(buffer, count)

    def accesses(self, place: Load, count: int) -> Iterator[AccessChain]:
        """The access to `count` words at `place`: one for each binding that it might fall in."""
        module, buffer = self._module, place.buffer
        kind, index = module.type(buffer.dtype, count), place.index // count
        if buffer.space == "private":
            if buffer not in self._locals:
                self._locals[buffer] = module.local(buffer.name, module.array(kind, buffer.size))
            yield AccessChain(self._locals[buffer], "Function", kind, count, index, place.guard, None)
        elif buffer.space == "shared":
            variable = module.variable(buffer.name, "Workgroup", module.array(kind, ceil_div(buffer.size, count)))
            yield AccessChain(variable, "Workgroup", kind, count, index, place.guard, WORKGROUP)
        else:
            pages = self._target.pages(buffer.nbytes)
            scope = self.device_scope if buffer.space in ("workspace", "counters") else None
            for page, (offset, size) in enumerate(pages):
                local = index - offset // (4 * count)
                guard = place.guard & inside([local], [ceil_div(size, 4 * count)]) if len(pages) > 1 else place.guard
                variable = self._view(buffer, self._bindings[buffer] + page, count, coherent=scope is not None)
                yield AccessChain(variable, "StorageBuffer", kind, count, local, guard, scope)

    def _view(self, buffer: Buffer, binding: int, count: int, *, coherent: bool) -> Id:
        """One binding, seen as vectors of `count` words."""
        module, kind = self._module, self._module.type(U32, count)
        array = module.declare(f"{kind[1:]}s", f"OpTypeRuntimeArray {kind}", f"ArrayStride {4 * count}")
        block = module.declare(f"{kind[1:]}_block", f"OpTypeStruct {array}", "Block")
        if (member := f"OpMemberDecorate {block} 0 Offset 0") not in module.decorations:
            module.decorations.append(member)
        decorations = ["DescriptorSet 0", f"Binding {binding}"]
        decorations += ["NonWritable"] * buffer.read_only + ["Coherent"] * (coherent and not self._vulkan_model)
        return module.variable(f"{buffer.name}_{binding}_by{count}", "StorageBuffer", block, *decorations)

    def pointer(self, access: AccessChain, index: Id) -> Id:
        module = self._module
        member = [module.constant(0)] * (access.storage == "StorageBuffer")
        return module.op("AccessChain", module.pointer(access.storage, access.kind), access.variable, *member, index)

    def memory_operands(self, access: AccessChain, *, writing: bool) -> list[str]:
        """The operands that the Vulkan memory model needs on an access to memory that threads share."""
        if not self._vulkan_model or access.scope is None:
            return []
        visibility = "MakePointerAvailable" if writing else "MakePointerVisible"
        return [f"{visibility}|NonPrivatePointer", self._module.constant(access.scope)]
