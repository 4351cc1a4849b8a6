"""Running compiled models. Nothing here imports the compiler."""

from trivet.runtime.backends import devices, open_device
from trivet.runtime.device import Device, DeviceInfo
from trivet.runtime.executable import Executable
from trivet.runtime.missing_plans import missing_plan
from trivet.runtime.session import Session

__all__ = ["Device", "DeviceInfo", "Executable", "Session", "devices", "missing_plan", "open_device"]
