"""What the server says of itself and of its model."""

from collections.abc import Sequence
from typing import Any

from trivet.errors import UsageError
from trivet.runtime.artifact import TensorSpec
from trivet.runtime.artifact.ports import Port
from trivet.runtime.signature import batched_inputs
from trivet.serving.http.metrics import Metrics
from trivet.serving.http.protocol import VERSION, datatype
from trivet.serving.http.registry import PlanRegistry
from trivet.support.version import __version__

Document = dict[str, Any]

_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = "binary_tensor_data", "model_configuration", "statistics"
SERVER = {"name": "trivet", "version": __version__, "extensions": _EXTENSIONS}


def served_outputs(outputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The protocol has only tensors. Maps are served as a matrix, with a column for each key."""
    for port in outputs:
        if isinstance(port, Port) and (port.optional or port.kind == "sequence"):
            raise UsageError(
                f"The output {port.name!r} has the type {port.type}, and the protocol has only tensors. "
                "Name the other outputs with --only."
            )
    return [spec.tensors[0] if isinstance(spec, Port) and spec.kind == "maps" else spec for spec in outputs]


def model(name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Document:
    def tensors(specs: Sequence[TensorSpec]) -> list[Document]:
        return [{"name": spec.name, "datatype": datatype(spec.dtype), "shape": _sizes(spec)} for spec in specs]

    keys = ({"parameters": {"keys": spec.keys}} if isinstance(spec, Port) and spec.keys else {} for spec in outputs)
    return {
        "name": name,
        "versions": [VERSION],
        "platform": _PLATFORM,
        "inputs": tensors(inputs),
        "outputs": [tensor | more for tensor, more in zip(tensors(served_outputs(outputs)), keys, strict=True)],
    }


def config(name: str, registry: PlanRegistry, max_batch: int) -> Document:
    """In Triton's form: with a `max_batch_size` above 0, every tensor has a batch axis, which `dims` leaves out."""
    session, max_rows = registry.session, registry.max_rows
    if len(batched_inputs(session.inputs, ())) < len(session.inputs):
        max_rows = 0

    def tensors(specs: Sequence[TensorSpec]) -> list[Document]:
        return [
            {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": _sizes(spec)[max_rows > 0 :]}
            for spec in specs
            for kind in [datatype(spec.dtype).replace("BYTES", "STRING")]
        ]

    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": "trivet",
        "max_batch_size": max_rows,
        "input": [tensor | {"format": "FORMAT_NONE"} for tensor in tensors(session.inputs)],
        "output": tensors(served_outputs(session.outputs)),
    } | ({"dynamic_batching": {}} if max_rows and max_batch > 1 else {})


def statistics(name: str, metrics: Metrics) -> Document:
    return {"model_stats": [{"name": name, "version": VERSION, **metrics.statistics.document()}]}


def _sizes(spec: TensorSpec) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in spec.shape]
