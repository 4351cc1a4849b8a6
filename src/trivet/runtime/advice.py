"""The cause and remedy of a device's error. The catalogue of causes is loaded only once there is an error."""

from trivet.errors import DeviceError


class MissingDriverError(DeviceError):
    """Takes a message and a cause's id. It is usually caught unseen, so the remedy is looked up only when shown."""

    def __str__(self) -> str:
        what, cause = self.args
        return f"{what}. {remedy(cause)}"


def remedy(cause: str) -> str:
    from trivet.diagnosis.catalogue import diagnose

    return diagnose(cause).fix


def explanation(backend: str, message: str, status: int) -> str:
    """The likeliest cause of a driver's error, and its remedy."""
    from trivet.diagnosis.ranking import explain_status

    diagnosis = explain_status(backend, message, status)
    return f"{diagnosis.cause} {diagnosis.fix}"
