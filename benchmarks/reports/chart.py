"""Draws Trivet's speed-up over its peer as an SVG, from a run's results or from a baseline."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.models.cases import Case
from benchmarks.reports.summary import Figures, Summary, mean_speedup, read_summaries
from trivet.support.files import atomic_write

_PANEL, _LABEL, _BARS, _MARGIN = 410, 84, 250, 20  # Widths.
_HEAD, _ROW = 106, 40  # Heights.

# The chart has its own background, since a page's theme need not be the one that its reader's system prefers.
_STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 18px; font-weight: 600 } .strong { font-weight: 600 } .note { font-size: 11.5px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .ours { fill: #1f6feb } .peer { fill: #b4bcc6 }
.inside { font-size: 11.5px; fill: #ffffff }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9ea7b3 }
  .card { fill: #0d1117; stroke: #3d444d } .peer { fill: #59636e }
}
"""

Rows = Sequence[tuple[Case, Figures]]


def draw(summary: Summary) -> str:
    """A panel for each batch size, all to one scale."""
    compared = {batch: [row for row in rows if row[1].speedup] for batch, rows in summary.by_batch().items()}
    if not (panels := {batch: rows for batch, rows in compared.items() if rows}):
        raise ValueError(f"No network was timed beside a peer on {summary.card}, so there is nothing to draw.")
    figures = [each for rows in panels.values() for _, each in rows]
    peer = " or ".join(sorted({each.peer.partition(",")[0] for each in figures}, reverse=True))
    precision = " and ".join(sorted({each.precision for each in figures}))
    unit = _BARS / max(1, *(each.speedup for each in figures))
    width, height = _MARGIN + max(2, len(panels)) * _PANEL, _HEAD + _ROW * max(map(len, panels.values())) + 6
    title = f"Trivet's speed-up over {peer}"
    shapes = [
        f"<title>{escape(title)}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>',
        _text(_MARGIN, 34, title, "title"),
        _text(_MARGIN, 54, f"{summary.card}, {precision}, data on the device. Longer is faster.", "note"),
        _bar(width - 200, 25, 10, 10, "ours"),
        _text(width - 185, 34, "Trivet", "note"),
        _bar(width - 200, 45, 10, 10, "peer"),
        _text(width - 185, 54, peer, "note"),
    ]
    for index, (batch, rows) in enumerate(panels.items()):
        shapes += _panel(_MARGIN + index * _PANEL, batch, rows, unit)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>', *shapes, "</svg>\n"])


def _panel(left: int, batch: int, rows: Rows, unit: float) -> Iterator[str]:
    start = left + _LABEL
    yield _text(left, _HEAD - 16, f"Batch {batch}", "strong")
    yield _text(start, _HEAD - 16, f"geometric mean {_times(mean_speedup(each for _, each in rows))}")
    for index, (case, figures) in enumerate(rows):
        top, length = _HEAD + index * _ROW, unit * figures.speedup
        yield _text(left, top + 13, case.title)
        yield _bar(start, top, length, 17, "ours")
        yield _text(start + length + 6, top + 13, _times(figures.speedup), "strong")
        yield _text(start + 6, top + 13, _ms(figures.ms), "inside")
        yield _bar(start, top + 19, unit, 7, "peer")
        yield _text(start + unit + 6, top + 28, _ms(figures.peer_ms), "note")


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
    parser.add_argument("figures", type=Path, help="a baseline, or the results of a run, whose first device is drawn")
    parser.add_argument("svg", type=Path)
    given = parser.parse_args(arguments)
    try:
        svg = draw(read_summaries(given.figures)[0])
        with atomic_write(given.svg) as file:
            file.write(svg.encode())
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"can't write to {given.svg}: {error.strerror or error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
