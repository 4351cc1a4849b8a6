"""The script that tries one framework. Its interpreter may be Python 3.8, and may lack Trivet.

It yields the name of each step, and fields of a `FrameworkProbe` as it learns them.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from typing import Any

_JAX_PLUGINS = ("cuda11", "cuda12", "cuda13", "rocm60", "rocm7")
_PACKAGES = {
    "torch": ["torch"],
    "jax": ["jax", "jaxlib", *(f"jax-{plugin}-plugin" for plugin in _JAX_PLUGINS)],
    "onnxruntime": [f"onnxruntime{suffix}" for suffix in ("", "-gpu", "-rocm", "-migraphx", "-directml", "-openvino")],
}
_PROVIDERS = {"CUDAExecutionProvider": "cuda", "MIGraphXExecutionProvider": "rocm", "ROCMExecutionProvider": "rocm"}
_SIZE = 64

# The ONNX model `y = MatMul(x, x)` in fp32, of any shape.
_MODEL = (
    b'\x08\x07:,\n\x11\n\x01x\n\x01x\x12\x01y"\x06MatMul\x12\x01g'
    b"Z\t\n\x01x\x12\x04\n\x02\x08\x01b\t\n\x01y\x12\x04\n\x02\x08\x01B\x02\x10\r"
)


def work(name: str | None = None) -> Iterator[str | dict[str, Any]]:
    """Test the named framework or, without a name, list the frameworks that are installed."""
    if name:
        yield "import"
        yield from {"torch": _torch, "jax": _jax, "onnxruntime": _onnxruntime}[name]()
        return
    for each in _PACKAGES:
        spec, versions = importlib.util.find_spec(each), _versions(each)
        if versions or (spec and spec.origin):  # An uninstall can leave a bare folder.
            packages = tuple(f"{package} {version}" for package, version in versions.items())
            yield {"name": each, "version": next(iter(versions.values()), None), "packages": packages}


def _versions(framework: str) -> dict[str, str]:
    versions = {}
    for package in _PACKAGES[framework]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _torch() -> Iterator[str | dict[str, Any]]:
    import torch

    hip, cuda = getattr(torch.version, "hip", None), torch.version.cuda
    others = (name for name in ("xpu", "mps") if hasattr(getattr(torch, name, None), "device_count"))
    kind = "cuda" if hip or cuda else next((name for name in others if getattr(torch, name).device_count()), "cpu")
    yield {"version": str(torch.__version__), "build": "rocm" if hip else kind, "build_version": hip or cuda}
    places = [kind]
    if kind == "cuda":
        yield "devices"
        # The public list is empty when no GPU is usable, which is when it matters.
        yield {"architectures": tuple(torch.cuda.get_arch_list() or (torch._C._cuda_getArchFlags() or "").split())}
        if not torch.cuda.is_available():
            yield {"ran_on": "cpu"}  # A program that checks `is_available` would fall back to the CPU.
        torch.cuda.init()  # If no GPU is usable, this raises an error that says why.
        places = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        yield {"devices": tuple(map(torch.cuda.get_device_name, places))}
    yield "operation"
    for place in places:
        x = torch.ones(_SIZE, _SIZE, device=place)  # The sum tests PyTorch's kernels, and the matmul its BLAS.
        if ((x + x) @ x).cpu().tolist() != [[2 * _SIZE] * _SIZE] * _SIZE:
            yield {"correct": False}
    yield {"ran_on": "cpu" if kind == "cpu" else "gpu"}


def _jax() -> Iterator[str | dict[str, Any]]:
    plugin = re.search(r"(cuda|rocm)(1\d|\d)", str(_versions("jax")))  # Older builds name it in jaxlib's version.
    yield {"build": plugin[1], "build_version": plugin[2]} if plugin else {"build": "cpu"}
    import jax

    yield {"version": jax.__version__}
    yield "devices"
    devices = jax.local_devices()
    yield {"devices": tuple(device.device_kind for device in devices if device.platform != "cpu")}
    if not plugin:
        yield {"build": devices[0].platform}
    yield "operation"
    for device in devices:
        x = jax.device_put(jax.numpy.ones((_SIZE, _SIZE)), device)
        if ((x + x) @ x).tolist() != [[2 * _SIZE] * _SIZE] * _SIZE:
            yield {"correct": False}
    yield {"ran_on": "cpu" if devices[0].platform == "cpu" else "gpu"}


def _onnxruntime() -> Iterator[str | dict[str, Any]]:
    import numpy as np
    import onnxruntime

    providers = onnxruntime.get_available_providers()
    wanted = [provider for provider in _PROVIDERS if provider in providers][:1]
    yield {
        "version": onnxruntime.__version__,
        "build": _PROVIDERS[wanted[0]] if wanted else "cpu",
        "build_version": getattr(onnxruntime, "cuda_version", None) or None,
        "providers": tuple(providers),
    }
    yield "operation"
    session = onnxruntime.InferenceSession(_MODEL, providers=[*wanted, "CPUExecutionProvider"])
    (y,) = session.run(None, {"x": np.ones((_SIZE, _SIZE), np.float32)})
    # A provider that fails to load, or to run, is dropped with no more than a warning.
    yield {
        "ran_on": "gpu" if set(wanted) & set(session.get_providers()) else "cpu",
        "correct": bool((y == _SIZE).all()),
    }
