"""Common subexpression elimination: the expressions that a printer has named, and how long each name stays valid."""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from trivet.compiler.ir import Buffer, Expr, Load, walk

Name = TypeVar("Name")


class ValueTable(Generic[Name]):
    def __init__(self) -> None:
        self._scopes: list[list[Expr]] = [[]]
        self._names: dict[Expr, Name] = {}
        self._readers: dict[Buffer, list[Expr]] = {}  # The named expressions that read each buffer.
        self._reads: dict[Expr, frozenset[Buffer]] = {}

    def __contains__(self, node: Expr) -> bool:
        return node in self._names

    def __getitem__(self, node: Expr) -> Name:
        return self._names[node]

    def __setitem__(self, node: Expr, name: Name) -> None:
        for part in walk([node], lambda part: part not in self._reads):
            if part not in self._reads:
                own = [part.buffer] if isinstance(part, Load) and not part.buffer.read_only else []
                self._reads[part] = frozenset(own).union(*(self._reads[arg] for arg in part.args))
        self._names[node] = name
        self._scopes[-1].append(node)
        for buffer in self._reads[node]:
            self._readers.setdefault(buffer, []).append(node)

    def invalidate(self, written: Buffer | None = None) -> None:
        """Drop the names that a write to one buffer, or to any, may have put out of date."""
        for buffer in list(self._readers) if written is None else [written]:
            for node in self._readers.pop(buffer, []):
                self._names.pop(node, None)

    @contextlib.contextmanager
    def scope(self, *, repeats: bool = False) -> Iterator[None]:
        """A block, whose names end with it. A loop `repeats`: its writes can precede reads that are printed earlier."""
        if repeats:
            self.invalidate()
        self._scopes.append([])
        yield
        for node in self._scopes.pop():
            self._names.pop(node, None)
