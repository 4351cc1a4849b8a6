"""How `trivet explain` reads its input and prints its result."""

import io
import json
import re
import sys

import pytest

from tests.helpers.small_models import command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_command_reads_any_usual_encoding(encoding, tmp_path, capsys):
    coloured = "Failed to initialize NVML: Driver/library \x1b[1mversion\x1b[0m mismatch"
    (file := tmp_path / "my réport.txt").write_bytes(f"Échec:\r\n{coloured}\r\n".encode(encoding))
    outcome = command(capsys, "explain", file, "--json")
    found = json.loads(outcome.out)["diagnoses"][0]
    assert (outcome.status, found["layer"]) == (0, "driver")
    assert found["cause"].startswith("The loaded kernel module")
    assert found["fix"].startswith("Reboot")


def test_the_command_reads_standard_input(monkeypatch, capsys):
    def given(text, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return command(capsys, "explain", *options).out

    assert json.loads(given("hello", "--json")) == {"diagnoses": []}
    assert "No GPU problem" in given("hello")
    shown = given("CUDA error: \x07\x1b]0;[red] out of memory")
    assert re.fullmatch(r"1\. \[runtime\] .*\n +Why: .*\\x07\\x1b\]0;\[red\].*\n +Fix: .*\n", shown)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file"),
        (b"x" * ((4 << 20) + 1), "over 4 MiB"),
        (b"\x1f\x8b\x08", "not text"),
        (b'{"format": "trivet-facts"}', "doctor --from"),
    ],
    ids=["missing", "large", "packed", "saved"],
)
def test_the_command_refuses_what_it_cannot_read(content, message, tmp_path, capsys):
    if content:
        (tmp_path / "report").write_bytes(content)
    outcome = command(capsys, "explain", tmp_path / "report")
    assert (outcome.status, outcome.out, message in outcome.err) == (2, "", True)
