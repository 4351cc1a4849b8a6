"""Putting together what several sources say of one thing."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from trivet.diagnosis.facts import Gpu

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")


def overlay(under: Record, over: Record) -> Record:
    """`under`, with whatever `over` knows in its place."""
    known: dict[str, Any] = {}
    for name in (field.name for field in fields(over)):
        value: Any = getattr(over, name)
        if value is not None:
            known[name] = overlay(getattr(under, name), value) if is_dataclass(type(value)) else value
    return replace(under, **known)


def join(*sources: Sequence[Gpu] | None) -> tuple[Gpu, ...] | None:
    """One record for each GPU, in which later sources win. A source that could not look is None."""
    if all(source is None for source in sources):
        return None
    gpus: list[Gpu] = []
    for source in filter(None, sources):
        addresses = {gpu.address for gpu in source}
        for gpu in source:
            if gpu.address:
                places = [i for i, other in enumerate(gpus) if other.address == gpu.address]
            else:  # A lost GPU can't tell its address. It is one that its source has not accounted for.
                unclaimed = (i for i, other in enumerate(gpus) if other.index is None and other.vendor == gpu.vendor)
                places = sorted(
                    (i for i in unclaimed if gpus[i].address not in addresses), key=lambda i: not gpus[i].lost
                )
            if places:
                gpus[places[0]] = overlay(gpus[places[0]], gpu)
            else:
                gpus.append(gpu)
    return tuple(gpus)
