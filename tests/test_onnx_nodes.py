"""ONNX's own cases for every op that has a lowering. Each gives the right answer, or is refused as unsupported."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from oracle import reference
from trivet.errors import UnsupportedError
from trivet.frontend import read_model
from trivet.frontend.ops import LOWERINGS
from trivet.frontend.parse import OLDEST_OPSET

# Inputs that decide shapes must be known when compiling, so from these positions on they become weights.
FIRST_KNOWN = dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "Slice", "Pad"], 1)
FIRST_KNOWN |= dict.fromkeys(["Trilu", "Resize", "Upsample", "Dropout"], 1) | {
    "Range": 0,
    "ConstantOfShape": 0,
    "If": 0,
}
FIRST_KNOWN |= {op: 1 for op in LOWERINGS if op.startswith("Reduce")}

# Where the suite differs from PyTorch, which such models come from, and from ONNX Runtime, the latter is the oracle.
DISPUTED = {
    # It counts the part of a window that hangs past the padding as padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Before onnx 1.24, it aligns the last corner with an output length that is not a whole number.
    "test_resize_downsample_scales_linear_align_corners",
}


def _prepared(case):
    """The case as a model, feeds and expected outputs; None if Trivet refuses it."""
    model, (inputs, outputs), (node,) = onnx.ModelProto(), case.data_sets[0], case.model.graph.node
    model.CopyFrom(case.model)
    model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_OPSET)  # For ops unchanged since then.
    arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in (*inputs, *outputs)]
    feeds = dict(zip((value.name for value in model.graph.input), arrays, strict=False))
    for name in filter(None, node.input[FIRST_KNOWN.get(node.op_type, len(node.input)) :]):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    try:
        read_model(model).to_graph({name: getattr(value, "shape", ()) for name, value in feeds.items()})
    except UnsupportedError:
        return None
    return model, feeds, reference(model, feeds) if case.name in DISPUTED else arrays[len(inputs) :], case


@pytest.fixture(scope="session")
def cases():
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    found = {op: [] for op in LOWERINGS}
    for case in everything:
        nodes = case.model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in found and (prepared := _prepared(case)):
            found[nodes[0].op_type].append(prepared)
    return found


def _check(backend, model, feeds, expected, case):
    try:
        outputs, _ = backend.run(model, feeds)
    except UnsupportedError as error:
        with backend.open() as device:
            if device.info.backend in ("vulkan", "rocm") and "float64" in str(error):  # Their one documented limit.
                return
        raise
    for actual, wanted in zip(outputs.values(), map(np.asarray, expected), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), case.name
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, case.rtol, case.atol, err_msg=case.name)
        else:
            np.testing.assert_array_equal(actual, wanted, case.name)


@pytest.mark.parametrize("op", sorted(LOWERINGS))
def test_op(cases, op, backend):
    assert cases[op]
    for prepared in cases[op][:: 6 if backend.emulated else 1]:
        _check(backend, *prepared)
