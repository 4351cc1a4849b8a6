"""Trivet compiles ONNX models to its own GPU and CPU kernels, and runs them."""

import importlib
from typing import TYPE_CHECKING

from trivet.errors import TrivetError
from trivet.support.version import __version__

__all__ = [
    "Artifact",
    "InferenceSession",
    "LanguageModel",
    "Session",
    "TrivetError",
    "__version__",
    "compile",
    "devices",
    "load",
]

_HOMES = {
    "Artifact": "runtime.artifact",
    "InferenceSession": "ort.session",
    "LanguageModel": "generation.model",
    "Session": "runtime",
    "compile": "api",
    "devices": "runtime",
    "load": "api",
}

if TYPE_CHECKING:
    from trivet.api import compile, load
    from trivet.generation.model import LanguageModel
    from trivet.ort.session import InferenceSession
    from trivet.runtime import Session, devices
    from trivet.runtime.artifact import Artifact
else:

    def __getattr__(name: str) -> object:
        """Import each public name on first use, so that `import trivet` costs nothing."""
        if name in ("backend", "ort"):
            return importlib.import_module(f"trivet.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'trivet' has no attribute {name!r}")
        return getattr(importlib.import_module(f"trivet.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
