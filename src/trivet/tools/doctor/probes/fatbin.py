"""The targets of the GPU code in a file: NVIDIA's fat binaries, and Clang's offload bundles for AMD.

A fat binary's headers name each entry's target, so nothing need be decompressed.
"""

import re
import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

from trivet.diagnosis.results import GpuCode

_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # The magic, version and header size. The content's size follows.
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_PTX, _CUBIN = 1, 2
_ARCHITECTURE_ONLY, _FAMILY_ONLY = 1 << 20, 1 << 21
_SMALLEST_KERNEL = 2048  # A cubin with no code is smaller.

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_MOST_BUNDLED, _LONGEST_NAME = 256, 256

_TOOLKIT_MAJORS = {7: 11, 8: 12, 9: 13}  # By PTX's major version. The minor versions agree, except for these:
_TOOLKITS = {(6, 0): "9.0", (6, 1): "9.1", (6, 2): "9.2", (6, 3): "10.0", (6, 4): "10.1", (6, 5): "10.2"}
_TOOLKITS |= {(8, 6): "12.7", (8, 7): "12.8", (8, 8): "12.9"}


class _Entry(NamedTuple):
    target: str
    ptx_version: tuple[int, int] | None
    empty: bool


def gpu_code(path: str, data: mmap, relocatable: range = range(0)) -> GpuCode | None:
    """`relocatable` is the byte range of relocatable device code, whose PTX the driver can relink for a newer card."""
    found = list(_fat_binaries(data))
    spare = [entry for at, entries in found if at in relocatable for entry in entries if entry.ptx_version]
    linked = [entries for at, entries in found if at not in relocatable] or [entries for _, entries in found]
    # nvcc's linker adds a fat binary with no kernels and no PTX. No card needs it, so it is left out.
    needed = [entries for entries in linked if not all(entry.empty for entry in entries)] or linked
    sets = [[entry.target for entry in (*entries, *spare)] for entries in needed] + list(_bundles(data))
    distinct = tuple(dict.fromkeys(tuple(sorted(set(targets), key=_order)) for targets in sets if targets))
    newest = max((entry.ptx_version for _, entries in found for entry in entries if entry.ptx_version), default=None)
    return GpuCode(path, distinct, newest and _toolkit(*newest)) if distinct else None


def _fat_binaries(data: mmap) -> Iterator[tuple[int, list[_Entry]]]:
    at = data.find(_MAGIC, 0)
    while at >= 0:
        end = at + 16 + int.from_bytes(data[at + 8 : at + 16], "little")
        entries = list(_entries(data, at + 16, end)) if end <= len(data) else []
        if entries:
            yield at, entries
        at = data.find(_MAGIC, end if entries else at + 1)


def _entries(data: mmap, at: int, end: int) -> Iterator[_Entry]:
    while at + _ENTRY.size <= end:
        kind, header, size, packed, minor, major, number, flags, unpacked = _ENTRY.unpack_from(data, at)
        start, at = at + header, at + header + size
        if header < _ENTRY.size or at > end:
            return
        name = f"{number}{'a' if flags & _ARCHITECTURE_ONLY else 'f' if flags & _FAMILY_ONLY else ''}"
        if kind == _PTX:
            yield _Entry(f"compute_{name}", (major, minor), empty=False)
        elif kind == _CUBIN:
            empty = unpacked < _SMALLEST_KERNEL if packed else data.find(b".text.", start, at) < 0
            yield _Entry(f"sm_{name}", None, empty)


def _bundles(data: mmap) -> Iterator[list[str]]:
    """The gfx targets of each bundle. A bundle is a count, then each entry's offset, size, name length and name."""

    def number(at: int) -> int:
        return int.from_bytes(data[at : at + 8], "little")

    at = 0
    while (at := data.find(_BUNDLE, at)) >= 0:
        count, at, names = number(at + len(_BUNDLE)), at + len(_BUNDLE) + 8, b""
        for _ in range(count if count <= _MOST_BUNDLED else 0):
            length = min(number(at + 16), _LONGEST_NAME)
            names, at = names + data[at + 24 : at + 24 + length] + b" ", at + 24 + length
        yield re.findall(r"amdhsa-+(gfx[\w-]+)", names.decode(errors="replace"))


def _toolkit(major: int, minor: int) -> str | None:
    return _TOOLKITS.get((major, minor), f"{_TOOLKIT_MAJORS[major]}.{minor}" if major in _TOOLKIT_MAJORS else None)


def _order(target: str) -> tuple[bool, str]:
    return target.startswith("compute"), re.sub(r"\d+", lambda digits: digits[0].zfill(4), target)
