"""What the numbers were measured on."""

import platform
import shutil
import subprocess

import onnxruntime
import torch
import transformers

import trivet
from trivet.runtime.device import DeviceInfo
from trivet.runtime.host import cores


def describe(device: DeviceInfo) -> dict[str, str]:
    facts = {
        "device": f"{device.name} ({device.description})",
        "host cores": str(cores()),
        "Trivet": trivet.__version__,
        "PyTorch": str(torch.__version__),
        "transformers": transformers.__version__,
        "ONNX Runtime": onnxruntime.__version__,
        "Python": platform.python_version(),
    }
    if device.backend == "cuda" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
        facts["driver"] = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return facts
