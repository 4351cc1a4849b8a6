"""Exports a network, and quantises it with ONNX Runtime's quantiser."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnxruntime import quantization

from benchmarks.models.cases import Case
from benchmarks.models.check import Arrays
from benchmarks.models.export import export_model
from benchmarks.models.files import Files
from benchmarks.models.networks import NETWORKS


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Arrays]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def write(case: Case, form: str, quantised: Path) -> None:
    """The float model and its inputs lie beside the `quantised` one. Both take any batch.

    Weights are int8, with a scale for each channel. Activations have zero points, as is the quantiser's default.
    Of a transformer only the products are quantised, since a mask leaves no 8-bit range for the scores.
    """

    def draw(seed: int) -> Arrays:
        return {name: x.numpy() for name, x in NETWORKS[case.model].inputs(case, seed).items()}

    if not (files := Files(quantised.parent)).inputs.exists():
        export_model(case, files, {0: "batch"})
        np.savez(files.inputs, **draw(1))
    logging.getLogger().setLevel(logging.ERROR)  # It warns of every tensor that it leaves alone.
    kinds = None if "images" in files.feeds() else ["MatMul", "Gemm"]
    options = {"per_channel": True, "op_types_to_quantize": kinds}
    if form == "dynamic":
        quantization.quantize_dynamic(files.model, quantised, **options)
    elif form == "qdq":
        quantization.quantize_static(files.model, quantised, _Samples([draw(2)]), **options)
    else:
        options |= {
            "quant_format": quantization.QuantFormat.QOperator,
            "activation_type": quantization.QuantType.QUInt8,
        }
        quantization.quantize_static(files.model, quantised, _Samples([draw(2)]), **options)
