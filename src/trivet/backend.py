"""ONNX's backend API. Give this module to `onnx.backend.test.BackendTest`, or call it as ONNX's tools do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from trivet import api
from trivet.errors import InputError, ModelError
from trivet.runtime import Device, Session, devices

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: Session, outputs: Sequence[str]) -> None:
        self.session, self._outputs = session, outputs

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a dict, a list in the model's order, or one array. The outputs can be indexed by position or name."""
        if not isinstance(inputs, Mapping):
            inputs = _named([spec.name for spec in self.session.inputs], inputs)
        results = self.session.run(inputs)
        return base.namedtupledict("Outputs", self._outputs)(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    """A device is named as ONNX does ("CPU", "CUDA:1") or as Trivet does. Other options are those of `trivet.load`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether Trivet knows the model's ops and types. A particular use of an op may still be refused."""
        try:
            api.read(model)
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return any(device.lower() in ("auto", info.name, info.backend) for info in devices() if not info.problem)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str | Device = "CPU", **kwargs: Any) -> BackendRep:
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}  # Its test runner's.
        session = api.load(model, device.lower() if isinstance(device, str) else device, **options)
        return BackendRep(session, [value.name for value in model.graph.output])

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str | Device = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: object = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, in the newest opset unless `opset_version` is given. The types of its outputs are inferred."""
        feeds = inputs if isinstance(inputs, Mapping) else _named([name for name in node.input if name], inputs)
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in zip(feeds, map(np.asarray, feeds.values()), strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)


def _named(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    arrays = inputs if isinstance(inputs, Sequence) else [inputs]
    if len(arrays) != len(names):
        raise InputError(f"Expected {len(names)} inputs, {list(names)}, but got {len(arrays)}.")
    return dict(zip(names, arrays, strict=True))


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
