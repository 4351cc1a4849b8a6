"""Exported programs against ONNX Runtime, under the sanitizers and the validation layer."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.helpers import backends, exports
from tests.helpers.exports import Built, ExportError, LastOutput, export
from tests.helpers.oracle import FP16_ERROR, FP32_ERROR, assert_close, reference
from tests.helpers.qdq import Qdq
from tests.helpers.steered import feeds_of, model_of

COOPERATIVE = "vulkan-wave8-32k-8x8x8"
ODD_NAME = 'naïve "*/ ??/ %s\\ trivet_'


def with_weights(model, **shapes):
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.2, shape).astype(np.float32), name))
    return model


def encoder():
    """Its table is larger than the window that weights are read through, and `state` is copied by several threads."""
    model = model_of("""
        encoder (int64[batch, length] ids, float[rows, 1024] state)
            => (float[batch, length, 16] y, float[rows, 1024] next)
        {
            words = Gather(table, ids)
            product = MatMul(words, w)
            y = Softmax(product)
            next = Mul(state, gain)
        }""")
    model.graph.node[0].name = ODD_NAME
    return with_weights(model, table=(17000, 64), w=(64, 16), gain=(1024,))


def encoder_feeds(batch, length, rows):
    ids = np.random.default_rng(length).integers(0, 17000, (batch, length))
    return feeds_of(encoder(), {"ids": ids, "state": (rows, 1024)})


def check(session, model, feeds, error=FP32_ERROR):
    expected = reference(model, feeds)
    for actual, wanted in zip(session.run(feeds, expected), expected, strict=True):
        assert_close(actual, wanted, error)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    shapes = "--max-shape ids=3,40 --max-shape state=300,1024 --shape ids=1,8 --shape state=2,1024"
    folder = export(encoder(), tmp_path_factory.mktemp("a café's folder"), *shapes.split())
    return Built.of(folder, exports.this_machine(f"{exports.SANITIZERS} -Wall"))


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_one_session_runs_every_size_and_survives_bad_inputs(built, device):
    model, feeds = encoder(), encoder_feeds(2, 5, 3)
    like = reference(model, feeds)
    with built.session(device) as session:
        assert session.device.startswith(device)
        for sizes in (3, 40, 300), (1, 8, 2), (2, 5, 3), (2, 5, 3), (0, 7, 1), (1, 1, 0), (1, 8, 2):
            check(session, model, encoder_feeds(*sizes))
        for wrong, message in [
            (np.full((2, 5), 17000), "index 17000 reached the Gather node .*, which takes only -17000 to 16999"),
            (np.zeros((2, 41), int), r"'ids' has the shape \[2, 41\].* length is 0 to 40.*--max-shape"),
            (np.zeros(5, int), r"has the shape \[5\].*that many axes"),
            (np.zeros((2, 5), np.int32), "has 40 bytes, but its shape takes 80 in int64"),
        ]:
            with pytest.raises(ExportError, match=f"BAD_INPUT: .*{message}") as caught:
                session.run(feeds | {"ids": wrong}, like)
            assert (repr(ODD_NAME) in str(caught.value)) == ("Gather" in message)
            check(session, model, feeds)
        twice = session.run(feeds | {"state": LastOutput(1)}, like)
        assert_close(twice[1], reference(model, feeds | {"state": like[1]})[1], FP32_ERROR)


def test_the_program_runs_raw_files(built, tmp_path):
    feeds = encoder_feeds(2, 5, 3)
    for name, array in feeds.items():
        array.tofile(tmp_path / f"a:{name}.bin")
    files = "a:ids.bin:2,5", "a:state.bin:3,1024", "y", "next"
    done = built.program(built.weights, "auto", *files, "--repeat", "2", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Device: cpu" in done.stdout
    assert "Median of 2 runs" in done.stdout
    assert "No GPU is in use: Vulkan's drivers see no GPU" in done.stdout
    assert "Output y: float32 [2, 5, 16]" in done.stdout
    for name, expected in zip(("y", "next"), reference(encoder(), feeds), strict=True):
        assert_close(np.fromfile(tmp_path / name, np.float32).reshape(expected.shape), expected, FP32_ERROR)
    assert "Input ids: int64 [0 to 3, 0 to 40]" in built.program("--help").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("WEIGHTS cpu ids:1,8 state:2,1024 y", 2, "files for 2 inputs and 2 outputs"),
        ("WEIGHTS cpu ids:1,7 state:2,1024 y z", 2, "has 64 bytes, but its shape takes 56"),
        ("WEIGHTS cpu ids:1,99999999999999999999 state:2,1024 y z", 2, "--max-shape"),
        ("WEIGHTS cpu ids.npy:1,8 state:2,1024 y z", 2, "is a .npy file"),
        ("WEIGHTS cpu state:1,8 state:2,1024 y z", 2, "larger than the 960 bytes of int64"),
        ("WEIGHTS cpu absent:1,8 state:2,1024 y z", 2, "Can't read absent"),
        ("absent cpu ids:1,8 state:2,1024 y z", 2, "Can't read absent"),
        (". cpu ids:1,8 state:2,1024 y z", 2, "Is a directory"),
        ("WEIGHTS cpu ids:1,8 state:2,1024 no/y z", 2, "Can't write no/y"),
        ("WEIGHTS cuda ids:1,8 state:2,1024 y z", 2, "There is no device 'cuda'"),
        ("WEIGHTS vulkan:7 ids:1,8 state:2,1024 y z", 3, "There is no device vulkan:7"),
        ("--threads none WEIGHTS cpu ids:1,8 state:2,1024 y z", 2, "--threads takes a number"),
        ("WEIGHTS cpu ids:1,8 state:2,1024 y z --repeat", 2, "--repeat takes a number"),
        ("WEIGHTS cpu ids:1,8 state:2,1024 y --fast", 2, "There is no option --fast"),
        ("WEIGHTS cpu ids:1,8 state:2,1024 y z.npy", 2, "An output is raw data"),
        ("WEIGHTS cpu ids:1,8 state:2,1024 y WEIGHTS", 2, "would replace the weights"),
    ],
)
def test_the_program_explains_a_mistake(built, tmp_path, arguments, status, message):
    for name, array in encoder_feeds(1, 8, 2).items():
        array.tofile(tmp_path / name)
        np.save(tmp_path / name, array)
    done = built.program(*(built.weights if word == "WEIGHTS" else word for word in arguments.split()), cwd=tmp_path)
    assert done.returncode == status
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at:][1:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "does not hold the weights"),
        (lambda data: encoder().SerializeToString(), "does not hold the weights"),
        (lambda data: flipped(data, 20), "belongs to another export"),
        (lambda data: flipped(data, 100), "is damaged"),
        (lambda data: flipped(data, len(data) // 2), "is damaged"),
        (lambda data: flipped(data, -1), "is damaged"),
        (lambda data: data[:-1], "is cut short"),
        (lambda data: data + b"\n", "is too long"),
    ],
)
def test_wrong_weights_are_refused(built, tmp_path, damage, message):
    (path := tmp_path / "wrong").write_bytes(damage(built.weights.read_bytes()))
    with (
        pytest.raises(ExportError, match=f"BAD_WEIGHTS: The buffer {message}.*net.weights"),
        built.session("cpu", path),
    ):
        pass


def steered():
    """A size that has a bound, one that has none, a loop, a branch and random numbers."""
    return model_of("""
        steered (float[n] x, int64 count) => (int64[1, found] places, int64[steps] range, float[n] y, float[64] noise)
        <float zero = {0}, int64 start = {0}, int64 step = {1}, bool going = {1}>
        {
            positive = Greater(x, zero)
            places = NonZero(positive)
            range = Range(start, count, step)
            looped = Loop(count, going, x) <
                body = body (int64 i, bool go, float[n] before) => (bool on, float[n] after) {
                    on = Identity(go)
                    after = Sin(before)
                }
            >
            total = ReduceSum<keepdims = 0>(x)
            large = Greater(total, zero)
            y = If(large) <
                then_branch = a () => (float[n] up) { up = Softmax(looped) },
                else_branch = b () => (float[n] down) { down = CumSum(looped, start) }
            >
            noise = RandomUniform<shape = [64]>()
        }""")


@pytest.fixture(scope="module")
def built_steered(tmp_path_factory):
    folder = export(steered(), tmp_path_factory.mktemp("steered"), "--max-shape", "x=50")
    return Built.of(folder, exports.this_machine())


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_the_data_steers_an_export(built_steered, device):
    model, noises = steered(), set()
    with built_steered.session(device) as session:
        for seed, (size, count) in enumerate([(50, 3), (7, 0), (20, 19), (1, 1), (9, 2)]):
            feeds = feeds_of(model, {"x": (size,), "count": count}, seed)
            expected = reference(model, feeds)
            *outputs, noise = session.run(feeds, expected)
            for actual, wanted in zip(outputs, expected, strict=False):
                assert_close(actual, wanted, 1e-4)
            noises |= {*noise[(noise >= 0) & (noise < 1)]}
        with pytest.raises(ExportError, match=r"BAD_INPUT: .* size 1000000000 to the Range node.*--max-size"):
            session.run(feeds | {"count": np.array(10**9)}, expected)
        assert_close(session.run(feeds, expected)[2], expected[2], 1e-4)
    assert len(noises) > 300


@pytest.mark.parametrize("hardware", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_large_inputs_arrive_whole_though_they_are_uploaded_in_parts(tmp_path, hardware):
    if hardware:
        backends.gpu("vulkan")
    model = model_of("pair (float[m] a, float[n] b) => (float[m] x, float[n] y) { x = Neg(a) \n y = Abs(b) }")
    folder = export(model, tmp_path, "--target", "vulkan", "--max-shape", "a=9000000", "--max-shape", "b=7000000")
    least = 4 << 20  # The fewest floats that are divided.
    sizes = (9000000, least), (least, 7000000), (least, 7000000), (least - 1, least + 1), (5, 0)
    with Built.of(folder, exports.Platform() if hardware else exports.this_machine()).session("vulkan") as session:
        for seed, (m, n) in enumerate(sizes):
            check(session, model, feeds_of(model, {"a": (m,), "b": (n,)}, seed), 0)


def rounded():
    """Its weights are on the grid that `--quantize int4` rounds to, so ONNX Runtime's answer is the right one."""
    model = model_of(
        "rounded (float[n, 256] x) => (float[n, 32] y) { h = MatMul(x, w) \n r = Relu(h) \n y = MatMul(r, v) }"
    )
    codes = np.random.default_rng(0).integers(-7, 8, (256, 256))
    codes[::32], codes[1::32] = -8, 7
    model.graph.initializer.append(numpy_helper.from_array(np.float32(codes / 64), "w"))
    return with_weights(model, v=(256, 32))


def test_the_best_profile_runs_fp16_with_packed_weights_and_reports_overflow(tmp_path):
    model, targets = rounded(), ["vulkan", "vulkan-wave64-64k", "vulkan-wave8-32k"]
    options = "--precision fp16 --quantize int4 --max-shape x=9,256".split()  # noqa: SIM905
    folder = export(model, tmp_path, *options, *(f"--target={target}" for target in targets))
    assert (folder / "net.weights").stat().st_size < 256 * 256 * 2
    built, feeds = Built.of(folder, exports.this_machine()), feeds_of(model, {"x": (9, 256)})
    with built.session("vulkan") as session:
        assert session.device.endswith("as vulkan-wave8-32k")
        with pytest.raises(ExportError, match=r"FP16_OVERFLOW: A value at the \w+ node.*--keep-fp32"):
            session.run({"x": feeds["x"] * 1e5}, [])
        check(session, model, feeds, FP16_ERROR)
    with pytest.raises(ExportError, match=r"NO_DEVICE: .*no kernels for this kind of processor"), built.session("cpu"):
        pass


def quantised():
    nodes = "c~ = Conv<pads=[1,1,1,1]>(x, w); r~ = Relu(c); y = Conv(r, w2)"
    return Qdq(nodes, dict(x=(1, 16, 9, 10)), dict(w=(24, 16, 3, 3), w2=(8, 24, 1, 1))).case()


def check_codes(session, case):
    case.check_outputs(dict(zip(case.expected, session.run(case.feeds, case.expected.values()), strict=True)))


def test_an_aarch64_program_takes_the_level_of_its_core(tmp_path):
    case = quantised()
    folder = export(case.model, tmp_path, "--target", "cpu-aarch64", "--target", "cpu-x86-64")
    built = Built.of(folder, exports.aarch64("cortex-a53"))
    for processor, level in ("cortex-a53", "aarch64"), ("cortex-a76", "aarch64+dotprod"):
        built.platform = exports.aarch64(processor)
        with built.session("auto") as session:
            assert f"as {level} with" in session.device
            check_codes(session, case)


def test_cooperative_matrices_run_where_they_are_all_that_was_exported(tmp_path):
    model = rounded()
    folder = export(model, tmp_path, "--precision", "fp16", "--shape", "x=40,256", "--target", COOPERATIVE)
    built, feeds = Built.of(folder, exports.this_machine("")), feeds_of(model, {"x": (40, 256)})
    with built.session("vulkan") as session:
        assert session.device.endswith(COOPERATIVE)
        check(session, model, feeds, FP16_ERROR)

    source = folder / "runtime/vulkan.c"  # Without its barriers, the layer must complain, or it is checking nothing.
    source.write_text(source.read_text().replace("barrier(vk, buffer, scope, scope);", ""))
    built.rebuild()
    with pytest.raises(AssertionError, match="SYNC-HAZARD"), built.session("vulkan") as session:
        session.run(feeds, reference(model, feeds))


@pytest.mark.gpu
def test_a_gpu_takes_the_profile_that_python_takes(tmp_path):
    info, model, case = backends.gpu("vulkan"), rounded(), quantised()
    targets = "--target", "vulkan", "--target", info.targets[0].name, "--target", "vulkan-wave32-32k"
    folder = export(model, tmp_path, "--precision", "fp16", "--quantize", "int4", "--max-shape", "x=300,256", *targets)
    with Built.of(folder, exports.Platform()).session("auto") as session:
        assert session.device.endswith(f"as {info.targets[0].name.partition('+')[0]}")
        for rows in 1, 300, 17:
            check(session, model, feeds_of(model, {"x": (rows, 256)}), FP16_ERROR)
    with Built.of(export(case.model, tmp_path, *targets), exports.Platform()).session("auto") as session:
        assert session.device.endswith(f"as {info.targets[0].name}")
        check_codes(session, case)
