"""The figures. No text of a user's reaches Matplotlib, which would read `$x$` as a formula."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import style, ticker
from matplotlib.figure import Figure

from ranvier.report.markup import Html, tag
from ranvier.report.runs import Run

_MOST_MARKED_EPOCHS = 20
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ranvier",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 3,
}


def use_style() -> Any:
    """A context in which to draw, whatever the user's matplotlibrc says."""
    return style.context(["default", _STYLE])


def colours(count: int) -> list[str]:
    maps = matplotlib.colormaps
    chosen = maps["tab10"](range(count)) if count <= 10 else maps["turbo"](np.linspace(0, 1, count))
    return [matplotlib.colors.to_hex(colour) for colour in chosen]


def loss_curves(runs: Sequence[Run], colours: Sequence[str], remark: str) -> Iterator[Html]:
    """The loss by epoch and by time, for runs that have the same objective."""
    by_epoch, by_time = _axes("epoch", "loss"), _axes("seconds of training", "loss")
    for run, line in _lines(runs, colours):
        for axes, places in ((by_epoch, run.column("epoch")), (by_time, run.column("seconds").cumsum())):
            axes.plot(places, run.column("loss"), **line)
            if best := run.best:
                axes.plot(places, run.column("valid_loss"), linestyle="--", markerfacecolor="white", **line)
                axes.plot(
                    places[run.history.index(best)], best.valid_loss, "*", color=line["color"], markersize=10
                )
    for axes in (by_epoch, by_time):
        _scale_losses(axes)
        if any(run.best for run in runs):
            for label, shape in (("training", "-"), ("validation", "--"), ("lowest", "*")):
                axes.plot([], [], shape, color="#555555", markersize=8, label=label)
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
    _count_epochs(by_epoch)
    yield _figure(by_epoch, f"Loss by epoch{remark}")
    yield _figure(by_time, f"Loss by time{remark}")


def rate_curves(runs: Sequence[Run], colours: Sequence[str]) -> Iterator[Html]:
    """The learning rate and the throughput."""
    rate, speed = _axes("epoch", "rate"), _axes("epoch", "samples a second")
    for run, line in _lines(runs, colours):
        epochs, seconds = run.column("epoch"), run.column("seconds")
        rate.plot(*run.rates(), color=line["color"])
        speed.plot(epochs, run.column("samples") / np.where(seconds > 0, seconds, np.nan), **line)
    for axes in (rate, speed):
        _count_epochs(axes)
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax if 0 < axes.dataLim.ymax < np.inf else 1)
    speed.yaxis.set_major_formatter(ticker.EngFormatter())
    yield _figure(rate, "Learning rate")
    yield _figure(speed, "Throughput")


def _lines(runs: Sequence[Run], colours: Sequence[str]) -> Iterator[tuple[Run, dict[str, str]]]:
    """The runs that have something to draw, each with its style."""
    short = all(len(run.history) <= _MOST_MARKED_EPOCHS for run in runs)
    for run, colour in zip(runs, colours, strict=True):
        if run.history:
            yield run, {"color": colour, "marker": "o" if short or len(run.history) == 1 else ""}


def _count_epochs(axes: Any) -> None:
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _scale_losses(axes: Any) -> None:
    """A logarithmic axis, where a linear one would flatten the later epochs."""
    low, high = axes.dataLim.intervaly
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())


def residuals(predicted: np.ndarray, actual: np.ndarray) -> Iterator[Html]:
    dots = {"s": 9, "alpha": np.clip(1000 / len(actual), 0.25, 0.8), "linewidths": 0, "rasterized": True}
    errors, agreement = _axes("prediction", "target − prediction"), _axes("prediction", "target")
    errors.scatter(predicted, actual - predicted, **dots)
    errors.axhline(0, color="#333333", linewidth=1)
    agreement.scatter(predicted, actual, **dots)
    agreement.axline((predicted[0], predicted[0]), slope=1, color="#333333", linewidth=1)
    for axes in (errors, agreement):
        axes.locator_params(axis="x", nbins=6)
    yield _figure(errors, "Residuals")
    yield _figure(agreement, "Target against prediction")


def class_curves(
    roc: Sequence[np.ndarray], precision: Sequence[np.ndarray], calibration: Sequence[np.ndarray]
) -> Iterator[Html]:
    """Each list has the points of a curve, (2, points), for each class."""
    figures = {
        "ROC": (roc, "false positive rate", "true positive rate"),
        "Precision and recall": (precision, "recall", "precision"),
        "Calibration": (calibration, "predicted probability", "observed share"),
    }
    for caption, (curves, across, up) in figures.items():
        axes = _axes(across, up, size=(3.6, 3.3))
        top = min(1.1 * max(each.max() for each in curves), 1) if curves is calibration else 1
        if curves is not precision:
            axes.axline((0, 0), slope=1, color="#999999", linewidth=1, linestyle="--")
        for curve, colour in zip(curves, colours(len(curves)), strict=True):
            axes.plot(*curve, color=colour, marker="o" if curves is calibration else "")
        axes.set(xlim=(-0.02 * top, 1.02 * top), ylim=(-0.02 * top, 1.02 * top))
        yield _figure(axes, caption)


def _axes(across: str, up: str, size: tuple[float, float] = (5.4, 3.2)) -> Any:
    return Figure(size, layout="constrained").add_subplot(xlabel=across, ylabel=up)


def _figure(axes: Any, caption: str) -> Html:
    content = io.BytesIO()
    axes.figure.savefig(content, format="svg", dpi=150, metadata={"Date": None})
    address = f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
    return tag("figure", tag("figcaption", caption), tag("img", src=address, alt=caption))
