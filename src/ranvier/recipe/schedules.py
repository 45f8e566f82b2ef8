"""Numbers that change during a run. Time is counted in epochs, and may be fractional."""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.operands import Clock, Setting
from ranvier.recipe.section import Count, NonNegative, Positive, Section, Share, ShareBelowOne


class BaseSchedule(Section, frozen=True, kw_only=True):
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


class ConstantSchedule(BaseSchedule, frozen=True, kw_only=True, tag="constant"):
    """`start` throughout."""

    def _curve(self, clock: Clock) -> np.ndarray:
        return np.full(len(clock.step), float(self.start))


class StepSchedule(BaseSchedule, frozen=True, kw_only=True, tag="step"):
    """Multiplied by `factor` after every `every_epochs` epochs."""

    every_epochs: Positive
    factor: Share = 0.1

    def _curve(self, clock: Clock) -> np.ndarray:
        return self.start * self.factor ** np.floor(clock.epoch / self.every_epochs)


class ExponentialSchedule(BaseSchedule, frozen=True, kw_only=True, tag="exponential"):
    """Multiplied by `factor` after each epoch."""

    factor: Share = 0.99

    def _curve(self, clock: Clock) -> np.ndarray:
        return self.start * self.factor ** np.floor(clock.epoch)


class _Transition(BaseSchedule, frozen=True, kw_only=True):
    """From `start` to `end` over `epochs` (default: the whole run), at each step unless `by_epoch`."""

    end: NonNegative = 0
    epochs: Positive | None = None
    by_epoch: bool = False

    def _curve(self, clock: Clock) -> np.ndarray:
        time = np.floor(clock.epoch) if self.by_epoch else clock.epoch
        done = np.minimum(time / (self.epochs or clock.total_epochs), 1)
        return self.end + (self.start - self.end) * self._share_left(done)

    def _share_left(self, done: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def highest(self) -> float:
        return max(self.start, self.end)


class CosineSchedule(_Transition, frozen=True, kw_only=True, tag="cosine"):
    """Half a cosine wave from `start` to `end`, step by step, over `epochs` (default: the whole run)."""

    def _share_left(self, done: np.ndarray) -> np.ndarray:
        return np.asarray((1 + np.cos(np.pi * done)) / 2)


class LinearSchedule(_Transition, frozen=True, kw_only=True, tag="linear"):
    """A straight line from `start` to `end`, step by step, over `epochs` (default: the whole run)."""

    def _share_left(self, done: np.ndarray) -> np.ndarray:
        return 1 - done


class InverseTimeSchedule(BaseSchedule, frozen=True, kw_only=True, tag="inverse-time"):
    """`start / (1 + decay * n)`, where `n` is the number of samples trained on so far."""

    decay: NonNegative

    def _curve(self, clock: Clock) -> np.ndarray:
        return np.asarray(self.start / (1 + self.decay * np.broadcast_to(clock.samples, clock.step.shape)))


class HalvingSchedule(BaseSchedule, frozen=True, kw_only=True, tag="halving"):
    """Halved at the start of epoch `first_epoch`, and again each time the epoch number grows by a quarter."""

    first_epoch: Count = 250

    def _curve(self, clock: Clock) -> np.ndarray:
        epochs, number = [self.first_epoch], np.floor(clock.epoch) + 1
        while epochs[-1] < number.max():
            epochs.append(epochs[-1] + max(epochs[-1] // 4, 1))
        return np.asarray(self.start * 0.5 ** np.searchsorted(epochs, number, side="right"))


class PlateauSchedule(BaseSchedule, frozen=True, kw_only=True, tag="plateau"):
    """Multiplied by `factor`, down to `end`, after more than `patience` epochs without progress.

    Progress is a loss below `1 - threshold` times the best so far. The validation loss is used, if there is
    one.
    """

    factor: Share = 0.1
    patience: Annotated[int, Meta(ge=0)] = 2
    threshold: ShareBelowOne = 1e-4
    end: NonNegative = 0

    def _curve(self, clock: Clock) -> np.ndarray:
        values, best, stalled = [self.start], np.inf, 0
        for loss in clock.losses:
            best, stalled = (loss, 0) if loss < best * (1 - self.threshold) else (best, stalled + 1)
            values.append(values[-1])
            if stalled > self.patience:
                values[-1], stalled = max(values[-1] * self.factor, min(self.end, self.start)), 0
        return np.take(values, clock.epoch.astype(np.int64), mode="clip")


_Part = (
    ConstantSchedule
    | StepSchedule
    | ExponentialSchedule
    | CosineSchedule
    | LinearSchedule
    | InverseTimeSchedule
    | HalvingSchedule
    | PlateauSchedule
)


class SequenceSchedule(Section, frozen=True, kw_only=True, tag="sequence"):
    """Runs `schedules` one after another.

    Each one except the last runs for its entry in `epochs`. Each one counts time from its own start.
    """

    schedules: Annotated[tuple[NonNegative | _Part, ...], Meta(min_length=1, max_length=1000)]
    epochs: tuple[Positive, ...]

    def __post_init__(self) -> None:
        if len(self.epochs) != len(self.schedules) - 1:
            raise InputError(
                "`epochs` needs a length for each of the `schedules` except the last: expected "
                f"{len(self.schedules) - 1}, not {len(self.epochs)}"
            )

    def __call__(self, clock: Clock) -> np.ndarray:
        values, starts = np.zeros(len(clock.step)), np.cumsum([0, *self.epochs])
        for schedule, start, length in zip(self.schedules, starts, [*self.epochs, None], strict=True):
            if (reached := clock.epoch >= start).any():
                since = np.maximum(clock.epoch - start, 0)
                own = replace(
                    clock,
                    epoch=since,
                    samples=clock.samples * (since / (since + start) if start else 1),
                    total_epochs=length or max(clock.total_epochs - start, 1e-9),
                    losses=clock.losses[math.ceil(start) :],
                )
                values = np.where(reached, hyperparameter(schedule)(own), values)
        return values

    @property
    def highest(self) -> float:
        return max(map(highest, self.schedules))


Schedule = _Part | SequenceSchedule


def hyperparameter(value: float | Schedule) -> Setting:
    return value if callable(value) else lambda clock: float(value)


def positive_hyperparameter(value: float | Schedule) -> Setting:
    """A setting that is kept above zero, for a divisor whose schedule may end at zero."""
    return lambda clock: np.maximum(hyperparameter(value)(clock), 1e-30)


def share_hyperparameter(key: str, value: float | Schedule, up_to_one: bool = False) -> Setting:
    if highest(value) > 1 or (highest(value) == 1 and not up_to_one):
        raise InputError(
            f"`{key}` reaches {highest(value)}; it {'cannot exceed' if up_to_one else 'must stay below'} 1"
        )
    return hyperparameter(value)


def highest(value: float | Schedule) -> float:
    return value.highest if callable(value) else value
