"""Tables, units and JSON for standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table

from trivet.artifact import Launch, Plan
from trivet.runtime.signature import format_shape


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with ">" aligns its column to the right. Only a terminal's width wraps the rows."""
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header.removeprefix(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000).print(table)


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def describe_plan(plan: Plan) -> str:
    """One line: what it is for, and what it takes."""
    inputs = ", ".join(f"{spec.name} {format_shape(spec.shape)}" for spec in plan.inputs) or "no inputs"
    purpose = ", ".join(filter(None, [plan.target, plan.precision, inputs]))
    count = len(plan.launches)
    return f"{purpose}: {count} {'launch' if count == 1 else 'launches'}, {size(plan.arena_bytes)} arena"


def kernel_facts(launch: Launch) -> dict[str, Any]:
    """A launch as JSON shows it."""
    wiring = "arguments", "overlaps", "maps", "follows"
    return {field: value for field, value in asdict(launch).items() if field not in wiring}


def fused(ops: Sequence[str]) -> str:
    """The operations of one kernel, cut short where a table has no room for all."""
    return " ".join(ops) if len(ops) <= 8 else f"{' '.join(ops[:7])} and {len(ops) - 7} more"
