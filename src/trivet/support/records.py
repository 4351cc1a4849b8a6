"""Decoding JSON into dataclasses.

msgspec checks the types. For a dataclass it ignores unknown fields, fills in defaults and takes numbers of any size,
so each stored format applies its own rules for those to what `walk` yields.
"""

from collections.abc import Iterator, Set
from typing import Any, TypeVar

import msgspec

_Record = TypeVar("_Record")


def decode(document: object, kind: type[_Record], name: str) -> _Record:
    """Raise ValueError if the parsed JSON does not fit `kind`. The message gives the field's path, from `name` on."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        raise ValueError(f"{name}{path.rstrip('`'):.200} is malformed ({reason:.100})") from None


def walk(stored: Any, decoded: Any, path: str) -> Iterator[tuple[str, Any, Set[str]]]:
    """Yield each number and record in the JSON: its path, its stored value, and the fields of a record's dataclass."""
    if isinstance(stored, int | float):
        yield path, stored, frozenset()
    elif isinstance(stored, list):
        for index, item in enumerate(stored):
            yield from walk(item, decoded[index], f"{path}[{index}]")
    elif isinstance(decoded, dict):
        for key, item in stored.items():
            yield from walk(item, decoded[key], f"{path}[{key!r}]")
    elif isinstance(stored, dict):
        yield path, stored, (fields := decoded.__dataclass_fields__.keys())
        for name, item in stored.items():
            if name in fields:
                yield from walk(item, getattr(decoded, name), f"{path}.{name}")
