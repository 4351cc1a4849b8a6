"""Binds a case's arguments to the kernel's parameters: checks their types, and lays them out for the launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivet.errors import UsageError
from trivet.support.extras import numpy_type
from trivet.tools.kernelcheck.spec import Array, Case, Extent, is_float


@dataclass(frozen=True)
class Parameter:
    name: str
    pointer: bool
    type: str  # The NumPy name of its type, or of the type that it points to. A struct is "void".
    nbytes: int


@dataclass(frozen=True)
class ArrayArgument:
    name: str
    data: Array
    expected: Array | None
    scratch: bool


@dataclass(frozen=True)
class BoundCase:
    size: int
    grid: Extent
    block: Extent
    shared: int
    buffers: list[ArrayArgument]
    values: list[int | bytes]  # For each parameter, a buffer's index or the value itself.
    symbols: dict[str, bytes]
    rtol: float | None
    atol: float | None

    @property
    def nbytes(self) -> int:
        return sum(buffer.data.nbytes for buffer in self.buffers)


def bind(case: Case, parameters: Sequence[Parameter]) -> BoundCase:
    """An array that is passed twice is one buffer."""
    if len(case.args) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise UsageError(f"The kernel takes {len(parameters)} arguments ({names}), but `args` has {len(case.args)}.")
    buffers: list[ArrayArgument] = []
    values: list[int | bytes] = []
    for index, (given, parameter) in enumerate(zip(case.args, parameters, strict=True)):
        aliases = [other for other, value in enumerate(case.args) if value is given]
        if not _suits(given, parameter):
            raise _mismatch(index, given, parameter, case.size)
        if not parameter.pointer:
            values.append(_bytes(given, parameter))
        elif given is None:
            values.append(bytes(parameter.nbytes))
        elif aliases[0] < index:
            values.append(values[aliases[0]])
        else:
            named = [case.expect[other] for other in aliases if other in case.expect]
            expected = next((value for value in named if value is not None), None)
            values.append(len(buffers))
            data = given.astype(given.dtype.newbyteorder("="), order="C")
            buffers.append(ArrayArgument(parameter.name, data, expected, bool(named) and expected is None))
    if wrong := [index for index in case.expect if not parameters[index].pointer]:
        raise UsageError(f"`expect` names argument {wrong[0]}, which the kernel takes by value. Name an output.")
    return BoundCase(case.size, case.grid, case.block, case.shared, buffers, values, case.symbols, case.rtol, case.atol)


def _is_aggregate(parameter: Parameter) -> bool:
    return parameter.type == "void" or numpy_type(parameter.type).itemsize != parameter.nbytes


def _suits(given: Any, parameter: Parameter) -> bool:
    wanted = numpy_type(parameter.type)
    if parameter.pointer:
        if not isinstance(given, np.ndarray) or given.dtype.kind in "OSU":
            return given is None
        same_bits = given.dtype.kind in "iu" and given.itemsize == wanted.itemsize and wanted.kind in "iu"
        as_bytes = wanted.itemsize <= 1
        bf16_as_uint16 = (parameter.type, given.dtype.name) == ("bfloat16", "uint16")
        as_parts = given.dtype.kind in "cV" and not is_float(given.dtype)
        return given.dtype.name == wanted.name or same_bits or as_bytes or bf16_as_uint16 or as_parts
    if _is_aggregate(parameter):
        return isinstance(given, np.ndarray | np.generic) and given.nbytes == parameter.nbytes
    if is_float(wanted):
        return isinstance(given, int | float) or (isinstance(given, np.generic) and is_float(given.dtype))
    least, most = (0, 1) if wanted.kind == "b" else (np.iinfo(wanted).min, np.iinfo(wanted).max)
    return isinstance(given, int | np.integer | np.bool_) and least <= int(given) <= most


def _bytes(given: Any, parameter: Parameter) -> bytes:
    return (np.asarray(given) if _is_aggregate(parameter) else np.array(given).astype(parameter.type)).tobytes()


def _mismatch(index: int, given: object, parameter: Parameter, size: int) -> UsageError:
    found = f"an array of {given.dtype}" if isinstance(given, np.ndarray) else repr(given)[:60]
    if parameter.pointer:
        wanted = "an array" if parameter.type == "void" else f"an array of {parameter.type}"
    elif _is_aggregate(parameter):
        wanted = f"a struct of {parameter.nbytes} bytes, as a NumPy record or array"
    else:
        wanted = f"one {parameter.type}"
    return UsageError(
        f"At n = {size}, args[{index}] is {found}, but the parameter `{parameter.name}` takes {wanted}. "
        "Correct the spec or the kernel."
    )
