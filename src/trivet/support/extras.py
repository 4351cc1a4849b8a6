"""Dependencies that are optional, or too slow to import unless they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trivet.errors import UsageError


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into the command that installs what is missing."""
    try:
        yield
    except ImportError as error:
        raise UsageError(f"{purpose} needs the {extra!r} extra ({error}). Run: pip install 'trivet[{extra}]'") from None


def numpy_type(name: str) -> np.dtype[Any]:
    """NumPy's type of this name. After this, NumPy itself knows the name."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (it registers its types)
    return np.dtype(name)
