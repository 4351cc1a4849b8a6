"""The right answers, from ONNX Runtime or from ONNX's own evaluator."""

import copy
import hashlib
import logging
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from trivet.compiler.frontend import Model
from trivet.compiler.frontend.protos import subgraphs, values_read
from trivet.compiler.frontend.rounding import rounded_initializers
from trivet.compiler.frontend.tensors import array_of, external_tensors
from trivet.compiler.ir import BF16, F16, DType
from trivet.compiler.ir.semantics import Array
from trivet.errors import UnsupportedError, UsageError
from trivet.ort.importer import real_onnxruntime
from trivet.runtime.artifact.plan import onnx_type
from trivet.runtime.marshalling import as_arrays
from trivet.tools.verify.exact import make_exact

_CHOICES = {"auto": ["onnxruntime", "onnx.reference"], "onnxruntime": ["onnxruntime"], "onnx": ["onnx.reference"]}
_NARROW = {onnx_type(dtype.value): dtype.numpy for dtype in DType if dtype.is_narrow}
_log = logging.getLogger("trivet")


class Reference:
    """Runs a model, and others that are cut from it."""

    def __init__(self, model: Model, choice: str) -> None:
        if choice not in _CHOICES:
            raise UsageError(f"There is no reference {choice!r}. Choose from: {', '.join(_CHOICES)}.")
        self.proto = onnx.ModelProto.FromString(model.data)
        self.name, *self._fallbacks = _CHOICES[choice]
        self._files = {location: bytes(data) for location, data in model.files.items()}
        self.rounded = dict(rounded_initializers(model)) if model.quantize else {}

    def run(self, proto: onnx.ModelProto, feeds: Mapping[str, Array], *, rounded: bool = True) -> dict[str, Array]:
        """With `rounded`, it has the weights that `quantize` gives Trivet."""
        run = self._onnxruntime if self.name == "onnxruntime" else self._evaluator
        try:
            results = run(self._with_rounded_weights(proto) if rounded else copy.deepcopy(proto), dict(feeds))
        except Exception as error:  # Neither has a class of errors of its own.
            reason = " ".join(str(error).split())[:300].rstrip(".")
            if not self._fallbacks:
                raise UnsupportedError(
                    f"{self.name} can't run the model ({reason}), so there is nothing to compare with. "
                    "Check the inputs; install or upgrade `onnxruntime`; or choose another --reference."
                ) from error
            _log.info("%s can't run the model (%s). Using %s, which is slower.", self.name, reason, self._fallbacks[0])
            self.name = self._fallbacks.pop(0)
            return self.run(proto, feeds, rounded=rounded)
        return as_arrays({value.name: result for value, result in zip(proto.graph.output, results, strict=True)})

    def weights(self, node: onnx.NodeProto) -> dict[str, Array]:
        return {x.name: array_of(x, self._files) for x in self.proto.graph.initializer if x.name in node.input}

    def _with_rounded_weights(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        proto = copy.deepcopy(proto)
        for tensor in (x for graph in subgraphs(proto.graph) for x in graph.initializer if x.name in self.rounded):
            if tensor.data_location == TensorProto.EXTERNAL:  # Together they may be more than a proto can hold.
                self._files[_location(tensor.name)] = self.rounded[tensor.name].tobytes()
                del tensor.external_data[:]
                tensor.external_data.add(key="location", value=_location(tensor.name))
            else:
                tensor.CopyFrom(numpy_helper.from_array(self.rounded[tensor.name], tensor.name))
        return proto

    def _onnxruntime(self, proto: onnx.ModelProto, feeds: dict[str, Array]) -> Iterable[Array]:
        onnxruntime = real_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        if self._files:
            buffers = [np.frombuffer(data, np.uint8) for data in self._files.values()]
            options.add_external_initializers_from_files_in_memory(list(self._files), buffers, list(map(len, buffers)))
        make_exact(proto, self._files)
        # It neither takes nor gives arrays of the narrow types. They go in as weights, and come out as floats.
        for value in [x for x in proto.graph.input if x.name in feeds and feeds[x.name].dtype in _NARROW.values()]:
            proto.graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
            proto.graph.input.remove(value)

        def session() -> Any:
            return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])

        opened = session()
        narrow = {i: _NARROW[x.type] for i, x in enumerate(opened.get_outputs()) if x.type in _NARROW}
        for value in map(proto.graph.output.__getitem__, narrow):
            wide = f"{value.name}/as floats"
            proto.graph.node.append(onnx.helper.make_node("Cast", [value.name], [wide], to=TensorProto.FLOAT))
            value.CopyFrom(onnx.ValueInfoProto(name=wide))
        results = (session() if narrow else opened).run(None, feeds)
        return [x.astype(narrow[i]) if i in narrow else x for i, x in enumerate(results)]

    def _evaluator(self, proto: onnx.ModelProto, feeds: dict[str, Array]) -> Iterable[Array]:
        from onnx.reference import ReferenceEvaluator

        for tensor in external_tensors(proto.graph):
            tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, self._files), tensor.name))
        with np.errstate(all="ignore"):
            return cast(list[Array], ReferenceEvaluator(proto).run(None, feeds))


def _location(weight: str) -> str:
    return f"rounded-{hashlib.sha256(weight.encode()).hexdigest()}"


def half_types(proto: onnx.ModelProto) -> set[DType]:
    """The kinds of half that a model itself computes in."""
    codes = {value.type.tensor_type.elem_type for value in (*proto.graph.input, *proto.graph.output)}
    for graph in subgraphs(proto.graph):
        codes |= {tensor.data_type for tensor in graph.initializer}
        codes |= {each.i for node in graph.node for each in node.attribute if each.name == "to"}
    return {dtype for code, dtype in ((TensorProto.FLOAT16, F16), (TensorProto.BFLOAT16, BF16)) if code in codes}


def with_outputs_of(proto: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
    """The model, with the results of these nodes among its outputs."""
    exposed, known = copy.deepcopy(proto), {"", *(value.name for value in proto.graph.output)}
    names = (name for node in nodes for name in node.output if name not in known)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return exposed


def declared(name: str, array: Array) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def single_node_model(proto: onnx.ModelProto, node: onnx.NodeProto, feeds: Mapping[str, Array]) -> onnx.ModelProto:
    """A model of one node, whose operands are `feeds` or weights."""
    inputs = [declared(name, array) for name, array in feeds.items()]
    outputs, operands = [onnx.ValueInfoProto(name=name) for name in node.output if name], values_read(node)
    weights = [tensor for tensor in proto.graph.initializer if tensor.name in operands]
    graph = onnx.helper.make_graph([node], "alone", inputs, outputs, weights)
    version = max(proto.ir_version, 4)  # Before that, weights had to be inputs too.
    return onnx.ModelProto(ir_version=version, opset_import=proto.opset_import, functions=proto.functions, graph=graph)
