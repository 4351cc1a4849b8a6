"""The size of the flipped roundings that can't be replayed, such as those inside a loop."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from trivet.compiler.frontend.protos import subgraphs
from trivet.compiler.ir.semantics import Array
from trivet.tools.verify.quantisers import (
    OF_FLOATS,
    WITH_QUANTISERS,
    aside,
    count_differing,
    is_quantiser,
)
from trivet.tools.verify.reference import Reference
from trivet.tools.verify.report import Values, matches

_FIRST_SCALE = {"QLinearConcat": 0, "QLinearWhere": 2}  # That of any other is its second operand.
_DISTURBED_RUNS = 4


class Noise:
    """How far the reference's own outputs move when its quantisers' operands have errors of `tolerance`."""

    def __init__(self, oracle: Reference, proto: onnx.ModelProto, feeds: Mapping[str, Array], tolerance: float) -> None:
        self._expected, self._tolerance = oracle.run(proto, feeds), tolerance
        runs = (oracle.run(_disturbed(proto, tolerance, seed), feeds) for seed in range(_DISTURBED_RUNS))
        self._spread = np.max([self._distances(run) for run in runs], 0)

    def admit(self, outputs: Values) -> None:
        """Count outputs that are known to differ only by flips as one more such run."""
        self._spread = np.maximum(self._spread, self._distances(outputs))

    def covers(self, actual: Values) -> bool:
        """Whether each output either agrees, or is at most twice as far away as that."""
        near = self._distances(actual) <= 2 * self._spread
        agreeing = [matches(actual, {name: x}, self._tolerance) for name, x in self._expected.items()]
        return bool(np.all(near & np.isfinite(self._spread) | agreeing))

    def _distances(self, results: Values) -> Array:
        return np.array([_distance(results.get(name), x) for name, x in self._expected.items()])


def _distance(actual: Array | None, expected: Array) -> float:
    if actual is None or actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind == "U":
        return math.sqrt(count_differing(actual, expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    differing = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    return float(np.linalg.norm(actual[differing] - expected[differing]))


def _disturbed(proto: onnx.ModelProto, error: float, seed: int) -> onnx.ModelProto:
    disturbed, number = copy.deepcopy(proto), 0
    has_halves = any(each.version >= 19 for each in proto.opset_import)  # Before that, scales are float32.
    for graph in reversed(list(subgraphs(disturbed.graph))):
        nodes = []
        for node in graph.node:
            if is_quantiser(node) or node.op_type in WITH_QUANTISERS:
                position = 0 if node.op_type in OF_FLOATS + WITH_QUANTISERS else _FIRST_SCALE.get(node.op_type, 1)
                x, number = node.input[position], number + 1
                noise, factor, node.input[position] = (
                    aside(f"{each}{number}") for each in ("noise", "factor", "noisy")
                )
                draw: dict[str, Any] = {
                    "low": 1 - error,
                    "high": 1 + error,
                    "seed": float(number * _DISTURBED_RUNS + seed),
                }
                nodes += [
                    helper.make_node("RandomUniformLike", [x], [noise], dtype=TensorProto.FLOAT, **draw),
                    helper.make_node(*(("CastLike", [noise, x]) if has_halves else ("Identity", [noise])), [factor]),
                    helper.make_node("Mul", [x, factor], [node.input[position]]),
                ]
            nodes.append(copy.deepcopy(node))
        del graph.node[:]
        graph.node.extend(nodes)
    return disturbed
