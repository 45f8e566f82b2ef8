"""The page as a whole."""

import json
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from importlib import resources
from pathlib import Path
from typing import Any

from ranvier.backends.engine import Hardware
from ranvier.models.model import Model, model_error_context, read_model
from ranvier.recipe import text
from ranvier.report import charts
from ranvier.report.chess_networks import describe_units, is_chess
from ranvier.report.columns import describe_columns
from ranvier.report.markup import Html, join_html, number, table, tag
from ranvier.report.runs import Run, differences, group_by_objective
from ranvier.report.weights import weight_ranges

_POLICY = {"http-equiv": "Content-Security-Policy"}
_NOTHING_FROM_OUTSIDE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_UNLIKE_LOSSES = (
    "Losses of different objectives cannot be compared. "
    "To put several models under one loss, run: ranvier evaluate MODEL MODEL... DATA"
)
_MOST_DIFFERENCES, _LONGEST_VALUE = 15, 48


def page(runs: Sequence[Run], hardware: Hardware, assess: Callable[[Model], Html] | None) -> str:
    """`assess` tells how a run's model does on some data."""
    title = f"Ranvier: {runs[0].name if len(runs) == 1 else f'{len(runs)} runs'}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", **_POLICY, content=_NOTHING_FROM_OUTSIDE),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))),
    )
    names = [
        tag("span", tag("span", class_="swatch", style=f"background: {colour}"), run.name)
        for run, colour in zip(runs, charts.colours(len(runs)), strict=True)
    ]
    with charts.use_style():
        body = [tag("h1", title), *_overview(runs, names)]
        for run, name in zip(runs, names, strict=True):
            body += [tag("h2", name), *_details(run, hardware, assess)]
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Ranvier: " in file.read(1024)


def _overview(runs: Sequence[Run], names: Sequence[Html]) -> Iterator[Html]:
    header = ["Run", "Epochs", "Last loss", "Last validation", "Lowest validation", "Samples/s", "Time"]
    objectives, colours = group_by_objective(runs), charts.colours(len(runs))
    for title, places in objectives.items():
        if title:
            yield tag("h3", f"Objective {title}")
        yield table(header, ([names[at], *_summary(runs[at])] for at in places))
    if len(objectives) > 1:
        yield tag("p", _UNLIKE_LOSSES, class_="note")
    if any(run.history for run in runs):
        yield tag("h2", "Training")
        if len(runs) > 1:
            yield tag("div", *names, class_="legend")
        figures: list[Html] = []
        for title, places in objectives.items():
            if any(runs[at].history for at in places):
                remark = title and f", objective {title.partition(':')[0]}"
                figures += charts.loss_curves(
                    [runs[at] for at in places], [colours[at] for at in places], remark
                )
        yield tag("div", *figures, *charts.rate_curves(runs, colours), class_="figures")
    if rows := [[key, *map(_shown, values)] for key, values in differences(runs).items()]:
        yield tag("h2", "Where the recipes differ")
        yield table(["Key", *names], rows[:_MOST_DIFFERENCES])
        if rest := rows[_MOST_DIFFERENCES:]:
            yield tag("details", tag("summary", f"{len(rest)} more"), table(["Key", *names], rest))


def _summary(run: Run) -> list[str]:
    epochs = f"{len(run.history):,} of {run.recipe.epochs:,}"
    if not run.history:
        return [epochs, *"–" * 5]
    last, best, seconds = run.history[-1], run.best, float(run.column("seconds").sum())
    return [
        epochs,
        number(last.loss),
        number(last.valid_loss),
        f"{number(best.valid_loss)} in epoch {best.epoch:,}" if best else "–",
        number(run.column("samples").sum() / seconds if seconds > 0 else None),
        str(timedelta(seconds=round(seconds))) if 100 <= seconds < 1e9 else f"{seconds:.3g} s",
    ]


def _shown(value: Any) -> str:
    if value is None:
        return "–"
    shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return shown if len(shown) <= _LONGEST_VALUE else tag("span", f"{shown[:_LONGEST_VALUE]}…", title=shown)


def _details(run: Run, hardware: Hardware, assess: Callable[[Model], Html] | None) -> Iterator[Html]:
    if run.model_path is None:
        yield tag("p", "This run has saved no model yet.", class_="note")
    else:
        model = read_model(run.model_path, hardware)[0]
        with model_error_context(run.name):
            if assess:
                yield assess(model)
            elif is_chess(model):
                yield describe_units(model, None)
        yield describe_columns(model)
        yield join_html(tag("h3", "Weights"), weight_ranges(model))
    yield tag("details", tag("summary", "Recipe"), tag("pre", text.to_toml(run.recipe)))
