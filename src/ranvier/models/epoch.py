"""The record of one epoch. `ranvier --help` loads this file, so it imports no NumPy."""

from typing import Any

import msgspec


class Epoch(msgspec.Struct, frozen=True, omit_defaults=True):
    """One epoch of a run's history. `seconds` covers training and data loading, but not validation.

    `phases` has the seconds spent on `loading` (waiting for data), `steps`, `validation` and `saving`. Under
    MPI it also has `waiting`, the time that the first rank waited for the others, which is not part of
    `steps`.
    `changes` has the recipe values that callbacks had set by the epoch's last step.
    `baseline` is set if a resumed run changed its objective after this epoch. It is the validation loss of
    the run's model at that point, measured with the new objective.
    """

    epoch: int
    samples: int
    seconds: float
    loss: float
    valid_loss: float | None = None
    metrics: dict[str, float] = {}
    phases: dict[str, float] = {}
    changes: dict[str, Any] = {}
    baseline: float | None = None

    @property
    def watched_loss(self) -> float:
        return self.loss if self.valid_loss is None else self.valid_loss
