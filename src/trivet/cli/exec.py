"""`trivet exec`."""

from typing import Annotated

from typer import Argument

from trivet.cli import options
from trivet.ort import environment

SETTINGS = {"allow_interspersed_args": False}  # Options that follow the command are its own.

Command = Annotated[list[str], Argument(metavar="COMMAND...", help="Any command, such as `python app.py`.")]


def exec(command: Command, device: options.Device = "auto", precision: options.Precision = None) -> None:
    """Run a command with Trivet in place of ONNX Runtime, in each Python that it starts."""
    environment.start(command, device, precision)
