"""The lowerings of ONNX's ops, one family to a file and one domain to a folder. Importing a family registers it."""

import importlib
import pkgutil

from trivet.compiler.frontend.node import LOWERINGS

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["LOWERINGS"]
