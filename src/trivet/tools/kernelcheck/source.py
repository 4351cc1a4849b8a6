"""A source file with its local headers, and the preprocessor."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import webencodings

from trivet.compiler.codegen.programs import ProgramError, scratch_folder
from trivet.errors import UsageError
from trivet.tools.kernelcheck.report import Line
from trivet.tools.kernelcheck.tokens import Token, join, tokenize, unmatched
from trivet.tools.simulator.library import compiler

NATIVE = Path(__file__).absolute().with_name("native")
ROOT = "trivet_root"
"""A marker at the end of the preprocessed source. The spec's kernel name follows it, with macros expanded."""

_MAX_BYTES = 2 << 20
_ALIAS = re.compile(r"(?:[^\s:\"']*/)?trivet_file_(\d+)")
_MARKER = re.compile(r'# (\d+) "(.*)"[ \d]*')


@dataclass
class File:
    path: Path
    text: str
    includes: dict[str, int] = field(default_factory=dict)  # The number of each local header, by its spelling.


class Source:
    """A file and its local headers. Compilers see each under an alias, so their logs never hold a user's file name."""

    def __init__(self, path: Path) -> None:
        self.files: list[File] = []
        self.system_headers: set[str] = set()
        self._add(path)

    def preprocess(self, defines: Mapping[str, int], kernel: str = "") -> list[Token]:
        """Preprocess without the system's headers. Each directive that survives becomes one token."""
        with scratch_folder() as folder:
            for number, file in enumerate(self.files):
                tokens = tokenize(file.text)
                for token in tokens:
                    if name := included(token):
                        token.text = f'#include "{alias(file.includes[name])}"' if name in file.includes else ""
                (folder / alias(number)).write_text(join(tokens) + "\n", "utf-8", "replace")
            (folder / "unit").write_text(f'#include "{alias(0)}"\n{ROOT} {kernel}\n', "utf-8")
            options = ["-x", "c++", "-std=c++17", "-E", "-dD", "-nostdinc", "-undef", "-w", "unit", "-o", "unit.ii"]
            try:
                compiler().run([*options, *(f"-D{name}={value}" for name, value in defines.items())], folder)
            except ProgramError as error:
                raise self.rejection(error.log) from None
            tokens = _preprocessed((folder / "unit.ii").read_text("utf-8", "replace"))
        if stray := unmatched(tokens):
            raise self.rejection(f"{stray.file}:{stray.line}: error: nothing matches this `{stray.text}`")
        return tokens

    def line(self, file: str, number: int) -> Line | None:
        """The source line that a compiler's location refers to, or None if `file` is not one of the aliases."""
        if not (match := _ALIAS.search(file)):
            return None
        found = self.files[int(match[1])]
        return Line(str(found.path), number, "".join(found.text.split("\n")[number - 1 : number]).strip())

    def errors(self, log: str) -> list[str]:
        """A compiler's first errors, with the files' own names."""
        lines = [line for line in log.splitlines() if re.search(r"\berror( #[\w-]+)?:|undefined reference", line)]
        return [_ALIAS.sub(lambda match: str(self.files[int(match[1])].path), line) for line in lines[:5] or [log]]

    def rejection(self, log: str, remedy: str = "Correct it.") -> UsageError:
        return UsageError("\n  ".join([f"{self.files[0].path} does not compile. {remedy}", *self.errors(log)]))

    def _add(self, path: Path) -> int:
        for number, known in enumerate(self.files):
            if known.path.samefile(path):
                return number
        number, file = len(self.files), File(path, read_text(path, "surrogateescape"))
        self.files.append(file)
        for name in filter(None, map(included, tokenize(file.text))):
            places = (folder / name for folder in (path.parent, self.files[0].path.parent))
            if found := next(filter(Path.is_file, places), None):
                file.includes[name] = self._add(found)
            else:
                self.system_headers.add(name)
        return number


def alias(number: int) -> str:
    return f"trivet_file_{number}"


def included(token: Token) -> str | None:
    match = re.search(r'[<"](.*).', token.text) if token.kind == "directive" else None
    return match[1] if match else None


def read_text(path: Path, errors: str = "strict") -> str:
    """Read a source file. "surrogateescape" keeps the bytes that are not UTF-8, as in an old C++ comment."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than {_MAX_BYTES >> 20} MiB. Move the kernel to a file of its own.")
    try:
        text: str = webencodings.decode(data, "utf-8", errors)[0]
    except UnicodeError as error:
        raise UsageError(f"Can't read {path} as text: {error}. Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{path} is not text. Give the source file, saved as UTF-8.")
    return re.sub("\r\n?", "\n", text)


def render(tokens: list[Token]) -> str:
    """Print preprocessed tokens, with `#line` directives that keep each at its original line."""
    parts = []
    for (file, line), group in itertools.groupby(tokens, lambda token: (token.file, token.line)):
        parts.append(f'#line {line} "{file}"\n')
        parts += [f"\n{token.text}\n" if token.kind == "directive" else token.before + token.text for token in group]
        parts.append("\n")
    return "".join(parts)


def _preprocessed(text: str) -> list[Token]:
    kept: list[str] = []
    tokens, places, file, number = [], [], "", 0
    directives: dict[int, str] = {}
    for line in text.split("\n"):
        if marker := _MARKER.fullmatch(line):
            number, file = int(marker[1]), marker[2]
        elif file == "unit" or _ALIAS.search(file):
            if line.lstrip().startswith("#"):
                directives[len(kept)], line = line, "#"
            kept.append(line)
            places.append((file, number))
            number += 1
    for token in tokenize("\n".join(kept))[:-1]:
        if token.line - 1 in directives:
            token.kind, token.text = "directive", directives[token.line - 1]
        token.file, token.line = places[token.line - 1]
        token.before = " " * bool(token.before)
        tokens.append(token)
    return tokens
