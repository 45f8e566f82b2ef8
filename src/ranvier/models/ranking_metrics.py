"""ROC AUC and average precision in bounded memory."""

import numpy as np

# Scores are kept until there are this many. From then on they are counted in as many bins.
MOST_SCORES = 2**21
# More would leave each column too few bins.
MOST_COLUMNS = 2**12
# Bins are even in asinh(log-odds) up to this, which is a probability within 1e-32 of 0 or 1.
_REACH = 5.0


class Ranking:
    """For each column, how much weight of positives and of negatives lies at each score."""

    def __init__(self) -> None:
        self._held: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._scores = 0
        self._bins: np.ndarray | None = None  # (2, columns, bins)

    def add(self, log_odds: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """The first two are (samples, columns). A target between 0 and 1 counts as partly positive."""
        positives = targets * weights[:, np.newaxis]
        self._held.append((log_odds, positives, weights[:, np.newaxis] - positives))
        self._scores += log_odds.size
        if self._scores > MOST_SCORES:
            while self._held:
                self._count(*self._held.pop())

    def _count(self, log_odds: np.ndarray, *shares: np.ndarray) -> None:
        columns = log_odds.shape[1]
        bins = MOST_SCORES // columns
        if self._bins is None:
            self._bins = np.zeros((2, columns, bins))
        places = (np.arcsinh(log_odds) + _REACH) * (bins / (2 * _REACH))
        cells = places.clip(0, bins - 1).astype(np.intp) + bins * np.arange(columns)
        for totals, weights in zip(self._bins, shares, strict=True):
            np.add.at(totals.reshape(-1), cells.ravel(), weights.ravel())

    def result(self, only: int | None = None) -> dict[str, float]:
        """Means over the columns that have both positives and negatives. Without any, there is nothing."""
        chosen = slice(None) if only is None else slice(only, only + 1)
        if self._bins is not None:
            columns = zip(*self._bins[:, chosen], strict=True)
        else:
            scores, *shares = (np.concatenate(part).T[chosen] for part in zip(*self._held, strict=True))
            ranks = [np.unique(column, return_inverse=True)[1] for column in scores]
            columns = zip(*(map(np.bincount, ranks, weights) for weights in shares), strict=True)
        areas = [_areas(*column) for column in columns if column[0].any() and column[1].any()]
        if not areas:
            return {}
        roc_auc, average_precision = np.mean(areas, axis=0).tolist()
        return {"roc_auc": roc_auc, "average_precision": average_precision}


def _areas(positives: np.ndarray, negatives: np.ndarray) -> tuple[float, float]:
    """ROC AUC and average precision, from the weights at each score, lowest score first."""
    positives, negatives = positives[::-1], negatives[::-1]
    found, mistaken = positives.cumsum(), negatives.cumsum()
    roc_auc = (negatives * (found - positives / 2)).sum() / found[-1] / mistaken[-1]
    steps = positives > 0
    precisions = found[steps] / (found[steps] + mistaken[steps])
    return roc_auc, (positives[steps] * precisions).sum() / found[-1]
