"""One model at many shapes: deciding values, `max_shapes`, buckets, and what the plans share."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import trivet
from tests.helpers import mocks
from tests.helpers.handmade import CountingDevice, compiling_session, ramp, up_to
from tests.helpers.small_models import assert_matches_onnxruntime, command, dense, python, rows, saved, steps, transform
from trivet import api
from trivet.errors import ArtifactError, InputError, UsageError
from trivet.runtime import Executable, open_device
from trivet.runtime.loaded import MAX_LOADED_PLANS
from trivet.targets import named

pytestmark = pytest.mark.usefixtures("compilations")


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')


def reshaping():
    return parse("(float[6] x, int64[2] size) => (float[a, b] y) { r = Reshape(x, size) y = Softmax(r) }")


def pooling():
    """As exporters do, it gives the outputs' axes names of their own."""
    return parse("""(float[batch, length, 4] x, float[batch, length, 1] mask) => (float[p, q, r] y, float[s, t] sum) {
        y = Mul(x, mask) axes = Constant<value_ints = [1]>() sum = ReduceSum<keepdims = 0>(y, axes) }""")


def sized(*size):
    return {"x": ramp(6), "size": np.array(size)}


def tokens(length, batch=1):
    return {"x": ramp(batch * length * 4).reshape(batch, length, 4), "mask": np.ones((batch, length, 1), np.float32)}


def check(session, model, feeds):
    assert_matches_onnxruntime(session.run(feeds), model, feeds)


def document(capsys, *arguments):
    status, out, err = command(capsys, *arguments, "--device", "cpu", "--json")
    assert status == 0, err
    return json.loads(out)


def test_each_deciding_value_compiles_once(compilations):
    for _ in range(2):
        session = trivet.load(reshaping(), "cpu")
        for size in (2, 3), (3, -1), (2, 3):
            check(session, reshaping(), sized(*size))
    assert len(compilations) == 2


def test_an_artifact_records_its_values(tmp_path):
    trivet.compile(reshaping(), "cpu", values=[{"size": [2, 3]}, {"size": (3, -1)}]).save(tmp_path / "m.trivet")
    session = trivet.load(tmp_path / "m.trivet", "cpu")
    check(session, reshaping(), sized(3, -1))
    check(session, reshaping(), sized(2, 3))
    with pytest.raises(ArtifactError, match=r"'size' = \[1, 6\].*--value size=1,6"):
        session.run(sized(1, 6))
    artifact = trivet.Artifact.open(tmp_path / "m.trivet")
    with pytest.raises(InputError, match="another value of 'size'"):
        Executable(open_device("cpu"), artifact, artifact.plans[0]).run(sized(3, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": [{"size": [2, 3]}, {}]}, "'size' decides a shape.*values="),
        ({"values": {"size": [2.5, 3]}}, "type int64"),
        ({"values": {"size": ["2", "3"]}}, "type int64"),
        ({"values": {"size": [6]}}, r"shape \[2\]"),
        ({"values": sized(2, 3)}, "'x' decides no shape"),
        ({"values": [{"size": [2, 3]}] * 2, "shapes": [{}] * 3}, "3 sets of shapes and 2 of values"),
    ],
)
def test_wrong_values(options, message):
    with pytest.raises(trivet.TrivetError, match=message):
        trivet.compile(reshaping(), "cpu", **options)


def test_the_commands_take_values_and_buckets(capsys, tmp_path):
    model, artifact = saved(reshaping(), tmp_path / "m.onnx"), tmp_path / "m.trivet"
    plans = document(capsys, "compile", model, "-o", artifact, "--value", "size=2,3", "--value", "size=3,-1")["plans"]
    assert [plan["values"] for plan in plans] == [{"size": [2, 3]}, {"size": [3, -1]}]
    for source in model, artifact:
        assert document(capsys, "inspect", source, "--value", "size=3,-1")["plans"] == plans[1:]
        assert document(capsys, "run", source, "--value", "size=3,-1")["outputs"][0]["shape"] == [3, 2]
        status, _, err = command(capsys, "run", source)
        assert (status, "--value" in err) == (2, True)
    document(capsys, "compile", saved(pooling(), model), "-o", artifact, "--bucket", "length=4,8")
    assert document(capsys, "inspect", artifact)["buckets"] == {"length": [4, 8]}
    assert document(capsys, "run", artifact, "--shape", "x=1,5,4")["outputs"][0]["shape"] == [1, 5, 4]


@pytest.mark.parametrize("stored", [False, True])
def test_buckets_compile_ahead_and_change_no_result(compilations, stored):
    buckets = {"length": [8, 4], "batch": [1, 3]}
    source = trivet.compile(pooling(), "cpu", buckets=buckets) if stored else pooling()
    session = trivet.load(source, "cpu", buckets=None if stored else buckets)
    assert len(compilations) == 4
    for length, batch in (1, 1), (4, 2), (5, 3), (8, 1), (3, 1):
        check(session, pooling(), tokens(length, batch))
    assert len(compilations) == 4
    with pytest.raises(InputError, match="'length' has size 9, and its largest bucket is 8"):
        session.run(tokens(9))
    with pytest.raises(InputError, match=r"'length' has buckets.*both 3 and 2"):
        session.run(tokens(3) | {"mask": tokens(2)["mask"]})


def test_the_smallest_bucket_that_fits_is_taken():
    buckets = {"batch": [2, 4]}
    for session in trivet.load(dense(), "cpu", buckets=buckets), trivet.load(trivet.compile(dense(), buckets=buckets)):
        assert [session.executable({"x": (n, 16)}).plan.inputs[0].shape[0] for n in (4, 1, 3, 2)] == [4, 2, 4, 2]


def test_axes_of_one_name_may_differ_beside_one_that_has_buckets():
    model = parse("(float[b, n] x, float[b, n] z) => (float[b, m] y) { y = Concat<axis = 1>(x, z) }")
    feeds = {"x": ramp(6).reshape(3, 2), "z": ramp(15).reshape(3, 5)}
    check(trivet.load(model, "cpu"), model, feeds)
    artifact = trivet.compile(model, "cpu", shapes={"x": (1, 2), "z": (1, 5)}, buckets={"b": [2, 4]})
    check(trivet.load(artifact, "cpu"), model, feeds)


def test_an_input_without_a_rank_takes_any(capsys, tmp_path):
    model = parse("(float[] x, float[] k) => (float[] y) { y = Mul(x, k) }")
    session = trivet.InferenceSession(model, providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == []
    for shape in (), (3,), (2, 1, 3):
        check(session.session, model, dict(x=np.full(shape, 3, "f"), k=np.array(2, "f")))
    path, artifact = saved(model, tmp_path / "m.onnx"), tmp_path / "m.trivet"
    status, _, err = command(capsys, "run", path, "--device", "cpu", "--shape", "x=2,3")
    assert (status, "'k'" in err, "--shape" in err) == (2, True, True)
    shapes = "--shape", "x=2,3", "--shape", "k="
    assert command(capsys, "compile", path, "-o", artifact, "--target", "cpu", *shapes)[0] == 0
    check(trivet.load(artifact, "cpu"), model, dict(x=ramp(6).reshape(2, 3), k=np.array(2, "f")))


@pytest.mark.parametrize("declared", ["[7, 7]", "[n]", "[n, n, n]", ""])
def test_a_stale_output_shape_is_ignored(declared, tmp_path):
    model = parse(f"(float[n, 3] x) => (float{declared} y) {{ y = Neg(x) }}")
    trivet.compile(model, "cpu", shapes={"x": (2, 3)}).save(tmp_path / "m.trivet")
    x = ramp(6).reshape(2, 3)
    for source, buckets in (model, None), (tmp_path / "m.trivet", None), (model, {"n": [1, 4]}):
        np.testing.assert_array_equal(trivet.load(source, "cpu", buckets=buckets).run({"x": x})["y"], -x, strict=True)


def test_buckets_pad_nothing():
    model = parse("(float[n] x) => (float[m] y, float[1] mean) { y = Concat<axis = 0>(x, x) mean = ReduceMean(x) }")
    check(trivet.load(trivet.compile(model, "cpu", buckets={"n": [8]})), model, {"x": ramp(5)})


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"buckets": {"steps": [4]}}, "--bucket steps=3,4`"),
        ({"max_shapes": {"x": (4, 1, 2)}}, "--max-shape x=4,1,2 --shape x=3,1,2`"),
    ],
)
def test_a_fixed_axis_is_named_and_a_session_with_its_model_goes_on(caplog, options, remedy):
    session = trivet.load(transform(), "cpu", **options)
    assert "'steps' is fixed at 4, as the DFT node" in caplog.text
    check(session, transform(), steps(3))
    with pytest.raises(ArtifactError, match=f"DFT.*{remedy}"):
        trivet.load(trivet.compile(transform(), "cpu", **options)).run(steps(3))


def test_max_shapes_compile_once_and_exact_plans_are_preferred(compilations, caplog):
    exact = {"x": (1, 3, 4), "mask": (1, 3, 1)}
    session = trivet.load(pooling(), "cpu", max_shapes={"x": (3, 8, 4)}, shapes=exact)
    for length, batch in (0, 1), (1, 1), (3, 1), (8, 3), (5, 0), (5, 2):
        check(session, pooling(), tokens(length, batch))
    assert (len(compilations), session.executable(exact).plan.axes, "WARNING" in caplog.text) == (2, (), False)
    for length in 9, 30:
        check(session, pooling(), tokens(length, 2))
    assert (len(compilations), caplog.text.count("takes 0 to 8 for the axis 'length'")) == (3, 1)


def test_an_artifact_serves_up_to_max_shapes_with_no_compiler(tmp_path):
    trivet.compile(pooling(), "cpu", max_shapes={"x": (3, 8, 4)}).save(path := tmp_path / "m.trivet")
    session = trivet.load(path, max_shapes={"x": (2, 8, 4)})
    check(session, pooling(), tokens(5, 2))
    with pytest.raises(
        ArtifactError, match=r"0 to 8 for the axis 'length'.* --max-shape x=3,9,4 --max-shape mask=3,9,1`"
    ):
        session.run(tokens(9))
    with pytest.raises(ArtifactError, match=r"both 1 and 3.* --max-shape x=3,8,4 --shape x=1,3,4"):
        session.run(tokens(3) | {"mask": tokens(1)["mask"]})
    with pytest.raises(ArtifactError, match="--max-shape x=4,8,4"):
        trivet.load(path, max_shapes={"x": (4, 8, 4)})
    feeds = "dict(x=numpy.ones((2, 5, 4), 'f'), mask=numpy.ones((2, 5, 1), 'f'))"
    script = (
        f"import sys, numpy, trivet; trivet.load(sys.argv[1]).run({feeds}); print('trivet.compiler' in sys.modules)"
    )
    assert python("-c", script, path).out == "False\n"


def test_max_shapes_cover_each_branch_on_a_size(caplog):
    model = parse("(float[n, 3] x) => (float[] y) { e = Neg(x) y = Squeeze(e) }")
    for source in model, trivet.compile(model, "cpu", max_shapes={"x": (4, 3)}):
        session = trivet.load(source, "cpu", max_shapes={"x": (4, 3)})
        for n in 1, 3, 0:
            x = ramp(3 * n).reshape(n, 3)
            np.testing.assert_array_equal(session.run({"x": x})["y"], -x.squeeze(), strict=True)
    assert "WARNING" not in caplog.text


def test_tensors_on_a_gpu_need_not_fill_their_bucket(mock):
    artifact = replace(up_to(8, target=named("sm_90"), binary=mock.cubin), buckets={"n": (8,)})
    with closing(mocks.Framework("cuda")) as framework, trivet.load(artifact, "cuda") as session:
        y = framework.read(session.run({"x": framework.tensor(ramp(3))})["y"])
        framework.synchronize()
        assert y.tolist() == [6, 3, 0]
        mock.set(free_waits=True)


def test_max_shapes_give_the_other_axes_of_buckets_their_ranges(compilations):
    session = trivet.load(pooling(), "cpu", max_shapes={"x": (3, 8, 4)}, buckets={"length": [4, 8]})
    check(session, pooling(), tokens(3, 2))
    assert session.executable({"x": (2, 3, 4), "mask": (2, 3, 1)}).plan.inputs[0].shape == (3, 4, 4)
    assert len(compilations) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_shapes": {"x": (2, 3)}}, r"'z' has the shape \[n, k\], and nothing bounds 'k'"),
        ({"max_shapes": {"x": (2, 3), "z": (4, 5)}}, "'w'.*'n' is given as both 2 and 4"),
        ({"max_shapes": {"x": (2, 4)}}, r"must have shape \[n, 3\]"),
        ({"max_shapes": {"y": (2,)}}, "no input 'y'"),
        ({"max_shapes": {"size": (1,)}}, "'size' is given a value"),
        ({"max_shapes": [{"x": (2, 3)}]}, "Expected a dict"),
        (
            {"max_shapes": {"z": (2, 3)}, "buckets": {"k": [4]}},
            "'k' has the largest size 3, but its largest bucket is 4",
        ),
    ],
)
def test_wrong_max_shapes(options, message):
    model = parse("(float[n, 3] x, float[n, k] z, float[n] w, int64[1] size) => (float[m] y) { y = Reshape(x, size) }")
    with pytest.raises(trivet.TrivetError, match=message):
        trivet.load(model, "cpu", values={"size": [-1]}, **options)


def test_the_commands_take_max_shapes(capsys, tmp_path, monkeypatch, compilations):
    monkeypatch.setattr("trivet.cli.bench._ceilings", lambda *_: None)
    monkeypatch.setattr("trivet.cli.bench._WARM_UP_SECONDS", 1e-9)
    model, artifact = saved(pooling(), tmp_path / "m.onnx"), tmp_path / "m.trivet"
    largest, small = "--max-shape=x=3,8,4", "--shape=x=2,5,4"
    (plan,) = document(capsys, "compile", model, "-o", artifact, largest, "--tune=0.1")["plans"]
    assert [(axis["name"], axis["least"], axis["most"]) for axis in plan["axes"]] == [("batch", 0, 3), ("length", 0, 8)]
    for source in (model, largest), (artifact,):
        assert document(capsys, "run", *source)["outputs"][0]["shape"] == [3, 8, 4]
        assert document(capsys, "run", *source, small)["outputs"][0]["shape"] == [2, 5, 4]
        (shown,) = document(capsys, "inspect", *source, small)["plans"]
        timed = document(capsys, "bench", *source, small, "--runs=1", "--trace", tmp_path / "trace.json")
        assert timed["shapes"] == shown["shapes"] == {"x": [2, 5, 4], "mask": [2, 5, 1]}
        traffic = [[each["traffic_bytes"] for each in x["kernels"] if each["grid"]] for x in (timed, shown, plan)]
        assert traffic[0] == traffic[1] != traffic[2]
    assert document(capsys, "verify", model, largest, small)["agrees"]
    assert len(compilations) == 1
    text = command(capsys, "inspect", artifact, "--shape=x=0,5,4")[1]
    assert all(words in text for words in ("x [0..3, 0..8, 4]", "0 to 8", "mask[1]", "skipped"))
    status, _, err = command(capsys, "run", artifact, "--shape=x=2,9,4")
    assert (status, "--max-shape x=3,9,4" in err) == (2, True)


@pytest.mark.parametrize(
    ("buckets", "message"),
    [({"size": [4]}, "named axes: 'batch', 'length'"), ({"length": [0]}, "1 or more"), ({"length": 4}, "list")],
)
def test_wrong_buckets(buckets, message):
    with pytest.raises(UsageError, match=message):
        trivet.load(pooling(), "cpu", buckets=buckets)


def test_hundreds_of_shapes_hold_a_bounded_number_of_resources():
    device, asked, live = CountingDevice(), [], []
    session = compiling_session(device, asked)
    for n in range(2, 300):
        np.testing.assert_array_equal(session.run({"x": ramp(n)})["y"], 3 * ramp(n)[::-1])
        session.run({"x": ramp(1)})
        live.append(device.live())
    assert max(live) == max(live[: MAX_LOADED_PLANS + 1])
    assert len(asked) == 299  # The shape that stayed in use was never evicted.
    session.close()
    assert device.live() == 0


def test_the_cache_holds_a_large_weight_once_and_heals_it(compilations, tmp_path, caplog):
    model = parse("(int64[n] ids) => (float[n, 64] y) { y = Gather(table, ids) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(ramp(1 << 18).reshape(-1, 64), "table"))

    def run_all():
        session = trivet.load(model, "cpu")
        for n in 1, 2, 3:
            check(session, model, {"ids": np.arange(n)})

    run_all()
    run_all()
    assert len(compilations) == 2
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.cached")) < 1.5 * 2**20
    (weight,) = tmp_path.glob("cache/weight/*")
    weight.write_bytes(weight.read_bytes()[:-4] + bytes(4))
    run_all()
    assert (len(compilations), "damaged" in caplog.text) == (3, True)
    assert len(trivet.compile(model, "cpu", shapes=[{"ids": (1,)}, {"ids": (2,)}]).weights) == 1


def test_the_options_and_the_cards_size_are_part_of_the_cache_key(compilations):
    model = dense(2)
    model.graph.node[0].name = "product"
    for keep in [], ["product"], ["product"]:
        artifact = trivet.compile(model, "cpu", precision="fp16", keep_fp32=keep)
    assert artifact.plans[0].keep_fp32 == ("product",)
    assert_matches_onnxruntime(trivet.load(artifact).run({"x": rows(2)}), model, {"x": rows(2)}, 1e-2)
    api.build(api.read(model), [replace(named("cpu"), processors=3)], [{}], "fp16")
    assert len(compilations) == 3
