"""The *deciding* inputs: those whose values alone decide a shape or a branch, so that a plan can be made for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from trivet.runtime.artifact.symbols import ANY_RANK

if TYPE_CHECKING:
    import onnx

    from trivet.runtime.artifact.plan import TensorSpec

MOST_ELEMENTS = 64
"""A longer input counts as data. If it could decide a shape, nearly every call would compile a new plan."""

_REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"

KNOWN_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["ConstantOfShape", "If", "BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze", "Upsample"], (1,)),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "CumProd", "CumSum", "LogCumSumExp", "OneHot", "TopK"], (1,)),
    **{f"Reduce{kind}": (1,) for kind in _REDUCTIONS},
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Unpack": (1,),
}
"""The positions at which each op's lowering calls `Node.known`."""

# How many leading inputs these ops read the values of. Of the other inputs they read only the shape or the type.
# A tensor that is split into a sequence counts as data: a loop takes its items, as in PyTorch's `repeat_interleave`.
_VALUES_READ = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1, "SplitToSequence": 0}


def deciding_inputs(nodes: Iterable[onnx.NodeProto], inputs: Sequence[TensorSpec]) -> tuple[str, ...]:
    """The small inputs from which a value flows, unmixed with data, to where one decides. `nodes` includes bodies'."""
    sources: defaultdict[str, list[str]] = defaultdict(list)
    users: defaultdict[str, list[str]] = defaultdict(list)
    pending: list[str] = []
    for node in nodes:
        pending += [node.input[i] for i in KNOWN_INPUTS.get(node.op_type, ()) if i < len(node.input)]
        if node.op_type == "Loop":
            pending += [value.name for attribute in node.attribute for value in attribute.g.output[:1]]
        for name, source in _dataflow(node):
            sources[name].append(source)
            users[source].append(name)
    data = _reached([spec.name for spec in inputs if not _is_small(spec)], users)
    wanted = _reached([name for name in pending if name not in data], sources)
    return tuple(spec.name for spec in inputs if spec.name in wanted)


def _reached(pending: list[str], edges: Mapping[str, list[str]]) -> set[str]:
    found = {""}
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += edges[name]
    return found - {""}


def _dataflow(node: onnx.NodeProto) -> Iterator[tuple[str, str]]:
    """The node's edges of dataflow, each as a value and a value that it is computed from."""
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    if not bodies:
        yield from ((name, source) for name in node.output for source in node.input[: _VALUES_READ.get(node.op_type)])
    extra = node.op_type == "Loop"  # Its body has an extra first input (the iteration) and output (the condition).
    for body in bodies:
        arguments, results = [value.name for value in body.input[extra:]], [value.name for value in body.output]
        yield from zip(arguments, node.input[extra:], strict=False)
        yield from zip(arguments, results, strict=False)
        yield from zip(node.output, results[extra:], strict=False)
        yield from zip(node.output, arguments[extra:], strict=False)


def _is_small(spec: TensorSpec) -> bool:
    """A vector of unknown length counts if it is int64, as shapes are. An input of unknown rank may be a scalar."""
    fits = (size <= MOST_ELEMENTS if isinstance(size, int) else spec.dtype == "int64" for size in spec.shape)
    return spec.shape == ANY_RANK or (len(spec.shape) <= 1 and all(fits))
