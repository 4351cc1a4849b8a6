"""What a user installs and first runs: the wheel, and the demo."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT
from tests.helpers.small_models import assert_matches_onnxruntime, dense, python, rows, saved


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment outside the checkout with the wheel in it. It borrows this one's dependencies."""
    home = tmp_path_factory.mktemp("installed")
    status, out, err = python("-m", "build", "--no-isolation", "--outdir", home, ROOT)  # By way of the sdist.
    assert status == 0, out + err
    venv.create(home / "venv", symlinks=True)
    (wheel,) = home.glob("*.whl")
    status, _, err = python(
        "-m", "pip", "--python", home / "venv", "install", "--no-deps", "--no-index", wheel, env=clean()
    )
    assert status == 0, err
    (packages,) = home.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return home / "venv", packages


def clean(**variables):
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables


def test_the_wheel_holds_the_whole_package(installed):
    assert files_under(installed[1] / "trivet") == files_under(ROOT / "src" / "trivet")


def test_the_installed_command_runs_a_model(installed, tmp_path):
    environment, packages = installed
    options = {"cwd": tmp_path, "env": clean(TRIVET_CACHE=str(tmp_path / "cache")), "text": True}
    where = subprocess.check_output(
        [environment / "bin/python", "-c", "import trivet; print(trivet.__file__)"], **options
    )
    assert Path(where.strip()).is_relative_to(packages)

    saved(dense(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", rows(2))
    subprocess.check_output([environment / "bin/trivet", "run", "m.onnx", "-i", "x.npy", "-o", "out.npz"], **options)
    with np.load(tmp_path / "out.npz") as outputs:
        assert_matches_onnxruntime(dict(outputs), dense(), {"x": rows(2)})


def test_the_demo_ranks_the_related_sentences_first_and_answers_a_question():
    status, out, err = python(ROOT / "examples" / "demo.py")
    assert status == 0, err
    assert all(word in out for word in ("Device: ", "Latency: ", "Query: ")), out
    best_two = " ".join(out.partition("Query: ")[2].splitlines()[1:3])
    assert ("GPU kernels" in best_two, "Half precision" in best_two) == (True, True), out
    assert "code" in out.partition("Answer: ")[2].partition("Speed: ")[0], out


def test_the_demo_needs_neither_the_hub_nor_a_system_compiler(tmp_path):
    bare = clean(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path), TRIVET_CACHE=str(tmp_path), PATH=str(tmp_path))
    status, out, err = python(ROOT / "examples" / "demo.py", env=bare)
    assert status == 0, err
    assert all(word in out for word in ("Can't download", "built in code", "Device: ", "Latency: ")), out
    assert float(out.split()[-1].rstrip(".")) < 1e-5
