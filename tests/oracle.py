"""Small models in ONNX's text syntax, and their right answers from ONNX Runtime."""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

from trivet.compiler.pipeline import tasks_of
from trivet.frontend import read_model
from trivet.targets import named

onnxruntime.set_default_logger_severity(3)

FP32_ERROR, FP16_ERROR = 2e-5, 4e-3
"""The largest error of any element, as a share of the output's largest. Models are held to 1e-4 and 1e-2."""


@dataclass
class Case:
    """Nodes such as `t = MatMul(a, b)`, one a line or parted by `;`. Values whose names start with y are outputs.

    An input or a weight is given as an array or, for seeded normal fp32 numbers, as a shape.
    """

    nodes: str
    inputs: dict
    weights: dict = field(default_factory=dict)
    opset: int = 20

    def __post_init__(self):
        rng = np.random.default_rng(0)

        def array(value):
            if isinstance(value, tuple):
                return rng.standard_normal(value, np.float32)
            return np.asarray(value, np.float32 if isinstance(value, float) else None)

        self.feeds = {name: array(value) for name, value in self.inputs.items()}
        graph = parser.parse_graph(f"case () => () {{ {self.nodes.replace(';', ' ')} }}")
        graph.initializer.extend(numpy_helper.from_array(array(value), name) for name, value in self.weights.items())
        graph.input.extend(_declare(name, value) for name, value in self.feeds.items())
        names = [name for node in graph.node for name in node.output if re.match(r"y\d*$", name)]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        self.model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        self.expected = dict(zip(names, reference(self.model, self.feeds), strict=True))
        del self.model.graph.output[:]
        self.model.graph.output.extend(_declare(name, value) for name, value in self.expected.items())

    def check(self, backend, precision=None):
        """Assert that the back end agrees with the oracle, and give the plan."""
        outputs, plan = backend.run(self.model, self.feeds, precision)
        assert list(outputs) == list(self.expected)
        for name, expected in self.expected.items():
            half = precision == "fp16" or expected.dtype == np.float16
            assert_close(outputs[name], expected, FP16_ERROR if half else FP32_ERROR)
        return plan

    def tasks(self, target, precision=None):
        shapes = {name: array.shape for name, array in self.feeds.items()}
        return tasks_of(read_model(self.model).to_graph(shapes), target, precision)

    def kernels(self, precision=None):
        """The template and the fused ops of each launch, without building any."""
        tasks = self.tasks(named("sm_90"), precision)
        return [(task.problem.template, *(origin.kind for origin in task.origins)) for task in tasks]


def _declare(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def assert_close(actual, expected, error):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=error * largest)
    else:
        np.testing.assert_array_equal(actual, expected)


def relative_l2(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))
