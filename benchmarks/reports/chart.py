"""Draws Trivet's speed-up over its peer as an SVG, from the results of runs or from a baseline."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.models.cases import Case
from benchmarks.reports.summary import Figures, Summary, mean_speedup, read_summaries
from trivet.support.files import atomic_write

_COLUMN, _LABEL, _BARS, _MARGIN = 450, 180, 140, 20  # Widths.
_HEAD, _ROW, _GAP = 88, 20, 16  # Heights.

# The chart has its own background, since a page's theme need not be the one that its reader's system prefers.
_STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 18px; font-weight: 600 } .strong { font-weight: 600 } .note { font-size: 11.5px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .ours { fill: #1f6feb } .peer { fill: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9ea7b3 }
  .card { fill: #0d1117; stroke: #3d444d } .peer { fill: #f0f6fc }
}
"""

_DRAWN = "Batch", "Wide", "Unseen"

Rows = Sequence[tuple[Case, Figures]]


def draw(summary: Summary) -> str:
    """A panel for each group of networks, in two columns and to one scale. No case is left out, even if it failed."""
    groups = {title: rows for title, rows in summary.groups().items() if title.startswith(_DRAWN)}
    if not (figures := [each for rows in groups.values() for _, each in rows if each.speedup]):
        raise ValueError(f"No network was timed beside a peer on {summary.card}, so there is nothing to draw.")
    peers = Counter(each.peer.partition(",")[0] for each in figures)
    title = f"Trivet's speed-up over {peers.most_common(1)[0][0]}"
    precision = " and ".join(sorted({each.precision for each in figures}))
    note = f"{summary.card}, {precision}, on the device. The line is the peer."
    unit = _BARS / max(1, *(each.speedup for each in figures))
    panels, bottoms = [], [_HEAD, _HEAD]
    longest = max(groups, key=lambda group: len(groups[group]))  # It has the second column to itself.
    for group, rows in groups.items():
        column = int(group == longest and len(groups) > 1)
        panels += _panel(_MARGIN + column * _COLUMN, bottoms[column], group, rows, unit)
        bottoms[column] += _ROW * (len(rows) + 1) + _GAP
    width, height = _MARGIN + min(len(groups), 2) * _COLUMN, max(bottoms) - _GAP
    shapes = [
        f"<title>{escape(title)}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>',
        _text(_MARGIN, 34, title, "title"),
        _text(_MARGIN, 54, note, "note"),
        *panels,
    ]
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>', *shapes, "</svg>\n"])


def _panel(left: int, top: int, title: str, rows: Rows, unit: float) -> Iterator[str]:
    start, compared = left + _LABEL, [each for _, each in rows if each.speedup]
    yield _text(left, top, title + (", tuned" if any(each.tuned_ms for each in compared) else ", untuned"), "strong")
    if compared:
        yield _text(start, top, f"geometric mean {_times(mean_speedup(compared))}")
    for index, (case, figures) in enumerate(sorted(rows, key=lambda row: -(row[1].speedup or 0)), 1):
        y = top + index * _ROW
        yield _text(left, y, case.title)
        if not figures.speedup:
            yield _text(start + unit + 6, y, "the peer failed" if figures.ms else "failed", "note")
            continue
        yield _bar(start, y - 11, unit * figures.speedup, 13, "ours")
        yield _text(start + unit * max(1, figures.speedup) + 6, y, _times(figures.speedup), "strong")
        yield _text(start + _BARS + 56, y, _ms(figures.ms), "note")
    yield _bar(round(start + unit, 1), top + 6, 1, _ROW * len(rows), "peer")


def _bar(x: float, y: float, width: float, height: float, kind: str) -> str:
    return f'<rect class="{kind}" x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2"/>'


def _text(x: float, y: float, words: str, kind: str = "plain") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y}">{escape(words)}</text>'


def _times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def _ms(ms: float) -> str:
    return f"{ms:.{3 if ms < 1 else 2}f} ms"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reports.chart", description=__doc__)
    parser.add_argument("figures", type=Path, nargs="+", help="baselines or results of runs; the first device is drawn")
    parser.add_argument("svg", type=Path)
    given = parser.parse_args(arguments)
    try:
        svg = draw(read_summaries(*given.figures)[0])
        with atomic_write(given.svg) as file:
            file.write(svg.encode())
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"can't write to {given.svg}: {error.strerror or error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
