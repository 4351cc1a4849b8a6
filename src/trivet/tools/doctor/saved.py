"""The file that `--save` writes and `--from` reads: the facts as JSON, without those that are not known."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

from trivet.diagnosis.facts import Facts
from trivet.errors import InputError, UsageError
from trivet.support import records
from trivet.support.files import atomic_write
from trivet.support.version import __version__
from trivet.tools.doctor.machine import Machine
from trivet.tools.doctor.privacy import anonymise

_FORMAT, _VERSION = "trivet-facts", 1
_MAX_BYTES = 4 << 20

_log = logging.getLogger(__name__)


def save(facts: Facts, path: Path, machine: Machine) -> None:
    """Write the facts without the names of the `machine` and its users."""
    known = asdict(anonymise(facts, machine), dict_factory=lambda items: {k: v for k, v in items if v is not None})
    document = {"format": _FORMAT, "version": _VERSION, "trivet": __version__, "facts": known}
    try:
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=1).encode() + b"\n")
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror or error}. Give --save another place.") from None


def load(path: Path) -> Facts:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        version, stored = _parse(data)
        if version <= _VERSION:
            return _decode(stored)
        problem = f"its format is version {version}, and this Trivet reads up to {_VERSION}. Upgrade Trivet."
    except ValueError as error:
        problem = f"{error}. Make the file with: trivet doctor --save facts.json"
    raise InputError(f"Can't read {path}: {problem}")


def _parse(data: bytes) -> tuple[int, object]:
    """The file's version, and its facts as JSON."""
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(data)  # This also reads UTF-16, and skips a byte order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError("it holds no saved facts")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no valid version")
    return version, document.get("facts")


def _decode(document: object) -> Facts:
    """A later release may add fields without a new version, so an unknown field is only a warning."""
    facts = records.decode(document, Facts, "facts")
    for path, stored, fields in records.walk(document, facts, "facts"):
        if isinstance(stored, dict):
            if unknown := sorted(stored.keys() - fields):
                _log.warning("Passing over %s in %s, which this Trivet does not know.", ascii(unknown[:5])[1:-1], path)
        elif not abs(stored) < 1e24:  # NaN fails this too.
            raise ValueError(f"{path} must be of a sensible size")
    return facts
