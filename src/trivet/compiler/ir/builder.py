"""Write a kernel as Python: `for i in b.unrolled(4):` and `with b.when(condition):` open blocks of the kernel."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from trivet.compiler.ir.assertions import lower_assertions
from trivet.compiler.ir.dtypes import INDEX, DType
from trivet.compiler.ir.expr import FALSE, TRUE, ZERO, Buffer, Const, Expr, Load, Operand, Var
from trivet.compiler.ir.indexing import round_up
from trivet.compiler.ir.kernel import Barrier, For, GridDependencyWait, If, Kernel, Let, Shuffle, Statement, Store
from trivet.targets import MatrixUnit, Target, TensorMap

SHARED_ALIGNMENT = 64


class Builder:
    def __init__(
        self,
        name: str,
        target: Target,
        parameters: Sequence[Buffer],
        groups: int,
        threads: int,
        *,
        cluster: int = 1,
        occupancy: int | None = None,
    ) -> None:
        self.target, self.cluster, self._occupancy = target, cluster, occupancy
        self.group = Var("group", groups, depth=0)
        self.thread = Var("thread", threads, depth=1)
        self.threads = threads
        self.lane = self.thread % target.subgroup
        self.subgroup = self.thread // target.subgroup
        self._name = name
        self._parameters = list(parameters)
        self.maps: list[TensorMap] = []
        self._private: list[Buffer] = []
        self._shared: dict[Buffer, int] = {}
        self._shared_bytes = 0
        self._shuffle_buffers: dict[DType, Buffer] = {}
        self._ids = itertools.count(2)
        self._blocks: list[list[Statement]] = [[]]

    def finish(self) -> Kernel:
        (body,) = self._blocks
        buffers = tuple(self._parameters), tuple(self._private), self._shared, self._shared_bytes
        launch = tuple(self.maps), self.cluster, self._occupancy
        return lower_assertions(Kernel(self._name, self.group, self.thread, *buffers, tuple(body), *launch))

    # Names and memory.

    def var(self, name: str, extent: int | None = None, dtype: DType = INDEX) -> Var:
        """A fresh variable, for a loop or a statement to define later."""
        number = next(self._ids)
        return Var(f"{name}{number}", extent, dtype, depth=number)

    def private(
        self, name: str, dtype: DType, size: int, fragment: tuple[MatrixUnit, Literal["a", "b", "c"]] | None = None
    ) -> Buffer:
        self._private.append(Buffer(f"{name}{next(self._ids)}", dtype, size, "private", fragment))
        return self._private[-1]

    def shared(self, name: str, dtype: DType, size: int, alignment: int = SHARED_ALIGNMENT) -> Buffer:
        buffer = Buffer(f"{name}{next(self._ids)}", dtype, size, "shared")
        self._shared[buffer] = start = round_up(self._shared_bytes, alignment)
        self._shared_bytes = start + round_up(buffer.nbytes, SHARED_ALIGNMENT)
        return buffer

    def scratch(self, space: Literal["workspace", "counters"], dtype: DType, size: int) -> Buffer:
        """Global memory that the plan must provide for this kernel's own use."""
        self._parameters.append(Buffer(f"{space}{next(self._ids)}", dtype, size, space))
        return self._parameters[-1]

    def tensor_map(self, description: TensorMap) -> int:
        """Add a tensor map to the kernel's parameters, and return its index."""
        self.maps.append(description)
        return len(self.maps) - 1

    # Statements.

    def emit(self, statement: Statement) -> None:
        self._blocks[-1].append(statement)

    def let(self, name: str, value: Expr, extent: int | None = None) -> Expr:
        """Compute `value` here and now. `extent` promises that an index lies in `range(extent)`."""
        if isinstance(value, Const):
            return value
        var = self.var(name, extent, value.dtype)
        self.emit(Let(var, value))
        return var

    def store(self, place: Load, value: Operand) -> None:
        if place.guard is not FALSE:
            self.emit(Store(place, value.to(place.dtype) if isinstance(value, Expr) else Const(value, place.dtype)))

    def fill(self, buffer: Buffer, value: float) -> None:
        for i in self.vector(buffer.size):
            self.store(buffer[i], value)

    def barrier(self, scope: Literal["workgroup", "subgroup"] = "workgroup") -> None:
        if not self.target.is_cpu:
            self.emit(Barrier(scope if self.target.subgroup_ops else "workgroup"))

    def shuffle(self, value: Expr, mask: int) -> Expr:
        """The `value` of lane `lane ^ mask`, where `mask` is one bit. Every thread of the workgroup must take part."""
        if self.target.subgroup_ops:
            var = self.var("other", dtype=value.dtype)
            self.emit(Shuffle(var, value, mask))
            return var
        if value.dtype not in self._shuffle_buffers:
            self._shuffle_buffers[value.dtype] = self.shared("exchange", value.dtype, self.threads)
        exchange = self._shuffle_buffers[value.dtype]
        self.barrier()
        self.store(exchange[self.thread], value)
        self.barrier()
        return self.let("other", exchange[self.thread + mask - self.thread // mask % 2 * 2 * mask])

    def grid_dependency_wait(self) -> None:
        if self.target.dependent_launch:
            self.emit(GridDependencyWait())

    # Blocks.

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is TRUE:
            yield
            return
        statement = If(condition)
        with self._inside(statement.body):
            yield
        if statement.body and condition is not FALSE:
            self.emit(statement)

    def serial(self, extent: int | Var) -> Iterator[Expr]:
        return self._loop(extent, "serial")

    def dynamic_loop(self, count: Expr) -> Iterator[Expr]:
        """A serial loop whose trip count may be known only when the kernel runs."""
        return self.serial(count.lo) if count.lo == count.hi else self._loop(count.hi, "serial", count)

    def unrolled(self, extent: int | Var) -> Iterator[Expr]:
        return self._loop(extent, "unrolled")

    def vector(self, extent: int | Var) -> Iterator[Expr]:
        return self._loop(extent, "vector")

    def nest(self, *variables: Var) -> Iterator[None]:
        """Unrolled loops over variables, the first outermost."""
        if not variables:
            yield
            return
        for _ in self.unrolled(variables[0]):
            yield from self.nest(*variables[1:])

    def _loop(
        self, extent: int | Var, kind: Literal["serial", "unrolled", "vector"], count: Expr | None = None
    ) -> Iterator[Expr]:
        """Yield the counter once, while the loop's body is open. Several loops may share one variable."""
        if isinstance(extent, int) and extent <= 1 and count is None:
            yield from [ZERO] * extent
            return
        var = self.var("i", extent) if isinstance(extent, int) else extent
        loop = For(var, Const(var.extent) if count is None else count, kind)
        with self._inside(loop.body):
            yield var
        if loop.body:
            self.emit(loop)

    @contextlib.contextmanager
    def _inside(self, body: list[Statement]) -> Iterator[None]:
        self._blocks.append(body)
        yield
        self._blocks.pop()
