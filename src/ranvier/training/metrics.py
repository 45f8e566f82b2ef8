"""Metrics, summed block by block so that the data need not fit in memory."""

import math
from collections import defaultdict

import numpy as np

from ranvier.plan.operands import Clock
from ranvier.recipe import BinaryCrossEntropy, ScoreResult, SoftmaxCrossEntropy
from ranvier.recipe.losses import Loss
from ranvier.samples import Samples


class Metrics:
    """Means over samples, weighted where they have weights. Schedules are read at the clock's one step."""

    def __init__(self, loss: Loss, clock: Clock, *, loss_only: bool = False) -> None:
        self._loss, self._clock, self._loss_only = loss, clock, loss_only
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._samples = 0
        self._weight = 0.0

    def add(self, samples: Samples, outputs: np.ndarray) -> None:
        assert samples.targets is not None
        weights = np.ones(len(samples)) if samples.weights is None else samples.weights.astype(np.float64)
        with np.errstate(all="ignore"):  # a diverged network shows in the result
            values = {"loss": self._loss.sample_losses(outputs, samples.targets, self._clock)}
            if not self._loss_only:
                predictions = self._loss.predictions(outputs.astype(np.float64))
                values |= _sample_metrics(self._loss, predictions, samples.targets)
            for name, value in values.items():
                self._sums[name] += float((value * weights).sum())
        self._samples += len(samples)
        self._weight += float(weights.sum())

    def result(self) -> dict[str, float]:
        means = {name: total / self._weight if self._weight else 0.0 for name, total in self._sums.items()}
        if "rmse" in means:
            means["rmse"] = math.sqrt(means["rmse"])
        return {"samples": self._samples, **means}


def _sample_metrics(loss: Loss, predictions: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Each sample's share of each metric. For `rmse` that is its squared error."""
    if isinstance(loss, SoftmaxCrossEntropy):
        classes = targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)
        return {"accuracy": predictions.argmax(axis=1) == classes}
    errors = predictions - (targets[:, :1] if isinstance(loss, ScoreResult) else targets)
    metrics = {"rmse": (errors * errors).mean(axis=1), "mae": np.abs(errors).mean(axis=1)}
    if isinstance(loss, BinaryCrossEntropy):
        metrics["accuracy"] = ((predictions > 0.5) == (targets > 0.5)).mean(axis=1)
    return metrics
