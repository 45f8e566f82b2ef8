"""Numbers that change during a run. Time is counted in epochs, and may be fractional."""

import numpy as np

from ranvier.plan.operands import Clock, Setting
from ranvier.recipe.table import NonNegative, Positive, Share, Table


class BaseSchedule(Table, frozen=True, kw_only=True):
    """Starts at `start`. Over the first `warmup_steps` steps the value is scaled up linearly from zero."""

    start: NonNegative
    warmup_steps: NonNegative = 0

    def __call__(self, clock: Clock) -> np.ndarray:
        return self._curve(clock) * np.minimum(clock.step / max(self.warmup_steps, 1), 1)

    def _curve(self, clock: Clock) -> np.ndarray:
        raise NotImplementedError

    @property
    def highest(self) -> float:
        return self.start


class Constant(BaseSchedule, frozen=True, kw_only=True, tag="constant"):
    """`start` throughout."""

    def _curve(self, clock: Clock) -> np.ndarray:
        return np.full(len(clock.step), float(self.start))


class StepDecay(BaseSchedule, frozen=True, kw_only=True, tag="step"):
    """Multiplied by `factor` after every `every_epochs` epochs."""

    every_epochs: Positive
    factor: Share = 0.1

    def _curve(self, clock: Clock) -> np.ndarray:
        return self.start * self.factor ** np.floor(clock.epoch / self.every_epochs)


class Exponential(BaseSchedule, frozen=True, kw_only=True, tag="exponential"):
    """Multiplied by `factor` after each epoch."""

    factor: Share = 0.99

    def _curve(self, clock: Clock) -> np.ndarray:
        return self.start * self.factor ** np.floor(clock.epoch)


class _Transition(BaseSchedule, frozen=True, kw_only=True):
    """From `start` to `end`, step by step, over `epochs` or else the whole run."""

    end: NonNegative = 0
    epochs: Positive | None = None

    def _curve(self, clock: Clock) -> np.ndarray:
        done = np.minimum(clock.epoch / (self.epochs or clock.total_epochs), 1)
        return self.end + (self.start - self.end) * self._share_left(done)

    def _share_left(self, done: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def highest(self) -> float:
        return max(self.start, self.end)


class Cosine(_Transition, frozen=True, kw_only=True, tag="cosine"):
    """Half a cosine wave from `start` to `end`, step by step, over `epochs` or else the whole run."""

    def _share_left(self, done: np.ndarray) -> np.ndarray:
        return np.asarray((1 + np.cos(np.pi * done)) / 2)


class Linear(_Transition, frozen=True, kw_only=True, tag="linear"):
    """A straight line from `start` to `end`, step by step, over `epochs` or else the whole run."""

    def _share_left(self, done: np.ndarray) -> np.ndarray:
        return 1 - done


Schedule = Constant | StepDecay | Exponential | Cosine | Linear


def setting(value: float | Schedule) -> Setting:
    return value if isinstance(value, BaseSchedule) else lambda clock: float(value)


def highest(value: float | Schedule) -> float:
    return value.highest if isinstance(value, BaseSchedule) else value
