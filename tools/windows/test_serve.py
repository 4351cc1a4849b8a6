"""`trivet serve` as a process of its own on Windows."""

import json
import socket
import struct
from contextlib import contextmanager

import numpy as np
import pytest

from tests.helpers import processes
from tests.helpers.language_models import BEGIN, seeded_model
from tests.helpers.served import PATIENCE, Client, body_of, outputs_of
from tests.helpers.small_models import assert_matches_onnxruntime, embedding, python, saved


@contextmanager
def served(model, *options):
    with processes.start("serve", model, "--device=cpu", "--port=0", "--json", *options) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield Client(int(json.loads(line)["url"].rpartition(":")[2]))
            processes.press_ctrl_c(process)
            assert (process.wait(PATIENCE), "Traceback" in process.stderr.read()) == (0, False)
        finally:
            process.kill()


def test_it_compiles_a_clients_shape_keeps_its_port_and_outlives_clients_that_reset(tmp_path):
    (tmp_path / "Modèles").mkdir()
    with served(saved(embedding(), tmp_path / "Modèles/m.onnx"), "--max-batch=1") as client:
        for _ in range(50):
            with socket.create_connection(("127.0.0.1", client.port)) as line:
                line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
        feeds = {each.name: np.array([[1, 0, 1]]) for each in embedding().graph.input}
        status, answer = client.post(body_of(**feeds))
        assert status == 200, answer
        outputs = {name: array.astype(np.float32) for name, array in outputs_of(answer).items()}
        assert_matches_onnxruntime(outputs, embedding(), feeds)
        with socket.socket() as second:
            second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with pytest.raises(OSError, match=r"WinError 100(13|48)"):
                second.bind(("127.0.0.1", client.port))


def test_a_language_model_gives_the_tokens_that_numpy_does(tmp_path):
    model = seeded_model(tmp_path / "m", num_hidden_layers=1)
    tokens = model.greedy([BEGIN, *"Hé".encode()], 6)
    with served(model.folder, "--max-batch=1", "--precision=fp32") as client:
        status, answer = client.post(json.dumps(dict(prompt="Hé", max_tokens=6, temperature=0)), "/v1/completions")
    assert status == 200, answer
    expected = bytes(token for token in tokens if token < BEGIN).decode(errors="replace")
    assert answer["choices"][0]["text"] == expected != ""


def test_the_limit_on_a_compiles_memory_is_set():
    """Wine takes the limit, but does not enforce it."""
    program = """
import ctypes
from trivet.support import system
system.limit_memory(1 << 30)
ctypes.windll.kernel32.IsProcessInJob(ctypes.c_void_p(-1), None, ctypes.byref(inside := ctypes.c_int()))
print(inside.value)
"""
    assert python("-c", program) == (0, "1\n", "")
