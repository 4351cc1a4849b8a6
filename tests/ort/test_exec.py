"""`trivet exec` and `trivet.ort.install`, in new interpreters."""

import os
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest

import trivet
from tests.helpers.small_models import command, dense, python, saved

NOTICE = "Trivet stands in for ONNX Runtime, on cpu"
RUN = """
import onnxruntime as ort
import numpy as np

def run(providers=("CUDAExecutionProvider",)):
    session = ort.InferenceSession("m.onnx", ort.SessionOptions(), providers)
    (y,) = session.run(["y"], {"x": np.ones((2, 16), np.float32)})
    print(type(session).__module__, round(float(y.sum())), flush=True)
    return session
"""
RAN = "trivet.ort.session 2\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(dense(), "m.onnx")
    Path("app.py").write_text(RUN)
    return tmp_path


def under_exec(script, interpreter=sys.executable, options=("--device", "cpu"), **variables):
    Path("main.py").write_text(textwrap.dedent(script))
    outcome = python("-m", "trivet", "exec", *options, "--", interpreter, "main.py", env=os.environ | variables)
    assert outcome.status == 0, outcome.err
    return outcome


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python with no packages at all."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return folder / "bin/python"


def test_a_program_and_its_children_get_trivet_with_one_notice():
    outcome = under_exec("""
        import multiprocessing, subprocess, sys
        import app
        if __name__ == "__main__":
            subprocess.run([sys.executable, "-c", "import app; app.run()"])
            child = multiprocessing.get_context("spawn").Process(target=app.run)
            child.start(), child.join()
            print(app.run().get_providers(), app.ort.get_available_providers(), app.ort.get_device())
            try:
                app.ort.InferenceSession(b"no model at all")
            except app.ort.capi.onnxruntime_pybind11_state.InvalidProtobuf:
                from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
                print(InferenceSession is app.ort.InferenceSession)
    """)
    providers = ["CPUExecutionProvider", "CUDAExecutionProvider"]
    assert outcome.out == f"{3 * RAN}{providers} {providers} CPU\nTrue\n"
    assert [line[: len(NOTICE)] for line in outcome.err.splitlines()] == [NOTICE]


def test_it_needs_no_real_package(bare, folder):
    packages = Path(np.__file__).parents[1]
    (folder / "packages").mkdir()
    for each in packages.iterdir():
        if not each.name.startswith("onnxruntime"):
            (folder / "packages" / each.name).symlink_to(each)
    Path("main.py").write_text(
        "from importlib import metadata, util\n"
        "print(*map(metadata.version, ['onnxruntime-gpu', 'onnxruntime']), bool(util.find_spec('onnxruntime')))\n"
        "print(util.find_spec('onnxruntime.tools'), any('onnxrun' in x.name for x in metadata.distributions()))\n"
        "import app; app.run()"
    )
    path = os.pathsep.join(map(str, (Path(trivet.__file__).parents[1], folder / "packages")))
    arguments = [bare, "-m", "trivet", "exec", "--device", "cpu", bare, "main.py"]
    done = subprocess.run(arguments, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    version = trivet.ort.__version__
    assert done.stdout == f"{version} {version} True\nNone False\n{RAN}", done.stderr


def test_a_program_in_another_environment_borrows_trivets_packages(bare):
    script = "import os, sys; os.execve(sys.executable, [sys.executable, '-c', 'import app; app.run()'], os.environ | "
    script += "{'PYTHONPATH': os.environ['PYTHONPATH'].split(os.pathsep)[0]})"  # Without any that the tests run with.
    assert under_exec(script, bare).out == RAN


def test_another_version_of_python_without_trivet_is_an_error(bare):
    variables = {"PYTHONPATH": str(Path(trivet.__file__).parent / "ort/startup"), "TRIVET_EXEC_PYTHON": "cpython-399"}
    Path("app.py").write_text("import onnxruntime")
    done = subprocess.run([bare, "app.py"], env=variables, capture_output=True, text=True)
    assert done.stderr.endswith("Install Trivet in that environment.\n")


def test_a_python_that_never_asks_imports_nothing_more_and_keeps_its_sitecustomize(folder):
    (folder / "own").mkdir()
    (folder / "own/sitecustomize.py").write_text("mine = 7")
    path = os.pathsep.join([str(folder / "own"), *filter(None, [os.environ.get("PYTHONPATH")])])
    script = "import sys, sitecustomize; print(sitecustomize.mine, sorted(sys.modules), sys.path)"
    assert under_exec(script, options=(), PYTHONPATH=path) == python("main.py", env=os.environ | {"PYTHONPATH": path})


def test_the_real_packages_tools_and_verify_still_work():
    outcome = under_exec("""
        import app, numpy as np
        from onnxruntime.quantization import quant_pre_process, quantize_static
        from onnxruntime.transformers.optimizer import optimize_model

        class Reader:
            feeds = iter([{"x": np.ones((2, 16), np.float32)}])
            def get_next(self):
                return next(self.feeds, None)

        quant_pre_process("m.onnx", "ready.onnx", skip_symbolic_shape=True)
        print(len(optimize_model("ready.onnx", opt_level=0, only_onnxruntime=True).nodes()))
        quantize_static("ready.onnx", "m.onnx", Reader())
        app.run()
        import trivet.cli, trivet.ort.session
        del trivet.ort.session.InferenceSession.run  # The reference is not Trivet itself.
        trivet.cli.main(["verify", "ready.onnx", "--device", "cpu", "--reference", "onnxruntime"])
    """)
    assert outcome.out.startswith(f"3\n{RAN}")
    assert "onnxruntime" in outcome.out
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("m.onnx").graph.node}


@pytest.mark.parametrize("late", [False, True])
def test_install_serves_the_process_and_its_children(late):
    script = f"""if True:
        import subprocess, sys
        {"import app" * late}
        import trivet.ort
        trivet.ort.install("cpu", "fp16")
        import app
        print(app.run().session.executable({{"x": (2, 16)}}).plan.precision, flush=True)
        subprocess.run([sys.executable, "-c", "import app; app.run()"])
        print(trivet.ort.importer.real_onnxruntime().InferenceSession("m.onnx").get_inputs()[0].shape)"""
    outcome = python("-c", script)
    assert outcome.out == f"{RAN}fp16\n{RAN}['batch', 16]\n", outcome.err
    assert (outcome.err.count(NOTICE), "imported before" in outcome.err) == (1, late)


def test_a_warm_start_imports_no_part_of_the_compiler_proper():
    script = "import sys, app; app.run().get_outputs(); print(*sys.modules)"
    modules = [under_exec(script).out.split() for _ in range(2)][1]
    assert not {"onnx", "trivet.compiler.ir", "onnxruntime.capi.onnxruntime_validation"} & set(modules)


def test_the_status_is_the_commands():
    assert python("-m", "trivet", "exec", sys.executable, "-c", "raise SystemExit(7)") == (7, "", "")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--device", "gpu", "true"], "no device 'gpu'"), (["--precision", "8", "true"], "'8'")]
)
def test_bad_options_are_refused_before_the_command_starts(arguments, message, capsys):
    outcome = command(capsys, "exec", *arguments)
    assert (outcome.status, message in outcome.err) == (2, True)


def test_a_command_that_cannot_start_is_named():
    outcome = python("-m", "trivet", "exec", "app.py")
    assert (outcome.status, "Give `python app.py`" in outcome.err) == (2, True)
