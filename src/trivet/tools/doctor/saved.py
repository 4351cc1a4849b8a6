"""The file that `--save` writes and `--from` reads: the facts as JSON, without those that are not known."""

import json
import logging
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from trivet.diagnosis.facts import Facts
from trivet.errors import InputError, UsageError
from trivet.support.files import atomic_write
from trivet.support.version import __version__
from trivet.tools.doctor.machine import Machine
from trivet.tools.doctor.privacy import anonymise

_FORMAT, _VERSION = "trivet-facts", 1
_MOST_BYTES = 4 << 20
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}

_log = logging.getLogger(__name__)


def save(facts: Facts, path: Path, machine: Machine) -> None:
    """`machine` tells which names to leave out."""
    known = asdict(anonymise(facts, machine), dict_factory=lambda items: {k: v for k, v in items if v is not None})
    document = {"format": _FORMAT, "version": _VERSION, "trivet": __version__, "facts": known}
    try:
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=1).encode() + b"\n")
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror or error}. Give --save another place.") from None


def load(path: Path) -> Facts:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        facts: Facts = _decode(Facts, _unwrap(data), "facts")
    except ValueError as error:
        raise InputError(f"Can't read {path}: {error}") from None
    return facts


def _unwrap(data: bytes) -> object:
    if len(data) > _MOST_BYTES:
        _refuse(f"it is larger than {_MOST_BYTES >> 20} MiB")
    try:
        document = json.loads(data)  # It tells UTF-16, and skips a byte order mark.
    except (ValueError, RecursionError) as error:
        _refuse(f"it is not JSON ({error})")
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        _refuse("it holds no saved facts")
    version = document.get("version")
    if type(version) is not int or version < 1:
        _refuse("it has no valid version")
    if version > _VERSION:
        raise ValueError(f"its format is version {version}, and this Trivet reads up to {_VERSION}. Upgrade Trivet.")
    return document.get("facts")


def _decode(kind: Any, value: Any, where: str) -> Any:
    """`value` as the type `kind`, which the records' own annotations give."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (other,) = set(parts) - {NoneType}
        return None if value is None else _decode(other, value, where)
    if origin is Literal:
        _expect(value in parts, where, f"one of {', '.join(parts)}")
        return value
    if origin is tuple:
        _expect(isinstance(value, list), where, "a list")
        return tuple(_decode(parts[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is Mapping:
        _expect(isinstance(value, dict), where, "an object")
        return {key: _decode(parts[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    if is_dataclass(kind):
        return _record(kind, value, where)
    _expect(type(value) is kind or (kind is float and type(value) is int), where, _KINDS[kind])
    _expect(kind is str or abs(value) < 1e24, where, "of a sensible size")
    return value


def _record(kind: Any, value: Any, where: str) -> Any:
    _expect(isinstance(value, dict), where, "an object")
    hints = get_type_hints(kind)
    for field in fields(kind):
        if field.name not in value and field.default is MISSING and field.default_factory is MISSING:
            _refuse(f"{where} lacks {field.name}")
    if unknown := sorted(value.keys() - hints.keys()):
        _log.warning("Passing over %s in %s, which this Trivet does not know.", ascii(unknown[:5])[1:-1], where)
    return kind(**{name: _decode(hints[name], value[name], f"{where}.{name}") for name in hints if name in value})


def _expect(holds: bool, where: str, what: str) -> None:
    if not holds:
        _refuse(f"{where} must be {what}")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"{reason}. Make the file with: trivet doctor --save facts.json")
