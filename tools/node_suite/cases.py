"""The cases, and the verdict on one."""

import pickle
import re
import traceback
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import trivet.backend
from trivet.compiler.cache import Cache
from trivet.compiler.frontend import Model, read_model
from trivet.compiler.pipeline import compile_plan
from trivet.errors import DeviceError, ToolchainError, TrivetError
from trivet.runtime import Device, Executable
from trivet.runtime.artifact import Axis
from trivet.runtime.marshalling import Marshaller

Verdict = Literal["pass", "disputed", "random", "refused", "wrong", "crashed"]

_SUPPORTED = Path(__file__).with_name("supported.txt")


@dataclass(frozen=True)
class Result:
    name: str
    verdict: Verdict
    detail: str = ""
    fixed_by: tuple[str, ...] = ()  # The nodes that left a run-time axis only one size.


def load_cases() -> list[TestCase]:
    """ONNX takes a quarter of a minute to make them, so they are kept in the cache."""
    cache = Cache()
    if kept := cache.get("node-cases", onnx.__version__):
        return pickle.loads(kept)
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    cache.put("node-cases", onnx.__version__, pickle.dumps(cases))
    return cases


def supported() -> set[str]:
    """The names of the cases that Trivet is known to take. Refusing one of them is a regression."""
    return set(_SUPPORTED.read_text("utf-8").split())


def add_supported(names: Iterable[str]) -> None:
    """This only adds names. Removing one takes an edit of the file, which a review then sees."""
    _SUPPORTED.write_text("".join(f"{name}\n" for name in sorted(supported().union(names))), "utf-8")


def beyond_float64(backend: str, refusal: str) -> bool:
    """Whether this is the documented limit of Vulkan and ROCm, which lack some functions in float64."""
    return backend in ("vulkan", "rocm") and "float64" in refusal


def arrays(values: list) -> list:
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def marshalled(model: Model, inputs: list) -> tuple[dict, Callable[[dict], dict]]:
    """The tensors that a plan takes for these inputs, and the function from its results to the model's outputs."""
    feeds = {spec.name: x for spec, x in zip((model.ports or model).inputs, inputs, strict=True)}
    marshaller = model.ports and Marshaller(model.ports)
    tensors = marshaller.pack(feeds) if marshaller else feeds
    return {
        spec.name: np.asarray(tensors[spec.name]) for spec in model.inputs
    }, marshaller.unpack if marshaller else dict


def _by_onnx_runtime(case: TestCase) -> list:
    import onnxruntime

    session = onnxruntime.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(
        None, dict(zip((x.name for x in case.model.graph.input), arrays(case.data_sets[0][0]), strict=True))
    )


def _inverse_transform_in_float64(case: TestCase) -> list:
    x = arrays(case.data_sets[0][0])[0].astype(np.float64)
    y = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    return [np.stack([y.real, y.imag], -1).astype(np.float32)]


def _causal_attention_in_float64(case: TestCase) -> list:
    q, k, v = (x.astype(np.float64) for x in arrays(case.data_sets[0][0]))
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])))
    return [(weights / weights.sum(3, keepdims=True) @ v).astype(np.float16)]


DISPUTED = {
    # These expect the rounding error of an FFT in float32, 1.9e-7, where the answer is 0 and the tolerance is 1e-7.
    "test_dft_inverse": _inverse_transform_in_float64,
    "test_dft_inverse_opset19": _inverse_transform_in_float64,
    # It counts the part of a window that hangs past the padding as padding. PyTorch and ONNX Runtime don't.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": _by_onnx_runtime,
    # onnx 1.24 changed what these expect.
    "test_resize_downsample_scales_linear_align_corners": _by_onnx_runtime,
    "test_resize_downsample_scales_cubic_align_corners": _by_onnx_runtime,
    "test_maxunpool_export_with_output_shape": _by_onnx_runtime,
}
"""Cases whose own answers are in doubt, each with another oracle, which must be met at the case's own tolerance."""

RANDOM = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")
"""These expect one draw of NumPy's generator. Only their shapes and types can be checked, so they never pass."""

_DISPUTED_WITH_RANGES = DISPUTED | {
    # Their own rounding uses most of the tolerance, which leaves too little for attention that is not fused.
    "test_attention_4d_causal_fp16": _causal_attention_in_float64,
    "test_attention_4d_causal_fp16_expanded": _causal_attention_in_float64,
}


def judge(case: TestCase, device: Device, *, ranges: bool = False) -> Result:
    """ONNX's runner compares the results. A failure of the device or the toolchain counts as a crash."""
    fixed_by: tuple[str, ...] = ()
    for inputs, expected in case.data_sets:
        try:
            if ranges:
                outputs, fixed_by = _run_with_ranges(case.model, arrays(inputs), device)
            else:
                outputs = trivet.backend.run_model(case.model, arrays(inputs), device)
        except Exception as error:
            if isinstance(error, TrivetError) and not isinstance(error, DeviceError | ToolchainError):
                return Result(case.name, "refused", str(error))
            return Result(case.name, "crashed", traceback.format_exc(limit=-4))
        if RANDOM.fullmatch(case.name):
            alike = [(x.shape, x.dtype) for x in outputs] == [(x.shape, x.dtype) for x in arrays(expected)]
            return Result(case.name, "random") if alike else Result(case.name, "wrong", "A shape or a type differs.")
        if difference := _difference(arrays(expected), outputs, case):
            oracle = (_DISPUTED_WITH_RANGES if ranges else DISPUTED).get(case.name)
            if oracle and not _difference(oracle(case), outputs, case):
                return Result(case.name, "disputed", fixed_by=fixed_by)
            return Result(case.name, "wrong", difference)
    return Result(case.name, "pass", fixed_by=fixed_by)


def _run_with_ranges(proto: onnx.ModelProto, inputs: list, device: Device) -> tuple[list, tuple[str, ...]]:
    """The outputs of a plan in which each axis of each input is a run-time axis, from 0 to over twice its size."""
    model = read_model(proto)
    model.require_support()
    feeds, unpack = marshalled(model, inputs)
    shapes, values = {name: x.shape for name, x in feeds.items()}, {name: feeds[name] for name in model.deciding}
    sizes = [(name, *axis) for name, shape in shapes.items() if name not in values for axis in enumerate(shape)]
    axes = [Axis(f"{name}[{position}]", ((name, position),), 0, 2 * size + 3) for name, position, size in sizes]
    artifact = compile_plan(model, device.info.targets[0], shapes, axes=axes, values=values, cache=Cache())
    (plan,) = artifact.plans
    with Executable(device, artifact, plan) as executable:
        results = unpack(executable.run(feeds))
    fixed_by = tuple(dict.fromkeys(axis.fixed_by for axis in plan.axes if axis.fixed_by))
    return [results[value.name] for value in proto.graph.output], fixed_by


def assert_similar(expected: list, outputs: list, case: TestCase) -> None:
    """ONNX's runner can't compare None, and takes a list for any sequence of the same items."""
    np.testing.assert_equal(len(outputs), len(expected))
    for wanted, given in zip(expected, outputs, strict=True):
        if wanted is None or isinstance(wanted, list):
            np.testing.assert_equal(type(given), type(wanted))
            assert_similar(arrays(wanted or []), given or [], case)
        else:
            Runner.assert_similar_outputs([np.asarray(wanted)], [given], case.rtol, case.atol)


def _difference(expected: list, outputs: list, case: TestCase) -> str | None:
    try:
        assert_similar(expected, outputs, case)
    except AssertionError as error:
        return str(error).strip() or "The outputs differ."
    return None
