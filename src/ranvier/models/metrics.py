"""Metrics, summed block by block so that the data need not fit in memory."""

import math
from collections import defaultdict

import numpy as np

from ranvier.chess.board import ABSENT_SCORES
from ranvier.data.preprocessor import NOTHING_FITTED, Label, Preprocessor, Standardized
from ranvier.errors import InputError, warn
from ranvier.models.ranking_metrics import MOST_COLUMNS, Ranking
from ranvier.models.top_labels import TopMetrics
from ranvier.plan.operands import Clock
from ranvier.plan.samples import UNKNOWN_CLASS, Samples
from ranvier.preprocessing.decisions import Decider
from ranvier.recipe import BinaryCrossEntropy, ScoreResult, SoftmaxCrossEntropy, WinDrawLoss, losses
from ranvier.recipe.losses import Loss

_ANY_TIME = Clock(np.ones(1), np.zeros(1), 1)


class Scores(dict[str, float]):
    """Metrics by name. `positive` is the positive class, if any, for `roc_auc` and the metrics after it."""

    positive: Label | None = None

    def __repr__(self) -> str:
        return super().__repr__() + f" with the positive class {self.positive!r}" * (
            self.positive is not None
        )


def gives_probabilities(loss: Loss) -> bool:
    return isinstance(loss, SoftmaxCrossEntropy | BinaryCrossEntropy | WinDrawLoss)


def metric_names(loss: Loss) -> tuple[str, ...]:
    if isinstance(loss, WinDrawLoss):
        return "loss", "accuracy", "log_loss", "rmse", "mae", "r2"
    if gives_probabilities(loss):
        return "loss", "accuracy", "log_loss", "roc_auc", "average_precision", "precision", "recall", "f1"
    return ("loss", "accuracy") if isinstance(loss, losses.Ranking) else ("loss", "rmse", "mae", "r2")


class Metrics:
    """scikit-learn's definitions, weighted where samples have weights, and averaged evenly over outputs.

    The loss has no schedules. A metric that the data leaves undefined is left out. Errors are in the units of
    the targets as they were given; the loss is not. A sample of an unknown class counts as a mistake, and has
    no loss.
    """

    def __init__(
        self,
        loss: Loss,
        outputs: int,
        fitted: Preprocessor = NOTHING_FITTED,
        positive: Label | None = None,
        threshold: float | None = None,
        *,
        loss_only: bool = False,
        top: int | None = None,
    ) -> None:
        self._loss, self._loss_only, target = loss, loss_only, fitted.target
        self._unit = np.array(target.deviation if isinstance(target, Standardized) else 1)
        self._decider = decider = Decider(loss, outputs, fitted, positive, threshold)
        self._has_one_class, self._labels, self._settled = (
            decider.has_one_class,
            decider.labels,
            decider.positive,
        )
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._samples = self._unknown = 0
        self._weight = self._known_weight = 0.0
        self._class_sizes = np.zeros(len(self._labels))
        self._decisions = np.zeros((3, len(self._labels)))  # for each class: right, predicted and true
        self._lacks_scores, self._top = False, TopMetrics(top) if top else None
        self._ranking: Ranking | None = None
        self._variance: _ExplainedVariance | None = None

    def add(self, samples: Samples, outputs: np.ndarray) -> None:
        assert samples.targets is not None
        weights = np.ones(len(samples)) if samples.weights is None else samples.weights.astype(np.float64)
        known = (samples.targets[:, 0] != UNKNOWN_CLASS) | (not self._has_one_class)
        with np.errstate(all="ignore"):  # a diverged network shows in the result
            loss = np.where(known, self._loss.sample_losses(outputs, samples.targets, _ANY_TIME), 0)
            values = {"loss": loss}
            if self._top:
                self._top.add(
                    samples,
                    outputs if outputs.shape[1] == len(self._labels) else np.hstack([-outputs, outputs]),
                )
            is_wide = outputs.shape[1] > MOST_COLUMNS and samples.targets.shape[1] == 1
            if is_wide and self._has_one_class and self._settled is None and not self._loss_only:
                # With so many classes nothing is ranked, so none needs a column.
                said, true = outputs.argmax(axis=1), np.maximum(samples.targets[:, 0], 0).astype(np.intp)
                values |= {
                    "accuracy": known * self._count_decisions(said, true, known, weights),
                    "log_loss": loss,
                }
            elif not self._loss_only:
                block = samples.targets.astype(np.float64), outputs.astype(np.float64)
                if isinstance(self._loss, WinDrawLoss):
                    values |= _judge_results(*self.by_class(*block)) | self._add_numbers(*block, weights)
                elif gives_probabilities(self._loss):
                    log_loss = loss if self._has_one_class else loss / outputs.shape[1]
                    accuracy = known * self._add_classes(*self.by_class(*block), weights)
                    values |= {"accuracy": accuracy, "log_loss": log_loss}
                elif isinstance(self._loss, losses.Ranking):
                    values["accuracy"] = outputs[:, 0] > outputs[:, 1]
                else:
                    values |= self._add_numbers(*block, weights)
            for name, value in values.items():
                self._sums[name] += float((value * weights).sum())
        self._samples += len(samples)
        self._unknown += int((~known).sum())
        self._weight += float(weights.sum())
        self._known_weight += float(weights[known].sum())

    @property
    def has_loss(self) -> bool:
        return self._known_weight > 0

    def check_measurable(self, name: str) -> None:
        if not self._weight:
            raise InputError(f"{name}: every sample has a weight of zero, so there is nothing to measure")
        if not self.has_loss:
            raise InputError(
                f"{name}: no sample has a class that the model knows, such as {self._labels[0]!r}; check "
                "that the target is the right one, and that its classes are spelt as in the training data"
            )

    def warn_of_unknown_classes(self, name: str) -> None:
        if self._unknown:
            warn(
                f"{name}: {self._unknown:,} of {self._samples:,} rows have a class that the model "
                "was not trained on. They count as mistakes, and are left out of the loss."
            )

    def result(self, name: str) -> Scores:
        """`name` is that of the data."""
        self.check_measurable(name)
        scores = Scores(samples=self._samples)
        for key, total in self._sums.items():
            scores[key] = total / (self._known_weight if key in ("loss", "log_loss") else self._weight)
        if self._lacks_scores:
            del scores["rmse"], scores["mae"]
        elif self._variance:
            scores["rmse"] = math.sqrt(scores["rmse"])
        if math.isfinite(scores["loss"]):
            if self._variance and not self._lacks_scores:
                scores |= self._variance.result()
            if self._ranking:
                column = self.positive_column
                scores |= self._ranking.result(column if self._settled is None else None)
                scores.positive = None if column is None else self._labels[column]
            if self._decisions.any():
                scores |= _judge_decisions(self._decisions, self.positive_column)
        scores |= self._top.result() if self._top else {}
        return scores

    @property
    def positive_column(self) -> int | None:
        """The positive one of two classes: 1 or true if that is a label, and otherwise the rarer class."""
        # Labels such as 1 and 2 number the outputs, of which the first is then never used.
        classes = np.arange(2) if self._decider.are_two else np.flatnonzero(self._class_sizes)
        is_pair = self._decider.are_two or (
            self._has_one_class and isinstance(self._labels, range) and len(classes) == 2
        )
        if self._settled is None and is_pair:
            first, second = map(int, classes)
            is_binary = isinstance(self._labels, range) and first == 0 and second == 1
            return second if is_binary or self._class_sizes[second] <= self._class_sizes[first] else first
        return self._settled

    def by_class(self, targets: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Targets and outputs with a column for each class or label. An unknown class has no 1 in its row."""
        if isinstance(self._loss, WinDrawLoss):
            return self._loss.read_results(targets), outputs
        if outputs.shape[1] < len(self._labels):
            both = np.hstack([1 - targets, targets]) * (targets != UNKNOWN_CLASS)
            return both, np.hstack([-outputs, outputs])
        if targets.shape[1] < len(self._labels):
            return (targets == np.arange(len(self._labels))).astype(np.int8), outputs
        return targets, outputs

    def _add_classes(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Gives each sample's accuracy: with several labels, the share of them that are right."""
        self._class_sizes += targets.sum(axis=0)
        ranked = slice(None) if self._settled is None else slice(self._settled, self._settled + 1)
        if outputs[:, ranked].shape[1] <= MOST_COLUMNS:
            log_odds = _log_odds(outputs) if isinstance(self._loss, SoftmaxCrossEntropy) else outputs
            self._ranking = self._ranking or Ranking()
            self._ranking.add(np.nan_to_num(log_odds[:, ranked]), targets[:, ranked], weights)
        chances = self._loss.probabilities(outputs)
        if not self._has_one_class:
            said, true = self._decider.choose_labels(chances), targets > 0.5
            self._decisions += [
                (each * weights[:, np.newaxis]).sum(axis=0) for each in (said & true, said, true)
            ]
            return np.asarray((said == true).mean(axis=1))
        said, true = self._decider.choose_classes(chances), targets.argmax(axis=1)
        return self._count_decisions(said, true, np.asarray(targets.any(axis=1)), weights)

    def _count_decisions(
        self, said: np.ndarray, true: np.ndarray, known: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        known_weights = weights * known
        counted = (true, known_weights * (said == true)), (said, weights), (true, known_weights)
        self._decisions += [np.bincount(classes, each, len(self._labels)) for classes, each in counted]
        return np.asarray(said == true)

    def _add_numbers(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Gives each sample's share of each metric. For `rmse` that is its squared error."""
        if isinstance(self._loss, ScoreResult | WinDrawLoss):
            targets = targets[:, :1]
            self._lacks_scores |= bool(np.isin(targets, ABSENT_SCORES).any())
        errors = self._loss.predictions(outputs) - targets
        self._variance = self._variance or _ExplainedVariance()
        self._variance.add(errors, targets, weights)
        errors = errors * self._unit
        return {"rmse": (errors * errors).mean(axis=1), "mae": np.abs(errors).mean(axis=1)}


def _judge_decisions(decisions: np.ndarray, positive: int | None) -> dict[str, float]:
    """For the positive class, or else the means over the classes that occur. 0 / 0 counts as 0."""
    right, said, true = decisions[:, decisions.any(axis=0) if positive is None else [positive]]
    wholes = {"precision": said, "recall": true, "f1": (said + true) / 2}
    return {name: float(np.mean(right / np.where(whole > 0, whole, 1))) for name, whole in wholes.items()}


def sum_losses(loss: Loss, samples: Samples, outputs: np.ndarray) -> tuple[float, float]:
    """The weighted sum of the losses and that of the weights, without the samples of an unknown class."""
    targets = np.asarray(samples.targets)
    weights = np.ones(len(samples)) if samples.weights is None else samples.weights.astype(np.float64)
    if isinstance(loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
        weights = weights * (targets[:, 0] != UNKNOWN_CLASS)
    return float((loss.sample_losses(outputs, targets, _ANY_TIME) * weights).sum()), float(weights.sum())


def _judge_results(results: np.ndarray, outputs: np.ndarray) -> dict[str, np.ndarray]:
    """Against the games' results alone, whatever the loss takes from the scores."""
    return {
        "accuracy": outputs.argmax(axis=1) == results.argmax(axis=1),
        "log_loss": SoftmaxCrossEntropy().sample_losses(outputs, results, _ANY_TIME),
    }


def _log_odds(outputs: np.ndarray) -> np.ndarray:
    """The log-odds of softmax's probabilities. They stay distinct where probabilities would round to 1."""
    rows, best = np.arange(len(outputs)), outputs.argmax(axis=1)
    shifted = outputs - outputs[rows, best, np.newaxis]
    shares = np.exp(shifted)
    shares[rows, best] = 0
    runners_up = shares.sum(axis=1)
    others = 1 + (runners_up[:, np.newaxis] - shares)
    others[rows, best] = runners_up
    return np.asarray(shifted - np.log(others))


class _ExplainedVariance:
    """R². Targets are measured relative to one of them, so that a large mean loses no precision."""

    def __init__(self) -> None:
        self._origin: np.ndarray | None = None
        self._weight = 0.0
        self._sums = np.zeros((3, 1))

    def add(self, errors: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        if not self._weight:
            self._origin = targets[weights.argmax()].copy()
        offsets = targets - self._origin
        terms = np.stack([errors * errors, offsets, offsets * offsets])
        self._sums = self._sums + (terms * weights[:, np.newaxis]).sum(axis=1)
        self._weight += float(weights.sum())

    def result(self) -> dict[str, float]:
        residual, offsets, squares = self._sums
        total = squares - offsets * offsets / self._weight
        varies = total > 0
        return {"r2": float(1 - (residual[varies] / total[varies]).mean())} if varies.any() else {}
