"""Standing in for the `onnxruntime` package, whether or not it is installed.

A *stand-in* is a module that has the name of one of the package's, and looks each attribute up as it is asked for. The
package's other modules, if it is installed, are imported as ever.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata, util
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trivet.ort import environment

VERSION = "1.32.0"
"""The release of ONNX Runtime whose API this is. Programs compare it with the oldest that they support."""

_PACKAGE, _CAPI = "onnxruntime", "onnxruntime.capi"
_BINDINGS = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
_STAND_INS = (_PACKAGE, _CAPI, *(f"{_CAPI}.{name}" for name in _BINDINGS))
_SOURCES = ("trivet.ort.namespace", "trivet.ort.capi.onnxruntime_pybind11_state")
_REWRITERS = ("__init__.py", "capi", "quantization", "tools", "transformers/optimizer.py")
"""The parts of the real package that get its own classes: its core, and the tools that rewrite a model."""

_log = logging.getLogger("trivet")
_originals: dict[str, ModuleType] = {}


def install(device: str = "auto", precision: str | None = None) -> None:
    """From now on `import onnxruntime` gives Trivet, in this process and in each Python that it starts.

    Every session then takes `device` and `precision`, which are those of `trivet.load`, whichever providers it lists.
    Under `trivet exec`, that command's options are the defaults.
    """
    environment.check(device, precision)
    device = os.environ.get(environment.DEVICE, device) if device == "auto" else device
    environment.export(device, precision or os.environ.get(environment.PRECISION))
    take_over()


def take_over() -> None:
    if is_installed():
        return
    sys.meta_path = [StandIns(), *sys.meta_path, _Distributions()]
    if (package := sys.modules.get(_PACKAGE)) is None:
        return
    _log.warning(
        "onnxruntime was imported before `install()`. Sessions that exist, and classes that were imported by name, are "
        "still its own. Call `install()` first, or use `trivet exec`."
    )
    _originals.update({name: sys.modules.pop(name) for name in _STAND_INS[1:] if name in sys.modules})
    _originals[_PACKAGE] = original = ModuleType(_PACKAGE)
    vars(original).update(vars(package))
    for name, value in vars(original).items():  # Others hold this very module, so it becomes the stand-in.
        if name == "__version__" or not (name.startswith("_") or isinstance(value, ModuleType)):
            delattr(package, name)
    StandIns().exec_module(package)


def is_installed() -> bool:
    return any(isinstance(finder, StandIns) for finder in sys.meta_path)


def real_onnxruntime() -> Any:
    """The real package, even where Trivet stands in for it. Raises ImportError if there is none."""
    package = import_module(_PACKAGE)
    return _original(_PACKAGE) if is_installed() else package


class StandIns:
    """Their finder and their loader."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _STAND_INS:
            return None
        real = _real_spec(name)
        spec = ModuleSpec(name, self, origin=real.origin if real else __file__)  # type: ignore[arg-type]
        spec.has_location = True
        if name in (_PACKAGE, _CAPI):
            spec.submodule_search_locations = list(real.submodule_search_locations or ()) if real else []
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        real = _real_spec(_PACKAGE)
        folder = real.origin.removesuffix("__init__.py") if real and real.origin else None
        rewriters = tuple(folder + part for part in _REWRITERS) if folder else ()

        def look_up(name: str) -> Any:
            caller = sys._getframe(1).f_code.co_filename
            if caller.startswith(rewriters):
                return _attribute([_original(module.__name__)], name, module)
            ours = [import_module(each) for each in _SOURCES]
            if folder and caller.startswith(folder) and not any(hasattr(each, name) for each in ours):
                return _attribute([_original(module.__name__)], name, module)
            return _attribute(ours, name, module)

        vars(module).update(__getattr__=look_up, __dir__=lambda: [*vars(module), *look_up("__all__")])
        if module.__name__ == _PACKAGE:
            for name in _STAND_INS[1:]:  # Programs reach them without importing them.
                import_module(name)


def _attribute(sources: Sequence[ModuleType], name: str, module: ModuleType) -> Any:
    if name == "__all__":
        return [each for source in sources for each in getattr(source, name, vars(source)) if each[0] != "_"]
    if name == "__version__" or not name.startswith("__"):
        for source in sources:
            if name in vars(source):
                return vars(source)[name]
    raise AttributeError(f"module {module.__name__!r}, for which Trivet stands in, has no attribute {name!r}")


def _real_spec(name: str) -> ModuleSpec | None:
    parent = name.rpartition(".")[0]
    outer = _real_spec(parent) if parent else None
    if parent and not outer:
        return None
    spec = PathFinder.find_spec(name, outer.submodule_search_locations if outer else None)
    return spec if spec and spec.loader else None  # A folder that is left over has the name, but no loader.


def _original(name: str) -> ModuleType:
    """The real module that a stand-in hides. It is never in `sys.modules`."""
    if name not in _originals:
        spec, stand_in = _real_spec(name), sys.modules[name]
        if not (spec and spec.loader):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        try:
            _originals[name] = util.module_from_spec(spec)
            spec.loader.exec_module(_originals[name])
        except BaseException:
            _originals.pop(name, None)
            raise
        finally:
            sys.modules[name] = stand_in  # An extension module may enter itself.
    return _originals[name]


class _Distributions:
    """Answers programs that look the package up before they import it. It lists nothing, so pip is not misled."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        return None

    def find_distributions(self, context: object = None) -> Iterator[metadata.Distribution]:
        name = str(getattr(context, "name", "")).lower().replace("_", "-")
        if name in (_PACKAGE, f"{_PACKAGE}-gpu"):
            yield _Distribution(name)


class _Distribution(metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\nSummary: Trivet stands in for it\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path
