"""Small seeded models, and a way to call the command line, for the tests of the API and the commands."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

from trivet.cli import main

WORDS = ["[PAD]", "[UNK]", "the", "cat", "sat", "on", "mat", "café"]


def _model(nodes, inputs, outputs, weights):
    rng = np.random.default_rng(0)
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info(*each) for each in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs],
        [numpy_helper.from_array(rng.normal(0, 0.3, shape).astype(np.float32), name) for name, shape in weights],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def dense(batch="batch", input_name="x", output_name="y"):
    """Two outputs, listed in neither alphabetical nor topological order."""
    nodes = [
        helper.make_node("MatMul", [input_name, "w"], ["product"]),
        helper.make_node("Add", ["product", "b"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["hidden"]),
        helper.make_node("Softmax", ["hidden"], [output_name]),
    ]
    inputs, outputs = (
        [(input_name, TensorProto.FLOAT, [batch, 16])],
        [(output_name, [batch, 8]), ("hidden", [batch, 8])],
    )
    return _model(nodes, inputs, outputs, [("w", (16, 8)), ("b", (8,))])


def convolution():
    nodes = [helper.make_node("Conv", ["image", "w"], ["features"]), helper.make_node("Relu", ["features"], ["y"])]
    return _model(nodes, [("image", TensorProto.FLOAT, [1, 3, 8, 8])], [("y", [1, 4, 6, 6])], [("w", (4, 3, 3, 3))])


def embedding():
    """Takes what BERT takes, and depends on all of it."""
    names = ["input_ids", "attention_mask", "token_type_ids"]
    nodes = [helper.make_node("Gather", [f"{name}_table", name], [f"{name}_rows"]) for name in names]
    nodes.append(helper.make_node("Add", ["input_ids_rows", "attention_mask_rows"], ["partial"]))
    nodes.append(helper.make_node("Add", ["partial", "token_type_ids_rows"], ["y"]))
    inputs = [(name, TensorProto.INT64, ["batch", "length"]) for name in names]
    tables = [(f"{name}_table", (len(WORDS) if name == "input_ids" else 2, 4)) for name in names]
    return _model(nodes, inputs, [("y", ["batch", "length", 4])], tables)


def transform():
    """It needs its number of steps when it is compiled."""
    nodes = [helper.make_node("Transpose", ["x"], ["t"], perm=[1, 0, 2]), helper.make_node("DFT", ["t"], ["y"])]
    return _model(nodes, [("x", TensorProto.FLOAT, ["steps", 1, 2])], [("y", [1, "steps", 2])], [])


def steps(count):
    """The inputs of `transform`."""
    return {"x": np.random.default_rng(count).standard_normal((count, 1, 2), np.float32)}


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def saved(model, path):
    onnx.save(model, path)
    return path


def rows(count):
    """An input of `dense`."""
    return np.random.default_rng(count).standard_normal((count, 16), np.float32)


def assert_matches_onnxruntime(outputs, model, feeds, tolerance=1e-5):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert list(outputs) == [output.name for output in model.graph.output]
    for actual, expected in zip(outputs.values(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(capsys, *arguments):
    """Run `trivet` in this process. An exception that would be a traceback fails the test."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return Outcome(exit_info.value.code, *capsys.readouterr())


def python(*arguments, **options):
    """Run a new interpreter to its end."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)
