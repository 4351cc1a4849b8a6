"""Merges the records that several sources give of the same thing."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from trivet.diagnosis.facts import Gpu

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")


def overlay(under: Record, over: Record) -> Record:
    """A copy of `under` in which each field is replaced by that of `over`, unless that is None."""
    known: dict[str, Any] = {}
    for name in (field.name for field in fields(over)):
        value: Any = getattr(over, name)
        if value is not None:
            known[name] = overlay(getattr(under, name), value) if is_dataclass(type(value)) else value
    return replace(under, **known)


def join(*sources: Sequence[Gpu] | None) -> tuple[Gpu, ...] | None:
    """Merge the sources into one record for each GPU. Later sources win, and an unreadable source is None."""
    if all(source is None for source in sources):
        return None
    gpus: list[Gpu] = []
    for source in filter(None, sources):
        addresses = {gpu.address for gpu in source}
        for gpu in source:
            if gpu.address:
                places = [i for i, other in enumerate(gpus) if other.address == gpu.address]
            else:  # A lost GPU has no address, so match it with a GPU that this source does not otherwise list.
                unclaimed = (i for i, other in enumerate(gpus) if other.index is None and other.vendor == gpu.vendor)
                places = sorted(
                    (i for i in unclaimed if gpus[i].address not in addresses), key=lambda i: not gpus[i].lost
                )
            if places:
                gpus[places[0]] = overlay(gpus[places[0]], gpu)
            else:
                gpus.append(gpu)
    return tuple(gpus)
