"""The manual's examples work, and its links lead somewhere."""

import ast
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper, parser

import trivet
from tests.helpers import ROOT, native

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_tutorial_runs_as_written(tmp_path):
    with_pytorch = ROOT / ".venv-pytorch/bin/python"
    if not with_pytorch.exists():
        native.missing("PyTorch", "which `make pytorch` installs")
    for script in blocks("tutorial.md", "python"):
        (tmp_path / script.partition("\n")[0].removeprefix("# ")).write_text(script)
    for line in "".join(blocks("tutorial.md", "console")).splitlines():
        program, *arguments = shlex.split(line.removeprefix("$ "))
        python = with_pytorch if arguments == ["export.py"] else sys.executable
        command = [python, *(["-m", program] if program == "trivet" else []), *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "The answers are PyTorch's." in done.stdout
    assert len(trivet.Artifact.open(tmp_path / "model.trivet").plans) == 8


def test_the_architecture_page_quotes_the_kernel_that_its_model_gets():
    (text,), (quoted,) = blocks("architecture.md", "onnx"), blocks("architecture.md", "cuda")
    model, rng = parser.parse_model(text), np.random.default_rng(0)
    for name, shape in ("weight", (256, 128)), ("bias", 128):
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    artifact = trivet.compile(model, "sm_80", precision="fp16")
    _, matmul = artifact.plans[0].launches
    lines = iter(artifact.sources[matmul.binary].splitlines())
    assert [line for line in quoted.splitlines() if "//" not in line and line not in lines] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/**/*.py")), ids=lambda path: path.name)
def test_examples_import_only_public_names(example):
    names = []
    for node in ast.walk(ast.parse(example.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    public = {"trivet", *(f"trivet.{name}" for name in (*trivet.__all__, "backend"))}
    assert names
    assert {name for name in names if name.partition(".")[0] == "trivet"} <= public
