"""Turns results into the tables and the chart of docs/performance.md.

python -m benchmarks.report benchmarks/results/h100*.json [--chart FILE.svg]
"""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# The H100's measured rates, for each microsecond, and the time of a launch.
_BYTES, _EXPONENTIALS, _LAUNCH = 3.06e6, 4.17e6, 1.2


def floor(row: Row) -> float:
    return max(row["moved_bytes"] / _BYTES, row["exponentials"] / _EXPONENTIALS, _LAUNCH)


def paired(rows: list[Row], figure: str = "microseconds") -> Iterator[tuple[Row, float | None]]:
    """Each of our rows, with the least ``figure`` that any other library has for it."""

    def key(row: Row) -> tuple[str, ...]:
        return row["operator"], row["shape"], row["direction"]

    others = [row for row in rows if row["library"] != "anymamba" and figure in row]
    for row in rows:
        if row["library"] == "anymamba":
            figures = [other[figure] for other in others if key(other) == key(row)]
            yield row, min(figures, default=None)


def _figure(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.1f}"


def table(rows: list[Row]) -> Iterator[str]:
    """Markdown, with a line for each shape and a run of columns for each direction."""
    directions = list(dict.fromkeys(row["direction"] for row in rows))
    has_peers = any(row["library"] != "anymamba" for row in rows)
    columns = ["floor", "peer", "speed-up"] if has_peers else ["floor"]
    headings = [heading for direction in directions for heading in (direction, *columns)]
    yield f"| operator | shape | {' | '.join(headings)} |"
    yield "|---|---|" + "---:|" * len(headings)
    shapes: dict[tuple[str, str], dict[str, list[str]]] = {}
    for row, peer in paired(rows):
        own = row["microseconds"]
        cells = [_figure(own), _figure(floor(row))]
        if has_peers:
            cells += ["", ""] if peer is None else [_figure(peer), f"{peer / own:.2f}"]
        shapes.setdefault((row["operator"], row["shape"]), {})[row["direction"]] = cells
    for (operator, shape), by_direction in shapes.items():
        runs = (by_direction.get(direction, [""] * (1 + len(columns))) for direction in directions)
        cells = [operator, shape.replace("torch.", ""), *itertools.chain(*runs)]
        yield f"| {' | '.join(cells)} |"


def costs(rows: list[Row], figure: str, heading: str, unit: float) -> Iterator[str]:
    """Markdown for a figure other than the GPU's time, in the rows that upstream has too."""
    yield f"| operator | shape | {heading} | upstream | ratio |"
    yield "|---|---|---:|---:|---:|"
    for row, peer in paired(rows, figure):
        if peer:
            own, shape = row[figure], row["shape"].replace("torch.", "")
            cells = [row["operator"], shape, _figure(own / unit), _figure(peer / unit)]
            yield f"| {' | '.join(cells)} | {own / peer:.2f} |"


def chart(rows: list[Row], device: str) -> Iterable[str]:
    """SVG: a pair of bars for each shape of the two scans."""
    scans = [row for row in rows if row["group"] in ("scan", "ssd")]
    bars = [(row, peer / row["microseconds"]) for row, peer in paired(scans) if peer]
    left, unit, top, height = 330, 120, 58, 74 + 16 * len(bars)
    colours = {"forward": "#2a6fb0", "forward+backward": "#e08a2c"}
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}"'
    yield ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    title = f"Speed-up over mamba-ssm on {device}, bfloat16"
    yield f'<text x="12" y="22" font-size="15" font-weight="bold">{title}</text>'
    for index, (direction, colour) in enumerate(colours.items()):
        yield f'<text x="{left + 90 * index}" y="46" fill="{colour}">&#9632; {direction}</text>'
    for index, (row, speed_up) in enumerate(bars):
        is_first = row["direction"] == "forward"
        y, width = top + 16 * index - 3 * (not is_first), round(unit * speed_up)
        if is_first:
            label = f"{row['operator']}: {row['shape']}"
            yield f'<text x="{left - 8}" y="{y + 17}" text-anchor="end">{label}</text>'
        fill = colours[row["direction"]]
        yield f'<rect x="{left}" y="{y}" width="{width}" height="12" fill="{fill}"/>'
        yield f'<text x="{left + width + 5}" y="{y + 10}">{speed_up:.1f}x</text>'
    line = f'x1="{left + unit}" x2="{left + unit}" y1="{top - 4}" y2="{height - 18}"'
    yield f'<line {line} stroke="black" stroke-dasharray="3"/>'
    yield f'<text x="{left + unit}" y="{height - 5}" text-anchor="middle">mamba-ssm</text></svg>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    files = [json.loads(path.read_text()) for path in options.results]
    rows = [row for file in files for row in file["rows"]]
    for group in dict.fromkeys(row["group"] for row in rows):
        print("\n".join(table([row for row in rows if row["group"] == group])), end="\n\n")
    trained = [row for row in rows if row["direction"] == "forward+backward"]
    print("\n".join(costs(trained, "peak_bytes", "peak MB", 1e6)), end="\n\n")
    print("\n".join(costs(rows, "host_microseconds", "host µs", 1)))
    if options.chart:
        options.chart.write_text("\n".join(chart(rows, files[0]["device"])) + "\n")


if __name__ == "__main__":
    main()
