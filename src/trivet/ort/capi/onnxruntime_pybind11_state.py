"""ONNX Runtime's exceptions, under its own names. Each is also the `TrivetError` that is nearest to it."""

from trivet.errors import DeviceError, InputError, ModelError, TrivetError, UnsupportedError


class Fail(TrivetError):
    """An option can't be honoured, or a run failed for a reason that has no class of its own."""


class InvalidArgument(InputError):
    """An input or an output has the wrong name, type or shape, or an index is out of range."""


class NoSuchFile(ModelError):
    """The model's file is missing."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model breaks the ONNX specification."""


class NotImplemented(UnsupportedError):
    """The model uses something that Trivet does not implement."""


class EPFail(DeviceError):
    """The device or its compiler is missing, or failed."""


# Programs catch these too, but nothing raises them.
class DeviceReset(DeviceError): ...


class EngineError(DeviceError): ...


class ModelLoadCanceled(ModelError): ...


class ModelLoaded(ModelError): ...


class ModelRequiresCompilation(ModelError): ...


class NoModel(ModelError): ...


class NotFound(TrivetError): ...


class RuntimeException(TrivetError): ...
