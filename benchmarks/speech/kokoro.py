"""What can be compared of Kokoro, whose waveform is ill-conditioned.

It sums the pitch into an angle of tens of thousands of radians, and takes the sine of that. Then it takes the phase of
each bin of that signal's spectrum, also where a bin holds nothing but rounding errors. So a change in the last place of
an input changes the samples, even in ONNX Runtime. With those two values given, all the rest is well-conditioned.
"""

from pathlib import Path

import numpy as np
import onnx

from benchmarks.models.check import Arrays

_GENERATOR = "/decoder/decoder/generator"
ANGLE, PHASE = f"{_GENERATOR}/m_source/l_sin_gen/Transpose_3_output_0", f"{_GENERATOR}/Where_1_output_0"
_SPECTRUM = f"{_GENERATOR}/STFT_output_0"
_GIVEN = {ANGLE: (1, "samples", 9), PHASE: (1, 11, "frames")}


def write_cut_models(source: Path, folder: Path) -> tuple[Path, Path]:
    """One model that also gives the two values, and one that takes them and gives what they are computed from."""
    model, paths = onnx.load(source), (folder / "giving.onnx", folder / "taking.onnx")
    graph = model.graph
    graph.output.extend(_floats(name) for name in (ANGLE, _SPECTRUM, PHASE))
    onnx.save(model, paths[0])
    del graph.output[-1]
    graph.input.extend(_floats(_given(name), shape) for name, shape in _GIVEN.items())
    for node in graph.node:
        node.input[:] = [_given(name) if name in _GIVEN else name for name in node.input]
    onnx.save(model, paths[1])
    return paths


def given(feeds: Arrays, outputs: Arrays) -> tuple[Arrays, Arrays]:
    """The second model's inputs and outputs, from the first one's."""
    expected = {name: array for name, array in outputs.items() if name != PHASE}
    return {**feeds, **{_given(name): outputs[name] for name in _GIVEN}}, expected


def nudged(feeds: Arrays) -> Arrays:
    """The style, one unit higher in the last place."""
    return {**feeds, "style": np.nextafter(feeds["style"], np.float32(np.inf))}


def with_spectrogram(outputs: Arrays) -> Arrays:
    frames = np.lib.stride_tricks.sliding_window_view(outputs["waveform"][0], 512)[::128]
    return {**outputs, "spectrogram": abs(np.fft.rfft(frames * np.hanning(512)))}


def _given(name: str) -> str:
    return f"{name}/given"


def _floats(name: str, shape: tuple[int | str, ...] | None = None) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
