"""What schedules read from a run's history."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ranvier.plan.operands import Clock
from ranvier.recipe import Recipe
from ranvier.storage.epoch import Epoch


def clock_at(recipe: Recipe, history: Sequence[Epoch], steps: ArrayLike, epochs: ArrayLike) -> Clock:
    """The time that schedules had at some steps of a run, given the fractional epochs before each."""
    done = np.cumsum([0, *(epoch.samples for epoch in history)])
    samples, losses = np.interp(np.atleast_1d(epochs), np.arange(len(done)), done), watched_losses(history)
    return Clock(np.atleast_1d(steps), np.atleast_1d(epochs), recipe.epochs, samples=samples, losses=losses)


def watched_losses(history: Sequence[Epoch]) -> tuple[float, ...]:
    return tuple(epoch.watched_loss for epoch in history)
