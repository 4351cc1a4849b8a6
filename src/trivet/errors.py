"""The errors that Trivet raises on purpose. Each message gives a cause and a remedy."""


class TrivetError(Exception):
    """The base of every error that Trivet raises on purpose."""

    exit_status = 2


class UsageError(TrivetError):
    """An option has a value that Trivet does not know, or two options contradict each other."""


class ModelError(TrivetError):
    """The model can't be read, or breaks the ONNX specification."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that Trivet does not implement."""


class InputError(TrivetError):
    """An input has the wrong name, type or shape, or values that the model can't take."""


class Fp16OverflowError(InputError):
    """With these inputs, a value is too large for the fp16 that a plan stores it in."""

    def __init__(self, message: str, keep_fp32: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.keep_fp32 = keep_fp32  # The nodes that need fp32, as far as is known.


class ArtifactError(TrivetError):
    """A `.trivet` file is damaged, too new, or holds no plan for what was asked of it."""


class DeviceError(TrivetError):
    """A device or its driver is missing, or failed."""

    exit_status = 3


class OutOfMemoryError(DeviceError):
    """The device has too little memory for the model. As with bad input, the remedy is to ask for less."""

    exit_status = 2


class ToolchainError(TrivetError):
    """The native compiler for a target is missing, or failed."""

    exit_status = 3
