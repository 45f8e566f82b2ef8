"""Each sample's most likely labels, and the precision and recall among those."""

from numbers import Integral

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.samples import Samples


def check_top(k: object, option: str) -> None:
    if isinstance(k, bool) or not isinstance(k, Integral) or int(k) < 1:
        raise InputError(f"{option} must be a whole number of labels, 1 or more, not {k!r}")


def find_top(scores: np.ndarray, k: int) -> np.ndarray:
    """The columns of each row's `k` highest scores, or of all if it has fewer, with the highest first."""
    if k == 1:
        return np.asarray(scores.argmax(axis=1, keepdims=True))
    k = min(k, scores.shape[1])
    chosen = np.sort(np.argpartition(scores, -k, axis=1)[:, -k:], axis=1)
    order = np.argsort(-np.take_along_axis(scores, chosen, axis=1), axis=1, kind="stable")
    return np.take_along_axis(chosen, order, axis=1)


class TopMetrics:
    """As fastText defines them: the right labels among all that are given, and among all that are true."""

    def __init__(self, k: int) -> None:
        self._k, self._sums = k, np.zeros(3)

    def add(self, samples: Samples, scores: np.ndarray) -> None:
        """`scores` has a column for each class or label."""
        targets, top = np.asarray(samples.targets), find_top(scores, self._k)
        weights = np.ones(len(samples)) if samples.weights is None else samples.weights.astype(np.float64)
        if targets.shape[1] < scores.shape[1]:
            right, true = (top == np.rint(targets)).sum(axis=1), 1
        else:
            right, true = (
                (np.take_along_axis(targets, top, axis=1) > 0.5).sum(axis=1),
                (targets > 0.5).sum(axis=1),
            )
        self._sums += [(weights * each).sum() for each in (right, top.shape[1], true)]

    def result(self) -> dict[str, float]:
        right, given, true = self._sums.tolist()
        return {f"precision_at_{self._k}": right / given, f"recall_at_{self._k}": right / (true or 1)}
