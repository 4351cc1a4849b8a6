"""The `.trivet` file, with `zipfile` and `safetensors` as independent readers."""

import dataclasses
import json
import os
import zipfile

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import safetensors

from tests.helpers.handmade import digest, scale_and_mirror, up_to, with_assertion
from tests.helpers.small_models import command
from trivet.errors import ArtifactError
from trivet.runtime.artifact import Artifact, archive
from trivet.runtime.artifact.weights import DTYPES
from trivet.targets import TensorMap, named


def small(n=4, target="sm_90"):
    return scale_and_mirror(n, target=named(target), binary=target.encode())


@pytest.fixture
def path(tmp_path):
    small().save(tmp_path / "m.trivet")
    return tmp_path / "m.trivet"


def members(path):
    with zipfile.ZipFile(path) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def rewrite(path, change):
    """Change the members or the manifest as a faulty writer would: the checksums stay right."""
    contents = members(path)
    manifest = json.loads(contents.pop("manifest.json"))
    change(contents, manifest)
    manifest["checksums"] |= {name: digest(contents[name]) for name in contents.keys() & manifest["checksums"]}
    contents.setdefault("manifest.json", json.dumps(manifest).encode())
    with path.open("w+b") as file:
        archive.write(file, {name: [data] for name, data in contents.items()})


def test_a_round_trip_keeps_everything(tmp_path):
    rng, artifact, path = np.random.default_rng(0), small(), tmp_path / "m.trivet"
    shapes = [(), (3,), (0, 2), (3, 5)]
    extra = {
        f"{name}{shape}": np.asarray(rng.integers(1, 99, shape)).astype(name) for name in DTYPES for shape in shapes
    }
    artifact.weights = {**artifact.weights, **extra}
    artifact.save(path)
    opened, stored = Artifact.open(path), members(path)
    small(5).save(path)
    for name in "inputs", "outputs", "plans", "binaries", "sources":
        assert getattr(opened, name) == getattr(artifact, name)
    names = {code: name for name, code in DTYPES.items()} | {"U8": "uint8"}
    independent = {
        key: np.frombuffer(each["data"], names[each["dtype"]]).reshape(each["shape"])
        for key, each in safetensors.deserialize(stored["weights.safetensors"])
    }
    independent |= {key: independent[key].view(x.dtype) for key, x in extra.items() if DTYPES[x.dtype.name] == "U8"}
    for weights in opened.weights, independent:
        assert weights.keys() == artifact.weights.keys()
        for key, array in weights.items():
            np.testing.assert_array_equal(array, artifact.weights[key], strict=True)
    assert all(array.flags.aligned and not array.flags.writeable for array in opened.weights.values())


@pytest.mark.parametrize("overwrite", [lambda data: b"", lambda data: bytes(len(data))], ids=["shorter", "as long"])
def test_overwriting_an_open_file_in_place_is_an_error(path, overwrite):
    opened = Artifact.open(path)
    path.write_bytes(overwrite(path.read_bytes()))
    with pytest.raises(ArtifactError, match="overwritten"):
        dict(opened.weights)


def test_the_layout_is_as_documented(path):
    stored, data = members(path), path.read_bytes()
    manifest = json.loads(stored.pop("manifest.json"))
    assert (manifest["format"], manifest["version"]) == ("trivet", 4)
    assert manifest["checksums"] == {name: digest(member) for name, member in stored.items()}
    assert data.index(stored["weights.safetensors"]) == 128
    rest = data[:-64]
    for member in stored.values():
        rest = rest.replace(member, b"", 1)
    assert data[-64:].decode() == digest(rest)


def test_equal_artifacts_give_equal_bytes(tmp_path):
    artifact = Artifact.merge([small(), small(5, "sm_80")])
    backwards = {name: dict(reversed(getattr(artifact, name).items())) for name in ("binaries", "sources", "weights")}
    artifact.save(tmp_path / "a")
    dataclasses.replace(artifact, **backwards).save(tmp_path / "b")
    Artifact.open(tmp_path / "a").save(tmp_path / "c")
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1
    with zipfile.ZipFile(tmp_path / "a") as zipped:
        assert {info.date_time for info in zipped.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_merging_keeps_one_of_each():
    merged = Artifact.merge([small(4), small(5), small(4), small(4, "sm_80")])
    assert (len(merged.plans), len(merged.binaries), len(merged.weights)) == (3, 2, 3)
    with pytest.raises(ArtifactError, match="same model"):
        Artifact.merge([small(), dataclasses.replace(small(), outputs=())])


def test_a_change_to_any_byte_is_noticed(path):
    data, rng = path.read_bytes(), np.random.default_rng(0)
    with path.open("r+b", buffering=0) as file:
        for index, byte in enumerate(data):
            os.pwrite(file.fileno(), bytes([byte ^ rng.integers(1, 256)]), index)
            with pytest.raises(ArtifactError, match="`trivet compile`"):
                Artifact.open(path)
            os.pwrite(file.fileno(), bytes([byte]), index)
    assert Artifact.open(path).plans == small().plans


def test_a_file_cut_short_or_extended_is_damaged(path):
    for size in path.stat().st_size + 1, *range(path.stat().st_size - 1, 48, -3):
        os.truncate(path, size)
        with pytest.raises(ArtifactError, match="is damaged"):
            Artifact.open(path)


def plan(manifest):
    return manifest["plans"][0]


def launch(manifest):
    return plan(manifest)["launches"][0]


def drop(name):
    def change(contents, manifest):
        del contents[name], manifest["checksums"][name]

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, m: m.update(version=5, plans="new"), "format version 5.*Upgrade"),
        (lambda c, m: m.update(version=2), "format version 2.*rebuild"),
        (lambda c, m: m.update(version="1"), "version is malformed"),
        (lambda c, m: m.pop("inputs"), "missing required field `inputs`"),
        (lambda c, m: plan(m).pop("assertions"), r"plans\[0\] has a missing or unknown field, 'assertions'"),
        (lambda c, m: launch(m).update(colour=1), r"launches\[0\] has a missing or unknown field, 'colour'"),
        (lambda c, m: launch(m).update(flops=2**63), "flops is out of range"),
        (lambda c, m: m.update(buckets={"n": [-1]}), r"buckets\['n'\]\[0\] is out of range"),
        (lambda c, m: c.update({"manifest.json": b"{"}), "not JSON"),
        (lambda c, m: c.update({"manifest.json": b"[]"}), "does not name the format"),
        (lambda c, m: c.update({"manifest.json": b"[" * 100_000}), "is damaged"),
        (lambda c, m: c.update({"../extra": b""}), "not in the manifest"),
        (lambda c, m: c.pop(f"binaries/{launch(m)['binary']}"), "member 'binaries/.*' is missing"),
        (lambda c, m: c.update({"weights.safetensors": b"\xff" * 20}), "weights is malformed"),
        (lambda c, m: c.update({"weights.safetensors": c["weights.safetensors"][:-4]}), "weights is malformed"),
        (drop("weights.safetensors"), "weights are missing"),
        (drop(f"binaries/{digest(b'sm_90')}"), "binary that is missing"),
        (drop(f"sources/{digest(b'sm_90')}"), "binary that is missing"),
        (lambda c, m: m["inputs"][0].update(dtype="object"), "unknown type"),
        (lambda c, m: plan(m)["inputs"][0].update(name="z"), "differs from the model"),
        (lambda c, m: plan(m)["inputs"][0].update(shape=["n"]), "symbol"),
        (lambda c, m: plan(m)["inputs"][0].update(shape=[3]), "outside its input"),
        (lambda c, m: plan(m)["outputs"][0].update(shape=[3]), "outside its output"),
        (lambda c, m: plan(m).update(arena_bytes=256 + 15), "outside its arena"),
        (lambda c, m: plan(m).update(input_offsets=[2**20]), "input or output outside its arena"),
        (lambda c, m: plan(m).update(counter_bytes=0), "outside its counters"),
        (lambda c, m: launch(m).update(grid=-1), r"plans\[0\]\.launches\[0\]\.grid is out of range"),
        (lambda c, m: launch(m).update(grid=True), "grid is malformed"),
        (lambda c, m: launch(m)["arguments"][0].update(space="stack"), "space is malformed"),
        (lambda c, m: launch(m)["arguments"][1].update(key="0"), "weight '0', which is missing"),
        (lambda c, m: launch(m)["arguments"][1].update(nbytes=9), "outside its weight"),
        (lambda c, m: launch(m)["arguments"][2].update(offset=4), "misaligned"),
        (lambda c, m: launch(m).update(depends_on=[0]), "not before it"),
        (lambda c, m: m.update(version=3, plans=[{"launches": [3]}]), r"launches\[0\] is malformed"),
    ],
)
def test_faulty_contents(path, change, message):
    rewrite(path, change)
    with pytest.raises(ArtifactError, match=message):
        Artifact.open(path)


def listed(name):
    def change(contents, manifest):
        contents[name], manifest["checksums"][name] = b"", ""

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *((listed(name), "unexpected name") for name in ("../x", "/tmp/x", "binaries/../../x", "a\n", "x" * 60_000)),
        (lambda c, m: plan(m)["inputs"][0].update(shape=[2**44]), "out of memory"),
        (lambda c, m: plan(m).update(arena_bytes=2**62), "out of memory"),
        (lambda c, m: plan(m)["outputs"][0].update(shape=[2**62, 2**62]), "impossible shape"),
        (lambda c, m: plan(m)["outputs"][0].update(shape=[4] + [1] * 100_000), "impossible shape"),
        (lambda c, m: launch(m).update(grid=2**40), "too large"),
        (lambda c, m: launch(m)["arguments"][0].update(space="x" * 60_000), "space is malformed"),
        (lambda c, m: launch(m).update(entry="\ud800"), "malformed entry"),
        (lambda c, m: plan(m).update(values=[{"name": "x", "data": "00"}]), "malformed value"),
        (lambda c, m: m.update(buckets={"n": [0]}), "1 or more"),
    ],
)
def test_the_command_refuses_impossible_names_and_sizes(tmp_path, capsys, change, message):
    scale_and_mirror(4).save(path := tmp_path / "m.trivet")
    rewrite(path, change)
    status, _, err = command(capsys, "run", path, "--device", "cpu")
    assert (status, message in err, len(err) < 1000) == (2, True, True), err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("filename", "manifest.json", "two members"),
        ("file_size", 2**60, "two sizes"),
        ("compress_size", 2**60, "cut short"),
        ("compress_type", zipfile.ZIP_DEFLATED, "compressed"),
    ],
)
def test_a_directory_that_misstates_a_member(path, field, value, message):
    with zipfile.ZipFile(path, "a") as zipped:
        zipped.writestr("extra", b"")
        setattr(zipped.getinfo("extra"), field, value)
    with pytest.raises(ArtifactError, match=message):
        Artifact.open(path)


TILES = TensorMap(0, 32, (16, 4), (64,), (16, 8))  # Each ends with the last of its argument's 256 bytes.
WINDOWS = TensorMap(2, 0, (8, 4, 2, 2), (16, 64, 128), (64, 128), (2, 1), (-1, -1), (-1, 0))


def with_maps(path, *maps, target="sm_90"):
    small(64, target).save(path)
    rewrite(path, lambda c, m: launch(m).update(maps=list(map(dataclasses.asdict, maps))))
    return Artifact.open(path)


def test_tensor_maps_are_kept_for_cuda_alone(path):
    with_maps(path, TILES, WINDOWS).save(path)
    assert Artifact.open(path).plans[0].launches[0].maps == (TILES, WINDOWS)
    with pytest.raises(ArtifactError, match="only CUDA"):
        with_maps(path, TILES, target="gfx942")


@pytest.mark.parametrize(
    ("sound", "change", "message"),
    [
        (TILES, {"offset": 48}, "outside its argument"),
        (TILES, {"shape": (17, 4)}, "outside its argument"),
        (TILES, {"argument": 1}, "outside its argument"),
        (TILES, {"argument": 3}, "outside its argument"),
        (WINDOWS, {"strides": (16, 64, 144)}, "outside its argument"),
        (TILES, {"strides": (-64,)}, "out of range"),
        (WINDOWS, {"lower": (0, 2**32)}, "malformed tensor map"),
        (TILES, {"shape": (16, 0)}, "malformed tensor map"),
        (TILES, {"box": (24, 8)}, "malformed tensor map"),
        (TILES, {"shape": (16,), "strides": (), "box": (16,)}, "malformed tensor map"),
        (WINDOWS, {"upper": (0,)}, "malformed tensor map"),
    ],
)
def test_faulty_tensor_maps(path, sound, change, message):
    with pytest.raises(ArtifactError, match=message):
        with_maps(path, dataclasses.replace(sound, **change))


def ranged():
    return with_assertion(up_to(64, target=named("sm_90"), binary=b"sm_90"), bounds=(-1, "e5"))


def formula(op, *operands, dtype="int"):
    """A change that adds the formula e6."""
    return lambda c, m: plan(m)["formulas"].append({"op": op, "dtype": dtype, "operands": operands})


def test_run_time_sizes_are_kept(path):
    ranged().save(path)
    assert Artifact.open(path).plans == ranged().plans
    windows = dataclasses.replace(WINDOWS, shape=(8, "e0", 2, 2), lower=("e5", -1))
    rewrite(path, lambda c, m: launch(m).update(maps=[dataclasses.asdict(windows)]))
    rewrite(path, formula("select", "e1", -2.0, 2**64, dtype="float32"))
    (opened,) = Artifact.open(path).plans
    assert (opened.launches[0].maps, repr(opened.formulas[-1].operands)) == ((windows,), f"('e1', -2.0, {2**64})")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (formula("pow", 2, 3), "malformed formula for e6"),
        (formula("add", 1), "malformed formula"),
        (formula("round", 1, -(2**62)), "malformed formula"),
        (formula("add", "e6", 1), "malformed formula"),
        (formula("and", "e0", 1.0), "malformed formula"),
        (formula("neg", 1, dtype="int8"), "dtype is malformed"),
        (lambda c, m: plan(m)["formulas"][1].update(dtype="float32"), "'e2', which is none of its integer extents"),
        (lambda c, m: launch(m).update(grid="e6"), "'e6', which is none"),
        (lambda c, m: launch(m).update(flops="n"), "'n', which is none"),
        (lambda c, m: launch(m).update(maps=[dataclasses.asdict(TILES) | {"offset": "e9"}]), "which is none"),
        (lambda c, m: plan(m)["guards"][0].update(holds="e9"), "which is none"),
        (lambda c, m: plan(m)["assertions"][0].update(bounds=[0, "e9"]), "which is none"),
        (lambda c, m: plan(m).update(extent_words=["e9"]), "which is none"),
        (lambda c, m: plan(m).update(output_extents=[["e9"]]), "which is none"),
        (lambda c, m: plan(m).update(output_extents=[["e0", 1]]), "differ from its outputs"),
        (lambda c, m: plan(m).update(extent_words=[]), "outside its extents"),
        *(
            (lambda c, m, fields=fields: plan(m)["axes"][0].update(fields), "axis, 'n', that its inputs lack")
            for fields in [{"most": 65}, {"least": 65}, *({"places": x} for x in ([], [["x", 1]], [["x", 0]] * 2))]
        ),
    ],
)
def test_faulty_run_time_sizes(path, change, message):
    ranged().save(path)
    rewrite(path, change)
    with pytest.raises(ArtifactError, match=message):
        Artifact.open(path)


def test_foreign_files(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("version https://git-lfs.github.com/spec/v1\n" * 5)
    np.savez(tmp_path / "arrays.npz", x=np.zeros(3))
    with zipfile.ZipFile(tmp_path / "other", "w") as zipped:
        zipped.writestr("manifest.json", '{"version": 3}')
    for path in tmp_path.iterdir():
        with pytest.raises(ArtifactError, match="not a Trivet artifact"):
            Artifact.open(path)


def test_bad_paths(tmp_path):
    for path in tmp_path, tmp_path / "absent" / "m.trivet":
        with pytest.raises(ArtifactError, match="Can't read"):
            Artifact.open(path)
        with pytest.raises(ArtifactError, match="Can't write"):
            small().save(path)
    assert not list(tmp_path.iterdir())
