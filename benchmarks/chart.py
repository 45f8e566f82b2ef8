"""Draw the README's chart from the first table of a page: `python -m benchmarks.chart PAGE.md CHART.svg`."""

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

AHEAD, BEHIND = "#2a6fb0", "#c0552d"


def speed_rows(page: str) -> list[dict[str, str]]:
    """The rows that have a ratio, by heading."""
    lines = dropwhile(lambda line: not line.startswith("| Workload | Peer |"), page.splitlines())
    table = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines)]
    rows = (dict(zip(table[0], cells, strict=True)) for cells in table[2:])
    return [row for row in rows if row["Ratio"]]


def draw(rows: list[dict[str, str]]) -> Figure:
    """A bar for each workload's ratio, and a line where Ranvier and its peer are level."""
    figure = Figure((7, 0.8 + 0.26 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [float(row["Ratio"]) for row in rows]
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
    bars = axes.barh([row["Workload"] for row in rows], ratios, color=colours)
    labels = [f"{row['Ratio']} × {row['Peer'].partition(' (')[0]}" for row in rows]
    axes.bar_label(bars, labels, padding=4, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Ranvier's speed over the fastest peer's", xlim=(0, 1.3 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    """The same table always gives the same bytes."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    rows = speed_rows(args.page.read_text(encoding="utf-8"))
    if not rows:
        parser.error(f"{args.page} has no table of ratios")
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        draw(rows).savefig(args.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
