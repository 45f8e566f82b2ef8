"""Draw the README's chart from the README's table: `python -m benchmarks.chart README.md docs/speed.svg`."""

import argparse
import re
from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def read_rows(page: str) -> list[dict[str, str]]:
    """Each row's cells by heading, without their links."""
    page = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", page)
    lines = dropwhile(lambda line: not line.startswith("| Work | Compared with |"), page.splitlines())
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines)]
    return [dict(zip(table[0], cells, strict=True)) for cells in table[2:]]


def draw(rows: list[dict[str, str]]) -> Figure:
    """A bar for each ratio, and a line where Ranvier and its peer are level."""
    figure = Figure((7, 0.6 + 0.28 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [float(row["Times as fast"]) for row in rows]
    bars = axes.barh([row["Work"] for row in rows], ratios, color="#2a6fb0")
    axes.bar_label(bars, [f"{row['Times as fast']} × {row['Compared with']}" for row in rows], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Ranvier's speed over the other tool's", xlim=(0, 1.3 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    """The same table always gives the same bytes."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    rows = read_rows(args.page.read_text(encoding="utf-8"))
    if not rows:
        parser.error(f"{args.page} has no table of ratios")
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        draw(rows).savefig(args.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
