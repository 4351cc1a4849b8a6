"""A reproducible, uncompressed zip, in which every byte is covered by a checksum.

The manifest holds the checksums of the other members. The zip's comment is the *file checksum*, which covers the rest:
the manifest, the headers and the directory. So each byte is hashed once.
"""

import hashlib
import mmap
import os
import re
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"

_NAMES = re.compile(
    rf"{re.escape(MANIFEST)}|{re.escape(WEIGHTS)}|(binaries|sources)/[0-9a-f]{{64}}|attachments/[a-z]+\.json"
)
_CHECKSUM_BYTES = 64
_HEADER = struct.Struct("<26xHH")  # A member's header ends with the lengths of its name and of its extra field.
_PADDING = struct.pack("<HHH53x", 0xD935, 55, 128)  # An extra field that starts the weights at byte 128.


def checksum(pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def write(file: BinaryIO, members: Mapping[str, Sequence[bytes | memoryview]]) -> None:
    """Write the members in order to an empty file, which must also be readable."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = bytes(_CHECKSUM_BYTES)
        for name, pieces in members.items():
            info = zipfile.ZipInfo(name)
            info.create_system, info.external_attr = 3, 0o100644 << 16  # An ordinary Unix file, whoever writes it.
            info.extra = _PADDING if name == WEIGHTS else b""
            with archive.open(info, "w", force_zip64=name == WEIGHTS) as member:
                member.writelines(pieces)
    comment = _file_checksum(file, _locate(file))
    file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
    file.write(comment)


def starts_like_artifact(file: BinaryIO) -> bool:
    """Whether its first member is an artifact's. That tells a truncated artifact from a foreign file."""
    return _read(file, _HEADER.size, len(WEIGHTS)) == WEIGHTS.encode()


class Archive:
    """Maps the members of an open file. Raises ValueError for anything that `write` would not have written."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._extents = _locate(file)
        self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._comment = self._mapped[-_CHECKSUM_BYTES:]

    def overwritten(self) -> bool:
        """Whether the file was rewritten in place, after which reading its members gives wrong data or crashes."""
        return self._mapped.size() != len(self._mapped) or self._mapped[-_CHECKSUM_BYTES:] != self._comment

    def read(self, name: str) -> memoryview:
        if name not in self._extents:
            raise ValueError(f"its member {name!r} is missing")
        extent = self._extents[name]
        return memoryview(self._mapped)[extent.start : extent.stop]

    def read_verified(self, checksums: Mapping[str, str]) -> dict[str, memoryview]:
        """Every member but the manifest, after the whole file has passed its checksums."""
        if unlisted := self._extents.keys() - checksums.keys() - {MANIFEST}:
            raise ValueError(f"its member {min(unlisted)!r} is not in the manifest")
        if odd := [name for name in self._extents if not _NAMES.fullmatch(name)]:
            raise ValueError(f"it has a member with the unexpected name {odd[0]!r:.80}")
        members = {name: self.read(name) for name in checksums}
        for name, data in members.items():
            if checksum([data]) != checksums[name]:
                raise ValueError(f"its member {name!r} fails its checksum")
        if _file_checksum(self._file, self._extents) != self._comment:
            raise ValueError("its manifest or its zip headers fail their checksum")
        return members


def _locate(file: BinaryIO) -> dict[str, range]:
    """Where each member's data lies, in the order of the file."""
    try:
        with zipfile.ZipFile(file) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, ValueError) as error:
        raise ValueError("it is cut short, or its zip directory is broken") from error
    extents, end, size = {}, 0, file.seek(0, os.SEEK_END)
    for info in sorted(infos, key=lambda info: info.header_offset):
        if not end <= info.header_offset <= size - _HEADER.size:
            raise ValueError("its members overlap, or lie outside it")
        start = info.header_offset + _HEADER.size + sum(_HEADER.unpack(_read(file, info.header_offset, _HEADER.size)))
        end = start + info.compress_size
        if end > size:
            raise ValueError(f"its member {info.filename!r} is cut short")
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its member {info.filename!r} is compressed")
        if info.file_size != info.compress_size:
            raise ValueError(f"its member {info.filename!r} has two sizes")
        if info.orig_filename in extents:
            raise ValueError(f"it has two members named {info.filename!r}")
        extents[info.orig_filename] = range(start, end)
    return extents


def _file_checksum(file: BinaryIO, extents: Mapping[str, range]) -> bytes:
    """The checksum of what the manifest's checksums leave out."""
    covered = [extent for name, extent in extents.items() if name != MANIFEST]
    starts = [0, *(extent.stop for extent in covered)]
    stops = [*(extent.start for extent in covered), file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES]
    return checksum(
        _read(file, start, max(stop - start, 0)) for start, stop in zip(starts, stops, strict=True)
    ).encode()


def _read(file: BinaryIO, offset: int, nbytes: int) -> bytes:
    file.seek(offset)
    return file.read(nbytes)
