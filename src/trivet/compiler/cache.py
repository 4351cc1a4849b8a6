"""The on-disk cache of binaries and whole artifacts.

An entry appears by an atomic rename and carries a checksum, so processes share the cache without a lock: the worst
that a race or a kill can cause is a miss.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from trivet.artifact import Artifact
from trivet.errors import ArtifactError, TrivetError
from trivet.files import LEFTOVERS, cache_folder, read_checked, write_checked

_log = logging.getLogger("trivet")
# Eviction touches only such files and leftovers, so TRIVET_CACHE may name a folder that holds other files.
_SUFFIX = ".cached"
_ABANDONED_SECONDS = 3600


class Cache:
    """Entries by kind and key. Beyond `limit` bytes the least recently used go, except those of the kind "tuning"."""

    def __init__(self, root: Path | None = None, limit: int = 8 << 30) -> None:
        self.root = root or cache_folder()
        self._limit = limit
        self._credit = 0  # Bytes that may still be written before the folder is measured again.
        self._warned = False

    def get(self, kind: str, key: str) -> bytes | None:
        path = self._path(kind, key)
        try:
            return read_checked(path)
        except ValueError:
            _discard(path)
            return None

    def put(self, kind: str, key: str, data: bytes) -> None:
        self._store(self._path(kind, key), lambda path: write_checked(path, data))

    def get_artifact(self, key: str) -> Artifact | None:
        path = self._path("artifact", key)
        try:
            artifact = Artifact.open(path)
        except ArtifactError as error:
            if not isinstance(error.__cause__, OSError):  # Not merely absent.
                _discard(path)
            return None
        _mark_used(path)
        return artifact

    def put_artifact(self, key: str, artifact: Artifact) -> None:
        self._store(self._path("artifact", key), artifact.save)

    def _path(self, kind: str, key: str) -> Path:
        return self.root / kind / (key + _SUFFIX)

    def _store(self, path: Path, write: Callable[[Path], None]) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
            with suppress(FileNotFoundError):  # Another process has evicted it already.
                self._credit -= path.stat().st_size
            if self._credit < 0:
                self._credit = self._limit // 64
                self._evict(keep=path)
        except (OSError, TrivetError) as error:
            if not self._warned:
                self._warned = True
                _log.warning(
                    "Can't write to the cache in %s (%s). Set TRIVET_CACHE to a writable folder.", self.root, error
                )

    def _evict(self, keep: Path) -> None:
        for status, path in self._files(LEFTOVERS):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        total = 0
        for status, path in sorted(self._files(f"*{_SUFFIX}"), key=lambda file: -file[0].st_mtime_ns):
            total += status.st_size
            if total > self._limit and path != keep:
                path.unlink(missing_ok=True)

    def _files(self, pattern: str) -> Iterator[tuple[os.stat_result, Path]]:
        for path in self.root.glob(f"*/{pattern}"):
            if path.parent.name != "tuning":
                with suppress(FileNotFoundError):
                    yield path.stat(), path


def _mark_used(path: Path) -> None:
    with suppress(OSError):  # A read-only cache still serves hits.
        os.utime(path)


def _discard(path: Path) -> None:
    _log.warning("The cache entry %s is damaged, so it is being rebuilt.", path)
    with suppress(OSError):
        path.unlink()
