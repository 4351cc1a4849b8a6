from dataclasses import replace

import numpy as np
import pytest

import trivet
from tests.helpers.oracle import reference
from tests.helpers.served import model, with_partial_fingerprints
from trivet import api
from trivet.errors import ArtifactError, DeviceError, InputError, OutOfMemoryError
from trivet.runtime.artifact import Artifact, Plan
from trivet.serving.batcher import Batcher

LOOKUP = model(
    "(int64[N] i, float s) => (float[N] y)", "t = Gather(w, i); y = Mul(t, s)", "float[5] w = {1, 2, 3, 4, 5}"
)
MIXING = model("(float[N] x) => (float[N] y)", "y = Softmax(x)")


def batcher_for(source, max_rows=4, fault=lambda rows: None):
    """With the rows of each run."""
    source, sizes = api.read(source), []
    session = trivet.load(source, "cpu")
    run = session.run_tensors

    def counted(feeds):
        fault(rows := len(next(iter(feeds.values()))))
        results = run(feeds)
        sizes.append(rows)
        return results

    session.run_tensors = counted
    batcher = Batcher(session, source, max_rows)
    if isinstance(source, Artifact):
        batcher.use(source.plans)
    return batcher, sizes


def looking_up(*indices, scale=2):
    return dict(i=np.array(indices), s=np.array(scale, np.float32))


def check(batcher, proto, feeds):
    outcomes = batcher.run(list(map(batcher.item, feeds)))
    for each, outcome in zip(feeds, outcomes, strict=True):
        np.testing.assert_allclose(outcome["y"], reference(proto, each)[0], rtol=1e-5, strict=True)
    return outcomes


def test_items_share_a_batch_of_their_true_size_and_no_memory():
    batcher, sizes = batcher_for(LOOKUP)
    outcomes = check(batcher, LOOKUP, [looking_up(1), looking_up(4, 0)])
    assert sizes == [3]
    assert all(outcome["y"].base is None for outcome in outcomes)


def test_an_input_without_rows_parts_the_items_that_differ_in_it():
    batcher, sizes = batcher_for(LOOKUP)
    check(batcher, LOOKUP, [looking_up(1), looking_up(2, scale=3), looking_up(3)])
    assert sizes == [2, 1]


def test_a_long_item_runs_in_pieces():
    batcher, sizes = batcher_for(LOOKUP)
    check(batcher, LOOKUP, [looking_up(0), looking_up(*range(5), *range(5))])
    assert sizes == [1, 4, 4, 2]


def test_a_bad_item_fails_alone():
    batcher, _ = batcher_for(LOOKUP)
    first, bad, *rest = batcher.run([batcher.item(looking_up(i)) for i in (0, 5, 2, 3)])
    assert isinstance(bad, InputError)
    assert "index" in str(bad)
    assert [each["y"].item() for each in (first, *rest)] == [2, 6, 8]


def test_padding_is_no_cause_of_a_fault():
    proto = model("(int64[N] i) => (float[N] y)", "y = Gather(w, i)", "float[3] w = {1, 2, 3}")
    batcher, sizes = batcher_for(trivet.compile(proto, "cpu", shapes=dict(i=[4])))
    run = batcher.session.run_tensors

    def from_one(feeds):
        if not feeds["i"].all():
            raise InputError("An index is 0.")
        return run(feeds)

    batcher.session.run_tensors = from_one
    check(batcher, proto, [dict(i=np.array([1])), dict(i=np.array([2, 1]))])
    assert sizes == [4]


SQUEEZE = model("(float[N, 4] x) => (float[?] y)", "t = ReduceSum(x, a); y = Squeeze(t)", "int64[1] a = {1}")
LEAK = model(
    "(float[N, 4] x) => (float[N, 3] y)",
    "n = Shape<end=1>(x); m = Min(n, a); i = Concat<axis=0>(a, m, a); y = Gather<axis=1>(x, i)",
    "int64[1] a = {3}",
)


@pytest.mark.parametrize("proto", [SQUEEZE, LEAK])
def test_a_result_and_its_shape_are_those_of_the_item_alone(proto):
    x = np.arange(28, dtype=np.float32).reshape(7, 4)
    check(batcher_for(proto)[0], proto, [dict(x=x[:1]), dict(x=x[1:2]), dict(x=x[2:])])


@pytest.mark.parametrize(("fits", "expected"), [(2, [2, 2]), (0, [])])
def test_running_out_of_memory_halves_the_batch(fits, expected):
    def fault(rows):
        if rows > fits:
            raise OutOfMemoryError("full")

    batcher, sizes = batcher_for(LOOKUP, fault=fault)
    outcomes = batcher.run([batcher.item(looking_up(i)) for i in range(4)])
    assert sizes == expected
    assert [isinstance(each, OutOfMemoryError) for each in outcomes] == [not fits] * 4


def test_a_failed_device_is_not_blamed_on_an_item():
    def fault(rows):
        raise DeviceError("lost")

    batcher, _ = batcher_for(LOOKUP, fault=fault)
    with pytest.raises(DeviceError, match="lost"):
        batcher.run([batcher.item(looking_up(1))])


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (MIXING, "Softmax node"),
        (model("(float[N] x) => (float[N] y)", "n = Size(x); f = Cast<to=1>(n); y = Div(x, f)"), "size of the batch"),
        (model("(float[N] x) => (float[N] y)", "y = Reshape(x, s)", "int64[1] s = {1}"), "can't take a batch of 2"),
        (model("(float[1] x) => (float[1] y)", "y = Neg(x)"), "open batch axis"),
    ],
)
def test_rows_that_are_not_independent_run_alone(proto, reason):
    batcher, sizes = batcher_for(proto)
    check(batcher, proto, [dict(x=np.float32([3])), dict(x=np.float32([4]))])
    assert sizes == [1, 1]
    assert reason in batcher.item(dict(x=np.float32([3]))).group.why_unbatchable


@pytest.mark.parametrize("proto", [SQUEEZE, LEAK])
def test_an_artifact_of_one_size_does_not_pad_a_row_that_it_would_treat_otherwise(proto):
    batcher, sizes = batcher_for(trivet.compile(proto, "cpu", shapes=dict(x=[4, 4])))
    (outcome,) = batcher.run([item := batcher.item(dict(x=np.ones((1, 4), np.float32)))])
    assert (type(outcome), sizes) == (ArtifactError, [])
    assert "size of the batch" in item.group.why_unbatchable


def test_a_plan_for_one_row_is_no_reason_to_split_an_item():
    check(batcher_for(MIXING, max_rows=1)[0], MIXING, [dict(x=np.float32([3, 4]))])


@pytest.mark.parametrize("proved", [True, False])
def test_an_artifact_is_batched_into_its_own_sizes_if_it_holds_the_proof(proved, tmp_path):
    artifact = trivet.compile(LOOKUP, "cpu", shapes=[dict(i=[1]), dict(i=[4])])
    if not proved:
        artifact.plans = tuple(replace(plan, why_unbatchable=Plan.why_unbatchable) for plan in artifact.plans)
    artifact.save(tmp_path / "m.trivet")
    batcher, sizes = batcher_for(tmp_path / "m.trivet", max_rows=32)
    check(batcher, LOOKUP, [looking_up(1), looking_up(2)])
    assert sizes == ([4] if proved else [1, 1])


def test_an_artifact_with_ranges_runs_any_batch_within_them_unpadded():
    batcher, sizes = batcher_for(trivet.compile(LOOKUP, "cpu", max_shapes=dict(i=[4])), max_rows=32)
    check(batcher, LOOKUP, [looking_up(1), looking_up(2, 3)])
    check(batcher, LOOKUP, [looking_up(*range(5))])
    assert sizes == [3, 4, 1]


WEIGHTS = "float[2] w = {3, 5}"


@pytest.mark.parametrize(
    ("proto", "x"),
    [
        (model("(float[N, 4] x) => (float[N, 4] y)", "y = Softmax(x)"), np.arange(12, dtype=np.float32).reshape(3, 4)),
        (model("(int64[N, 4] x) => (float[N, 4] y)", "y = Gather(w, x)", WEIGHTS), np.eye(3, 4, dtype=np.int64)),
    ],
)
def test_an_artifact_of_version_3_is_batched_if_its_sizes_agree_in_a_trial(proto, x):
    batcher, sizes = batcher_for(with_partial_fingerprints(proto, 1, 8), max_rows=32)
    check(batcher, proto, [dict(x=x), dict(x=x[:1])])
    check(batcher, proto, [dict(x=x[1:])])
    assert sizes == [1, 8, 8, 8]


@pytest.mark.parametrize(
    ("proto", "compiled", "cause"),
    [
        (SQUEEZE, (1, 8), "a trial"),
        (LEAK, (1, 8), "a trial"),
        (model("(float[N, 4] x) => (float[N, 4] y)", "n = Neg(x); y = Sqrt(n)"), (1, 8), "a trial"),
        (LEAK, (8,), "no second batch size"),
    ],
)
def test_an_artifact_of_version_3_is_not_padded_unless_a_trial_shows_that_safe(proto, compiled, cause):
    batcher, _ = batcher_for(with_partial_fingerprints(proto, *compiled), max_rows=32)
    x = -np.arange(32, dtype=np.float32).reshape(8, 4)
    (outcome,) = batcher.run([item := batcher.item(dict(x=x[:3]))])
    assert isinstance(outcome, ArtifactError)
    assert cause in item.group.why_unbatchable
    assert item.group.why_unbatchable.endswith("compile it again")
    check(batcher, proto, [dict(x=x[:rows]) for rows in compiled])
