"""Writing a file so that a reader sees all of it or none."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block succeeds, and vanishes if it fails."""
    path = Path(os.path.realpath(path))  # Write through a link, as `open` does.
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError(f"{path} is not a regular file")  # Renaming would replace a device such as /dev/null.
    temporary = path.parent / f".{secrets.token_hex(8)}{path.suffix}.tmp"
    try:
        with temporary.open("x+b") as file:  # Unlike `tempfile`, this leaves the permissions to the umask.
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
