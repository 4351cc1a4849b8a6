"""The tree ensembles of `ai.onnx.ml`."""

import numpy as np
import pytest
from onnx import helper

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.estimators import MODES, THRESHOLDS, awkward, check, grow, in_doubles, ml_node, model_of, weigh
from tests.helpers.oracle import reference
from trivet.errors import ModelError

CPU = BACKENDS["cpu"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def regressor(rng, values, targets_of=lambda _: [0], *, n_targets=1, **shape):
    nodes, leaves = grow(rng, values, **shape)
    return nodes | weigh("target", leaves, targets_of, rng.standard_normal) | {"n_targets": n_targets}


def test_every_branch_goes_the_same_way(rng, backend):
    values = awkward(np.float32)
    trees = regressor(rng, values, trees=200, depth=2, modes=MODES, missing=True)
    check(backend, ml_node("TreeEnsembleRegressor", **trees), rng.choice(values, (67, 4)), error=0)


@pytest.mark.dealt(2)
def test_every_branch_of_doubles_goes_the_same_way(rng, backend):
    values = np.concatenate([awkward(np.float64), rng.standard_normal(20)])
    trees = in_doubles(regressor(rng, values, trees=200, depth=2, modes=MODES, missing=True))
    check(backend, ml_node("TreeEnsembleRegressor", **trees), rng.choice(values, (99, 4)), error=0)


def test_integers_are_compared_as_floats(rng):
    nodes, leaves = grow(rng, awkward(np.int64), trees=30, depth=2, modes=THRESHOLDS)
    weights = weigh("class", leaves, lambda _: range(3), rng.random)
    node = ml_node("TreeEnsembleClassifier", **nodes, **weights, classlabels_int64s=[4, 5, 6])
    check(CPU, node, rng.choice(awkward(np.int64), (50, 4)), error=0)


@pytest.mark.dealt(4)
def test_fp16_flips_no_branch(rng, backend):
    """The features pass through a matmul, which would round them."""
    values = (1 + np.arange(50) * 2.0**-16).astype(np.float32)
    trees = ml_node("TreeEnsembleRegressor", ["features"], **regressor(rng, values, depth=2))
    nodes = [helper.make_node("MatMul", ["x", "w"], ["features"]), trees]
    weights = {"w": np.eye(4, dtype=np.float32)[::-1]}
    check(backend, nodes, rng.choice(values, (33, 4)), precision="fp16", error=0, weights=weights)


@pytest.mark.parametrize(
    ("aggregate", "served"),
    [("AVERAGE", "all"), ("SUM", "one for each tree"), ("MAX", "one for each tree"), ("SUM", "some"), ("MIN", "some")],
)
def test_aggregates(rng, aggregate, served):
    targets_of = {
        "all": lambda _: range(4),
        "one for each tree": lambda tree: [tree % 3],
        "some": lambda _: rng.choice(4, rng.integers(1, 3)),
    }[served]
    trees = regressor(rng, rng.standard_normal(9), targets_of, n_targets=4, depth=2)
    node = ml_node("TreeEnsembleRegressor", **trees, aggregate_function=aggregate, base_values=[1.0, 2.0, 3.0, 4.0])
    check(CPU, node, rng.standard_normal((30, 4), np.float32))


@pytest.mark.parametrize(("transform", "base"), [("SOFTMAX_ZERO", None), ("LOGISTIC", [0.5, 0.0, -0.5, 0.0])])
def test_classes_that_some_leaves_leave_out(rng, transform, base):
    nodes, leaves = grow(rng, rng.standard_normal(9), trees=2, depth=2)
    weights = weigh("class", leaves, lambda _: rng.choice(4, 1), lambda: -rng.random())
    labels = {"classlabels_int64s": [7, 3, 5, 1], "post_transform": transform, "base_values": base}
    check(
        CPU, ml_node("TreeEnsembleClassifier", **nodes, **weights, **labels), rng.standard_normal((30, 4), np.float32)
    )


@pytest.mark.parametrize(("transform", "base"), [("NONE", None), ("LOGISTIC", [0.1]), ("LOGISTIC", [0.1, -0.2])])
@pytest.mark.parametrize(("served", "least"), [([0], 0), ([0], -0.5), ([0, 1], -0.5)])
def test_two_classes(rng, transform, base, served, least):
    nodes, leaves = grow(rng, rng.standard_normal(9), trees=2, depth=2)
    weights = weigh("class", leaves, lambda _: served, lambda: rng.uniform(least, 0.5))
    labels = {"classlabels_int64s": [7, 3], "post_transform": transform, "base_values": base}
    check(
        CPU, ml_node("TreeEnsembleClassifier", **nodes, **weights, **labels), rng.standard_normal((30, 4), np.float32)
    )


@pytest.mark.dealt(4)
def test_tied_votes_go_the_same_way(rng, backend):
    nodes, leaves = grow(rng, rng.standard_normal(9) / 4, trees=100, depth=1)
    weights = weigh("class", leaves, lambda _: rng.choice(3, 1), lambda: 0.01)
    node = ml_node("TreeEnsembleClassifier", **nodes, **weights, classlabels_int64s=[0, 1, 2])
    x = rng.standard_normal((100, 4), np.float32)
    _, votes = reference(model_of(node, {"x": x}), {"x": x})
    assert ((votes == votes.max(1, keepdims=True)).sum(1) > 1).any()
    check(backend, node, x, error=0)


def ensemble(rng, dtype, branches=40, **others):
    """A TreeEnsemble whose trees share leaves. Every other branch tests membership of a set of up to 70 values."""
    modes = np.where(np.arange(branches) % 2, rng.integers(6, size=branches), 6).astype(np.uint8)
    sets = [[*rng.permutation(100)[: rng.integers(1, 70)], np.nan] for _ in range((modes == 6).sum())]
    attributes = {
        "tree_roots": [0, 1, 2, 3],
        "nodes_modes": modes,
        "nodes_featureids": rng.integers(4, size=branches),
        "nodes_splits": rng.integers(100, size=branches).astype(dtype),
        "nodes_missing_value_tracks_true": rng.integers(2, size=branches),
        "membership_values": np.concatenate(sets).astype(dtype),
        "leaf_targetids": rng.integers(2, size=20),
        "leaf_weights": rng.standard_normal(20).astype(dtype),
        "n_targets": 2,
    }
    for side, first in ("true", 0), ("false", 10):
        children = 2 * np.arange(branches) + 4 + first // 10
        attributes[f"nodes_{side}leafs"] = (is_leaf := children >= branches).astype(int)
        attributes[f"nodes_{side}nodeids"] = np.where(is_leaf, first + rng.integers(10, size=branches), children)
    return ml_node("TreeEnsemble", **attributes | others)


@pytest.mark.parametrize(("dtype", "aggregate", "transform"), [(np.float64, 0, 0), (np.float32, 3, 1)])
def test_sets_of_many_values(rng, dtype, aggregate, transform):
    x = rng.choice([*range(-2, 102), np.nan, np.nan], (300, 4)).astype(dtype)
    check(CPU, ensemble(rng, dtype, aggregate_function=aggregate, post_transform=transform), x, version=5)


def chain(length, mode, **changes):
    """One tree, whose branches all lead to leaf 0 if they pass, as LightGBM writes a set of categories."""
    ids = np.arange(length)
    attributes = {
        "nodes_treeids": [0] * (length + 2),
        "nodes_nodeids": np.arange(length + 2),
        "nodes_modes": [f"BRANCH_{mode}"] * length + ["LEAF"] * 2,
        "nodes_featureids": [0] * (length + 2),
        "nodes_values": [*(2.0 * ids).tolist(), 0.0, 0.0],
        "nodes_truenodeids": [length + 1] * length + [0, 0],
        "nodes_falsenodeids": [*(ids + 1).tolist(), 0, 0],
        **weigh("target", [(0, length), (0, length + 1)], lambda _: [0], iter([3, 5]).__next__),
        "n_targets": 1,
    }
    return ml_node("TreeEnsembleRegressor", **attributes | changes)


def test_a_chain_of_categories_is_a_few_levels():
    plan = check(CPU, chain(100, "EQ"), np.arange(-1, 210, dtype=np.float32)[:, None], error=0)
    assert len(plan.launches) < 12


def test_a_very_deep_tree_is_a_loop():
    plan = check(CPU, chain(3000, "LT"), np.arange(5990, 6005, dtype=np.float32)[:, None], error=0)
    assert len(plan.launches) < 12


def test_one_target_takes_only_the_first_weight_of_a_leaf(rng):
    trees = regressor(rng, rng.standard_normal(9), lambda _: [0, 0, 0], depth=2)
    check(CPU, ml_node("TreeEnsembleRegressor", **trees), rng.standard_normal((9, 4), np.float32), error=0)


def test_trees_that_are_only_leaves(rng):
    check(CPU, ml_node("TreeEnsembleRegressor", **regressor(rng, [0], depth=0)), np.ones((3, 4), np.float32))


def test_any_batch_in_one_session(rng):
    nodes, leaves = grow(rng, rng.standard_normal(9), trees=7, depth=2)
    weights = weigh("class", leaves, lambda tree: [tree % 3], rng.standard_normal)
    node = ml_node("TreeEnsembleClassifier", **nodes, **weights, classlabels_int64s=[4, 5, 6])
    model = model_of(node, {"x": np.ones((1, 4), np.float32)})
    with trivet.load(model, device="cpu", max_shapes={"x": (50, 4)}) as session:
        for rows in 50, 1, 17:
            feeds = {"x": rng.standard_normal((rows, 4), np.float32)}
            for actual, expected in zip(session.run(feeds).values(), reference(model, feeds), strict=True):
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_falsenodeids": [1, 2, 0, 0, 0]}, "has a cycle"),
        ({"nodes_falsenodeids": [0, 2, 3, 0, 0]}, "has a cycle"),
        ({"nodes_falsenodeids": [1, 2, 9, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_falsenodeids": [1, 2, 1 << 40, 0, 0]}, "beyond 32 bits"),
        ({"nodes_nodeids": [0, 1, 1, 3, 4]}, "tree 0 has two nodes 1"),
        ({"nodes_featureids": [0, 1, 0, 0, 0]}, "read feature 1"),
        ({"nodes_featureids": [0, -1, 0, 0, 0]}, "read feature -1"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH"] * 5}, "modes must be among"),
        ({"target_ids": [0, 1]}, "none of its 1 targets"),
        ({"target_treeids": [0, 2]}, "tree 2 has no node 4"),
        ({"base_values": [0.0, 1.0]}, "2 base values"),
    ],
)
@pytest.mark.parametrize("mode", ["LEQ", "EQ"])
def test_malformed_trees(mode, changes, message):
    feeds = {"x": np.ones((2, 1), np.float32)}
    model = model_of(chain(3, mode, **changes), feeds)
    model.graph.output[0].type.tensor_type.elem_type = 1
    with pytest.raises(ModelError, match=message):
        CPU.run(model, feeds)
