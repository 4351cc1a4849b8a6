"""Nodes of `ai.onnx.ml` with seeded parameters, and their right answers from ONNX Runtime."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.helpers.oracle import FP32_ERROR, assert_close, reference
from tools.node_suite.cases import marshalled
from trivet.compiler.frontend import read_model

THRESHOLDS = "LEQ", "LT", "GTE", "GT"
MODES = *THRESHOLDS, "EQ", "NEQ"


def ml_node(op, inputs=("x",), outputs=None, **attributes):
    """An array becomes a tensor if the attribute is one, and else a list. One that is None is left out."""
    tensors = ("leaf_weights", "nodes_splits", "membership_values", "nodes_modes")

    def attribute(name, value):
        if not isinstance(value, np.ndarray):
            return value
        is_tensor = name.endswith("_tensor") or (op == "TreeEnsemble" and name in tensors)
        return numpy_helper.from_array(value) if is_tensor else value.reshape(-1).tolist()

    outputs = outputs or (["label", "y"] if op.endswith("Classifier") else ["y"])
    return helper.make_node(
        op, inputs, outputs, domain="ai.onnx.ml", **{k: attribute(k, v) for k, v in attributes.items()}
    )


def model_of(nodes, feeds, version=3, weights=None):
    """The model, whose outputs are `label` and `y`. It imports the standard opset only if it uses that."""
    nodes = nodes if isinstance(nodes, list) else [nodes]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
        for name, x in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name in ("label", "y")]
    initializers = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    opsets = [helper.make_opsetid(domain, version if domain else 20) for domain in sorted({x.domain for x in nodes})]
    graph = helper.make_graph(nodes, "estimator", inputs, outputs, initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def check(backend, nodes, feeds, version=3, precision=None, error=FP32_ERROR, weights=None):
    feeds = feeds if isinstance(feeds, dict) else {"x": feeds}
    model = model_of(nodes, feeds, version, weights)
    expected = reference(model, feeds)
    for output, value in zip(model.graph.output, expected, strict=True):
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    tensors, unpack = marshalled(read_model(model), list(feeds.values()))
    outputs, plan = backend.run(model, tensors, precision)
    for actual, wanted in zip(unpack(outputs).values(), expected, strict=True):
        assert_close(actual, wanted, error)
    return plan


def awkward(dtype):
    """Values at which a comparison may go wrong: neighbours, both zeros, the infinities and NaN."""
    if np.dtype(dtype).kind == "i":
        return np.array([-3, -1, 0, 1, 2, 2**24, 2**24 + 1, 2**24 + 2], dtype)
    middles = np.array([-1.5, 0.1, 1, 2, 70000], dtype)
    neighbours = [np.nextafter(middles, end, dtype=dtype) for end in (-np.inf, np.inf)]
    return np.concatenate([middles, *neighbours, np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype)])


def grow(rng, values, *, trees=5, depth=4, features=4, modes=("LEQ",), missing=False):
    """The `nodes_*` attributes of lopsided trees, in shuffled order, and each leaf as a tree and an id."""
    rows, leaves = [], []
    for tree in range(trees):
        first, ids = len(rows), itertools.count()
        pending = [(next(ids), 0)]
        for node, level in pending:
            if level == depth or rng.random() < 0.15:
                rows.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
                leaves.append((tree, node))
                continue
            children = next(ids), next(ids)
            test = f"BRANCH_{rng.choice(modes)}", int(rng.integers(features)), float(rng.choice(values))
            rows.append((tree, node, *test, *children, int(missing and rng.integers(2))))
            pending += [(child, level + 1) for child in children]
        rows[first + 1 :] = [rows[i] for i in rng.permutation(range(first + 1, len(rows)))]
    names = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    return {f"nodes_{name}": list(x) for name, x in zip(names.split(), zip(*rows, strict=True), strict=True)}, leaves


def weigh(prefix, leaves, targets_of, draw):
    """The attributes that give each leaf a weight for each of `targets_of(tree)`."""
    rows = [(tree, node, int(target), float(draw())) for tree, node in leaves for target in targets_of(tree)]
    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def in_doubles(attributes):
    """The same attributes, with their floats as tensors of doubles."""
    floats = [name for name in attributes if name.endswith(("_values", "_weights"))]
    others = {name: value for name, value in attributes.items() if name not in floats}
    return others | {f"{name}_as_tensor": np.array(attributes[name], np.float64) for name in floats}


def support_vectors(rng, classes, features, kernel):
    """The attributes of an SVMClassifier."""
    sizes, pairs = rng.integers(2, 6, classes), len(list(itertools.combinations(range(classes), 2)))
    return {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": sizes,
        "support_vectors": rng.standard_normal((sizes.sum(), features)),
        "coefficients": rng.standard_normal((classes - 1, sizes.sum())),
        "rho": rng.standard_normal(pairs) / 4,
        "kernel_type": kernel,
        "kernel_params": [0.2, 0.5, 3.0],
    }
