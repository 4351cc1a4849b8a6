"""The cases that are single kernels, as ONNX graphs from `x` to `y`, with NumPy in fp32 as their reference."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from ml_dtypes import float8_e4m3fn
from onnx import helper, numpy_helper

from benchmarks.models.cases import Case
from benchmarks.models.check import Arrays

Draw = Callable[..., np.ndarray]
Graph = tuple[list[onnx.NodeProto], Arrays, np.ndarray]  # Its nodes, its weights and its result.

_TYPES = {"int8": (np.int8, np.int32), "fp8": (float8_e4m3fn, np.float16)}  # Of `x` and `y`, where that is not fp16.


def write_graph(case: Case, path: Path) -> tuple[Arrays, Arrays]:
    """Its inputs and outputs. The data is random because a GPU handles zeros with less power, and so faster."""
    random = np.random.default_rng(0)

    def draw(*shape: int, scale: float = 1) -> np.ndarray:
        return (scale * random.standard_normal(shape, np.float32)).astype(np.float16)

    given, result = _TYPES.get(case.model, (np.float16, np.float16))
    x = _codes(draw, (case.size[0],) * 2, given) if case.model in _TYPES else draw(case.size[0], case.size[-1])
    nodes, weights, y = _GRAPHS[case.model](x.astype(np.float32), draw)
    first, last = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), x.shape)
        for name, dtype in (("x", given), ("y", result))
    )
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, case.model, [first], [last], constants)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path)
    return {"x": x}, {"y": y}


def _matmul(x: np.ndarray, draw: Draw) -> Graph:
    matrix = draw(*x.shape, scale=len(x) ** -0.5)
    return [helper.make_node("MatMul", ["x", "matrix"], ["y"])], {"matrix": matrix}, x @ matrix.astype(np.float32)


def _codes(draw: Draw, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    return draw(*shape, scale=32).clip(-127, 127).astype(dtype)


def _int8(x: np.ndarray, draw: Draw) -> Graph:
    matrix = _codes(draw, x.shape, np.int8)
    product = x @ matrix.astype(np.float32)  # Its partial sums stay far below 2^24, so they are exact.
    return [helper.make_node("MatMulInteger", ["x", "matrix"], ["y"])], {"matrix": matrix}, product.astype(np.int32)


def _fp8(x: np.ndarray, draw: Draw) -> Graph:
    matrix, scale = _codes(draw, x.shape, float8_e4m3fn), np.array(0.005, np.float16)
    nodes = [helper.make_node("DequantizeLinear", [name, "scale"], [f"real_{name}"]) for name in ("x", "matrix")]
    nodes.append(helper.make_node("MatMul", ["real_x", "real_matrix"], ["y"]))
    return nodes, {"matrix": matrix, "scale": scale}, x @ matrix.astype(np.float32) * float(scale) ** 2


def _elementwise(x: np.ndarray, draw: Draw) -> Graph:
    """A scale and a bias for each column, and then SiLU."""
    scale, bias = draw(2, x.shape[1])
    nodes = [
        helper.make_node("Mul", ["x", "scale"], ["scaled"]),
        helper.make_node("Add", ["scaled", "bias"], ["shifted"]),
        helper.make_node("Sigmoid", ["shifted"], ["gate"]),
        helper.make_node("Mul", ["shifted", "gate"], ["y"]),
    ]
    shifted = x * scale + bias
    return nodes, {"scale": scale, "bias": bias}, shifted / (1 + np.exp(-shifted))


def _layernorm(x: np.ndarray, draw: Draw) -> Graph:
    scale, bias = draw(2, x.shape[1])
    node = helper.make_node("LayerNormalization", ["x", "scale", "bias"], ["y"], epsilon=1e-5)
    normal = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
    return [node], {"scale": scale, "bias": bias}, normal * scale + bias


def _softmax(x: np.ndarray, _: Draw) -> Graph:
    powers = np.exp(x)
    return [helper.make_node("Softmax", ["x"], ["y"])], {}, powers / powers.sum(axis=1, keepdims=True)


_GRAPHS = {
    "matmul": _matmul,
    "portable": _matmul,
    "int8": _int8,
    "fp8": _fp8,
    "elementwise": _elementwise,
    "layernorm": _layernorm,
    "softmax": _softmax,
}
