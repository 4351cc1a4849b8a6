"""The options of a session and of a run. Those that only steer ONNX Runtime's own machinery are kept, and not read."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from trivet.ort.capi.onnxruntime_pybind11_state import Fail
from trivet.ort.enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, OrtExecutionProviderDevicePolicy
from trivet.ort.failures import BadUsage, NoEntry
from trivet.ort.providers import OrtEpDevice
from trivet.ort.values import OrtValue


@dataclass
class ModelEdits:
    """What a session's options change in its model."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)  # In lower case.
    initializers: dict[str, NDArray[Any]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # External data, by location.

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _config: dict[str, str] = field(default_factory=dict, repr=False)
    _edits: ModelEdits = field(default_factory=ModelEdits, repr=False)
    _providers: list[tuple[str, dict[str, Any]]] = field(default_factory=list, repr=False)

    @classmethod
    def _like(cls, other: object) -> Self:
        """A copy of any object's options, even of the real package's."""
        return cls(**{each.name: getattr(other, each.name) for each in fields(cls) if hasattr(other, each.name)})

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key == "ep.context_enable" and value == "1":
            raise Fail("Trivet writes no EPContext model. Leave the option out, or use `trivet compile`.")
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._edits.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._edits.sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._edits.initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise BadUsage(f"Give one value for each name. There are {len(names)} names and {len(values)} values.")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise BadUsage("Give one buffer and one length for each name of a file.")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._edits.files[os.path.normpath(name)] = np.frombuffer(buffer, np.uint8)[:length].tobytes()

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        self._providers.append((name, dict(options)))

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Mapping[str, Any]) -> None:
        for device in devices:
            self.add_provider(device.ep_name, {**device.ep_options, **options})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Any policy but a preference for the CPU means the best device."""
        if policy == OrtExecutionProviderDevicePolicy.PREFER_CPU:
            self.add_provider("CPUExecutionProvider", {})

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> NoReturn:
        raise Fail(
            f"Trivet can't use the custom ops in {os.fspath(path)}, since it generates every kernel itself. "
            "Export the model with standard ops, or run this program on ONNX Runtime."
        )


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _config: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise Fail("Trivet can't apply a LoRA adapter. Merge it into the model, or feed its weights as inputs.")


def _entry(options: SessionOptions | RunOptions, key: str) -> str:
    if key not in options._config:
        raise NoEntry(f"These {type(options).__name__} have no entry {key!r}. Add it first.")
    return options._config[key]
