"""The loss and metrics of a run's held-out data, at the end of each epoch."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ranvier.backends.engine import Hardware
from ranvier.backends.executor import Tensors
from ranvier.cluster.strategy import Strategy
from ranvier.data.preprocessor import UNKNOWN_WORD, Classes, Preprocessor, Standardized
from ranvier.errors import InputError
from ranvier.models.history import objective_of
from ranvier.models.inference import predictions
from ranvier.models.metrics import Metrics, Scores, gives_probabilities, metric_names
from ranvier.plan.samples import UNKNOWN_CLASS
from ranvier.recipe import Recipe
from ranvier.recipe.registry import check_returned
from ranvier.training.held_out import HeldOutInference, HeldOutRows

# A built-in metric's name, or a function of (targets, predictions).
Metric = str | Callable[[np.ndarray, np.ndarray], float]

# What a function calls its second parameter if it wants probabilities. All but the first are scikit-learn's.
_PROBABILITIES = ("probabilities", "y_score", "y_prob", "y_proba", "probas_pred")

log = logging.getLogger("ranvier")


@dataclass(frozen=True)
class Measurement:
    """The built-in metrics, and all targets and raw outputs if a function of the user's needs them."""

    scores: Scores
    positive_column: int | None
    whole: list[np.ndarray]


class Validation:
    """The loss and the user's metrics of a run's current weights, on data that it does not train on."""

    def __init__(
        self,
        recipe: Recipe,
        fitted: Preprocessor,
        rows: HeldOutRows,
        weights: Tensors,
        hardware: Hardware,
        strategy: Strategy,
        metrics: Sequence[Metric],
    ) -> None:
        self._recipe, self._fitted, self._name = recipe, fitted, rows.whole.name
        self._metrics = {
            each if isinstance(each, str) else getattr(each, "__name__", f"metric{place}"): each
            for place, each in enumerate(metrics)
        }
        if len(self._metrics) < len(metrics):
            raise InputError("each metric is recorded under its name, so their names must differ")
        known = metric_names(recipe.loss)
        if unknown := [each for each in metrics if isinstance(each, str) and each not in known]:
            raise InputError(
                f"`metrics`: this model has no metric {unknown[0]!r}; its metrics are {', '.join(known)}"
            )
        self._inference = HeldOutInference(recipe, weights, hardware, strategy, rows)
        self._has_measured = False

    def rehearse(self, weights: Tensors) -> None:
        """Compile the kernels and find faults in the data now, while there is no work to lose."""
        metrics = self._start_metrics()
        for samples, outputs in chain.from_iterable(
            map(self._inference.blocks, self._inference.take_parts(weights))
        ):
            metrics.add(samples, outputs)
            if metrics.has_loss:
                break
        metrics.check_measurable(self._name)

    def measure(self, weights: Tensors, stopping: Callable[[], bool]) -> Measurement | None:
        """Measure the weights on the validation data. Returns None if `stopping` interrupts it."""
        metrics, pairs, parts = self._start_metrics(), [], self._inference.take_parts(weights)
        for samples, outputs in chain.from_iterable(map(self._inference.run_unchecked, parts)):
            if stopping():
                return None
            metrics.add(samples, outputs)
            if any(map(callable, self._metrics.values())):
                pairs.append((np.array(samples.targets), outputs))
        scores = metrics.result(self._name)
        if not self._has_measured:
            self._has_measured = True
            metrics.warn_of_unknown_classes(self._name)
            if scores.positive is not None:
                log.info("For ranking metrics and probabilities, the positive class is %r.", scores.positive)
        whole = [np.concatenate(parts) for parts in zip(*pairs, strict=True)]
        return Measurement(scores, metrics.positive_column, whole)

    def compute_metrics(self, measurement: Measurement) -> dict[str, float]:
        own = {}
        for name, metric in self._metrics.items():
            if isinstance(metric, str):
                own[name] = measurement.scores.get(name, np.nan)
            else:
                arguments = self._probabilities if self._wants_probabilities(metric) else self._predictions
                own[name] = float(check_returned(name, "one number", metric(*arguments(measurement)), ()))
        return {name: value for name, value in own.items() if np.isfinite(value)}  # JSON has no NaN

    def _start_metrics(self) -> Metrics:
        outputs, loss_only = self._inference.predictor.plan.outputs.width, not self._metrics
        decision = self._recipe.positive, self._recipe.threshold
        return Metrics(objective_of(self._recipe), outputs, self._fitted, *decision, loss_only=loss_only)

    def _wants_probabilities(self, function: Callable[..., float]) -> bool:
        try:
            second = list(inspect.signature(function).parameters)[1:2]
        except ValueError:  # a compiled function may have no signature
            second = []
        # Older versions of scikit-learn call the probabilities of `log_loss` y_pred.
        is_log_loss = getattr(getattr(function, "func", function), "__name__", "").endswith(
            ("log_loss", "log_loss_score")
        )
        asks = is_log_loss or any(name in _PROBABILITIES for name in second)
        return asks and gives_probabilities(self._recipe.loss)

    def _probabilities(self, measurement: Measurement) -> tuple[np.ndarray, np.ndarray]:
        """Targets of 0 and 1, and probabilities: of the positive class, or else with a column for each."""
        targets, outputs = self._start_metrics().by_class(*measurement.whole)
        chances = self._recipe.loss.probabilities(outputs.astype(np.float64))
        column = slice(None) if measurement.positive_column is None else measurement.positive_column
        return targets[:, column], chances[:, column]

    def _predictions(self, measurement: Measurement) -> tuple[np.ndarray, np.ndarray]:
        """The targets as the user gave them, and what `predict` gives."""
        (targets, outputs), fitted = measurement.whole, self._fitted.target
        targets = targets[:, 0].copy() if targets.shape[1] == 1 else targets.copy()
        if isinstance(fitted, Classes) and not fitted.several and targets.ndim == 1:
            labels = np.array(fitted.labels)
            if (targets == UNKNOWN_CLASS).any():  # it picks the last label, so add one that no class has
                labels = np.append(labels, UNKNOWN_WORD if labels.dtype.kind == "U" else labels.min() - 1)
            targets = labels[targets.astype(np.intp)]
        elif isinstance(fitted, Standardized):
            targets = targets * np.array(fitted.deviation, np.float64) + fitted.mean
        elif isinstance(fitted, Classes):  # the likeliest label could not be compared with a row of targets
            return targets, self._recipe.loss.predictions(outputs)
        return targets, predictions(self._recipe, self._fitted, outputs)

    def close(self) -> None:
        self._inference.close()
