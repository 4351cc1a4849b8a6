"""Combining the leaves that a sample reaches in a forest into its scores."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from trivet.compiler.frontend.ops.ml.forest import Forest
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.ir import I32, DType, static
from trivet.compiler.ir.semantics import Array

_COMBINE: dict[ops.Combiner, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Leaves:
    """The leaves that the samples have `reached`, and the forest's weights. A leaf may have any number of those."""

    forest: Forest
    reached: Tensor  # [trees, samples]
    count: int  # Of the targets.
    owners: Array  # The leaf of each weight,
    targets: Array  # and the score that it counts for.
    weights: Array

    def __post_init__(self) -> None:
        known = self.count > 0 and ((self.targets >= 0) & (self.targets < self.count)).all()
        build.require(bool(known), f"a leaf has a weight for none of its {self.count} targets")

    def combine(self, kind: ops.Combiner) -> Tensor:
        """The scores, as [samples, targets].

        The trees are added in order, as ONNX Runtime adds them. In another order, rounding would break tied votes.
        """
        dtype, teams = DType(self.weights.dtype.name), self._teams
        neutral, used = ops.neutral(kind, dtype), int(self.targets.max(initial=0)) + 1
        table = np.full((self.forest.leaves + 1, used if teams is None else 1), neutral, dtype.numpy)
        places = self.owners * used + self.targets if teams is None else self.owners
        _COMBINE[kind].at(table.reshape(-1), places, self.weights)
        if teams is None:
            terms = build.index_select(build.constant(table), 0, self.reached)
        else:  # A team that is short is made up with a tree whose one leaf has no weight.
            spare = build.pad_axis(self.reached, 0, 0, teams.size > len(self.forest.roots), self.forest.leaves)
            reached = build.move_axis(build.index_select(spare, 0, build.constant(teams)), 1, 2)
            terms = build.index_select(build.constant(table[:, 0]), 0, reached)
        bounds = (build.constant([[[end]]], I32) for end in (0, static(terms.shape[0])))
        operands = [build.constant([[[neutral]]], dtype), terms, *bounds]
        totals = build.reshape(build.make(ops.Accumulate(0, kind), operands, (1, *terms.shape[1:])), terms.shape[1:])
        return build.pad_axis(totals, 1, 0, self.count - used, neutral)

    def scored(self) -> Tensor:
        """For each sample and target, whether any of its leaves has a weight for that."""
        has_weights, used = np.bincount(self.owners, minlength=self.forest.leaves), np.zeros(self.count, bool)
        used[self.targets] = True
        if has_weights.all() and (self._teams is not None or self._are_dense(int(used.sum()))):
            return build.constant(used[None])
        return build.elementwise("gt", replace(self, weights=np.ones(len(self.owners), np.float32)).combine("max"), 0)

    def _are_dense(self, targets: int) -> bool:
        pairs = np.sort(self.owners * self.count + self.targets)
        return bool(np.count_nonzero(np.diff(pairs)) + 1 == self.forest.leaves * targets)

    @functools.cached_property
    def _teams(self) -> Array | None:
        """In boosting each tree serves one of several targets. If so, the trees of each, as [rounds, targets]."""
        of_leaf, of_tree = np.zeros(self.forest.leaves, np.int64), np.zeros(len(self.forest.roots), np.int64)
        of_leaf[self.owners] = self.targets
        if not self.targets.any() or (of_leaf[self.owners] != self.targets).any():
            return None
        trees, leaves = self.forest.ends()
        of_tree[trees] = of_leaf[leaves]
        if (of_tree[trees] != of_leaf[leaves]).any():
            return None
        order = np.argsort(of_tree, kind="stable")
        rounds = np.arange(len(order)) - np.searchsorted(of_tree[order], of_tree[order])
        teams = np.full((rounds.max() + 1, self.targets.max() + 1), len(order))
        teams[rounds, of_tree[order]] = order
        return teams
