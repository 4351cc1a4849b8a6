"""The two ways in which a node's attributes list a forest."""

import numpy as np

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.ml.common import samples, vector
from trivet.compiler.frontend.ops.ml.forest import Forest, Mode
from trivet.compiler.frontend.ops.ml.leaves import Leaves
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import F32, F64, DType
from trivet.compiler.ir.semantics import Array

_MEMBER, _LEAF = len(Mode), -1
_MODES = {f"BRANCH_{mode.name}".encode(): int(mode) for mode in Mode} | {b"LEAF": _LEAF}


def floats(node: Node, name: str, dtype: DType) -> Array:
    """An attribute that may be given as a tensor instead, to hold doubles."""
    given = vector(node, f"{name}_as_tensor", dtype.numpy)
    return given if given.size else vector(node, name, dtype.numpy)


def read_trees(node: Node, prefix: str, targets: int) -> Leaves:
    """Each node has a tree and an id within that. A tree's first node is its root."""
    x = _samples(node)
    names = node.attribute("nodes_modes", [])
    build.require(set(names) <= _MODES.keys(), f"its modes must be among {b', '.join(_MODES).decode()}")
    modes, values = np.fromiter(map(_MODES.get, names), np.int8), floats(node, "nodes_values", x.dtype)
    trees, ids, features, *children = _columns(
        node, "nodes", "treeids nodeids featureids falsenodeids truenodeids", modes, values
    )
    is_leaf = modes == _LEAF
    leaves, branches = int(is_leaf.sum()), np.flatnonzero(~is_leaf)
    numbers = np.where(is_leaf, np.cumsum(is_leaf), leaves + np.cumsum(~is_leaf)) - 1
    directory = _Directory(trees, ids, numbers)
    roots = numbers[np.flatnonzero(np.diff(trees, prepend=trees[:1] - 1))]
    below = np.stack([directory.find(trees[branches], side[branches]) for side in children], 1)
    forest = Forest(
        leaves,
        roots,
        features[branches],
        modes[branches],
        values[branches],
        _missing(node, len(modes))[branches],
        below,
    )
    weights = floats(node, f"{prefix}_weights", x.dtype)
    *places, served = _columns(node, prefix, "treeids nodeids ids", weights)
    owners = directory.find(*places)
    # With one target only a leaf's first weight counts, and skl2onnx relies on that.
    kept = np.unique(owners, return_index=True)[1] if targets == 1 else np.arange(len(owners))
    kept = kept[owners[kept] < leaves]  # Old converters give weights to branches too.
    return Leaves(forest, forest.descend(x), targets, owners[kept], served[kept], weights[kept])


class _Directory:
    """The number of each node, by its tree and its id."""

    def __init__(self, trees: Array, ids: Array, numbers: Array) -> None:
        build.require(len(ids) > 0, "it has no trees")
        order = np.argsort(keys := self._key(trees, ids), kind="stable")
        self._keys, self._numbers = keys[order], numbers[order]
        for twice in order[1:][np.diff(self._keys) == 0][:1]:
            raise build.ShapeError(f"its tree {trees[twice]} has two nodes {ids[twice]}")

    def find(self, trees: Array, ids: Array) -> Array:
        places = np.searchsorted(self._keys, keys := self._key(trees, ids)).clip(max=len(self._keys) - 1)
        for absent in np.flatnonzero(self._keys[places] != keys)[:1]:
            raise build.ShapeError(f"its tree {trees[absent]} has no node {ids[absent]}")
        return np.take(self._numbers, places)

    @staticmethod
    def _key(trees: Array, ids: Array) -> Array:
        build.require(all((each == each.astype(np.int32)).all() for each in (trees, ids)), "an id is beyond 32 bits")
        return np.asarray((trees << 32) + ids)


def read_ensemble(node: Node) -> Leaves:
    """The branches and the leaves are two lists, and a child is a position in either."""
    x = _samples(node)
    weights, values = (vector(node, name, x.dtype.numpy) for name in ("leaf_weights", "nodes_splits"))
    (targets,) = _columns(node, "leaf", "targetids", weights)
    modes, features, *sides = _columns(
        node, "nodes", "modes featureids falsenodeids truenodeids falseleafs trueleafs", values
    )
    build.require(bool(((modes >= 0) & (modes <= _MEMBER)).all()), f"its modes must be from 0 to {_MEMBER}")

    def numbered(positions: Array, is_leaf: Array) -> Array:
        known = (positions >= 0) & (positions < np.where(is_leaf, len(weights), len(values)))
        build.require(bool(known.all()), f"it has no node {positions[~known][:1].sum()}")
        return np.where(is_leaf, positions, len(weights) + positions)

    roots = numbered(vector(node, "tree_roots", np.int64), np.array(False))
    build.require(len(roots) > 0, "it has no trees")
    children = numbered(np.stack(sides[:2], 1), np.stack(sides[2:], 1) != 0)
    forest = Forest(len(weights), roots, features, modes, values, _missing(node, len(values)), children)
    forest = _with_sets(forest, vector(node, "membership_values", x.dtype.numpy))
    return Leaves(forest, forest.descend(x), node.attribute("n_targets", 0), np.arange(len(weights)), targets, weights)


def _with_sets(forest: Forest, members: Array) -> Forest:
    """Each test of membership as a chain of tests for equality. A NaN ends each set of the `members`."""
    tests, ends = np.flatnonzero(forest.modes == _MEMBER), np.isnan(members)
    sets = np.cumsum(ends)[~ends]
    build.require(
        ends.sum() + len(members[-1:][~ends[-1:]]) == len(tests), "it needs one set for each test of membership"
    )
    order = np.lexsort((members[~ends], sets))
    sources = np.concatenate([np.arange(len(forest.modes)), tests[sets]])
    values = np.concatenate([np.where(forest.modes == _MEMBER, np.nan, forest.values), members[~ends][order]])
    # The branch itself is now passed only by a missing value, and its members follow it.
    chains = np.flatnonzero(forest.modes[sources] == _MEMBER)
    chains = chains[np.argsort(sources[chains], kind="stable")]
    linked, children = np.diff(sources[chains]) == 0, forest.children[sources]
    children[chains[:-1][linked], 0] = forest.leaves + chains[1:][linked]
    modes = np.where(forest.modes == _MEMBER, Mode.EQ, forest.modes)
    return Forest(
        forest.leaves, forest.roots, forest.features[sources], modes[sources], values, forest.missing[sources], children
    )


def _samples(node: Node) -> Tensor:
    return samples(node[0], F64 if node[0].dtype is F64 else F32)


def _columns(node: Node, prefix: str, names: str, *others: Array) -> list[Array]:
    """Attributes that list integers, as many as each of the `others` has."""
    columns = [vector(node, f"{prefix}_{name}", np.int64) for name in names.split()]
    build.require(len({len(x) for x in (*columns, *others)}) == 1, f"its {prefix}_* attributes differ in length")
    return columns


def _missing(node: Node, count: int) -> Array:
    given = vector(node, "nodes_missing_value_tracks_true", np.int64)[:count]
    return np.pad(given == 1, (0, count - len(given)))
