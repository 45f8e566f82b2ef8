"""Epochs on the engine, with their loss as scikit-learn reports it."""

from collections.abc import Callable

import numpy as np
from msgspec import structs

from ranvier.backends.engine import Hardware, Learner
from ranvier.backends.executor import Tensors
from ranvier.estimators.problem import Problem, squared_norm
from ranvier.plan.operands import Clock
from ranvier.preparation.suiting import plan_of
from ranvier.recipe.schedules import BaseSchedule, highest

# Ctrl-C waits for a burst, so one makes at most about this many multiplications in its forward passes.
_BURST_PRODUCTS = 2**33
# The most that a burst's penalty should end from where the last burst's slope points, as a share of the loss.
# The interpolation is off by about a twelfth of that.
_PENALTY_BEND = 0.002


class _Steered(BaseSchedule, frozen=True, kw_only=True):
    """A rate that is decided as the run goes."""

    current: Callable[[], float]

    def _curve(self, clock: Clock) -> np.ndarray:
        return np.full(len(clock.step), self.current())


class Epochs:
    """scikit-learn adds the penalty on the weights of the moment to each batch's loss. Reading them at every
    step would cost as much as the step, so they are read between bursts and the penalty is interpolated.
    A burst is short while the penalty's curve bends.
    """

    def __init__(
        self, problem: Problem, rate: Callable[[], float], state: Tensors, hardware: Hardware
    ) -> None:
        self._problem, optimizer = problem, problem.recipe.optimizer
        optimizer = structs.replace(optimizer, learning_rate=_Steered(start=rate(), current=rate))
        plan = plan_of(structs.replace(problem.recipe, optimizer=optimizer), training=True)
        self._learner = Learner(plan, 0, hardware)
        self.weights = problem.taken(problem.weights)
        if state:
            self._learner.set_state(self._learner.state() | problem.taken(state))
        self._learner.set_weights(self.weights)
        self._norm = squared_norm(self.weights)
        self._idle_norm = 0 if isinstance(problem.rows, slice) else squared_norm(problem.weights) - self._norm
        products = plan.batch_size * sum(each.size for each in self.weights.values())
        self._slope = 0.0
        self._steps, self._most_steps = 1, max(_BURST_PRODUCTS // products, 1)

    def run(self, order: np.ndarray, repeats: int) -> list[float]:
        """Train on these rows, and give each repeat's mean of the batches' losses, weighted by their lengths.

        Rows that are repeated must make whole batches.
        """
        rows, parts, done = np.tile(order, repeats), [], 0
        while done < len(rows):
            burst = rows[done : done + self._steps * self._problem.recipe.batch_size]
            parts.append(self._burst(burst))
            done += len(burst)
        return [float(each.sum()) / len(order) for each in np.concatenate(parts).reshape(repeats, -1)]

    def _burst(self, rows: np.ndarray) -> np.ndarray:
        problem, size = self._problem, self._problem.recipe.batch_size
        starts = np.arange(0, len(rows), size)
        losses, sample_weights = self._learner.train(problem.samples, rows, np.zeros(len(starts)), 1)
        self.weights = self._learner.weights()
        before, self._norm = self._norm, squared_norm(self.weights)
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

    def state(self) -> Tensors:
        """The optimiser's, for the problem's rows."""
        return {name: each for name, each in self._learner.state().items() if name not in self.weights}

    def close(self) -> None:
        self._learner.close()
