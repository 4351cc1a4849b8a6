"""`trivet export`: what it refuses, and what it does to a folder."""

import errno
import itertools
import re
import subprocess
from unittest.mock import Mock

import pytest
from onnx import TensorProto, helper

from tests.helpers import ROOT, exports, native
from tests.helpers.small_models import command, convolution, dense, saved
from tests.helpers.steered import model_of
from trivet import api
from trivet.errors import UsageError
from trivet.export import check_destination
from trivet.targets import vulkan


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def classifier():
    """It ends as scikit-learn's classifiers do."""
    model = dense(batch=2)
    zipped = helper.make_node("ZipMap", ["y"], ["odds"], "zip", domain="ai.onnx.ml", classlabels_int64s=range(8))
    number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, number))
    model.graph.node.append(zipped)
    model.graph.output.append(helper.make_value_info("odds", maps))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (classifier, [], "the output 'odds' of the ZipMap node 'zip' is a seq(map("),
        (dense, [], "Give its sizes, with `--shape`"),
        (convolution, ["--target", "sm_90"], "can't hold sm_90"),
        (convolution, ["--name", "my-model"], "can't start the names of C functions"),
        (convolution, ["--name", ""], "can't start the names of C functions"),
        (convolution, ["--name", "time"], "Try --name time_model"),
        (convolution, ["--name", "optimized"], "Try --name optimized_model"),
    ],
)
def test_a_refusal_writes_nothing(capsys, tmp_path, model, options, message):
    status, _, err = command(capsys, "export", saved(model(), tmp_path / "m1.onnx"), "-o", tmp_path / "out", *options)
    assert status == 2
    assert message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("taken", ["CMakeLists.txt", "net.h", "runtime/mine.c"])
def test_a_users_files_are_never_replaced(capsys, tmp_path, taken):
    (path := tmp_path / "out" / taken).parent.mkdir(parents=True)
    path.write_bytes(b"mine")
    status, _, err = command(capsys, "export", saved(convolution(), tmp_path / "net.onnx"), "-o", tmp_path / "out")
    assert status == 2
    assert "Choose another folder" in err
    assert contents(tmp_path / "out") == {taken: b"mine"}


def test_exporting_again_leaves_what_a_first_export_would_and_the_users_files(capsys, tmp_path):
    model = saved(classifier(), tmp_path / "net.onnx")
    for folder, target in ("again", "cpu-aarch64"), ("again", "cpu"), ("first", "cpu"):
        assert not command(capsys, "export", model, "-o", tmp_path / folder, "--only", "y", "--target", target).status
        if target != "cpu":
            (tmp_path / folder / "generated/mine.c").write_bytes(b"mine")
    assert contents(tmp_path / "again") == contents(tmp_path / "first") | {"generated/mine.c": b"mine"}


def test_every_symbol_has_the_exports_name_so_that_a_program_can_link_several(capsys, tmp_path):
    model, folder = saved(convolution(), tmp_path / "edge finder-v2.onnx"), tmp_path / "out"
    assert not command(capsys, "export", model, "-o", folder).status
    exports.cmake(folder, folder / "build", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=Debug")
    library = folder / "build/libedge_finder_v2.so"
    symbols = subprocess.check_output(
        ["nm", "--dynamic", "--defined-only", "--format=just-symbols", library], text=True
    )
    assert "edge_finder_v2_open" in symbols.split()
    assert all(symbol.startswith("edge_finder_v2_") for symbol in symbols.split())
    subprocess.run(["g++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", folder / "edge_finder_v2.h"], check=True)


def test_no_name_that_is_accepted_makes_a_symbol_that_the_sources_have_already(tmp_path):
    folder = exports.export(convolution(), tmp_path)
    sources = *folder.glob("runtime/*.c"), *folder.glob("generated/*.c")
    headers = f"-I{native.header('vulkan/vulkan_core.h')}"
    code = subprocess.check_output(["gcc", "-E", "-dD", "-P", "-DNET_VULKAN", headers, *sources], text=True)
    words = set(re.findall(r"\b[A-Za-z]\w*", code))
    suffixes = {word[3:] for word in words if word.startswith(("net_", "NET_"))}
    prefixes = {name for name, *rest in (word.partition("_") for word in words) if "".join(rest) in suffixes}
    for name in prefixes - {"net", "NET"}:
        with pytest.raises(UsageError, match="has already"):
            check_destination(tmp_path / "out", name)
    assert {"X", "pthread"} <= prefixes


def test_a_level_that_is_named_for_two_systems_is_exported_once(capsys, tmp_path):
    model = saved(convolution(), tmp_path / "net.onnx")
    for folder, systems in ("both", ["linux", "windows"]), ("one", ["linux"]):
        targets = [f"--target=cpu-{system}-x86-64-v3" for system in systems]
        assert not command(capsys, "export", model, "-o", tmp_path / folder, *targets).status
    assert contents(tmp_path / "both") == contents(tmp_path / "one")


def test_a_folder_that_cannot_be_written_is_named(capsys, tmp_path, monkeypatch):
    refusal = PermissionError(errno.EACCES, "Permission denied", "a temporary name")
    monkeypatch.setattr("trivet.export.project.atomic_write", Mock(side_effect=refusal))
    status, _, err = command(capsys, "export", saved(convolution(), tmp_path / "net.onnx"), "-o", tmp_path)
    assert status == 2
    assert f"Can't export into {tmp_path}: Permission denied. Choose a writable folder" in err


def test_a_repository_gives_the_export_its_name(capsys, tmp_path, monkeypatch):
    model, address = api.read_onnx(dense()), "hf://owner/edges-v1.5@main/onnx/model.onnx"
    monkeypatch.setattr(api, "read_onnx", lambda *_: model)
    status, out, _ = command(capsys, "export", address, "-o", tmp_path, "--shape", "x=1,16")
    assert not status
    assert re.search(r"edges_v1_5\.h.*--parallel \d+$", out, re.DOTALL)
    assert (tmp_path / "edges_v1_5.h").exists()


def test_the_pool_of_threads_does_all_its_work_and_always_stops(tmp_path):
    package = ROOT / "src/trivet"
    runtime, program = package / "export/native/runtime", tmp_path / "pool"
    sources = ROOT / "tests/helpers/c/export_pool.c", runtime / "pool.c", runtime / "system.c"
    folders = f"-I{runtime}", f"-I{package / 'compiler/codegen'}"
    subprocess.run(["gcc", "-O1", *exports.SANITIZERS.split(), *folders, *sources, "-o", program], check=True)
    done = subprocess.run(program, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_export_ranks_profiles_as_python_does_for_every_kind_of_gpu(tmp_path):
    names = "8-32k 8-32k-8x8x8 16-32k 16-64k-r96-8x16x16 16-32k-r64 32-32k 32-48k-16x16x16 64-64k 64-64k-16x16x16"
    targets = [vulkan.PLAIN, *(vulkan.named(f"vulkan-wave{name}") for name in names.split())]
    model = model_of("negate (float[4] x) => (float[4] y) { y = Neg(x) }")
    folder = exports.export(model, tmp_path, *(f"--target={target.name}" for target in targets))
    exports.cmake(folder, build := tmp_path / "build", "-DCMAKE_BUILD_TYPE=Debug")
    source, program = ROOT / "tests/helpers/c/export_ranking.c", tmp_path / "ranking"
    folders = f"-I{folder}", f"-I{native.header('vulkan/vulkan_core.h')}"
    subprocess.run(["gcc", *folders, source, build / "libnet.a", "-lm", "-o", program], check=True)
    kinds = list(itertools.product([*vulkan.REGISTERS_BY_VENDOR, 0x13B5], (0, 1), (8, 16, 32), (0, 1)))
    lines = subprocess.check_output(program, input=" ".join(map(str, itertools.chain(*kinds))), text=True).splitlines()
    for kind, line in zip(kinds, lines, strict=True):
        demerits = {name: int(demerit) for name, demerit in (word.split(":") for word in line.split())}
        expected = sorted(targets, key=vulkan.Gpu(*kind).rank, reverse=True)
        assert sorted(demerits, key=demerits.get) == [target.name for target in expected], kind
