"""Sending samples down decision trees, all trees at once and one level at a time.

Every kind of branch becomes the same test of integers, `key & mask > bound`, so a level is a few gathers with no
control flow. A branch's key is in one *column* of a table that is made from the samples:

- For a threshold it is the feature's *ordinal*, an integer that sorts as the feature does. One column has NaN as the
  greatest ordinal and another as the least, for the two ways that a missing value can go.
- For a category or a set of them, it is a word with a bit for each category, and the mask has the bits of the set.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from trivet.compiler.frontend.ops.common import unsqueeze
from trivet.compiler.frontend.ops.ml.common import keep_fp32
from trivet.compiler.frontend.ops.ml.search import search
from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.graph.build import constant, elementwise, index_select
from trivet.compiler.ir import F32, I32, U32, Size
from trivet.compiler.ir.semantics import Array

_LEAST, _GREATEST = -(2**31), 2**31 - 1
_CATEGORIES = 30  # In a word. Its lowest bit is for NaN, and its sign is clear.
_MOST_UNROLLED = 48
_FEWER = (
    0.7  # Trees that have ended drop out once only this share goes on, since each count is another kernel to build.
)


class Mode(IntEnum):
    """How a branch compares a feature with its value. The numbers are those of TreeEnsemble."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5


@dataclass(frozen=True)
class Forest:
    """The nodes are numbered with the leaves first. Each array but `roots` has a row for each branch."""

    leaves: int
    roots: Array
    features: Array
    modes: Array
    values: Array
    missing: Array  # Whether a NaN passes the test.
    children: Array  # Where a sample goes if it fails the test, and if it passes.

    def descend(self, x: Tensor) -> Tensor:
        """The leaves that the samples reach, as [trees, samples]."""
        for feature in self.features.min(initial=0), self.features.max(initial=0):
            build.require(feature >= 0 and x.shape[1] > int(feature), f"its trees read feature {feature}")
        branches = _Branches(self, x)
        branches.merge_sets()
        depths = branches.heights()[self.roots]
        order = np.argsort(-depths, kind="stable")
        nodes = build.broadcast(constant(self.roots[order, None], U32), (len(order), x.shape[0]))
        if not depths.any():
            return nodes
        keys, table, arrived = build.concat(branches.keys, 1), constant(branches.table, I32), list[Tensor]()
        keep_fp32(keys)  # A loop would hide them from the marking of the results.
        done = 0
        while going := int((depths > done).sum()):
            arrived.insert(0, build.narrow(nodes, 0, going, nodes.shape[0] - going))
            until = int(depths[order[int(going * _FEWER)]])
            nodes = _steps(keys, table, build.narrow(nodes, 0, 0, going), until - done)
            done = until
        return index_select(build.concat([nodes, *arrived], 0), 0, constant(np.argsort(order), U32))

    def ends(self) -> tuple[Array, Array]:
        """Every pair of a tree and a leaf that it leads to. Trees may share nodes."""
        count = self.leaves + len(self.children)
        level, found = np.arange(len(self.roots)) * count + self.roots, []
        while level.size:
            trees, nodes = np.divmod(level, count)
            found.append(level[nodes < self.leaves])
            trees, nodes = (each[nodes >= self.leaves] for each in (trees, nodes))
            level = np.unique(trees[:, None] * count + self.children[nodes - self.leaves])
        return np.divmod(np.concatenate(found), count)


_COLUMN, _BOUND, _CHILDREN, _MASK = 0, 1, 2, 4


def _steps(keys: Tensor, table: Tensor, nodes: Tensor, count: int) -> Tensor:
    def body(_: Size, going: Tensor, nodes: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        return going, [_step(keys, table, nodes)], []

    (nodes,), _ = control.loop(count, None, [nodes], body, _MOST_UNROLLED)
    return nodes


def _step(keys: Tensor, table: Tensor, nodes: Tensor) -> Tensor:
    def field(position: int | Tensor) -> Tensor:
        position = position if isinstance(position, Tensor) else constant(position, I32)
        return build.gather(table, [None, None], [nodes, position], nodes.shape)

    key = build.gather(keys, [1, None], [build.cast(field(_COLUMN), U32)], nodes.shape)
    above = elementwise("gt", elementwise("and", key, field(_MASK)) if table.shape[1] > _MASK else key, field(_BOUND))
    return build.cast(field(build.add(build.cast(above, U32), _CHILDREN)), U32)


class _Branches:
    """A `table` with a row for each node, and the `keys` of the samples. A leaf is its own child."""

    def __init__(self, forest: Forest, x: Tensor) -> None:
        self._forest, self._x = forest, x
        self.keys: list[Tensor] = []
        self._is_set = forest.modes >= Mode.EQ
        self.has_sets = bool(self._is_set.any())
        self.table = np.zeros((forest.leaves + len(forest.modes), _MASK + self.has_sets), np.int32)
        self.table[: forest.leaves, _CHILDREN:_MASK] = np.arange(forest.leaves)[:, None]
        self._rows = self.table[forest.leaves :]
        reverses = np.isin(forest.modes, (Mode.LEQ, Mode.LT, Mode.NEQ))[:, None]
        self._rows[:, _CHILDREN:_MASK] = np.where(reverses, forest.children[:, ::-1], forest.children)
        self._rows[:, _MASK:] = -1
        if not self._is_set.all():
            self._add_thresholds(~self._is_set)
        if self.has_sets:
            self._add_categories(self._is_set)

    def _add_keys(self, keys: Tensor) -> int:
        """Gives the number of their first column."""
        first = sum(x.shape[1] for x in self.keys)
        self.keys.append(keys)
        return int(first)

    def _add_thresholds(self, chosen: Array) -> None:
        forest = self._forest
        modes, values = forest.modes[chosen], forest.values[chosen]
        passes_above = modes >= Mode.GTE
        nan_above = passes_above == forest.missing[chosen]
        sources, columns = np.unique(2 * forest.features[chosen] + nan_above, return_inverse=True)
        x = index_select(self._x, 1, constant(sources // 2))
        keys, ordinals = _ordinals(x, values)
        keys = elementwise(
            "select", elementwise("isnan", x), constant(np.where(sources % 2, _GREATEST, _LEAST), I32), keys
        )
        bounds = ordinals - np.isin(modes, (Mode.LT, Mode.GTE))
        self._rows[chosen, _COLUMN] = self._add_keys(keys) + columns
        self._rows[chosen, _BOUND] = np.where(np.isnan(values), np.where(passes_above, _GREATEST - 1, _LEAST), bounds)

    def _add_categories(self, chosen: Array) -> None:
        forest = self._forest
        values, numbers = np.unique(forest.values[chosen], return_inverse=True)
        pairs, which = np.unique(forest.features[chosen] * len(values) + numbers, return_inverse=True)
        features, numbers = np.divmod(pairs, len(values))
        bits = (np.arange(len(pairs)) - np.searchsorted(features, features)) % _CATEGORIES
        words = np.cumsum(bits == 0) - 1
        categories = np.full((words[-1] + 1, _CATEGORIES), np.nan, values.dtype)
        categories[words, bits] = values[numbers]
        x = index_select(self._x, 1, constant(features[bits == 0]))
        found = elementwise("eq", unsqueeze(x, 2), constant(categories))
        keys = build.reduce(elementwise("select", found, constant(2 << np.arange(_CATEGORIES), I32), 0), "sum", [2])
        keys = elementwise("select", elementwise("isnan", x), 1, build.reshape(keys, x.shape))
        self._rows[chosen, _COLUMN] = self._add_keys(keys) + words[which]
        self._rows[chosen, _MASK] = 2 << bits[which] | (forest.missing & (forest.modes == Mode.EQ))[chosen]

    def merge_sets(self) -> None:
        """A set is written as a chain of tests that lead to one node. Those that share a word become one test."""
        low, high, table = _CHILDREN, _CHILDREN + 1, self.table
        sets = self._forest.leaves + np.flatnonzero(self._is_set)
        for _ in range(_CATEGORIES.bit_length() * self.has_sets):
            following = table[table[sets, low]]
            same = (following[:, [_COLUMN, high]] == table[sets][:, [_COLUMN, high]]).all(1)
            same &= table[sets, low] >= self._forest.leaves
            sets, following = sets[same], following[same]
            table[sets, _MASK] |= following[:, _MASK]
            table[sets, low] = following[:, low]

    def heights(self) -> Array:
        """The most branches on any path from each node."""
        leaves, children = self._forest.leaves, self.table[:, _CHILDREN:_MASK]
        parents = np.bincount(children[leaves:].reshape(-1), minlength=len(children))
        level, levels = leaves + np.flatnonzero(parents[leaves:] == 0), list[Array]()
        while level.size:  # Each is the branches whose parents are all in earlier ones.
            levels.append(level)
            reached, counts = np.unique(children[level], return_counts=True)
            parents[reached] -= counts
            level = reached[(parents[reached] == 0) & (reached >= leaves)]
        build.require(not parents.any(), "one of its trees has a cycle")
        heights = np.zeros(len(children), np.int32)
        for level in reversed(levels):
            heights[level] = heights[children[level]].max(1) + 1
        return heights


def _ordinals(x: Tensor, values: Array) -> tuple[Tensor, Array]:
    """Integers for both, which compare with each other as the numbers do. Those of NaN mean nothing."""
    if x.dtype is F32:
        bits, known = elementwise("to_bits", x), values.view(np.int32).astype(np.int64)
        negative = build.sub(0, elementwise("and", bits, _GREATEST))
        return elementwise("select", elementwise("lt", bits, 0), negative, bits), np.where(
            known < 0, _LEAST - known, known
        )
    # A double has too many bits. It counts the values up to it, twice if it is beyond the last of them.
    steps = np.unique(np.append(values[~np.isnan(values)], -np.inf))
    found = search(steps, x)
    beyond = elementwise("gt", x, index_select(constant(steps), 0, found))
    return build.add(build.mul(found, 2), build.cast(beyond, I32)), 2 * np.searchsorted(steps, values)
