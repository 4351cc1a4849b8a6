"""What the numbers were measured on."""

import contextlib
import platform
import shutil
import subprocess
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

import trivet
from trivet.runtime.device import DeviceInfo
from trivet.runtime.host import cores


def describe(devices: Sequence[DeviceInfo]) -> dict[str, str]:
    facts = {device.name: f"({device.description})" for device in devices}
    facts |= {"host cores": str(cores()), "Trivet": trivet.__version__, "Python": platform.python_version()}
    for package in ("torch", "transformers", "onnxruntime", "ncnn"):
        with contextlib.suppress(PackageNotFoundError):
            facts[package] = version(package)
    if any(device.backend != "cpu" for device in devices) and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
        facts["NVIDIA driver"] = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return facts
