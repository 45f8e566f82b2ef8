"""scikit-learn's rules for when to slow down, when to stop and which epoch to keep."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ranvier.backends.engine import Predictor
from ranvier.backends.executor import Tensors
from ranvier.estimators.epochs import Epochs
from ranvier.estimators.problem import Problem
from ranvier.plan.operands import Clock
from ranvier.preparation.suiting import plan_of

if TYPE_CHECKING:
    from ranvier.estimators.perceptron import Perceptron

_LEAST_RATE = 1e-6
_MOST_EPOCHS_AT_ONCE = 16
_ANY_TIME = Clock(np.ones(1), np.zeros(1), 1)


@dataclass
class SolverState:
    """What `partial_fit` takes up. It is plain data, so that no engine outlives a call.

    After a `fit`, `tensors` may cover only some `rows` of the first layer. Most fits are never taken up.
    """

    slowdown: float = 1.0
    tensors: Tensors = field(default_factory=dict)
    rows: np.ndarray | slice = field(default_factory=lambda: slice(None))


def fit_stochastic(
    mlp: "Perceptron", problem: Problem, rows: int, rng: np.random.RandomState, incremental: bool
) -> None:
    """Fit the problem's weights, and record the epochs on the estimator. One counts as `rows` samples."""
    state = mlp._solver_state
    if not isinstance(state.rows, slice):
        whole: Tensors = {}
        replace(problem, rows=state.rows).put(whole, state.tensors)
        state.tensors, state.rows = whole, slice(None)
    with ExitStack() as opened:
        epochs = Epochs(problem, lambda: _rate(mlp), state.tensors, mlp._hardware())
        opened.callback(epochs.close)
        validate = _validator(mlp, problem, opened) if problem.validation else None
        # A warm start that never beats the earlier fit's score keeps its last epoch, as in scikit-learn.
        order, best, mlp.n_iter_ = np.arange(len(problem.samples)), None, 0
        losses: list[float] = []
        try:
            for left in range(1 if incremental else mlp.max_iter, 0, -1):
                if mlp.shuffle and len(order) > problem.recipe.batch_size:
                    order = order[rng.permutation(len(order))]
                losses = losses or epochs.run(order, _epochs_at_once(mlp, problem, left))
                _record_epoch(mlp, losses.pop(0), rows)
                if not np.isfinite(mlp.loss_):
                    _warn(f"The loss became {mlp.loss_} in epoch {mlp.n_iter_}; scale the data.")
                    break
                if validate:
                    validate(epochs.weights)
                if _is_best(mlp) and mlp.early_stopping:
                    best = epochs.weights
                if _should_stop(mlp):
                    break
            else:
                if not incremental:
                    _warn(f"Maximum iterations ({mlp.max_iter}) reached before convergence.")
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=4)
        problem.finish(best or epochs.weights)
        if incremental:
            problem.put(state.tensors, epochs.state())
        else:
            state.tensors, state.rows = epochs.state(), problem.rows


def _warn(message: str) -> None:
    warnings.warn(f"Stochastic Optimizer: {message}", ConvergenceWarning, stacklevel=5)


def _rate(mlp: "Perceptron") -> float:
    return float(mlp.learning_rate_init / mlp._solver_state.slowdown)


def _schedule(mlp: "Perceptron") -> str:
    return "constant" if mlp.solver == "adam" else mlp.learning_rate


def _epochs_at_once(mlp: "Perceptron", problem: Problem, left: int) -> int:
    """An epoch of one batch costs less than the call, so those that no rule can interrupt go together."""
    if (
        problem.validation
        or len(problem.samples) > problem.recipe.batch_size
        or _schedule(mlp) == "invscaling"
    ):
        return 1
    return max(int(min(mlp.n_iter_no_change + 1 - mlp._stalled_epochs, left, _MOST_EPOCHS_AT_ONCE)), 1)


def _record_epoch(mlp: "Perceptron", loss: float, rows: int) -> None:
    mlp.n_iter_ += 1
    mlp.t_ += rows
    mlp.loss_ = loss
    mlp.loss_curve_.append(loss)
    if mlp.verbose:
        print(f"Iteration {mlp.n_iter_}, loss = {loss:.8f}")


def _validator(mlp: "Perceptron", problem: Problem, opened: ExitStack) -> Callable[[Tensors], None]:
    """A function that adds the loss and the score of some weights to the estimator's curves."""
    plan, samples = plan_of(problem.recipe, training=False), problem.validation
    predictor = opened.enter_context(
        closing(Predictor(plan, problem.taken(problem.weights), mlp._hardware()))
    )

    def validate(weights: Tensors) -> None:
        assert samples and samples.targets is not None
        predictor.set_weights(weights)
        outputs, loss = predictor.outputs(samples).astype(np.float64), problem.recipe.loss
        with np.errstate(all="ignore"):  # a diverged network shows in the curves
            losses = loss.sample_losses(outputs, samples.targets, _ANY_TIME)
            predictions = loss.predictions(outputs)
        finite = np.isfinite(predictions).all()
        score = mlp._score(predictions, samples.targets, samples.weights) if finite else np.nan
        mean_loss = problem.loss_factor * float(np.average(losses, weights=samples.weights))
        mlp.validation_loss_curve_ = [*(mlp.validation_loss_curve_ or []), mean_loss]
        mlp.validation_scores_ = [*(mlp.validation_scores_ or []), score]
        if mlp.verbose:
            print(f"Validation score: {score:f}")

    return validate


def _is_best(mlp: "Perceptron") -> bool:
    """Judge the last epoch, and count it as stalled unless it gains `tol` on the best so far."""
    if mlp.early_stopping:
        assert mlp.validation_scores_
        score = mlp.validation_scores_[-1]
        best = -np.inf if mlp.best_validation_score_ is None else mlp.best_validation_score_
        gained, is_best = score >= best + mlp.tol, score > best
        mlp.best_validation_score_ = max(best, score)
    else:
        best = np.inf if mlp.best_loss_ is None else mlp.best_loss_
        gained, is_best = mlp.loss_ <= best - mlp.tol, mlp.loss_ < best
        mlp.best_loss_ = min(best, mlp.loss_)
    mlp._stalled_epochs = 0 if gained else mlp._stalled_epochs + 1
    return is_best


def _should_stop(mlp: "Perceptron") -> bool:
    """Set the next epoch's rate, or say that there is to be none."""
    schedule = _schedule(mlp)
    if schedule == "invscaling":
        mlp._solver_state.slowdown = (mlp.t_ + 1) ** mlp.power_t
    if mlp._stalled_epochs <= mlp.n_iter_no_change:
        return False
    stopping = schedule != "adaptive" or _rate(mlp) <= _LEAST_RATE
    if not stopping:
        mlp._solver_state.slowdown *= 5
        mlp._stalled_epochs = 0
    if mlp.verbose:
        watched = "validation score" if mlp.early_stopping else "loss"
        outcome = "Stopping." if stopping else f"The learning rate is now {_rate(mlp):g}."
        print(
            f"The {watched} has gained less than tol={mlp.tol:g} for {mlp.n_iter_no_change} epochs. {outcome}"
        )
    return stopping
