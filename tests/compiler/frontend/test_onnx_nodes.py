"""A fixed sample of ONNX's own cases on every back end. `python -m tools.node_suite` runs them all."""

import functools
import itertools
import zlib
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.runner import Runner

from tools.node_suite.cases import DISPUTED, arrays, beyond_float64, load_cases, supported
from trivet.compiler.frontend import read_model
from trivet.compiler.frontend.ops import LOWERINGS
from trivet.errors import UnsupportedError

NO_LOWERING = "ops without a lowering"


@functools.cache
def _cases():
    """The single-node cases of each op, sorted by a hash so that a new case does not reorder the others."""
    found = defaultdict(list)
    for case in sorted(load_cases(), key=lambda case: zlib.crc32(case.name.encode())):
        first, *others = case.model.graph.node
        if not others:
            found[first.op_type if first.op_type in LOWERINGS else NO_LOWERING].append(case)
    return found


def _prepared(case):
    """The model, with its deciding inputs as weights, and its feeds. It raises if the front end refuses the case."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = dict(zip((value.name for value in model.graph.input), arrays(case.data_sets[0][0]), strict=True))
    for name in read_model(model).deciding:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    read_model(model).to_graph({name: array.shape for name, array in feeds.items()})
    return model, feeds


def _check(backend, case):
    outputs, _ = backend.run(*_prepared(case))
    expected = DISPUTED[case.name](case) if case.name in DISPUTED else arrays(case.data_sets[0][1])
    Runner.assert_similar_outputs(expected, list(outputs.values()), case.rtol, case.atol)


def _checked(backend, cases):
    """Check the cases one by one, and give each that ran. One that needs float64 beyond the back end is skipped."""
    for case in cases:
        try:
            _check(backend, case)
        except UnsupportedError as error:
            with backend.open() as device:
                if not beyond_float64(device.info.backend, str(error)):
                    raise
        else:
            yield case


def test_no_supported_case_is_lost():
    lost, promised = {}, supported()
    for case in load_cases():
        try:
            _prepared(case)
        except UnsupportedError as error:
            if case.name in promised:
                lost[case.name] = str(error)
            elif len(case.model.graph.node) == 1:
                assert "depending on the data" not in str(error), "An input is missing from KNOWN_INPUTS."  # noqa: PT017
    assert lost == {}


@pytest.mark.dealt(3)
@pytest.mark.parametrize("op", sorted(_cases()))
def test_op(op, backend):
    promised = supported()
    cases = [case for case in _cases()[op] if case.name in promised]
    assert cases, "Add its cases with `python -m tools.node_suite --match REGEX --write-table`."
    count = (1 if backend.emulated else 2) * (3 if op == NO_LOWERING else 1)
    assert list(itertools.islice(_checked(backend, cases), count)), "The back end refuses every case."


@pytest.mark.parametrize("name", ["test_attention_4d_fp16", "test_attention_4d_causal_fp16"])
def test_attention_in_halves_is_within_one_unit(name, backend):
    _check(backend, next(case for case in _cases()["Attention"] if case.name == name))
