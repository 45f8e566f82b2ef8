"""A classifier's ROC, precision and recall, and calibration, each for one class against the others."""

from collections.abc import Sequence

import numpy as np
from sklearn.metrics import precision_recall_curve, roc_curve

from ranvier.report import charts
from ranvier.report.markup import Html, join_html, tag

MOST_CURVES = 8
_MOST_POINTS = 500
_MOST_BINS, _LEAST_ROWS_A_BIN = 10, 30


def draw_curves(labels: Sequence[object], truths: np.ndarray, chances: np.ndarray, rows: int) -> Html:
    """Both arrays have a column for each label, and hold some of the data's `rows`."""
    drawn = [at for at in range(len(labels)) if truths[:, at].any() and not truths[:, at].all()]
    if not drawn:
        return Html()
    roc, precision, calibration = [], [], []
    for truth, chance in zip(truths.T[drawn], chances.T[drawn], strict=True):
        roc.append(_thin(*roc_curve(truth, chance)[:2]))
        precisions, recalls, _ = precision_recall_curve(truth, chance)
        precision.append(_thin(recalls[:-1], precisions[:-1]))
        count = np.clip(len(truth) // _LEAST_ROWS_A_BIN, 1, _MOST_BINS)
        bins = np.array_split(np.argsort(chance, kind="stable"), count)
        calibration.append(np.array([[chance[each].mean(), truth[each].mean()] for each in bins]).T)
    names = (
        tag("span", tag("span", class_="swatch", style=f"background: {colour}"), labels[at])
        for at, colour in zip(drawn, charts.colours(len(drawn)), strict=True)
    )
    note = (
        f"Each curve is for one class against all others, on {len(truths):,} of {rows:,} samples, "
        "unweighted. For calibration, the samples are split into equal groups by their probability. A well "
        "calibrated model follows the dashed line in that plot."
    )
    return join_html(
        tag("div", *names, class_="legend"),
        tag("div", *charts.class_curves(roc, precision, calibration), class_="figures thirds"),
        tag("p", note, class_="note"),
    )


def _thin(across: np.ndarray, up: np.ndarray) -> np.ndarray:
    return np.array([across, up])[:, np.unique(np.linspace(0, len(up) - 1, _MOST_POINTS).astype(np.intp))]
