"""scikit-learn's rules for when to slow down, when to stop and which epoch to keep.

The loop of `train` calls the engine at least once an epoch, which would make a fit of few rows several times
as slow. These rules say beforehand how many epochs can share a call.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs
from sklearn.exceptions import ConvergenceWarning

from ranvier.backends.engine import Learner, Predictor
from ranvier.backends.executor import Tensors
from ranvier.estimators.epochs import EpochRunner
from ranvier.estimators.problem import Problem
from ranvier.plan.operands import Clock
from ranvier.recipe.schedules import BaseSchedule

if TYPE_CHECKING:
    from ranvier.estimators.perceptron import Perceptron

_LEAST_RATE = 1e-6
_MOST_EPOCHS_AT_ONCE = 16
_ANY_TIME = Clock(np.ones(1), np.zeros(1), 1)


@dataclass
class SolverState:
    """The state that `partial_fit` continues from. It is plain data, so that no engine outlives a call.

    After a `fit`, `tensors` may cover only some `rows` of the first layer. Most fits are never continued.
    """

    slowdown: float = 1.0
    tensors: Tensors = field(default_factory=dict)
    rows: np.ndarray | slice = field(default_factory=lambda: slice(None))


class _LiveRate(BaseSchedule, frozen=True, kw_only=True):
    """A rate that is decided as the fit goes."""

    read: Callable[[], float]

    def _curve(self, clock: Clock) -> np.ndarray:
        return np.full(len(clock.step), self.read())


class StochasticSolver:
    """Fits the problem's weights, and records the epochs on the estimator. One counts as `rows` samples."""

    def __init__(self, mlp: "Perceptron", problem: Problem, rows: int) -> None:
        self._mlp, self._problem, self._rows, self._state = mlp, problem, rows, mlp._solver_state
        self._schedule = "constant" if mlp.solver == "adam" else mlp.learning_rate
        # A warm start that never beats the earlier fit's score keeps its last epoch, as in scikit-learn.
        self._best: Tensors = {}

    def fit(self, rng: np.random.RandomState, incremental: bool) -> None:
        problem, state = self._problem, self._state
        if not isinstance(state.rows, slice):
            whole: Tensors = {}
            replace(problem, rows=state.rows).scatter(whole, state.tensors)
            state.tensors, state.rows = whole, slice(None)
        rate = _LiveRate(start=self._compute_rate(), read=self._compute_rate)
        optimizer = structs.replace(problem.recipe.optimizer, learning_rate=rate)
        with ExitStack() as stack:
            learner = stack.enter_context(problem.open_learner(optimizer))
            predictor = stack.enter_context(problem.open_predictor()) if problem.validation else None
            if state.tensors:
                learner.set_state(learner.state() | problem.gather(state.tensors))
            try:
                if warning := self._run_epochs(learner, predictor, rng, incremental):
                    warnings.warn(f"Stochastic Optimizer: {warning}", ConvergenceWarning, stacklevel=4)
            except KeyboardInterrupt:
                warnings.warn("Training interrupted by user.", stacklevel=4)
            problem.store_weights(self._best or learner.weights())
            moments = {name: each for name, each in learner.state().items() if name not in problem.weights}
        if incremental:
            problem.scatter(state.tensors, moments)
        else:
            state.tensors, state.rows = moments, problem.rows

    def _run_epochs(
        self, learner: Learner, predictor: Predictor | None, rng: np.random.RandomState, incremental: bool
    ) -> str | None:
        """Returns a warning if the fit did not converge."""
        mlp, order = self._mlp, np.arange(len(self._problem.samples))
        is_one_batch, mlp.n_iter_ = len(order) <= self._problem.recipe.batch_size, 0
        runner, losses = EpochRunner(self._problem, learner), list[float]()
        for left in range(1 if incremental else mlp.max_iter, 0, -1):
            if mlp.shuffle and not is_one_batch:
                order = order[rng.permutation(len(order))]
            losses = losses or runner.run(order, self._count_safe_epochs(left) if is_one_batch else 1)
            self._record_epoch(losses.pop(0))
            if not np.isfinite(mlp.loss_):
                return f"The loss became {mlp.loss_} in epoch {mlp.n_iter_}; scale the data."
            weights = learner.weights() if predictor else {}
            if predictor:
                self._validate(predictor, weights)
            self._judge_epoch(weights)
            if self._should_stop():
                return None
        return None if incremental else f"Maximum iterations ({mlp.max_iter}) reached before convergence."

    def _compute_rate(self) -> float:
        return float(self._mlp.learning_rate_init / self._state.slowdown)

    def _count_safe_epochs(self, left: int) -> int:
        """How many epochs can share one call because no stopping rule can end training within them."""
        if self._problem.validation or self._schedule == "invscaling":
            return 1
        patience = self._mlp.n_iter_no_change + 1 - self._mlp._stalled_epochs
        return max(int(min(patience, left, _MOST_EPOCHS_AT_ONCE)), 1)

    def _record_epoch(self, loss: float) -> None:
        mlp = self._mlp
        mlp.n_iter_ += 1
        mlp.t_ += self._rows
        mlp.loss_ = loss
        mlp.loss_curve_.append(loss)
        if mlp.verbose:
            print(f"Iteration {mlp.n_iter_}, loss = {loss:.8f}")

    def _validate(self, predictor: Predictor, weights: Tensors) -> None:
        mlp, samples, loss = self._mlp, self._problem.validation, self._problem.recipe.loss
        assert samples and samples.targets is not None
        predictor.set_weights(weights)
        outputs = predictor.outputs(samples).astype(np.float64)
        with np.errstate(all="ignore"):  # a diverged network shows in the curves
            losses = loss.sample_losses(outputs, samples.targets, _ANY_TIME)
            predictions = loss.predictions(outputs)
        finite = np.isfinite(predictions).all()
        score = mlp._score(predictions, samples.targets, samples.weights) if finite else np.nan
        mean_loss = self._problem.loss_factor * float(np.average(losses, weights=samples.weights))
        mlp.validation_loss_curve_ = [*(mlp.validation_loss_curve_ or []), mean_loss]
        mlp.validation_scores_ = [*(mlp.validation_scores_ or []), score]
        if mlp.verbose:
            print(f"Validation score: {score:f}")

    def _judge_epoch(self, weights: Tensors) -> None:
        """Count the last epoch as stalled unless it improves by `tol` on the best so far."""
        mlp = self._mlp
        if mlp.early_stopping:
            assert mlp.validation_scores_
            score = mlp.validation_scores_[-1]
            best = -np.inf if mlp.best_validation_score_ is None else mlp.best_validation_score_
            gained, mlp.best_validation_score_ = score >= best + mlp.tol, max(best, score)
            self._best = weights if score > best else self._best
        else:
            best = np.inf if mlp.best_loss_ is None else mlp.best_loss_
            gained, mlp.best_loss_ = mlp.loss_ <= best - mlp.tol, min(best, mlp.loss_)
        mlp._stalled_epochs = 0 if gained else mlp._stalled_epochs + 1

    def _should_stop(self) -> bool:
        """Return whether training should stop. If it should not, set the next epoch's rate."""
        mlp = self._mlp
        if self._schedule == "invscaling":
            self._state.slowdown = (mlp.t_ + 1) ** mlp.power_t
        if mlp._stalled_epochs <= mlp.n_iter_no_change:
            return False
        stopping = self._schedule != "adaptive" or self._compute_rate() <= _LEAST_RATE
        if not stopping:
            self._state.slowdown *= 5
            mlp._stalled_epochs = 0
        if mlp.verbose:
            watched = "validation score" if mlp.early_stopping else "loss"
            finding = (
                f"The {watched} has improved by less than tol={mlp.tol:g} for {mlp.n_iter_no_change} epochs."
            )
            print(finding, "Stopping." if stopping else f"The learning rate is now {self._compute_rate():g}.")
        return stopping
