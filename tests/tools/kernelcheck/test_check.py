"""`trivet kernel check` with no GPU: no alarm on right kernels, and each fault at its size and line."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from benchmarks.tools.sanitizer import EXAMPLES, FAULTS, HANG, RIGHT
from tests.helpers import ROOT
from tests.helpers.kernel_cases import DIALECTS, STYLES, by_kind, kernel, sizes, spec
from tests.helpers.small_models import command
from trivet.tools.kernelcheck.compare import compare
from trivet.tools.kernelcheck.launch import ArrayArgument, BoundCase
from trivet.tools.kernelcheck.report import Run
from trivet.tools.kernelcheck.sizes import AWKWARD, SizeSweep
from trivet.tools.kernelcheck.spec import Spec

COPY = kernel("if (i < n) out[i] = in[i];")


@pytest.fixture
def simulate(cli):
    def run(source, spec, *options):
        status, report = cli.report("check", source, spec, "--device", "cpu", *options)
        return status, report["runs"][0]

    return run


@pytest.mark.parametrize("variant", RIGHT, ids=lambda variant: variant.name)
def test_right_kernels_pass(simulate, tmp_path, variant):
    tried = [1, 33, 65] if variant.name == "matmul" else [1, 33, 257]
    status, run = simulate(*variant.write(tmp_path), *sizes(*tried))
    assert (status, run["findings"], run["notes"], run["sizes"]) == (0, [], [], tried)


@pytest.mark.parametrize("variant", [*FAULTS, HANG], ids=lambda variant: variant.name)
def test_planted_faults_are_caught(simulate, tmp_path, variant):
    status, run = simulate(*variant.write(tmp_path), *sizes(1, 33 if variant.example == "matmul" else 257))
    assert status == 1
    assert variant.kind in by_kind(run["findings"])
    assert by_kind(run["findings"])[variant.kind]["line"] or variant.kind == "unwritten-output"


def test_every_style_of_source_is_understood(simulate):
    status, run = simulate(DIALECTS, STYLES)
    assert (status, run["findings"]) == (0, [])
    assert [note["message"] for note in run["notes"]] == ["n is 1"]


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (
            spec(
                "[x, np.empty_like(x), np.empty_like(x), np.zeros(1, 'f4'), n]", "{1: x, 3: x.sum()}", kernel="signals"
            ),
            [],
        ),
        (spec("[x, np.zeros(1, 'f4'), n]", "{1: x.max()}", kernel="largest"), []),
        (
            spec(
                "[x, n]",
                "{0: np.append(x[1:], 0) * (np.arange(n) % 64 < 63)}",
                "grid=(1, 1, (n + 63) // 64), block=(8, 4, 2)",
                "relaxed",
            ),
            ["unset-read", "early-return"],
        ),
    ],
    ids=["fences and locks", "compare and swap", "harmless"],
)
def test_right_idioms_raise_no_alarm(simulate, text, notes):
    status, run = simulate(DIALECTS, text, *sizes(1, 130))
    assert (status, run["findings"], [*by_kind(run["notes"])]) == (0, [], notes)


SUBTLE = {
    "between shared arrays": (
        "__shared__ float a[64], b[64]; b[t] = 0; a[t + 1] = 1;",
        *("out-of-bounds", "writes element 64 of shared a, which has 64"),
    ),
    "before the start": ("out[0] = in[i - 1];", "out-of-bounds", "reads element -1 of in"),
    "a struct passed straight on": (
        "out[0] = [](float4 v) __device__ { return v.x; }(((const float4 *)in)[i]);",
        *("out-of-bounds", "reads element 1 of in"),
    ),
    "a local array": ("float a[2] = {}; if (i < n) out[i] = a[n + 1];", "out-of-bounds", "index 2"),
    "right by luck, in one warp": (
        "__shared__ float a[64]; a[t] = in[0]; if (t == 1) out[0] = a[0];",
        *("race", "no __syncwarp()"),
    ),
    "a counter read beside its atomic": (
        "__shared__ int a; if (!t) a = 0; __syncthreads(); int old = a; atomicAdd(&a, 1);",
        *("race", "element 0 of shared a"),
    ),
    "two values stored": ("out[0] = t == 63 ? in[0] : t;", "race", "writes element 0 of out"),
    "a NaN that max hides": (
        "__shared__ float a[1]; if (i < n) out[i] = fmaxf(in[i], a[0]);",
        *("unset-read", "no thread has set"),
    ),
    "two barriers": ("if (t % 2) __syncthreads(); else __syncthreads();", "divergent-barrier", "waits on line 3"),
    "a return that leaves its share unset": (
        "__shared__ float a[64]; if (i >= n) return; a[t] = in[i]; __syncthreads(); out[i] = a[t] + a[t + 1];",
        *("divergent-barrier", "thread 1 of block 0 returns"),
    ),
    "a sum that starts unset": ("float sum; if (i < n) out[i] = sum += in[i];", "wrong-value", "out[0] is"),
    "half a warp": ("if (t < 8) __shfl_sync(~0u, t, 0); __syncthreads();", "divergent-barrier", "some never come"),
    "a loop": ("for (unsigned j = n; j >= 0; --j) {}", "hang", "time limit"),
    "an assertion": ("assert(n > 1);", "assertion", "n > 1"),
}


@pytest.mark.parametrize(("body", "kind", "words"), SUBTLE.values(), ids=SUBTLE)
def test_subtle_faults_are_found_at_their_line(simulate, body, kind, words):
    status, run = simulate(kernel(body), spec(), *sizes(1), "--timeout", 0.2 if kind == "hang" else 10)
    found = by_kind(run["findings"])[kind]
    assert (status, found["size"], found["line"]["number"], found["line"]["text"]) == (1, 1, 3, body)
    assert words in found["message"]


def test_no_larger_size_follows_a_launch_that_was_cut_short(simulate):
    assert simulate(kernel("if (i < n) out[i] = in[i == 2 ? n : i];"), spec())[1]["sizes"] == [1, 2, 3]


def test_the_smallest_failing_size_is_found_between_the_defaults(simulate):
    _, run = simulate(kernel("if (i < n) out[i] = in[i] + (i == 19);"), spec(launch="grid=1, block=n"))
    assert by_kind(run["findings"])["wrong-value"]["size"] == 20
    assert run["sizes"][-1] == 1024
    assert "1025" in run["notes"][0]["message"]


@pytest.mark.parametrize(
    ("source", "what"),
    [
        (kernel('float x = 0; asm volatile("mov.f32 %0, %0;" : "+f"(x));'), "inline PTX"),
        (kernel("wmma::fragment<wmma::accumulator, 16, 16, 16, float> c;", "using namespace nvcuda;"), "WMMA"),
        (kernel("atomicAdd(out, 1); while (*(volatile float *)out < 128);"), "waits for a later block"),
    ],
    ids=["ptx", "wmma", "grid barrier"],
)
def test_what_is_not_modelled_is_never_passed(simulate, source, what):
    status, run = simulate(source, spec("[x, 0 * x, n]"), *sizes(128))
    assert (status, run["verdict"], run["obstacle"]["line"]["number"]) == (3, "incomplete", 3)
    assert what in run["obstacle"]["message"]


@pytest.mark.parametrize(
    ("source", "text", "words"),
    [
        (COPY, spec("[x.astype('f8'), x, n]"), "`in` takes an array of float32"),
        (COPY, spec("[x, x, 0.5]"), "`n` takes one int32"),
        (COPY, spec("[x, x]"), "takes 3 arguments (in, out, n)"),
        (COPY, spec(kernel="other"), "one of: k"),
        (COPY, "kernel = 'k'\n1 / 0", "spec.py:2 failed on loading with ZeroDivisionError"),
        (COPY, "kernel = 'k; }'", "must name its kernel"),
        (kernel("out[i] = missing;"), spec(), 'k.cu(3): error: identifier "missing" is undefined'),
        (COPY[:-2], spec(), "k.cu:1: error: nothing matches this `{`"),
        ("\0\1", spec(), "is not text"),
    ],
    ids=range(9),
)
def test_bad_input_is_explained(cli, source, text, words):
    outcome = cli.run("check", source, text, "--device", "cpu")
    assert outcome.status == 2
    assert words in outcome.err


@pytest.mark.parametrize(("encoding", "newline"), [("utf-16", "\r\n"), ("cp1252", "\r")])
def test_other_encodings_and_line_ends(simulate, tmp_path, encoding, newline):
    path = tmp_path / 'my "kernel" é.cu'
    path.write_text("// é\n" + COPY.replace("<", "<="), encoding, newline=newline)
    line = simulate(path, spec(), *sizes(1))[1]["findings"][0]["line"]
    assert (line["file"], line["number"]) == (str(path), 4)


def test_a_utf16_file_that_is_cut_short_is_refused(cli, tmp_path):
    (path := tmp_path / "cut.cu").write_bytes(COPY.encode("utf-16")[:-1])
    status, _, err = cli.run("check", path, spec())
    assert (status, "Save it as UTF-8" in err) == (2, True)


def test_a_spec_that_is_not_utf8_is_refused(cli, tmp_path):
    (path := tmp_path / "latin.py").write_text("# é" + spec(), "cp1252")
    status, _, err = cli.run("check", COPY, path)
    assert status == 2
    assert all(words in err for words in (str(path), "can't decode byte 0xe9", "Save it as UTF-8"))


def test_default_sizes_stop_before_they_cost_too_much():
    run, tried = Run("", ()), []
    for case in (sweep := SizeSweep(Spec(EXAMPLES / "vector_add.py"), run, AWKWARD)):
        tried.append(case.size)
        sweep.spent(case.size, (case.size / 300) ** 3)
    assert tried[-1] == 257
    assert "521" in run.notes[0].message


@pytest.mark.parametrize(("dtype", "count"), [("f2", 64), ("f4", 1025), ("f4", 100_003), ("f8", 100_003)])
def test_tolerances_admit_any_order_of_summation_but_no_lost_term(dtype, count):
    def kinds(terms, total, rtol=None):
        buffers = [
            ArrayArgument("x", terms, None, False),
            ArrayArgument("sum", np.zeros(1, dtype), terms.sum(dtype="f8")[None], False),
        ]
        launch = BoundCase(count, (1, 1, 1), (1, 1, 1), 0, buffers, [], {}, rtol, None)
        return [finding.kind for finding in compare(launch, [terms, np.array([total], dtype)])]

    for seed in range(20):
        terms = np.random.default_rng(seed).standard_normal(count).astype(dtype)
        in_turn = terms.cumsum(dtype=np.promote_types(dtype, "f4"))[-1]
        assert kinds(terms, in_turn) == []
        assert kinds(terms, in_turn - 1) == ["wrong-value"]
        assert kinds(terms, in_turn - 1, rtol=1e3) == []


def test_the_worked_example_is_true(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "kernel.md").read_text()
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    Path("reverse.cu").write_text(blocks["cuda"])
    Path("reverse.py").write_text(blocks["python"])
    line, _, shown = blocks["console"].partition("\n")
    assert command(capsys, *shlex.split(line)[2:])[:2] == (1, shown)
    Path("reverse.cu").write_text(blocks["cuda"].replace("// A barrier is missing here.", "__syncthreads();"))
    assert command(capsys, *shlex.split(line)[2:]).status == 0
