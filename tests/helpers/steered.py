"""Small models that the data steers: compiled once, and checked against ONNX Runtime on several inputs."""

import numpy as np
from onnx import helper, parser

from tests.helpers.oracle import FP16_ERROR, FP32_ERROR, assert_close, reference
from tests.helpers.poison import poison
from trivet.compiler.frontend import read_model
from trivet.runtime import Session
from trivet.runtime.variants import variants_of


def model_of(text, opset=20):
    """From a graph in ONNX's text syntax."""
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(parser.parse_graph(text), ir_version=10, opset_imports=imports)


def feeds_of(model, given, seed=0):
    """A tuple stands for seeded normal numbers of that shape."""
    rng, feeds = np.random.default_rng(seed), {}
    for declared in model.graph.input:
        value, dtype = given[declared.name], helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
        feeds[declared.name] = np.asarray(rng.standard_normal(value) if isinstance(value, tuple) else value, dtype)
    return feeds


def check_session(session, model, runs, error=FP32_ERROR):
    for seed, given in enumerate(runs):
        feeds = feeds_of(model, given, seed)
        for actual, expected in zip(session.run(feeds).values(), reference(model, feeds), strict=True):
            assert_close(actual, expected, error)


def check_artifact(backend, model, runs, precision=None):
    """One artifact, with no compiler, serves all the runs. All that a run doesn't use is full of NaN."""
    feeds = [feeds_of(model, given, seed) for seed, given in enumerate(runs)]
    largest = {name: tuple(map(max, zip(*(each[name].shape for each in feeds), strict=True))) for name in feeds[0]}
    source = read_model(model)
    (variant,) = variants_of(source.inputs, (), [{}], [{}], max_shapes=largest)
    examples = {name: np.empty(shape) for name, shape in largest.items()}
    with backend.open() as device:
        artifact = backend.compile(device, model, examples, precision, axes=variant.axes, exhaustive=True)
        with Session.from_artifact(artifact, device) as session:
            for each in feeds:
                poison(session.executable({name: array.shape for name, array in each.items()}))
                for actual, expected in zip(session.run(each).values(), reference(model, each), strict=True):
                    assert_close(actual, expected, FP16_ERROR if precision else FP32_ERROR)
    return artifact.plans
