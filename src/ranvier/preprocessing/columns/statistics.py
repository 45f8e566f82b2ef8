"""Target statistics: what the training rows say of each value of a large category, and of a text.

A training row gets the statistics of the other folds, since its own would leak its target.
"""

from collections.abc import Iterable

import numpy as np
from msgspec import structs

from ranvier.data.cells import Cells
from ranvier.data.permutation import permute
from ranvier.data.preprocessor import CategoryColumn, Classes, Columns, Preprocessor, TermsColumn
from ranvier.preprocessing.columns.text_statistics import deal_texts, fit_regressions
from ranvier.preprocessing.columns.texts import weigh_terms

# A category with no more values than this is learnt well enough from its one-hot features.
MOST_PLAIN_VALUES = 8
_MOST_MEANS, MOST_REGRESSIONS = 8, 32
_MOST_REGRESSED_TERMS, _MOST_REGRESSED_ROWS = 2**24, 2**17
_LEAST_PRIOR_ROWS, _MOST_PRIOR_ROWS = 0.1, 300
_DIGITS = 4

# By a column's position, each fold's statistics from the other folds. They are float32, and
# (folds, statistics, values) for a category or (folds, terms, statistics) for a text.
OutOfFold = dict[int, np.ndarray]
# Some rows with their targets and their weights.
Block = tuple[Cells, np.ndarray, np.ndarray]


def fit_statistics(
    fitted: Preprocessor,
    blocks: Iterable[Block],
    folds: int,
    sizes: np.ndarray,
    words: int,
) -> tuple[Preprocessor, OutOfFold]:
    """The last column of a block's cells is the fold. `sizes` counts each class's rows.

    A category's statistics are the logarithm of a value's count, and the mean of each standardised target.
    The blocks have `words` words in total.
    """
    assert isinstance(fitted.inputs, Columns)
    columns = list(fitted.inputs.columns)
    large = {
        at: len(each.values)
        for at, each in enumerate(columns)
        if isinstance(each, CategoryColumn) and len(each.values) > MOST_PLAIN_VALUES
    }
    sums, moments, rows = dict[int, np.ndarray](), np.zeros((3, 1)), 0
    texts = {at: each for at, each in enumerate(columns) if isinstance(each, TermsColumn) and each.one_hot}
    sample, step = list[Block](), 1 + words // _MOST_REGRESSED_TERMS
    for cells, targets, weights in blocks if large or texts else ():
        if texts:
            chosen = np.flatnonzero(weights)[::step]
            regressed = _choose_targets(targets[chosen], fitted, sizes, MOST_REGRESSIONS)
            sample.append((cells.take(chosen), regressed, weights[chosen]))
        wanted = _choose_targets(targets.astype(np.float64), fitted, sizes, _MOST_MEANS)
        moments = moments + (np.array([wanted**0, wanted, wanted**2]) * weights[:, np.newaxis]).sum(axis=1)
        rows += int(np.count_nonzero(weights))
        for at, count in large.items():
            known = cells.values[:, at] >= 0
            places = (cells.values[known, -1] * count + cells.values[known, at]).astype(np.intp)
            terms = [
                np.bincount(places, each * weights[known], folds * count) for each in (1, *wanted[known].T)
            ]
            sums[at] = sums.get(at, 0) + np.reshape(terms, (-1, folds, count)).swapaxes(0, 1)
    if not rows:
        return fitted, {}
    unit = moments[0, 0] / rows  # a row of the mean weight counts as one
    out_of_fold = {}
    for at, by_fold in sums.items():
        whole, *others = _estimate_means(by_fold / unit, moments / unit)
        columns[at] = structs.replace(columns[at], statistics=tuple(map(tuple, whole.tolist())))
        out_of_fold[at] = np.array(others, np.float32)
    for at, text in texts.items():
        regressions = _regress(text, at, sample, folds)
        columns[at] = structs.replace(text, statistics=regressions[:, -1].astype("<f2").tobytes())
        out_of_fold[at] = regressions.swapaxes(0, 1)[:-1]
    inputs = structs.replace(fitted.inputs, columns=tuple(columns), statistics_rows=rows)
    return structs.replace(fitted, inputs=inputs), out_of_fold


def _regress(text: TermsColumn, at: int, sample: list[Block], folds: int) -> np.ndarray:
    pieces, *labels = zip(*sample, strict=True)
    rows = sum(map(len, pieces))
    chosen = permute(rows, 0, 0, min(rows, _MOST_REGRESSED_ROWS))
    cells = Cells.join(pieces).take(chosen)
    targets, weights = (np.concatenate(each)[chosen].astype(np.float64) for each in labels)
    targets = targets - np.average(targets, 0, weights)
    targets /= np.maximum(np.sqrt(np.average(targets**2, 0, weights)), 1e-6)
    terms = cells.values[:, at].astype(np.int64), cells.words[at]
    dealt = deal_texts(*terms, folds)
    return fit_regressions(weigh_terms(text, *terms), targets, weights / weights.mean(), dealt, folds)


def _choose_targets(targets: np.ndarray, fitted: Preprocessor, sizes: np.ndarray, most: int) -> np.ndarray:
    """The first few numbers, or the most common classes. With two classes, one is enough."""
    if not isinstance(classes := fitted.target, Classes):
        return targets[:, :most]
    commonest = np.sort(np.argsort(-sizes, kind="stable")[:most])
    if classes.several:
        return targets[:, commonest]
    return 1.0 * (targets == commonest[-1 if len(commonest) == 2 else 0 :])


def _estimate_means(by_fold: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """From counts and sums, (folds, 1 + targets, values), to statistics of all folds and of all but each.

    A mean is drawn towards that of all rows, as if by `prior` more rows: the ratio of the target's variance
    within the values to that between them.
    """
    rows, mean = moments[0, :, np.newaxis], (moments[1] / moments[0])[:, np.newaxis]
    deviation = np.sqrt(np.maximum(moments[2, :, np.newaxis] / rows - mean * mean, 1e-12))
    total = by_fold.sum(axis=0, keepdims=True)
    parts = np.concatenate([total, total - by_fold])
    counts = parts[:, :1]
    sums = (parts[:, 1:] - counts * mean) / deviation
    explained = (sums[0] ** 2 / np.maximum(counts[0], 1)).sum(axis=1, keepdims=True)
    freedom = rows - np.count_nonzero(counts[0])
    within = np.where(freedom > 0, (rows - explained) / np.maximum(freedom, 1), 1)
    prior = np.clip(within / np.maximum(1 - within, 1e-3), _LEAST_PRIOR_ROWS, _MOST_PRIOR_ROWS)
    return np.concatenate([np.log1p(counts) / 4, sums / (counts + prior)], axis=1).round(_DIGITS)
