"""Counts a run's steps and samples, and computes the hyperparameters of each step."""

from collections.abc import Mapping

import numpy as np

from ranvier.plan.operands import FIRST_PLANNED_SETTING, LOSS_SCALE, STEP, Clock
from ranvier.plan.operations import Plan, RunningLog


class Scheduler:
    def __init__(self, plan: Plan) -> None:
        self.counts = {"steps": 0, "earlier_steps": 0, "samples": 0}
        self.losses: tuple[float, ...] = ()  # one for each finished epoch; the training loop sets them
        self._logs = {each.name: 0.0 for each in plan.settings if isinstance(each, RunningLog)}

    def advance(
        self, plan: Plan, rows: np.ndarray, weights: np.ndarray, epochs_done: np.ndarray, total_epochs: float
    ) -> np.ndarray:
        """Advance the counters by some steps, and return a table with one row of settings for each step.

        `rows` and `weights` hold each step's number of samples and its sum of sample weights.
        """
        steps, samples = self.counts["steps"] + 1.0 + np.arange(len(rows)), self.counts["samples"]
        clock = Clock(
            steps,
            np.asarray(epochs_done),
            total_epochs,
            self.counts["earlier_steps"],
            samples + np.cumsum(rows) - rows,
            rows,
            self.losses,
            weights,
        )
        table = np.zeros((len(rows), FIRST_PLANNED_SETTING + len(plan.settings)))
        table[:, STEP] = steps
        np.divide(_minibatches(plan, rows), weights, out=table[:, LOSS_SCALE], where=weights > 0)
        ends = {}
        for column, setting in enumerate(plan.settings, FIRST_PLANNED_SETTING):
            if isinstance(setting, RunningLog):
                # Zero has no logarithm, so use 1e-46, which also rounds to zero in float32.
                logs = np.log(np.maximum(np.broadcast_to(setting.factor(clock), len(table)), 1e-46))
                totals = np.cumsum(np.append(self._logs[setting.name], logs))
                table[:, column] = totals[1:] if setting.includes_this_step else totals[:-1]
                ends[setting.name] = totals[-1]
            else:
                table[:, column] = setting(clock)
        self._logs |= ends
        self.counts["steps"] += len(rows)
        self.counts["samples"] += int(rows.sum())
        return table

    def state(self) -> dict[str, np.ndarray]:
        return {name: np.array([now]) for name, now in {**self.counts, **self._logs}.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.counts = {name: int(state[name][0]) for name in self.counts}
        self._logs = {name: float(state[name][0]) for name in self._logs}


def _minibatches(plan: Plan, rows: np.ndarray) -> np.ndarray | int:
    """How many mean gradients each step adds up: one, or one for each synchronised worker that has rows."""
    if not plan.sharing or plan.sharing.is_independent:
        return 1
    return -(-rows * plan.sharing.workers // plan.batch_size)
