"""ONNX Runtime's session."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from trivet import api
from trivet.errors import InputError, TrivetError, UnsupportedError
from trivet.ort import loading
from trivet.ort.binding import IOBinding, Places
from trivet.ort.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph
from trivet.ort.description import Description, ModelMetadata, NodeArg
from trivet.ort.enums import OrtAllocatorType, OrtMemType
from trivet.ort.failures import BadBinding, BadInput, BadUsage, as_status
from trivet.ort.options import RunOptions, SessionOptions
from trivet.ort.profiling import Profile
from trivet.ort.providers import Options, choices_of, reported, stream_of
from trivet.ort.values import HOST, OrtDevice, OrtMemoryInfo, OrtValue
from trivet.runtime import Session
from trivet.runtime.artifact import TensorSpec
from trivet.runtime.artifact.ports import Port
from trivet.runtime.backends.gpu.bound import Repeat
from trivet.runtime.signature import convert, require_dict

Providers = Sequence[str | tuple[str, Options]]

_T = TypeVar("_T")
_OWN_KEYWORDS = "disabled_optimizers", "enable_fallback", "read_config_from_model"
_log = logging.getLogger("trivet")
_global_threads = 0


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    global _global_threads
    _global_threads = intra_op_num_threads


class InferenceSession:
    """A model on the first of `providers` that works or, without them, on the best device.

    It also takes the keywords of `trivet.load`.
    """

    def __init__(
        self,
        path_or_bytes: api.Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Options] | None = None,
        **keywords: Any,
    ) -> None:
        # Libraries read these two.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = options = SessionOptions._like(sess_options)
        self._keywords = _for_load(keywords)
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._queue: ThreadPoolExecutor | None = None
        with self._event("session_initialization"):
            self._model = loading.read(path_or_bytes, options)
            signature = self._model.ports or self._model
            self._inputs = {spec.name: spec for spec in signature.inputs}
            self._outputs = dict.fromkeys(self._keywords.get("outputs") or (spec.name for spec in signature.outputs))
            InferenceSession.set_providers(self, providers, provider_options)

    @functools.cached_property
    def session(self) -> Session:
        """Trivet's own session of the whole model."""
        return self._sessions.get()

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        """Load the model again, on the device that these choose."""
        options = self._sess_options
        self._choices = choices = choices_of(providers or options._providers, provider_options)
        threads = options.intra_op_num_threads if options.use_per_session_threads else _global_threads
        try:
            self._sessions = loading.Sessions(self._model, choices, threads, self._keywords)
        except TrivetError as error:
            raise as_status(error, InvalidGraph) from None
        self._stream = stream_of(choices)
        for name in "session", "_memory":
            vars(self).pop(name, None)

    def run(self, output_names: Sequence[str] | None, input_feed: Options, run_options: object = None) -> list[Any]:
        """The named outputs in that order or, with no names, all of them. An input may also be a nested list."""
        names = output_names or self._outputs
        _check_not_terminated(run_options)
        try:
            with self._event("model_run"):
                results = self._call(names, self._feeds(input_feed), Session.run)
        except TrivetError as error:
            raise as_status(error) from None
        return [results[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Options,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread runs it, and calls `callback` with the outputs or with the error's message."""

        def work() -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            try:
                callback(results, user_data, message)
            except Exception:
                _log.exception("The callback of `run_async` failed.")

        self._require_inputs(feeds := dict(input_feed), self._inputs.values())
        self._queue = self._queue or ThreadPoolExecutor(1, "trivet-async")
        self._queue.submit(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As in ONNX Runtime, the outputs are on the host, wherever the inputs are."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Start after the work on the program's stream, and return once the outputs are written."""
        if iobinding._session is not self:
            raise BadUsage("This IOBinding is another session's. Make one with this session's `io_binding()`.")
        if run_options:
            _check_not_terminated(run_options)
        try:
            if not self._profile:
                return iobinding._run()
            with self._event("model_run"):
                return iobinding._run()
        except InputError as error:
            raise BadBinding(str(error)) from None
        except TrivetError as error:
            raise as_status(error) from None

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        described = {each.name: each for each in self._description.outputs}
        return [described[name] for name in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._description.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return reported(self._sessions.device, self._choices)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._memory_info] * len(self._inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._memory_info] * len(self._outputs)

    def get_input_epdevices(self) -> list[None]:
        return [None] * len(self._inputs)

    def get_provider_graph_assignment_info(self) -> list[object]:
        """No part of the graph has a provider of its own."""
        return []

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def end_profiling(self) -> str:
        """Write the profile, and give its file's name."""
        profile, self._profile = self._profile, None
        return profile.write() if profile else ""

    def get_tuning_results(self) -> list[object]:
        """Trivet keeps its tuning records in its cache."""
        return []

    def _needless(self, *arguments: object, **keywords: object) -> None:
        """Trivet never falls back, and manages its own graphs and tuning."""

    enable_fallback = disable_fallback = release_captured_graph = set_ep_dynamic_options = _needless
    set_tuning_results = _needless

    # They are private in ONNX Runtime too, but libraries read them.
    _providers, _provider_options = property(get_providers), property(get_provider_options)
    _inputs_meta, _outputs_meta, _model_meta = property(get_inputs), property(get_outputs), property(get_modelmeta)

    @functools.cached_property
    def _description(self) -> Description:
        return loading.describe(self._model)

    @functools.cached_property
    def _memory(self) -> OrtDevice:
        """Where the session's own tensors are, as far as a program can reach them."""
        backend, _, index = self._sessions.device.name.partition(":")
        return OrtDevice("cuda", int(index)) if backend in ("cuda", "rocm") else HOST

    @property
    def _memory_info(self) -> OrtMemoryInfo:
        name, index = self._memory.name.title(), self._memory.number
        return OrtMemoryInfo(name, OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, OrtMemType.DEFAULT)

    def _event(self, name: str) -> AbstractContextManager[None]:
        return self._profile.event(name) if self._profile else nullcontext()

    def _takes(self, name: str) -> bool:
        return name in self._inputs or any(each.name == name for each in self._description.overridable)

    def _feeds(self, given: Options) -> dict[str, Any]:
        require_dict(tuple(self._inputs.values()), given)
        return {name: x if type(x) is np.ndarray else _feed(self._inputs.get(name), x) for name, x in given.items()}

    def _require_inputs(self, feeds: Options, specs: Collection[TensorSpec]) -> None:
        if missing := [x.name for x in specs if x.name not in feeds and not (isinstance(x, Port) and x.optional)]:
            raise BadInput(f"The required inputs {missing} are missing. The feed has only {list(feeds)}.")

    def _call(self, outputs: Collection[str], feeds: Options, run: Callable[[Session, Options], _T]) -> _T:
        """Run whichever session gives these outputs from these inputs."""
        for name in outputs:
            if name not in self._outputs:
                raise InvalidArgument(
                    f"The model has no output {name!r}. It has {', '.join(map(repr, self._outputs))}."
                )
        overridden = [name for name in feeds if name not in self._inputs and self._takes(name)]
        partial = len(set(outputs)) < len(self._outputs)

        def attempt(selection: Sequence[str]) -> _T:
            session = self._sessions.get(overridden, selection)
            self._require_inputs(feeds, session.inputs)
            if len(session.inputs) == len(self._inputs) + len(overridden):
                return run(session, feeds)
            needless = (self._inputs.keys() | overridden) - {spec.name for spec in session.inputs}
            return run(session, {name: value for name, value in feeds.items() if name not in needless})

        if not (partial and self._sessions.is_refused):
            try:
                return attempt(())
            except UnsupportedError:
                if not partial:
                    raise
                self._sessions.is_refused = True
        return attempt(list(outputs))

    def _run_bound(self, inputs: Mapping[str, OrtValue], places: Places, recurs: bool) -> Repeat | None:
        """Tensors on the session's own GPU stay there. Any others go through the host."""
        own, outputs = self._memory, places.outputs
        devices = {value._device for value in inputs.values()} | {each.device for each in outputs.values()}

        def run(session: Session, feeds: Mapping[str, OrtValue]) -> Repeat | None:
            if own != HOST and devices <= {own, HOST} and session.can_bind:
                tensors = {name: value._tensor for name, value in feeds.items()}
                return session.run_bound(tensors, places, self._stream, recurs=recurs)
            for gpu in filter(None, (device.gpu for device in devices)):
                gpu.interop.wait_for(self._stream)
            results = session.run({name: value._on_host() for name, value in feeds.items()})
            for name, destination in outputs.items():
                destination.store(results[name])
            return None

        return self._call(outputs, inputs, run)


def _feed(spec: TensorSpec | None, value: Any) -> Any:
    """An input as a Trivet session takes it."""
    if isinstance(value, OrtValue):
        return value._on_host()
    if type(value).__name__ == "OrtValue":  # The real package's.
        return value.numpy()
    if isinstance(value, list) and spec:
        if isinstance(spec, Port) and spec.kind == "sequence":
            return [_feed(None, each) for each in value]
        return value if spec.dtype == "string" else convert(spec, value)
    return value


def _for_load(keywords: Options) -> Options:
    """ONNX Runtime ignores a keyword that it doesn't know, so programs have them."""
    known = {"device", *(api.load.__kwdefaults__ or ())}
    for name in sorted(keywords.keys() - known - set(_OWN_KEYWORDS)):
        _log.warning("InferenceSession has no keyword %r, so it has no effect.", name)
    return {name: value for name, value in keywords.items() if name in known}


def _check_not_terminated(run_options: object) -> None:
    if getattr(run_options, "terminate", False):
        raise Fail("The run did not start, since its options' `terminate` flag is set. Clear the flag first.")
