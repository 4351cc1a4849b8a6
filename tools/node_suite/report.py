"""The results as text, and the tables of docs/operators.md."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import get_args

import onnx

from tools.node_suite.cases import Result, Verdict
from trivet.compiler.frontend.functions import has_body
from trivet.compiler.frontend.ops import LOWERINGS
from trivet.compiler.frontend.supported_ops import REFUSED
from trivet.support.files import atomic_write

MANUAL = Path(__file__).parents[2] / "docs/operators.md"
OPS_HEADER = "| Family | Ops |\n|---|---|\n"
_RESULTS_HEADER = f"| Device | onnx | Cases | Pass | Disputed | Random | Refused | Wrong | Crashed |\n{'|---' * 9}|\n"


def totals(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(result.verdict for result in results)
    return {verdict: counts[verdict] for verdict in get_args(Verdict)}


def refusals(results: Iterable[Result]) -> list[str]:
    """A line for each cause, the commonest first."""
    groups = defaultdict(list)
    for result in results:
        if result.verdict == "refused":
            cause = re.sub(r"'[^']*'", "…", result.detail.split(". ")[0])
            groups[re.sub(r" \(\d+ nodes?\)|^The model uses ops .*? support: ", "", cause)].append(result.name)
    return _ranked(groups)


def fixed_axes(results: Iterable[Result]) -> list[str]:
    """A line for each op that fixes an axis, the commonest first."""
    groups = defaultdict(list)
    for result in results:
        for op_type in dict.fromkeys(node.split()[1] for node in result.fixed_by):
            groups[op_type].append(result.name)
    return _ranked(groups)


def _ranked(groups: Mapping[str, Sequence[str]]) -> list[str]:
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    return [f"{len(names):5}  {title}  [{names[0]}]" for title, names in ranked]


def write_ops() -> None:
    families = defaultdict(list)
    for op_type, lowering in LOWERINGS.items():  # Another domain has one row.
        domain, _, name = op_type.rpartition(".")
        family = lowering.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        families[f"`{domain}`" if domain else family].append(name)
    refused = {f"*Refused: {reason}*": op_types.split() for reason, op_types in REFUSED.items()}
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    rest = standard.difference(LOWERINGS, *refused.values())
    defined = {op_type for op_type in rest if has_body(op_type, onnx.defs.onnx_opset_version())}
    rows = (
        dict(sorted(families.items(), key=lambda row: (row[0].startswith("`"), row[0])))
        | {"*As ONNX defines them, from other ops*": defined}
        | refused
    )
    rows["*Refused: not implemented*"] = rest - defined
    _write_rows(OPS_HEADER, [f"| {title} | {', '.join(sorted(ops))} |" for title, ops in rows.items() if ops])


def write_results(device: str, results: Sequence[Result]) -> None:
    """Other devices keep their rows."""
    start = f"| {device} | {onnx.__version__} | "
    row = start + " | ".join(f"{count:,}" for count in (len(results), *totals(results).values())) + " |"
    _write_rows(_RESULTS_HEADER, sorted([row, *(old for old in rows_of(_RESULTS_HEADER) if not old.startswith(start))]))


def rows_of(header: str) -> list[str]:
    return _table(header)[2].splitlines()


def _table(header: str) -> re.Match[str]:
    """The manual in three groups: up to the end of this header, the rows, and the rest."""
    return re.fullmatch(rf"(.*{re.escape(header)})((?:\|[^\n]*\n)*)(.*)", MANUAL.read_text("utf-8"), re.DOTALL)


def _write_rows(header: str, rows: Iterable[str]) -> None:
    before, _, after = _table(header).groups()
    with atomic_write(MANUAL) as file:
        file.write("".join([before, *(row + "\n" for row in rows), after]).encode())
