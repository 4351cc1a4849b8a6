"""Finds what glibc's dynamic loader would load for a file, by reading it. `ldd` could run the file's own code."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from trivet.diagnosis.results import LoadedLibrary
from trivet.tools.doctor.collectors import libraries
from trivet.tools.doctor.machine import Machine


@dataclass(frozen=True)
class Elf:
    path: str
    kind: tuple[int, str]  # The ELF class and machine. A library must have the same as its program.
    program: bool
    needed: tuple[str, ...]
    soname: str | None
    rpath: str | None
    runpath: str | None
    relocatable: range  # The byte range of its relocatable GPU code.


def read_elf(path: str) -> Elf | None:
    """None if the file is missing, is no ELF file, or is damaged."""
    try:
        if not Path(path).is_file():  # A pipe would block.
            return None
        with Path(path).open("rb") as file:
            elf, texts = ELFFile(file), dict[str, list[str]]()
            dynamic = (segment for segment in elf.iter_segments() if isinstance(segment, DynamicSegment))
            for tag in (tag for segment in dynamic for tag in segment.iter_tags()):
                if (field := str(tag.entry.d_tag)[3:].lower()) in ("needed", "soname", "rpath", "runpath"):
                    texts.setdefault(field, []).append(getattr(tag, field))
            soname, rpath, runpath = (
                texts[key][-1] if key in texts else None for key in ("soname", "rpath", "runpath")
            )
            section = elf.get_section_by_name("__nv_relfatbin")
            start, size = (section["sh_offset"], section["sh_size"]) if section else (0, 0)
            kind, program = (elf.elfclass, elf["e_machine"]), any(True for _ in elf.iter_segments("PT_INTERP"))
    except Exception:  # A damaged file can raise anything in the parser.
        return None
    return Elf(path, kind, program, tuple(texts.get("needed", ())), soname, rpath, runpath, range(start, start + size))


class DynamicLoader:
    def __init__(self, root: Elf, machine: Machine) -> None:
        self._machine = machine
        self._root = replace(root, path=os.path.realpath(root.path)) if root.program else root  # $ORIGIN follows links.
        self._system: dict[str, list[str]] = {}
        for name, path, source in libraries.search(machine, re.compile(".+")):
            if source == "system":
                self._system.setdefault(name, []).append(path)

    def walk(self) -> Iterator[tuple[LoadedLibrary, Elf | None]]:
        """Yield each needed library once, breadth first, in the order in which ld.so loads them."""
        root = self._root
        preloads = re.findall(r"[^:\s]+", self._machine.environment.get("LD_PRELOAD", ""))
        queue = deque[tuple[str, tuple[Elf, ...]]]((name, (root,)) for name in (*preloads, *root.needed))
        known = {root.soname}
        while queue:
            name, chain = queue.popleft()
            if name in known:
                continue
            library, elf = self.find(name, chain)
            if name in preloads and not elf:  # ld.so only warns about a missing preload.
                continue
            known |= {name, elf.soname if elf else None}
            if elf:
                queue.extend((needed, (elf, *chain)) for needed in elf.needed)
            yield replace(library, found_by="LD_PRELOAD") if name in preloads else library, elf

    def find(self, name: str, chain: tuple[Elf, ...]) -> tuple[LoadedLibrary, Elf | None]:
        """Search for a library. `chain` starts with the file that needs it and ends with the program."""
        wanted = LoadedLibrary(name, Path(chain[0].path).name)
        for found_by, path in self._candidates(name, chain):
            if (elf := read_elf(path)) and elf.kind == self._root.kind:
                return replace(wanted, path=os.path.realpath(path), found_by=found_by), elf
        return wanted, None

    def _candidates(self, name: str, chain: tuple[Elf, ...]) -> Iterator[tuple[str, str]]:
        requester = chain[0]
        if "/" in name:
            yield "path", self._expand(name, requester)
            return
        # A file that has a RUNPATH uses no RPATH: neither its own nor an inherited one.
        inherited = [elf for elf in chain if elf.runpath is None and requester.runpath is None]
        lists = [
            *(("RPATH", elf.rpath, elf) for elf in inherited),
            ("LD_LIBRARY_PATH", self._machine.environment.get("LD_LIBRARY_PATH", "").replace(";", ":"), self._root),
            ("RUNPATH", requester.runpath, requester),
        ]
        for found_by, folders, owner in lists:
            for folder in folders.split(":") if folders else ():
                yield found_by, str(Path(self._expand(folder, owner), name))
        yield from (("system", path) for path in self._system.get(name, ()))

    def _expand(self, text: str, owner: Elf) -> str:
        multiarch = f"lib/{self._machine.architecture}-linux-gnu"
        values = {
            "ORIGIN": str(Path(owner.path).absolute().parent),
            "PLATFORM": self._machine.architecture,
            "LIB": multiarch if self._machine.exists(f"/{multiarch}") else "lib64",
        }
        return re.sub(r"\$(?:\{(\w+)\}|(\w+))", lambda found: values.get(found[1] or found[2], found[0]), text)
