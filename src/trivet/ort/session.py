"""ONNX Runtime's calling convention, so that a program can change its import and little else."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from trivet import api
from trivet.errors import ArtifactError, DeviceError, InputError, ToolchainError, UsageError
from trivet.runtime import Session
from trivet.runtime.artifact import Artifact, TensorSpec
from trivet.runtime.artifact.symbols import ANY_RANK
from trivet.runtime.signature import convert

Options = Mapping[str, Any]

_log = logging.getLogger("trivet")
_PROVIDERS = {
    "cuda": ("CUDAExecutionProvider", "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"),
    "rocm": ("ROCMExecutionProvider", "MIGraphXExecutionProvider"),
    "vulkan": ("VulkanExecutionProvider", "WebGpuExecutionProvider"),
    "cpu": ("CPUExecutionProvider",),
}
"""The providers that each back end stands in for, with its own name first."""
_BACKENDS = {provider: backend for backend, providers in _PROVIDERS.items() for provider in providers}
_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    shape: list[int | str | None]
    type: str

    @classmethod
    def of(cls, spec: TensorSpec) -> Self:
        shape = [None if size == "?" else size for size in spec.shape if spec.shape != ANY_RANK]
        return cls(spec.name, shape, f"tensor({_TYPES.get(spec.dtype, spec.dtype)})")


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """A model on the first of `providers` that works or, without them, on the best device.

    `sess_options` is ignored, as is every provider option but `device_id`. Other keywords are those of `trivet.load`.
    """

    def __init__(
        self,
        path_or_bytes: api.Source,
        sess_options: object = None,
        providers: Sequence[str | tuple[str, Options]] | None = None,
        provider_options: Sequence[Options] | None = None,
        *,
        disabled_optimizers: object = None,
        **options: Any,
    ) -> None:
        choices = _choices(providers or (), provider_options)
        self._model = api.read(path_or_bytes)
        self.session = self._first_that_works(choices, options) if choices else api.load(self._model, **options)
        self._inputs = {spec.name: spec for spec in self.session.inputs}
        self._outputs = [spec.name for spec in self.session.outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Options, run_options: object = None) -> list[Any]:
        """The named outputs in that order or, with no names, all of them. An input may also be a nested list."""
        for name in output_names or ():
            if name not in self._outputs:
                raise InputError(f"The model has no output {name!r}. It has {', '.join(map(repr, self._outputs))}.")
        if isinstance(input_feed, Mapping):
            input_feed = {
                name: convert(self._inputs[name], value) if isinstance(value, list) and name in self._inputs else value
                for name, value in input_feed.items()
            }
        results = self.session.run(input_feed)
        return [results[name] for name in output_names or self._outputs]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.session.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.session.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None, since weights are compiled in."""
        return []

    def get_providers(self) -> list[str]:
        """The one provider that runs the whole model."""
        return [_PROVIDERS[self.session.device.backend][0]]

    def get_modelmeta(self) -> ModelMetadata:
        """An artifact keeps no metadata, so its fields are empty."""
        if isinstance(self._model, Artifact):
            return ModelMetadata()
        import onnx

        model = onnx.load_model_from_string(bytes(self._model.data))
        return ModelMetadata(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            graph_description=model.graph.doc_string,
            domain=model.domain,
            description=model.doc_string,
            version=model.model_version if model.HasField("model_version") else 2**63 - 1,  # As ONNX Runtime has it.
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        )

    def _first_that_works(self, choices: Sequence[tuple[str, Options]], options: Options) -> Session:
        def load(provider: str, settings: Options) -> Session:
            if provider not in _BACKENDS:
                raise DeviceError(f"Trivet has no {provider}. Choose from: {', '.join(_BACKENDS)}.")
            return api.load(self._model, f"{_BACKENDS[provider]}:{settings.get('device_id', 0)}", **options)

        *preferred, last = choices
        for provider, settings in preferred:
            try:
                return load(provider, settings)
            except (ArtifactError, DeviceError, ToolchainError) as error:
                _log.warning("Passing over %s: %s", provider, error)
        return load(*last)


def _choices(providers: Sequence[object], provider_options: Sequence[Options] | None) -> list[tuple[str, Options]]:
    """Each provider with its options, from either way of writing them."""
    if provider_options and len(provider_options) != len(providers):
        raise UsageError("`provider_options` must have one dict for each of `providers`.")
    choices: list[tuple[str, Options]] = []
    for each in zip(providers, provider_options, strict=True) if provider_options else providers:
        match each:
            case str(name) if not isinstance(providers, str):
                choices.append((name, {}))
            case [str(name), dict(settings)]:
                choices.append((name, settings))
            case _:
                raise UsageError(f"`providers` is a list of names, or of (name, options) pairs, but got {providers!r}.")
    return choices
