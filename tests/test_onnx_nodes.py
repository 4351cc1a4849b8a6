"""A fixed sample of ONNX's own cases on every back end. `python -m tools.node_suite` runs them all."""

import functools
import random
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.runner import Runner
from tools.node_suite.cases import DISPUTED, arrays, load_cases

from trivet.errors import UnsupportedError
from trivet.frontend import read_model
from trivet.frontend.ops import LOWERINGS

DEFINED = "ops without a lowering"


@functools.cache
def _cases():
    """Those of a single node by its op, each op's in a seeded order."""
    found = defaultdict(list)
    for case in load_cases():
        first, *others = case.model.graph.node
        if not others:
            found[first.op_type if first.op_type in LOWERINGS else DEFINED].append(case)
    return {op: random.Random(0).sample(cases, len(cases)) for op, cases in found.items()}


@functools.cache
def _accepted(op):
    """The model, with its deciding inputs as weights, its feeds and the case, for each that is not refused."""
    accepted = []
    for case in _cases()[op]:
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        feeds = dict(zip((value.name for value in model.graph.input), arrays(case.data_sets[0][0]), strict=True))
        try:
            for name in read_model(model).deciding:
                model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
            read_model(model).to_graph({name: array.shape for name, array in feeds.items()})
        except UnsupportedError as error:
            assert "depending on the data" not in str(error), "An input is missing from KNOWN_INPUTS."  # noqa: PT017
        else:
            accepted.append((model, feeds, case))
    return accepted


def _check(backend, model, feeds, case):
    try:
        outputs, _ = backend.run(model, feeds)
    except UnsupportedError as error:
        with backend.open() as device:
            if device.info.backend in ("vulkan", "rocm") and "float64" in str(error):  # Their one documented limit.
                return
        raise
    expected = DISPUTED[case.name](case) if case.name in DISPUTED else arrays(case.data_sets[0][1])
    Runner.assert_similar_outputs(expected, list(outputs.values()), case.rtol, case.atol)


@pytest.mark.dealt(3)
@pytest.mark.parametrize("op", sorted(_cases()))
def test_op(op, backend):
    accepted = _accepted(op)
    assert accepted
    for prepared in accepted[: (1 if backend.emulated else 2) * (3 if op == DEFINED else 1)]:
        _check(backend, *prepared)


@pytest.mark.parametrize("name", ["test_attention_4d_fp16", "test_attention_4d_causal_fp16"])
def test_attention_in_halves_is_within_one_unit(name, backend):
    _check(backend, *next(prepared for prepared in _accepted("Attention") if prepared[2].name == name))
