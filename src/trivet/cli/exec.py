"""`trivet exec`."""

import os
import signal
import sys
from typing import Annotated

from typer import Argument

from trivet.cli import options
from trivet.errors import UsageError
from trivet.ort import environment

SETTINGS = {"allow_interspersed_args": False}  # Options that follow the command are its own.

Command = Annotated[list[str], Argument(metavar="COMMAND...", help="Any command, such as `python app.py`.")]


def exec(command: Command, device: options.Device = "auto", precision: options.Precision = None) -> None:
    """Run a command with Trivet in place of ONNX Runtime, in each Python that it starts."""
    environment.check(device, precision)
    environment.export(device, precision)
    sys.stderr.flush()
    for name in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and the command would inherit that.
        signal.signal(name, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        remedy = f"`python {command[0]}`" if command[0].endswith(".py") else "a program that is on PATH, or its path"
        raise UsageError(f"Can't run {command[0]!r}: {getattr(error, 'strerror', error)}. Give {remedy}.") from error
