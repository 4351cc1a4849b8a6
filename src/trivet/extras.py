"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from trivet.errors import UsageError


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into the command that installs what is missing."""
    try:
        yield
    except ImportError as error:
        raise UsageError(f"{purpose} needs the {extra!r} extra ({error}). Run: pip install 'trivet[{extra}]'") from None
