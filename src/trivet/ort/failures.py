"""Trivet's errors as the classes that ONNX Runtime raises in their place."""

from trivet.errors import DeviceError, InputError, ModelError, ToolchainError, TrivetError, UnsupportedError, UsageError
from trivet.ort.capi import onnxruntime_pybind11_state as status


class BadInput(InputError, ValueError):
    """What ONNX Runtime's Python layer refuses of a run."""


class BadUsage(UsageError, ValueError):
    """What it refuses of any other call."""


class BadBinding(InputError, RuntimeError):
    """What it refuses of an `OrtValue`, or of a run with I/O binding."""


class NoEntry(UsageError, RuntimeError):
    """A configuration has no such key."""


def as_status(error: TrivetError, otherwise: type[TrivetError] = status.Fail) -> TrivetError:
    """The error with the same message, in ONNX Runtime's class."""
    if type(error).__module__ in (__name__, status.__name__):
        return error
    match error:
        case InputError():
            return status.InvalidArgument(str(error))
        case UnsupportedError():
            return status.NotImplemented(str(error))
        case ModelError() if isinstance(error.__cause__, FileNotFoundError):
            return status.NoSuchFile(str(error))
        case DeviceError() | ToolchainError():
            return status.EPFail(str(error))
        case UsageError():
            return BadUsage(str(error))
    return otherwise(str(error))
