"""The machine that the numbers are measured on."""

import contextlib
import platform
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version

import trivet
from trivet.runtime import DeviceInfo, open_device
from trivet.runtime.host import cores


def describe(devices: Sequence[DeviceInfo]) -> dict[str, str]:
    facts = {device.name: f"({device.description})" for device in devices}
    facts |= {"host cores": str(cores()), "Trivet": trivet.__version__, "Python": platform.python_version()}
    for package in ("torch", "transformers", "timm", "diffusers", "onnxruntime", "ncnn"):
        with contextlib.suppress(PackageNotFoundError):
            facts[package] = version(package)
    if any(device.backend != "cpu" for device in devices) and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
        facts["NVIDIA driver"] = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return facts


@contextlib.contextmanager
def keep_awake(devices: Sequence[DeviceInfo]) -> Iterator[None]:
    """Under Vulkan alone, an NVIDIA card idles at a sixth of its clock between bursts of work.

    An open CUDA context holds it at full speed, for Trivet and its peer alike, and as it is when CUDA is timed.
    """
    cards = {device.description for device in devices if device.backend == "vulkan"}
    with contextlib.ExitStack() as stack:
        for twin in trivet.devices() if cards else ():
            if twin.backend == "cuda" and twin.description in cards and not twin.problem:
                stack.callback(open_device(twin.name).close)
        yield
