"""Epochs on the engine, with their loss as scikit-learn reports it."""

import numpy as np

from ranvier.backends.engine import Learner
from ranvier.backends.executor import sum_squares
from ranvier.estimators.problem import Problem
from ranvier.recipe.schedules import highest

# Ctrl-C waits for a burst, so one makes at most about this many multiplications in its forward passes.
_BURST_PRODUCTS = 2**33
# The most that a burst's penalty should end from where the last burst's slope points, as a share of the loss.
# The interpolation is off by about a twelfth of that.
_PENALTY_BEND = 0.002


class EpochRunner:
    """Runs epochs, and reports the loss as scikit-learn does.

    scikit-learn adds the penalty on the current weights to each batch's loss. Measuring it at every step
    would cost as much as the step, so it is measured between runs of steps and interpolated. The runs are
    kept short while the penalty changes non-linearly.
    """

    def __init__(self, problem: Problem, learner: Learner) -> None:
        self._problem, self._learner, self._norm = problem, learner, learner.sum_squares()
        matrices = (each for each in problem.weights.values() if each.ndim == 2)
        self._idle_norm = (
            0 if isinstance(problem.rows, slice) else sum(map(sum_squares, matrices)) - self._norm
        )
        products = problem.recipe.batch_size * sum(
            each.rows * each.units for each in learner.plan.model_parameters
        )
        self._slope = 0.0
        self._steps, self._most_steps = 1, max(_BURST_PRODUCTS // products, 1)

    def run(self, order: np.ndarray, repeats: int) -> list[float]:
        """Train on these rows, and give each repeat's mean of the batches' losses, weighted by their lengths.

        Rows that are repeated must make whole batches.
        """
        rows, parts, done = np.tile(order, repeats), [], 0
        while done < len(rows):
            burst = rows[done : done + self._steps * self._problem.recipe.batch_size]
            parts.append(self._run_burst(burst))
            done += len(burst)
        return [float(each.sum()) / len(order) for each in np.concatenate(parts).reshape(repeats, -1)]

    def _run_burst(self, rows: np.ndarray) -> np.ndarray:
        problem, size = self._problem, self._problem.recipe.batch_size
        starts = np.arange(0, len(rows), size)
        losses, sample_weights = self._learner.train(problem.samples, rows, np.zeros(len(starts)), 1)
        before, self._norm = self._norm, self._learner.sum_squares()
        half_alpha = highest(problem.recipe.optimizer.l2_penalty) / 2
        first, change = half_alpha * (before + self._idle_norm), half_alpha * (self._norm - before)
        if not np.isfinite(change):
            return np.full(len(starts), np.nan)
        slope = change / len(starts)
        sums = problem.loss_factor * losses + first + slope * np.arange(len(starts))
        bend, self._slope = abs(slope - self._slope) * self._steps, slope
        allowed = _PENALTY_BEND * sums.mean()
        if bend > allowed:
            self._steps = max(self._steps // 2, 1)
        elif 4 * bend <= allowed:
            self._steps = min(2 * self._steps, self._most_steps)
        lengths = np.minimum(len(rows) - starts, size)
        return np.asarray(sums * lengths / np.where(sample_weights > 0, sample_weights, np.inf))
