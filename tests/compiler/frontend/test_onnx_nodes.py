"""A fixed sample of ONNX's own cases on every back end. `python -m tools.node_suite` runs them all."""

import functools
import itertools
import zlib
from collections import defaultdict

import pytest

from tools.node_suite.cases import (
    DISPUTED,
    RANDOM,
    arrays,
    assert_similar,
    beyond_float64,
    load_cases,
    marshalled,
    supported,
)
from trivet.compiler.frontend import read_model
from trivet.compiler.frontend.axes import lower_ranges
from trivet.compiler.frontend.ops import LOWERINGS
from trivet.compiler.frontend.supported_ops import full_name
from trivet.errors import UnsupportedError

NO_LOWERING = "ops without a lowering"


@functools.cache
def _cases():
    """The single-node cases of each op, sorted by a hash so that a new case does not reorder the others."""
    found = defaultdict(list)
    for case in sorted(load_cases(), key=lambda case: zlib.crc32(case.name.encode())):
        first, *others = case.model.graph.node
        if not others and not RANDOM.fullmatch(case.name):
            found[full_name(first) if full_name(first) in LOWERINGS else NO_LOWERING].append(case)
    return found


def _prepared(case):
    """Its tensors, those that are deciding, and a function that gives its outputs. It raises if the case is refused."""
    (model := read_model(case.model)).require_support()
    feeds, unpack = marshalled(model, arrays(case.data_sets[0][0]))
    values = {name: feeds[name] for name in model.deciding}
    shapes = {name: array.shape for name, array in feeds.items()}
    next(lower_ranges(model.lowerer(values), shapes, (), exhaustive=False))
    return feeds, values, unpack


def _check(backend, case):
    feeds, values, unpack = _prepared(case)
    outputs, _ = backend.run(case.model, feeds, values=values)
    expected = DISPUTED[case.name](case) if case.name in DISPUTED else arrays(case.data_sets[0][1])
    assert_similar(expected, list(unpack(outputs).values()), case)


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


@pytest.mark.dealt(4)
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
