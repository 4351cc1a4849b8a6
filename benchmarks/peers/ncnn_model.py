"""Writes an ONNX graph in ncnn's format, with the layers and fusions that ncnn's own converter, pnnx, chooses.

pnnx is a large download, and ResNet-50 and YOLOv8n need few operations. This knows those, in the forms that PyTorch
exports for these networks; the check of ncnn's outputs catches any other. ncnn's tensors have no batch axis.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

Parameters = dict[int, float | list[int]]  # By the numbers in ncnn's list of operators.

_MAGIC = "7767517"
_FP32 = bytes(4)  # The tag before a layer's main weights, which gives their type.
_EQUAL_SHARE = -233
_ARRAY = -23300
_BINARY = {"Add": 0, "Sub": 1, "Mul": 2, "Div": 3}
_PERMUTATIONS = {(0, 2, 1, 3): 2}
_EXTENTS = {1: (0,), 2: (1, 0), 3: (2, 1, 0)}  # The parameters that hold a shape of each rank.


@dataclass
class _Layer:
    kind: str
    inputs: list[str]
    outputs: list[str]
    parameters: Parameters = field(default_factory=dict)
    weights: bytes = b""


def convert(model: Path, layers_file: Path, weights_file: Path) -> None:
    """Write the model's `.param` and `.bin` files."""
    layers = _with_splits(_Converter(onnx.load(model).graph).layers)
    lines = [_MAGIC, f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for index, layer in enumerate(layers):
        words = [layer.kind, f"layer{index}", len(layer.inputs), len(layer.outputs), *layer.inputs, *layer.outputs]
        for key, value in layer.parameters.items():
            is_array = isinstance(value, list)
            words.append(f"{_ARRAY - key}={','.join(map(str, [len(value), *value]))}" if is_array else f"{key}={value}")
        lines.append(" ".join(map(str, words)))
    layers_file.write_text("\n".join(lines) + "\n")
    weights_file.write_bytes(b"".join(layer.weights for layer in layers))


class _Converter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.layers = [_Layer("Input", [], [value.name]) for value in graph.input]
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._readers: dict[str, list[str]] = defaultdict(list)
        self._producers: dict[str, _Layer] = {}
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node.op_type)
        for node in graph.node:
            if layer := self._absorber(node):
                layer.outputs = list(node.output)
            else:
                layer = self._layer(node)
                self.layers.append(layer)
            self._producers |= dict.fromkeys(node.output, layer)

    def _absorber(self, node: onnx.NodeProto) -> _Layer | None:
        """The earlier layer that has taken on this node's work, if one can."""
        for name in node.input:
            layer = self._producers.get(name)
            if layer is None or len(self._readers[name]) > 1:
                continue
            match layer.kind, node.op_type:
                case "Convolution", "Relu":
                    layer.parameters[9] = 1
                    return layer
                case "Sigmoid", "Mul" if layer.inputs[0] in node.input:
                    layer.kind = "Swish"
                    return layer
                case "Pooling", "Reshape" if layer.parameters.get(4):  # A global pool's result is flat already.
                    return layer
        return None

    def _layer(self, node: onnx.NodeProto) -> _Layer:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        constants = [self._constants[name] for name in node.input if name in self._constants]
        tensors = [name for name in node.input if name and name not in self._constants]

        def layer(kind: str, parameters: Parameters, weights: bytes = b"") -> _Layer:
            return _Layer(kind, tensors, list(node.output), parameters, weights)

        def learned() -> bytes:
            return _FP32 + b"".join(array.tobytes() for array in constants)

        match node.op_type:
            case "Conv":
                kernel, *bias = constants
                window = {1: kernel.shape[2], 3: attributes["strides"][0], 4: attributes["pads"][0]}
                return layer("Convolution", {0: len(kernel), **window, 5: len(bias), 6: kernel.size}, learned())
            case "Gemm":
                matrix, *bias = constants
                return layer("InnerProduct", {0: len(matrix), 1: len(bias), 2: matrix.size}, learned())
            case "MaxPool":
                size, stride, pad = (attributes[name][0] for name in ("kernel_shape", "strides", "pads"))
                return layer("Pooling", {0: 0, 1: size, 2: stride, 3: pad, 5: 1})
            case "ReduceMean":
                return layer("Pooling", {0: 1, 4: 1})
            case "Resize":
                *_, height, width = constants[0].tolist()
                return layer("Interp", {0: 1, 1: height, 2: width})
            case "Relu":
                return layer("ReLU", {})
            case "Sigmoid":
                return layer("Sigmoid", {})
            case "Softmax":
                return layer("Softmax", {0: attributes["axis"] - 1, 1: 1})
            case "Concat":
                return layer("Concat", {0: attributes["axis"] - 1})
            case "Split":
                sizes = constants[0].tolist() if constants else [_EQUAL_SHARE] * len(node.output)
                return layer("Slice", {0: sizes, 1: attributes["axis"] - 1})
            case "Reshape":
                return layer("Reshape", _extents(constants[0].tolist()))
            case "Squeeze":
                return layer("Squeeze", {3: (constants[0] - 1).tolist()})
            case "Transpose":
                return layer("Permute", {0: _PERMUTATIONS[tuple(attributes["perm"])]})
            case kind if kind in _BINARY:
                if node.input[1] in self._constants and constants[-1].size == 1:
                    return layer("BinaryOp", {0: _BINARY[kind], 1: 1, 2: constants[-1].item()})
                return _Layer("BinaryOp", list(map(self._blob, node.input)), list(node.output), {0: _BINARY[kind]})
        raise NotImplementedError(f"no ncnn layer is known for {node.op_type}")

    def _blob(self, name: str) -> str:
        """A constant becomes a tensor by a layer of its own."""
        if name not in self._producers and (array := self._constants.get(name)) is not None:
            self._producers[name] = _Layer("MemoryData", [], [name], _extents(array.shape), array.tobytes())
            self.layers.append(self._producers[name])
        return name


def _extents(shape: tuple[int, ...] | list[int]) -> Parameters:
    return dict(zip(_EXTENTS[len(shape) - 1], shape[1:], strict=True))


def _with_splits(layers: list[_Layer]) -> list[_Layer]:
    """In ncnn a tensor has one reader. A Split layer hands it to several, without a copy."""
    reads: dict[str, list[tuple[_Layer, int]]] = defaultdict(list)
    for layer in layers:
        for position, name in enumerate(layer.inputs):
            reads[name].append((layer, position))
    result = []
    for layer in layers:
        result.append(layer)
        for name in (name for name in layer.outputs if len(reads[name]) > 1):
            aliases = [f"{name}.{index}" for index in range(len(reads[name]))]
            result.append(_Layer("Split", [name], aliases))
            for (reader, position), alias in zip(reads[name], aliases, strict=True):
                reader.inputs[position] = alias
    return result
