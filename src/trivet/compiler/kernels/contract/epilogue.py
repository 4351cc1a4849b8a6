"""The end of every main loop: each thread takes its cells of a product through the problem's stores."""

from __future__ import annotations

from collections.abc import Callable

from trivet.compiler.ir import Apply, Assert, Expr, substitute, walk
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Store
from trivet.compiler.kernels.problem import Loader, Storer
from trivet.compiler.kernels.product import Product
from trivet.compiler.kernels.vectors import fetch_stores, write

MOST_PREFETCHED = 32
"""A thread with at most this many cells has registers to spare, and loads its epilogue's operands before its loop."""

Stores = Callable[[Expr, Expr, Expr], list[Store]]
"""What to do with the sum at a row and column of the tile."""


class Cells:
    """Variables that run over a thread's cells: by row, by vector in the row, and by lane."""

    def __init__(self, b: Builder, product: Product, lanes: int) -> None:
        self.i, self.vector = b.var("i", product.rows), b.var("j", product.columns // lanes)
        self.lane = b.var("lane", lanes)
        j = self.vector * lanes + self.lane
        self.row, self.column, self.sum = product.row(self.i), product.column(j), product.cell(self.i, j)
        self.count = product.rows * product.columns


class Epilogue:
    def __init__(self, b: Builder, cells: Cells, stores: Stores) -> None:
        self._b, self._cells = b, cells
        self._stores = stores(cells.row, cells.column, cells.sum)

    def prefetch(self, *, weights_only: bool = False) -> None:
        """Load its operands now, if there is room for them."""
        if self._cells.count <= MOST_PREFETCHED and not self._b.target.is_cpu:
            self.fetch(weights_only=weights_only)

    def fetch(self, *, weights_only: bool = False) -> None:
        """Load its operands now. The compiler would not move a load past a store, for fear that they overlap."""
        c = self._cells
        self._stores = fetch_stores(self._b, self._stores, c.lane, c.i, c.vector, weights_only=weights_only)

    def write(self) -> None:
        for _ in self._b.nest(self._cells.i, self._cells.vector):
            write(self._b, self._stores, self._cells.lane)


def split_addends(store: Storer) -> tuple[list[Loader], Storer]:
    """What an epilogue adds to the sum before all else, such as a bias and a residual, and the rest of it.

    A sum that starts from those has their loads behind it when it ends, and spends no registers on them.
    """
    *index, result = store.parameters
    values = [x.value for x in store.stores]
    nodes = walk(values)
    addends: list[Loader] = []
    total: Expr = result
    while total not in values:
        match [node for node in nodes if total in node.args]:
            case [Apply("add", (first, second)) as user] if first is not second:
                addends.append(Loader(tuple(index), second if first is total else first))
                total = user
            case _:
                break
    rest = tuple(Store(x.place, substitute(x.value, {total: result})) for x in store.stores)
    return addends, Storer(store.parameters, rest)


def rounds_at_once(store: Storer) -> bool:
    """Whether an epilogue may convert the sum, with or without its sign, before any arithmetic."""
    *_, result = store.parameters
    values = [x.value.to(x.place.dtype) for x in store.stores]
    users = [x for x in walk(values) if result in x.args]
    return any(isinstance(x, Assert) or (isinstance(x, Apply) and x.op in ("cast", "neg", "abs")) for x in users)
