"""What the wanted outputs don't need never blocks a model, and a refusal lists all that does."""

import numpy as np
import pytest

import trivet
from tests.helpers.oracle import reference
from tests.helpers.text_models import text_model
from trivet.compiler.frontend import read_model
from trivet.errors import InputError, ModelError, UnsupportedError, UsageError

X = np.float32([1, -2])


def branch(then, otherwise, results="float[2] {0}"):
    return f"If<then_branch = t () => ({results.format('p')}) {{ {then} }}, else_branch = e () => ({results.format('q')}) {{ {otherwise} }}>"  # noqa: E501


@pytest.mark.parametrize("size", ["2", "n"])
def test_a_refusal_lists_every_blocker_and_nothing_else(size):
    body = f"""
        unused = acme.Unused(x)  a = acme.Frob(x)  b = acme.Frob(a)  c = acme.Twiddle(b)
        s = Constant<value_string="7">()  d = Cast<to=1>(s)  e = Cast<to=1>(s)
        yes = Constant<value=bool {{1}}>()  never = acme.OnlyForElse(x)
        f = {branch("p = acme.Taken(x)", "q = acme.Untaken(never)")}(yes)
        g = {branch("p = acme.Left(x)", "q = acme.Right(x)")}(c)
        y = Sum(d, e, f, g)"""
    with pytest.raises(UnsupportedError) as caught:
        trivet.load(text_model(f"(float[{size}] x) => (float[2] y)", body), "cpu")
    assert str(caught.value) == (
        "The model uses ops that Trivet does not support: acme.Frob (2 nodes), acme.Left (1 node), "
        "acme.Right (1 node), acme.Taken (1 node), acme.Twiddle (1 node): not implemented. "
        "In the Cast node 'd' and 1 more, Trivet does not support converting strings to numbers. "
        "Export the model without them, or leave out the outputs that need them."
    )


def test_a_fault_in_the_model_hides_no_refusal():
    model = text_model("(float[2,3] x) => (float[2] y)", "a = MatMul(x, x) b = acme.Frob(a) y = Neg(b)")
    with pytest.raises(UnsupportedError, match=r"acme\.Frob"):
        trivet.load(model, "cpu")


def test_a_branch_that_is_never_taken_blocks_nothing():
    body = f"""n = Size(x) two = Constant<value_int=2>() short = Equal(n, two) a = acme.Frob(x) bad = Concat<axis=3>(x)
        y = {branch("p = Neg(x)", "q = acme.Twiddle(a, bad)")}(short)"""
    session = trivet.load(text_model("(float[n] x) => (float[n] y)", body), "cpu")
    np.testing.assert_array_equal(session.run({"x": X})["y"], -X)
    with pytest.raises(UnsupportedError, match=r"acme\.Frob \(1 node\), acme\.Twiddle"):
        session.run({"x": np.ones(3, "f")})


def test_results_of_bodies_that_nothing_uses_block_nothing():
    def model(op):
        results = "float[2] {0}, float[2] {0}2"
        loop = f"""Loop<body = b (int64 i, bool go, float[2] u, float[2] v, float[2] w)
                => (bool on, float[2] u2, float[2] v2, float[2] w2, float[2] s, float[2] t) {{
            on = Identity(go) u2 = {op}(u) v2 = Add(v, w) w2 = Add(w, w) s = {op}(v) t = Neg(v) }}>"""
        return text_model(
            "(float[2] x, bool c) => (float[2] y, float[3,2] z)",
            f"""three = Constant<value_int=3>() first = {op}(x)
            a, b = {branch(f"p = {op}(x) p2 = Neg(x)", f"q = {op}(x) q2 = Abs(x)", results)}(c)
            lu, y, lw, ls, z = {loop}(three, "", first, b, x)""",
        )

    session = trivet.load(model("acme.Frob"), "cpu")
    for feeds in ({"x": X, "c": np.array(c)} for c in (True, False)):
        np.testing.assert_equal(list(session.run(feeds).values()), reference(model("Relu"), feeds))


TWO_WAYS = text_model(
    "(float[2] x, float[2] z, complex64[2] w) => (float[2] a, float[2] b, complex64[2] c, float[2] d)",
    "a = Neg(x) b = acme.Frob(z) c = Identity(w) d = Mul(a, x)",
)


def test_outputs_can_be_selected(tmp_path):
    with pytest.raises(UnsupportedError, match=r"acme\.Frob.*'w' has the type complex64.*'c' has the type complex64"):
        trivet.load(TWO_WAYS, "cpu")
    trivet.compile(TWO_WAYS, "cpu", outputs=["d", "a"]).save(tmp_path / "m.trivet")
    for source in TWO_WAYS, tmp_path / "m.trivet":
        session = trivet.load(source, "cpu", outputs=["d", "a"])
        np.testing.assert_equal(list(session.run({"x": X}).items()), [("d", -X * X), ("a", -X)])
    assert list(trivet.load(TWO_WAYS, "cpu", outputs=["a"]).run({"x": X})) == ["a"]
    with pytest.raises(InputError, match="no input 'z'"):
        session.run({"x": X, "z": X})
    with pytest.raises(UsageError, match="artifact has other outputs"):
        trivet.load(tmp_path / "m.trivet", "cpu", outputs=["a"])


@pytest.mark.parametrize(("outputs", "cause"), [(["e"], "no output 'e'. It has 'a', 'b'"), ("a", "list"), ([], "list")])
def test_a_bad_selection(outputs, cause):
    with pytest.raises(UsageError, match=cause):
        trivet.load(TWO_WAYS, "cpu", outputs=outputs)


def test_reading_refuses_nothing_but_lowering_does():
    model = read_model(TWO_WAYS)
    assert [spec.type for spec in model.outputs][1:3] == ["tensor(float)", "tensor(complex64)"]
    assert (model.refused, model.select(["a"]).refused, model.select(["b"]).refused) == (True, False, True)
    with pytest.raises(ModelError, match=r"acme\.Frob"):
        model.select(["b"]).to_graph({"z": (2,)})
