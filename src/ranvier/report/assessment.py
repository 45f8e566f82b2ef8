"""How a model does on data with targets: its metrics, and its mistakes and curves or its residuals."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.chess.board import ABSENT_SCORES
from ranvier.data import Data, Dataset
from ranvier.data.preprocessor import Label, Standardized
from ranvier.models.inference import predictions, probabilities
from ranvier.models.model import Model
from ranvier.plan.samples import UNKNOWN_CLASS, Samples
from ranvier.preprocessing.decisions import Decider, make_decider
from ranvier.recipe import BinaryCrossEntropy, Ranking, ScoreResult, SoftmaxCrossEntropy, WinDrawLoss
from ranvier.report import charts
from ranvier.report.chess_networks import describe_units, is_chess, loss_by_bucket
from ranvier.report.curves import MOST_CURVES, draw_curves
from ranvier.report.markup import Html, join_html, number, table, tag

MOST_CLASSES = 25
MOST_DOTS = 5000
_MOST_CURVE_ROWS = 100_000
_LONGEST_LEVEL_HEADER = 70  # characters of all labels; longer ones are set upright

Blocks = Iterable[tuple[Samples, np.ndarray]]


def assess_model(
    model: Model,
    data: Data,
    target: Data | None,
    *,
    title: str,
    positive: str | None = None,
    threshold: float | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Html:
    model = model.with_decision(positive=positive, threshold=threshold)
    metrics = model.evaluate(data, target, changes=changes)
    summary = table(metrics, [map(number, metrics.values())])
    if metrics.positive is not None:
        note = f"For roc_auc and the metrics after it, the positive class is {metrics.positive}."
        note += f" It is predicted when its probability is at least {model.recipe.threshold}." * bool(
            model.recipe.threshold
        )
        summary = join_html(summary, tag("p", note, class_="note"))
    dataset = model._open_examples(data, target, None, changes)
    loss, blocks = model.recipe.loss, model._inference.blocks(dataset)
    if isinstance(loss, Ranking):  # its scores have no targets to be drawn against
        detail = Html()
    elif isinstance(loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
        detail = _assess_classes(model, dataset, metrics.positive)
    else:
        detail = _residual_plots(model, blocks)
    if is_chess(model):
        detail = join_html(detail, loss_by_bucket(model, dataset), describe_units(model, data))
    return join_html(tag("h3", title), summary, detail)


def _assess_classes(model: Model, dataset: Dataset, positive: Label | None) -> Html:
    decider = make_decider(model.recipe, model._inference.predictor.plan.outputs.width, model.fitted)
    labels, pairs = decider.labels, Counter[tuple[int, int]]()
    outcomes, sizes = np.zeros((4, len(labels)), np.int64), np.zeros(len(labels), np.int64)
    for true, chances in _read_chances(model, dataset, decider):
        sizes += true.sum(axis=0)
        if decider.has_one_class:
            numbers = np.where(true.any(axis=1), true.argmax(axis=1), UNKNOWN_CLASS)
            pairs.update(zip(numbers.tolist(), decider.choose_classes(chances).tolist(), strict=True))
        else:
            said = decider.choose_labels(chances)
            outcomes += np.sum([true & said, true & ~said, ~true & said, ~true & ~said], axis=1)
    drawn = _commonest(sizes, MOST_CURVES).tolist() if positive is None else [labels.index(positive)]
    step = 1 + dataset.rows // _MOST_CURVE_ROWS
    blocks = ([each[::step, drawn] for each in block] for block in _read_chances(model, dataset, decider))
    truths, chances = map(np.concatenate, zip(*blocks, strict=True))
    return join_html(
        _confusion_matrix(pairs, labels) if decider.has_one_class else _label_table(outcomes, labels),
        draw_curves(
            [labels[at] for at in drawn], truths, chances, pairs.total() or int(outcomes[:, 0].sum())
        ),
    )


def _read_chances(
    model: Model, dataset: Dataset, decider: Decider
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block, whether each sample has each class or label, and the probability of that."""
    for samples, outputs in model._inference.blocks(dataset):
        targets, chances = np.asarray(samples.targets), probabilities(model.recipe, model.fitted, outputs)
        if not decider.has_one_class:
            yield targets > 0.5, chances
            continue
        numbers = targets.argmax(axis=1, keepdims=True) if targets.shape[1] > 1 else np.rint(targets)
        both = np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances
        yield numbers == np.arange(len(decider.labels)), both


def _confusion_matrix(pairs: Counter[tuple[int, int]], labels: Sequence[object]) -> Html:
    (true, predicted), counts = np.array(list(pairs)).T, np.array(list(pairs.values()))
    known = true != UNKNOWN_CLASS
    shown = _commonest(np.bincount(true[known], counts[known], len(labels)))
    # Unknown classes take the last place, and so are among the others.
    places = np.full(len(labels) + (not known.all()), len(shown))
    places[shown] = np.arange(len(shown))
    matrix = np.zeros((places.max() + 1,) * 2, np.int64)
    np.add.at(matrix, (places[true], places[predicted]), counts)
    names = [tag("span", labels[each], class_="label", title=labels[each]) for each in shown]
    names += [tag("em", "others", class_="label")] * (len(matrix) - len(shown))
    # The others are no class, so they have neither a recall nor a precision.
    right = [*matrix.diagonal()[: len(shown)], None]
    rows = [
        tag("tr", tag("th", name, scope="row"), *_shade_cells(row), tag("td", _share(hits, row.sum())))
        for name, row, hits in zip(names, matrix, right, strict=False)
    ]
    precisions = (tag("td", each) for each in map(_share, right, matrix.sum(axis=0)))
    header = (tag("th", each) for each in ["True ↓ predicted →", *names, "Recall"])
    upright = sum(len(str(labels[each])) for each in shown) > _LONGEST_LEVEL_HEADER
    grid = tag(
        "table",
        tag("thead", tag("tr", *header)),
        tag("tbody", *rows),
        tag("tfoot", tag("tr", tag("th", "Precision"), *precisions)),
        class_="confusion upright" if upright else "confusion",
    )
    note = "Numbers of samples, unweighted. The shade shows each cell's share of its row."
    return join_html(tag("div", grid, class_="wide"), tag("p", note, class_="note"))


def _commonest(counts: np.ndarray, most: int = MOST_CLASSES) -> np.ndarray:
    return np.sort(np.argsort(-counts, kind="stable")[:most])


def _shade_cells(row: np.ndarray) -> Iterable[Html]:
    for count, depth in zip(row.tolist(), np.sqrt(row / max(row.sum(), 1)), strict=True):
        ink = "#fff" if depth > 0.65 else "#222" if count else "#bbb"
        yield tag("td", number(count), style=f"background: rgb(23 84 150 / {depth:.2f}); color: {ink}")


def _share(part: int | None, whole: int) -> str:
    return f"{part / whole:.0%}" if whole and part is not None else "–"


def _label_table(counts: np.ndarray, labels: Sequence[object]) -> Html:
    """The confusion matrix of each label, as a row."""
    rows = []
    for label in _commonest(counts[:2].sum(axis=0)):
        found, missed, false, _ = cells = counts[:, label].tolist()
        shares = _share(found, found + missed), _share(found, found + false)
        rows.append([labels[label], *map(number, cells), *shares])
    outcomes = ["True positives", "False negatives", "False positives", "True negatives"]
    note = f"Numbers of samples, unweighted, for the most common {len(rows)} of {counts.shape[1]:,} labels."
    return join_html(table(["Label", *outcomes, "Recall", "Precision"], rows), tag("p", note, class_="note"))


def _residual_plots(model: Model, blocks: Blocks) -> Html:
    """Plot a uniform random sample: each value gets a random key, and the lowest keys are kept."""
    kept, values, generator = np.empty((3, 0)), 0, np.random.default_rng(0)
    are_scores = isinstance(model.recipe.loss, ScoreResult | WinDrawLoss)
    for samples, outputs in blocks:
        predicted = predictions(model.recipe, model.fitted, outputs).ravel()
        actual = np.asarray(samples.targets, np.float64)[:, : 1 if are_scores else outputs.shape[1]]
        if isinstance(scaling := model.fitted.target, Standardized):
            actual = actual * np.array(scaling.deviation) + scaling.mean
        actual = actual.ravel()
        if are_scores and np.isin(actual, ABSENT_SCORES).any():
            return tag("p", "The positions have no scores to plot the predictions against.", class_="note")
        kept = np.hstack([kept, [generator.random(len(actual)), predicted, actual]])
        kept, values = kept[:, kept[0].argsort()[:MOST_DOTS]], values + len(actual)
    note = f"{kept.shape[1]:,} of {values:,} predictions are drawn."
    return join_html(
        tag("div", *charts.residuals(*kept[1:]), class_="figures"), tag("p", note, class_="note")
    )
