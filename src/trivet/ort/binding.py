"""I/O binding: runs whose inputs and outputs are in memory that the program chose, and that it may keep reusing."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trivet.ort.failures import BadBinding, BadUsage
from trivet.ort.values import OrtDevice, OrtValue
from trivet.runtime.backends.gpu.bound import Repeat

MAX_REPEATS = 32
"""For how many recent sets of shapes a binding can repeat its run at once."""


class Session(Protocol):
    def _takes(self, name: str) -> bool: ...

    def _run_bound(self, inputs: Mapping[str, OrtValue], places: Places, recurs: bool) -> Repeat | None: ...


@dataclass
class Destination:
    """Where an output goes: into the program's own `value` if that is `fixed`, and otherwise into one on `device`."""

    name: str
    device: OrtDevice
    value: OrtValue
    fixed: bool

    def place(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> OrtValue:
        """As in ONNX Runtime, a run overwrites the value that the last one made."""
        value = self.value
        if value.is_tensor() and value._tensor.shape == shape and value._dtype == dtype:
            return value
        if self.fixed:
            raise BadBinding(
                f"The output {self.name!r} is {dtype} {list(shape)}, but is bound to {value!r}. "
                "Bind memory of that type and shape, or bind only a device."
            )
        self.value = OrtValue._empty(shape, dtype, self.device)
        return self.value

    def store(self, result: Any) -> None:
        """Take a result of a run on the host."""
        if isinstance(result, np.ndarray) and result.dtype != object and (self.fixed or self.value.has_value()):
            self.place(result.shape, result.dtype).update_inplace(result)
        elif self.fixed:
            raise BadBinding(f"The output {self.name!r} is not a tensor of numbers. Bind only its name.")
        else:
            self.value = OrtValue(result)._moved(self.device)


@dataclass
class Places:
    """A binding's outputs, and all its addresses on the GPU. Those are up to date while it has a `Repeat`."""

    outputs: Mapping[str, Destination]
    sources: dict[str, int] = field(default_factory=dict)
    targets: dict[str, int] = field(default_factory=dict)

    def __call__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self.outputs[name].place(shape, dtype)._data if name in self.outputs else None


class IOBinding:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, Destination] = {}
        self._pointers: dict[tuple[str, bool], tuple[object, ...]] = {}  # The arguments of the last binds by address.
        self._places = Places(self._outputs)
        self._repeat: Repeat | None = None  # For the shapes that are bound.
        self._repeats: dict[tuple[object, ...], Repeat | None] = {}  # By recent layouts, the oldest first.

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        device = OrtDevice.make(device_type, device_id)
        pointer: tuple[Any, ...] = (buffer_ptr, device, element_type, *shape)
        if self._pointers.get((name, False)) != pointer:
            self.bind_ortvalue_input(name, (_on_gpu_at if device.gpu else _at)(*pointer))
            self._pointers[name, False] = pointer

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if not self._session._takes(name):
            raise BadBinding(f"The model has no input {name!r}. `get_inputs()` lists them.")
        self._rebound(self._inputs.get(name), _checked(ortvalue))
        self._inputs[name], self._places.sources[name] = ortvalue, ortvalue._address
        self._pointers.pop((name, False), None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = OrtDevice.make(device_type, device_id)
        if buffer_ptr is None:
            return self._bind(Destination(name, device, OrtValue(None, device), fixed=False))
        if element_type is None or shape is None:
            raise BadUsage("An output that is bound to `buffer_ptr` needs `element_type` and `shape` too.")
        pointer: tuple[Any, ...] = (buffer_ptr, device, element_type, *shape)
        if self._pointers.get((name, True)) != pointer:
            self.bind_ortvalue_output(name, (_on_gpu_at if device.gpu else _at)(*pointer))
            self._pointers[name, True] = pointer
        return None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind(Destination(name, _checked(ortvalue)._device, ortvalue, fixed=ortvalue.has_value()))

    def clear_binding_inputs(self) -> None:
        self._inputs, self._pointers, self._repeat = {}, {}, None

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._pointers, self._repeat = {}, None

    def synchronize_inputs(self) -> None:
        """Wait for all the work on each GPU that holds an input or an output, on whichever stream it is."""
        values = (*self._inputs.values(), *self.get_outputs())
        for device in {value._device for value in values}:
            if gpu := device.gpu:
                gpu.interop.synchronize()

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for: a run returns only once its outputs are written."""

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [each.value for each in self._outputs.values()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            each._data.copy() if isinstance(each._data, np.ndarray) else each._on_host() for each in self.get_outputs()
        ]

    def _bind(self, destination: Destination) -> None:
        name = destination.name
        self._rebound(self._outputs[name].value if name in self._outputs else None, destination.value)
        self._outputs[name], self._places.targets[name] = destination, destination.value._address
        self._pointers.pop((name, True), None)

    def _rebound(self, old: OrtValue | None, new: OrtValue) -> None:
        if old is None or old._layout != new._layout:
            self._repeat = None

    def _run(self) -> None:
        if not self._repeat:
            self._take(self._repeats.get(self._layouts()))
        if self._repeat and self._repeat():
            return
        if not self._outputs:
            raise BadBinding("No output is bound. Call `bind_output` for at least one.")
        self._repeat = None
        repeat = self._session._run_bound(self._inputs, self._places, self._layouts() in self._repeats)
        self._repeats[self._layouts()] = repeat  # The run may have allocated outputs.
        if len(self._repeats) > MAX_REPEATS:
            del self._repeats[next(iter(self._repeats))]
        self._take(repeat)

    def _take(self, repeat: Repeat | None) -> None:
        self._repeat = repeat
        if repeat:
            self._places.sources = {name: value._address for name, value in self._inputs.items()}
            self._places.targets = {name: each.value._address for name, each in self._outputs.items()}

    def _layouts(self) -> tuple[object, ...]:
        inputs = [value._layout for value in self._inputs.values()]
        return *self._inputs, *inputs, *self._outputs, *[each.value._layout for each in self._outputs.values()]


def _at(address: int, device: OrtDevice, element_type: Any, *shape: int) -> OrtValue:
    return OrtValue._at(address, shape, element_type, device)


_on_gpu_at = functools.lru_cache(256)(_at)  # A framework's allocator comes back to the same few addresses.


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise BadBinding(f"Expected an OrtValue, but got {type(value).__name__}. See `OrtValue.ortvalue_from_numpy`.")
    return value
