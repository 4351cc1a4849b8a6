"""ONNX Runtime's inference API, and `install`, which makes `import onnxruntime` give it."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trivet.ort.importer import VERSION as __version__  # noqa: F401
    from trivet.ort.importer import install as install
    from trivet.ort.namespace import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `trivet exec` starts its command without loading the runtime."""
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(f"module 'trivet.ort' has no attribute {name!r}")
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        home = importlib.import_module(f"{__name__}.{'importer' if name == 'install' else 'namespace'}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "install"]
