"""`trivet explain`."""

import re
import shutil
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import webencodings
from typer import Argument

from trivet.cli import display, options
from trivet.errors import InputError, UsageError

_MOST_BYTES = 4 << 20


def explain(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="By default, standard input.")] = None,
    as_json: options.Json = False,
) -> None:
    """Name the likeliest causes of a GPU error, or of a whole bug report, with a fix for each."""
    from trivet.diagnosis import ranking

    text, _ = webencodings.decode(_read(file), "utf-8", "replace")  # The messages that matter are in ASCII.
    if re.match(r'\s*\{\s*"format":\s*"trivet-facts"', text):  # Not every error in such a file is a fault.
        raise UsageError("These are facts that the doctor saved. Judge them with `trivet doctor --from FILE`.")
    diagnoses = ranking.explain(text)
    if as_json:
        display.print_json({"diagnoses": list(map(asdict, diagnoses))})
    elif not diagnoses:
        print("No GPU problem is recognised in this text. `trivet doctor` examines the machine itself.")
    else:
        blocks = (
            [
                _wrap(f"{number}. ", f"[{each.layer}] {each.cause}"),
                _wrap("   Why: ", each.evidence),
                _wrap("   Fix: ", each.fix),
            ]
            for number, each in enumerate(diagnoses, 1)
        )
        print("\n\n".join(map("\n".join, blocks)))


def _read(file: Path | None) -> bytes:
    if file and str(file) != "-":
        if not file.exists():
            raise UsageError(
                f"There is no file {display.plain(file)}. Name one, or pipe the error's text to this command."
            )
        with file.open("rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
    elif sys.stdin is None:
        raise UsageError("Standard input is closed. Name a file.")
    else:
        if sys.stdin.isatty():
            print("Paste the error, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
        data = sys.stdin.buffer.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise InputError(f"The text is over {_MOST_BYTES >> 20} MiB. Give the part around the error, as `tail` would.")
    if data.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\x7fELF", b"%PDF")):
        raise InputError("That is not text. Unpack an archive first (as `zcat` does), or copy the error's words out.")
    return data


def _wrap(opening: str, text: str) -> str:
    width = min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, opening, " " * len(opening), break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(display.plain(text))
