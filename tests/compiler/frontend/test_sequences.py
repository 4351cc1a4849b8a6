"""Sequences and optional values: inside a graph, through branches and loops, and as inputs and outputs."""

import numpy as np
import pytest

import trivet
from tests.helpers.oracle import reference
from tests.helpers.served import model
from trivet.compiler.frontend import read_model
from trivet.compiler.graph import ops
from trivet.errors import InputError, ModelError, TrivetError

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.integers(-9, 10, shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is not None:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check(proto, *runs, source=None):
    with trivet.load(source or proto, "cpu") as session:
        for feeds in runs:
            assert_same(list(session.run(feeds).values()), reference(proto, feeds))


def test_a_sequence_of_known_length_costs_nothing():
    proto = model(
        "(float[5,3] x) => (float[?,3] y)",
        """parts = SplitToSequence(x, two); last = SequenceAt(parts, minus); fewer = SequenceErase(parts);
        n = SequenceLength(fewer); same = Identity(fewer); again = SequenceInsert(same, last, n);
        y = ConcatFromSequence<axis=0>(again)""",
        "int64 two = {2}, int64 minus = {-1}",
    )
    (output,) = read_model(proto).to_graph({"x": (5, 3)}).outputs
    assert isinstance(output.tensor.op, ops.Input)


EDITS = model(
    "(float[n,2] x, float[m,2] z, int64[k,1] sizes, int64[2,1] at) => (seq(float[]) s, float[?,2] one, float[?,2] all)",
    """flat = Squeeze(sizes, last); parts = SplitToSequence(x, flat);
    i = ReduceMax<keepdims=0>(at); j = ReduceMin<keepdims=0>(at);
    more = SequenceInsert(parts, z, i); s = SequenceErase(more, j); one = SequenceAt(more, j);
    all = ConcatFromSequence<axis=0>(s)""",
    "int64[1] last = {1}",
)


def edits(sizes, i, j):
    return dict(x=floats(sum(sizes), 2), z=floats(i % 4, 2), sizes=ints(*sizes)[:, None], at=ints([i], [j]))


def test_positions_and_sizes_that_the_data_decides():
    artifact = trivet.compile(EDITS, "cpu", max_shapes={"x": (12, 2), "z": (3, 2), "sizes": (5, 1)})
    runs = edits([2, 0, 3], 3, 1), edits([1, 4, 0], -1, -4), edits([2], 0, 0), edits([3, 1, 1, 2, 5], 2, -1)
    check(EDITS, *runs, source=artifact)
    for change in dict(at=ints([4], [0])), dict(at=ints([0], [-5])), dict(sizes=ints([2], [2], [2])):
        with pytest.raises(InputError, match=r"Sequence"):
            trivet.load(artifact, "cpu").run(runs[0] | change)


@pytest.mark.parametrize(
    "split", ["<axis=1>(x)", "<axis=-1, keepdims=0>(x)", "<axis=1, keepdims=0>(x, one)", "<axis=1>(x, three)"]
)
def test_splitting_a_run_time_axis(split):
    proto = model(
        "(float[2,n] x) => (seq(float[]) s, float[] last, float[] joined, int64 count)",
        f"""s = SplitToSequence{split}; last = SequenceAt(s, minus); count = SequenceLength(s);
        joined = ConcatFromSequence<axis=-1>(s)""",
        "int64 one = {1}, int64 three = {3}, int64 minus = {-1}",
    )
    artifact = trivet.compile(proto, "cpu", max_shapes={"x": (2, 9)})
    assert len(artifact.plans) == 1
    check(proto, *({"x": floats(2, n)} for n in (1, 3, 7, 9)), source=artifact)


REPEAT = model(  # As PyTorch exports `repeat_interleave`.
    "(float[2,n] x, int64[n] repeats) => (float[2,?] y)",
    """shape = Shape(repeats); ones = ConstantOfShape<value = int64[1] {1}>(shape); n = Size(repeats);
    counts = SplitToSequence(repeats, ones); columns = SplitToSequence<axis=1>(x, ones); none = SequenceEmpty();
    all = Loop<body = b (int64 i, bool go, seq(float[]) before) => (bool on, seq(float[]) after) {
        on = Identity(go); count = SequenceAt(counts, i); column = SequenceAt(columns, i);
        size = Concat<axis=0>(two, count); wide = Expand(column, size); after = SequenceInsert(before, wide)
    }>(n, yes, none);
    y = ConcatFromSequence<axis=1>(all)""",
    "int64[1] two = {2}, bool yes = {1}",
)


@pytest.mark.dealt(2)
def test_appending_in_a_loop(backend):
    feeds = dict(x=floats(2, 20), repeats=RNG.integers(0, 4, 20))
    outputs, _ = backend.run(REPEAT, feeds)
    assert_same(outputs["y"], np.repeat(feeds["x"], feeds["repeats"], 1))


def test_appending_for_any_number_of_trips():
    check(REPEAT, *(dict(x=floats(2, n), repeats=RNG.integers(1, 5, n)) for n in (17, 40, 1, 3)))


def test_a_loop_on_the_data_keeps_the_sizes_that_never_change():
    proto = model(
        "(float[n,3] x) => (seq(float[]) all, float[?,n,3] y)",
        """none = SequenceEmpty(); first = SequenceInsert(none, x);
        all = Loop<body = b (int64 i, bool go, seq(float[]) before) => (bool on, seq(float[]) after) {
            last = SequenceAt(before, minus); next = Add(last, last); after = SequenceInsert(before, next);
            top = ReduceMax<keepdims=0>(next); on = Less(top, limit)
        }>("", yes, first);
        y = ConcatFromSequence<axis=0, new_axis=1>(all)""",
        "int64 minus = {-1}, bool yes = {1}, float limit = {100}",
    )
    artifact = trivet.compile(proto, "cpu", max_shapes={"x": (4, 3)})
    assert artifact.plans[0].outputs[-1].shape[1:] == (4, 3)
    check(proto, *({"x": np.full((n, 3), start, "f")} for n, start in [(2, 1), (4, 80), (1, 0.01)]), source=artifact)


@pytest.mark.parametrize(
    ("kind", "then", "otherwise"),
    [
        ("seq(float[])", "p = SequenceConstruct(x, x)", "t = Neg(x); q = SequenceConstruct(t, x)"),
        ("seq(float[])", "p = SequenceEmpty()", "t = Transpose(x); q = SequenceConstruct(t, x, x)"),
        ("seq(float[])", "p = SplitToSequence<keepdims=0>(x)", "q = SequenceConstruct(x)"),
        ("optional(float[2,3])", "p = Optional<type = float[2,3]>()", "q = Optional(x)"),
        ("optional(seq(float[]))", "s = SequenceConstruct(x); p = Optional(s)", "q = Optional<type = seq(float[])>()"),
    ],
)
def test_a_branch_on_the_data(kind, then, otherwise):
    proto = model(
        f"(float[2,3] x) => ({kind} y)",
        f"""top = ReduceMax<keepdims=0>(x); c = Cast<to=9>(top);
        y = If<then_branch = t () => ({kind} p) {{ {then} }}, else_branch = e () => ({kind} q) {{ {otherwise} }}>(c)""",
    )
    check(proto, {"x": abs(floats(2, 3)) + 1}, {"x": np.float32([[0, -1, -2], [-3, -4, -5]])})


def test_an_optional_value_that_a_loop_fills():
    proto = model(
        "(float[3] x, int64[1,1] trips) => (bool found, float[3] y)",
        """n = ReduceMax<keepdims=0>(trips); none = Optional<type = float[3]>();
        last = Loop<body = b (int64 i, bool go, optional(float[3]) sum) => (bool on, optional(float[3]) more) {
            on = Identity(go); has = OptionalHasElement(sum);
            v = If<then_branch = t () => (float[3] p) { old = OptionalGetElement(sum); p = Add(old, x) },
                   else_branch = e () => (float[3] q) { q = Neg(x) }>(has);
            more = Optional(v)
        }>(n, "", none);
        found = OptionalHasElement(last); y = OptionalGetElement(last)""",
    )
    check(proto, *(dict(x=floats(3), trips=ints([n])) for n in (1, 5)))
    with pytest.raises(TrivetError, match=r"OptionalGetElement.*absent"):
        trivet.load(proto, "cpu").run(dict(x=floats(3), trips=ints([0])))


LISTS = model(
    "(seq(float[?,2]) a, optional(float[2]) bias) => (seq(float[]) y, seq(int64[]) shapes, optional(float[2]) same)",
    """has = OptionalHasElement(bias); same = Identity(bias);
    b = If<then_branch = t () => (float[2] p) { p = OptionalGetElement(bias) },
           else_branch = e () => (float[2] q) { q = Identity(ones) }>(has);
    y, shapes = SequenceMap<body = m (float[?,2] item, float[2] shift) => (float[?,2] sum, int64[2] shape) {
        sum = Add(item, shift); shape = Shape(item) }>(a, b)""",
    "float[2] ones = {1, 1}",
)


def test_lists_and_none_as_inputs_and_outputs(tmp_path):
    runs = [
        dict(a=[floats(n, 2) for n in rows], bias=floats(2) if number % 2 else None)
        for number, rows in enumerate([(3, 1), (2, 0, 4), (1,), (4, 4, 2, 1, 3)])
    ]
    check(LISTS, runs[1])
    trivet.compile(LISTS, "cpu", max_shapes={"a": (5, 4, 2)}).save(tmp_path / "m.trivet")
    check(LISTS, *runs, source=tmp_path / "m.trivet")
    with trivet.load(tmp_path / "m.trivet", "cpu") as session:
        assert [spec.type for spec in session.inputs] == ["seq(tensor(float))", "optional(tensor(float))"]
        assert session.run({"a": []}) == {"y": [], "shapes": [], "same": None}


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({}, "'a' is missing"),
        ({"a": floats(1, 1, 2)}, "Give a list of arrays"),
        ({"a": None}, "Give a list of arrays"),
        ({"a": [floats(1, 3)]}, r"must have shape \[\?, 2\]"),
        ({"a": [ints([1, 2])]}, "must have type float32"),
        ({"a": [], "a#shapes": ints()}, "no input 'a#shapes'"),
    ],
)
def test_a_bad_list(feeds, cause):
    with pytest.raises(InputError, match=cause):
        trivet.load(LISTS, "cpu").run(feeds)


def test_items_that_do_not_fit_together_are_an_error():
    proto = model("(seq(float[?]) a) => (float[?,?] y)", "y = ConcatFromSequence<axis=1, new_axis=1>(a)")
    check(proto, {"a": [floats(3), floats(3)]})
    with pytest.raises(InputError, match="ConcatFromSequence"):
        trivet.load(proto, "cpu").run({"a": [floats(3), floats(2)]})
    with pytest.raises(ModelError, match="sequence is empty"):
        trivet.load(proto, "cpu").run({"a": []})


def test_a_refusal_lists_both_sides_of_a_branch_on_the_data():
    body = """top = ReduceMax<keepdims=0>(x); c = Cast<to=9>(top);
        y = If<then_branch = t () => (float[2] p) { p = Left(x) },
               else_branch = e () => (float[2] q) { q = Right(x) }>(c)"""
    with pytest.raises(ModelError, match=r"Left \(1 node\), Right \(1 node\)"):
        trivet.load(model("(float[2,3] x) => (float[2] y)", body), "cpu")
