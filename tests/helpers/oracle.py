"""Small models in ONNX's text syntax, and their right answers from ONNX Runtime."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

from trivet.compiler.frontend import read_model
from trivet.compiler.pipeline import tasks_of
from trivet.targets import named

onnxruntime.set_default_logger_severity(3)

FP32_ERROR, FP16_ERROR = 2e-5, 4e-3
"""The error of an element, as a share of its scale: see `assert_close`. Models are held to 1e-4 and 1e-2."""

_JITTER, _JITTERED_RUNS = 2**-8, 16  # The noise is large enough to survive in float16.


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
        opsets = {node.domain: 1 for node in graph.node} | {"": self.opset}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        self.model = helper.make_model(graph, ir_version=10, opset_imports=imports)
        self.expected = dict(zip(names, reference(self.model, self.feeds), strict=True))
        del self.model.graph.output[:]
        self.model.graph.output.extend(_declare(name, value) for name, value in self.expected.items())
        self._scales = dict.fromkeys(self.expected, 0)

    def check(self, backend, precision=None):
        """Assert that the back end agrees with the oracle, and give the plan."""
        outputs, plan = backend.run(self.model, self.feeds, precision)
        self.check_outputs(outputs, precision)
        return plan

    def check_outputs(self, outputs, precision=None):
        """Each run with noise can only raise a scale, so the runs stop as soon as the outputs pass."""
        assert list(outputs) == list(self.expected)
        while True:
            try:
                return self._compare(outputs, precision)
            except AssertionError:
                if not self._raise_scales():
                    raise

    def _compare(self, outputs, precision):
        for name, expected in self.expected.items():
            half = precision == "fp16" or expected.dtype == np.float16
            error, stored = (FP16_ERROR, np.float16) if half else (FP32_ERROR, np.float32)
            # Rounding a subnormal number loses as much as rounding the smallest normal one.
            assert_close(outputs[name], expected, error, np.maximum(self._scales[name], np.finfo(stored).tiny))

    @property
    def scales(self):
        while self._raise_scales():
            pass
        return self._scales

    def _raise_scales(self):
        if scales := next(self._estimates, None):
            self._scales = dict(zip(self.expected, scales, strict=True))
        return bool(scales)

    @functools.cached_property
    def _estimates(self):
        return _estimates(self.model, self.feeds)

    def tasks(self, target, precision=None):
        shapes = {name: array.shape for name, array in self.feeds.items()}
        return tasks_of(read_model(self.model).to_graph(shapes), target, precision)

    def kernels(self, precision=None):
        """The template and the fused ops of each launch, without building any."""
        tasks = self.tasks(named("sm_90"), precision)
        return [(task.problem.template, *(origin.kind for origin in task.origins)) for task in tasks]


def _declare(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def reference(model, feeds):
    return _session(model).run(None, feeds)


def sensitivities(model, feeds):
    """For each element of each output, how far it moves for each unit of relative noise in all that leads to it.

    Rounding is such noise, so this is the size that the element's error is in proportion to: its own for a product or
    an exponential, and that of the terms for a sum that cancels. The method is known as Monte Carlo arithmetic.
    """
    *_, last = _estimates(model, feeds)
    return last


def _estimates(model, feeds):
    """The sensitivities after one run with noise, after 2, after 4, and so on."""
    jittered, noisy = _with_noise(model, feeds)
    session, rng = _session(jittered), np.random.default_rng(0)

    def run(jitter):
        noise = {name: np.asarray(rng.normal(1, jitter, like.shape), like.dtype) for name, like in noisy.items()}
        given = {name: np.asarray(x * noise.pop(name)) if name in noisy else x for name, x in feeds.items()}
        return [output.astype(np.float64) for output in session.run(None, given | noise)]

    with np.errstate(all="ignore"):
        exact = run(0)
    most = [np.zeros_like(output) for output in exact]
    for count in range(1, _JITTERED_RUNS + 1):
        with np.errstate(all="ignore"):
            most = [np.maximum(m, abs(y - e) / _JITTER) for m, y, e in zip(most, run(_JITTER), exact, strict=True)]
        if count.bit_count() == 1:
            yield most


def _with_noise(model, feeds):
    """The model with a new input that multiplies each computed float, and an example of each input that takes noise."""
    deciding = read_model(model).deciding  # These, constants and sizes stay exact, since they may decide shapes.
    varying = [name for name in feeds if name not in deciding]
    noisy = {name: feeds[name] for name in varying if feeds[name].dtype.kind == "f"}
    computed = []
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and set(node.input) & {*varying, *computed}:
            computed += filter(None, node.output)

    opened, jittered = (onnx.ModelProto.FromString(model.SerializeToString()) for _ in range(2))
    outputs = {output.name for output in model.graph.output}
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in computed if name not in outputs)
    values = dict(zip((output.name for output in opened.graph.output), reference(opened, feeds), strict=True))
    del jittered.graph.node[:]
    for node in model.graph.node:
        floats = [name for name in node.output if name in computed and values[name].dtype.kind == "f"]
        jittered.graph.node.append(node)
        jittered.graph.node[-1].output[:] = [f"{name}/exact" if name in floats else name for name in node.output]
        for name in floats:
            jittered.graph.node.append(helper.make_node("Mul", [f"{name}/exact", f"{name}/noise"], [name]))
            kind = helper.np_dtype_to_tensor_dtype(values[name].dtype)
            jittered.graph.input.append(helper.make_tensor_value_info(f"{name}/noise", kind, None))
            noisy[f"{name}/noise"] = values[name]
    return jittered, noisy


def assert_close(actual, expected, error, scale=None):
    """Each float may be off by `error` times its scale, so that a large element can't excuse an error in a small one.

    An element's scale is its own size, or `scale` if that is more, and never more than the largest element.
    `scale` is from `sensitivities`. Without it, the elements are taken for sums of like terms. Those are normally
    distributed, so their scale is four standard deviations, which is six times their median size.
    """
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    sizes = np.where(finite, abs(expected), 0)
    median = np.median(sizes[sizes > 0]) if sizes.any() else 0
    # Noise between ops can't show a sum that cancels within one, as in the tails of ONNX Runtime's own Sigmoid.
    # In fp32, this floor is under three units in the last place of the median.
    scale = 6 * median if scale is None else np.maximum(scale, median / 64)
    allowed = error * np.fmin(np.maximum(sizes, scale), sizes.max(initial=0))
    with np.errstate(invalid="ignore"):
        wrong = finite & ~(abs(actual - expected) <= allowed)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"Mismatched elements: {wrong.sum()} of {wrong.size}. The first, at {at}, is {actual[at]:.9g}, "
            f"and must be within {allowed[at]:.3g} of {expected[at]:.9g}."
        )


def relative_l2(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))
